import functools
import importlib.util
import os
from pathlib import Path

import jax
import pytest

from shardcheck.faults.excusing import Excuses
from shardcheck.faults.known import fault_named
from shardcheck.faults.results import Environment

# Nothing here needs fast code, and generating it is most of a test's time.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
# Its sitecustomize.py makes our own deprecation warnings errors in commands and workers too.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [f"{Path(__file__).parent}/strict", os.getenv("PYTHONPATH")]))


def pytest_addoption(parser):
    parser.addoption(
        "--skipped-on",
        metavar="RELEASE",
        help="run just the tests that needs_fault or needs_nnx skips on that jax, and fail those that cannot run here",
    )


@functools.cache
def faults_of(release):
    return Excuses(Environment(release, release, "3.12", 12, "shardy")).live_faults


def what_is_lacking(item, release):
    """Why the test cannot run on this release, or nothing."""
    for marker in item.iter_markers("needs_fault"):
        if fault_named(*marker.args) not in faults_of(release):
            return f"jax {release} does not have the fault {marker.args[0]}"
    if item.get_closest_marker("needs_nnx") and fault_named("nnx-import-error") in faults_of(release):
        return f"flax.nnx does not import on jax {release}"
    return ""


def pytest_collection_modifyitems(config, items):
    if release := config.getoption("skipped_on", None):
        items[:] = [item for item in items if what_is_lacking(item, release)]


def pytest_runtest_setup(item):
    if item.get_closest_marker("tpu") and not importlib.util.find_spec("libtpu"):
        pytest.skip("libtpu is not installed: `tox -e tpu` runs this where it can be")
    if lacking := what_is_lacking(item, jax.__version__):
        if item.config.getoption("skipped_on", None):
            pytest.fail(f"{lacking}, so no release in tox.ini runs this test")
        pytest.skip(f"{lacking}: `tox -e older` runs this")
