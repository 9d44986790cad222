"""Runs a variant on behalf of pytest or absltest: in a worker, and against the expectations.

The settings come from the environment, since `python cases/FILE.py` has no flags of ours. The plugin sets them
from its options.
"""

import atexit
import functools
import os
import sys
from unittest import SkipTest

from shardcheck.meshes import MeshSpec, parse_mesh
from shardcheck.meshes.catalogue import devices_needed

from ..faults.excusing import Judge
from ..faults.expectations import load_expectations
from ..faults.known import Fault
from ..faults.results import Environment
from ..faults.retry import Ruling
from ..support.switches import is_on
from ..workers.backends import describe_release, use_fake_devices
from ..workers.target import Target
from ..workers.worker import Worker
from .dispatch import Dispatcher, target_for
from .evidence import fault_shown
from .execution import execute
from .variants import Variant, is_property


def selection() -> tuple[list[MeshSpec], bool]:
    """The meshes that the environment asks for, and whether it asks for the full suite."""
    return [parse_mesh(text) for text in os.environ.get("SHARDCHECK_MESHES", "").split()], is_on("SHARDCHECK_FULL")


@functools.cache
def shared_worker(target: Target) -> Worker:
    worker = Worker(target, preload=[__package__])
    atexit.register(worker.close)
    return worker


def _judge(environment: Environment, files: str) -> Judge:
    return Judge(environment, load_expectations(filter(None, files.split(os.pathsep))))


@functools.cache
def _dispatcher(worker: Worker, files: str) -> Dispatcher:
    return Dispatcher(_judge(Environment.of(worker), files))


def _rule(variant: Variant) -> Ruling:
    devices = devices_needed([*filter(None, [variant.mesh]), *selection()[0]])
    files = os.environ.get("SHARDCHECK_EXPECT", "")
    alone = Target(devices=devices)
    target = target_for(variant, alone)
    if not is_on("SHARDCHECK_IN_PROCESS") or is_property(variant.function()) or target != alone:
        return _dispatcher(shared_worker(alone), files).rule(shared_worker(target), variant)
    use_fake_devices(devices)
    outcome, judge = execute(variant), _judge(Environment(**describe_release()), files)

    def pick(alike: list[Fault]) -> Fault | None:
        return fault_shown(shared_worker(alone), variant, outcome, judge.live_faults, alike)

    return Ruling(outcome, judge.verdict(variant.id, outcome, variant.beyond_default, pick))


def run_for_test_runner(variant: Variant) -> None:
    __tracebackhide__ = True
    ruling = _rule(variant)
    outcome, cause = ruling.outcome, ruling.verdict.cause
    if outcome.status == "skip":
        raise SkipTest(outcome.message)
    if outcome.failed and cause is None:
        raise AssertionError(f"{variant.id}: {outcome.status}: {outcome.message}\n{outcome.traceback}".rstrip())
    if outcome.failed and cause is not None:
        reason = f"known fault ({outcome.status}): {cause.reason}"
        if "PYTEST_CURRENT_TEST" in os.environ and "pytest" in sys.modules:
            sys.modules["pytest"].xfail(reason)
        raise SkipTest(reason)
    if cause is not None and is_on("SHARDCHECK_STRICT"):
        raise AssertionError(f"{variant.id} is fixed: it passes, but is expected to fail. {cause.reason}")
