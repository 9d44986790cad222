import importlib.util
import sys

import pytest

from shardcheck.workers.sending import send
from shardcheck.workers.worker import Worker


@pytest.fixture(scope="module")
def worker():
    with Worker() as worker:
        yield worker


def test_a_module_that_cannot_be_imported_goes_by_value(tmp_path, monkeypatch, worker):
    (tmp_path / "off_the_path.py").write_text("def answer(): return 41 + 1\n")
    spec = importlib.util.spec_from_file_location("off_the_path", tmp_path / "off_the_path.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    monkeypatch.setitem(sys.modules, "off_the_path", module)
    send(worker, module.answer, "the op")
    worker.restart()
    assert worker.call(eval, "__import__('shardcheck.workers.sending').workers.sending.received.value()") == 42


def test_what_opens_in_neither_way_is_refused_with_the_cause(worker):
    class Fragile:
        def __reduce__(self):
            return int, ("no number",)

    with pytest.raises(TypeError, match=r"the step cannot be loaded .*ValueError.*importable module"):
        send(worker, Fragile(), "the step")
