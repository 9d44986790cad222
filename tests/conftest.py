import importlib.util
import os
from pathlib import Path

import pytest

from shardcheck.cli.options import shard

# Nothing here needs fast code, and generating it is most of a test's time.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
# Its sitecustomize.py makes our own deprecation warnings errors in commands and workers too.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [f"{Path(__file__).parent}/strict", os.getenv("PYTHONPATH")]))


def pytest_runtest_setup(item):
    if item.get_closest_marker("tpu") and not importlib.util.find_spec("libtpu"):
        pytest.skip("libtpu is not installed: `tox -e tpu` runs this where it can be")


def pytest_addoption(parser):
    parser.addoption("--slice", type=shard, default=(1, 1), metavar="I/N", help="run part I of N of the selected tests")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    index, count = config.getoption("slice", (1, 1))
    items[:] = items[index - 1 :: count]
