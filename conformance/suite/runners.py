"""Runs a variant for pytest or absltest, in a worker, and checks its outcome against the expectations.

The settings come from environment variables, because `python cases/FILE.py` has no shardcheck options. The pytest
plugin sets the variables from its own options.
"""

import atexit
import functools
import os
import sys
from unittest import SkipTest

from shardcheck.meshes import MeshSpec, parse_mesh
from shardcheck.meshes.catalogue import devices_needed

from ..faults.excusing import Excuses
from ..faults.expectations import load_expectations
from ..faults.results import Environment, Result
from ..support.switches import is_on
from ..workers.backends import describe_release, use_fake_devices
from ..workers.target import Target
from ..workers.worker import Worker
from .dispatch import Dispatcher, target_for
from .execution import execute
from .variants import Variant, is_property


def selection() -> tuple[list[MeshSpec], bool]:
    """Return the meshes that `SHARDCHECK_MESHES` lists, and whether `SHARDCHECK_FULL` is set."""
    return [parse_mesh(text) for text in os.environ.get("SHARDCHECK_MESHES", "").split()], is_on("SHARDCHECK_FULL")


@functools.cache
def shared_worker(target: Target) -> Worker:
    worker = Worker(target, preload=[__package__])
    atexit.register(worker.close)
    return worker


@functools.cache
def _dispatcher(worker: Worker | None, files: str) -> Dispatcher:
    """Return the dispatcher for the worker's jax, or for this process's jax if there is no worker."""
    environment = Environment.of(worker) if worker else Environment(**describe_release())
    return Dispatcher(Excuses(environment, load_expectations(filter(None, files.split(os.pathsep)))))


def _result_of(variant: Variant) -> Result:
    alone = Target(devices=devices_needed([*filter(None, [variant.mesh]), *selection()[0]]))
    target, files = target_for(variant, alone), os.environ.get("SHARDCHECK_EXPECT", "")
    if not is_on("SHARDCHECK_IN_PROCESS") or is_property(variant.function()) or target != alone:
        return _dispatcher(shared_worker(alone), files).result_of(shared_worker(target), variant)
    use_fake_devices(alone.devices)
    return _dispatcher(None, files).judged(shared_worker(alone), variant, execute(variant))


def run_for_test_runner(variant: Variant) -> None:
    """Run a variant in a worker, and report its result in the way that pytest and absltest understand.

    A known fault is an xfail under pytest, and a skip under absltest.

    Raises:
        AssertionError: The variant failed unexpectedly, or it passed unexpectedly and `SHARDCHECK_STRICT` is set.
        unittest.SkipTest: The variant was skipped.
    """
    __tracebackhide__ = True
    result = _result_of(variant)
    if result.status == "skip":
        raise SkipTest(result.message)
    if result.standing == "unexpected":
        raise AssertionError(f"{variant.id}: {result.status}: {result.message}\n{result.traceback}".rstrip())
    if result.failed:
        reason = f"known fault ({result.status}): {result.reason}"
        if "PYTEST_CURRENT_TEST" in os.environ and "pytest" in sys.modules:
            sys.modules["pytest"].xfail(reason)
        raise SkipTest(reason)
    if result.standing == "fixed" and is_on("SHARDCHECK_STRICT"):
        raise AssertionError(f"{variant.id} is fixed: it passes, but is expected to fail. {result.reason}")
