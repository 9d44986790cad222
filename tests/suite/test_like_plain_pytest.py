"""On awkward test files, shardcheck gives the same verdicts and exit status as pytest."""

import re
import sys
from collections import Counter

import pytest
from helpers import cli_here, load, run

PASSING = "def test_fine(): pass\n"
MARKS = """
import os, pytest, sys, unittest

@pytest.fixture
def broken_teardown():
    yield
    raise RuntimeError("teardown")

@pytest.fixture
def skipping_teardown():
    yield
    pytest.skip("late")

@pytest.mark.xfail
def test_ok_xfail(): assert 0
@pytest.mark.xfail
def test_ok_xpass(): pass
@pytest.mark.xfail(run=False)
def test_ok_not_run(): os.abort()
@pytest.mark.xfail(strict=True)
def test_bad_strict(): pass
@pytest.mark.xfail(raises=KeyError)
def test_bad_other_error(): assert 0
@pytest.mark.xfail(raises=AssertionError)
def test_bad_teardown(broken_teardown): assert 0
def test_bad_teardown_after_skip(broken_teardown): pytest.skip("no")
def test_bad_fixture(missing): pass
def test_bad_exit(): sys.exit(0)
def test_ok_late_skip(skipping_teardown): pass
def test_ok_descriptors_are_captured(request): assert request.config.getoption("capture") == "fd"
def test_ok_no_input():
    with pytest.raises(OSError): input()
def test_bad_subtest(subtests):
    for number in range(3):
        with subtests.test(number=number): assert number != 1

class Old(unittest.TestCase):
    @unittest.expectedFailure
    def test_ok_expected(self): assert 0
    @unittest.expectedFailure
    def test_bad_unexpected_success(self): pass
    def test_ok_last_subtest_skips(self):
        for number in range(2):
            with self.subTest(number):
                if number: self.skipTest("no")
    def test_bad_subtest(self):
        with self.subTest(): self.fail()
"""
TWICE = """
import pytest
def pytest_pycollect_makeitem(collector, name, obj):
    if name == "test_fine":
        return [pytest.Function.from_parent(collector, name=name, callobj=f) for f in (obj, lambda: 1 / 0, obj)]
"""
FORGIVING = """
import pytest
@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item, nextitem):
    from _pytest.runner import runtestprotocol
    runtestprotocol(item, log=False, nextitem=nextitem)
    item._initrequest()
    runtestprotocol(item, nextitem=nextitem)
    return True
"""
FOLDERS = {
    "one id twice": {"conftest.py": TWICE, "test_a.py": PASSING},
    "a hook fails the session": {
        "conftest.py": "def pytest_sessionfinish(session): session.exitstatus = 1",
        "test_a.py": PASSING,
    },
    "a hook says that nothing ran": {
        "conftest.py": "def pytest_sessionfinish(session): session.exitstatus = 5",
        "test_a.py": PASSING,
    },
    "a failure at exit": {"test_a.py": f"import atexit, os\natexit.register(os._exit, 1)\n{PASSING}"},
    "a plugin tries again": {"conftest.py": FORGIVING, "test_a.py": "n = []\ndef test_it(): n.append(1); assert n[1:]"},
    "a doctest": {"pytest.ini": "[pytest]\naddopts = --doctest-modules", "a.py": "'''\n>>> 1\n2\n'''"},
    "a syntax error": {"test_a.py": "def test(:", "test_b.py": PASSING},
    "a file that skips": {"test_a.py": "import pytest\npytest.importorskip('absent')", "test_b.py": PASSING},
}


def both(folder, files, monkeypatch):
    for name, text in files.items():
        (folder / name).write_text(text)
    monkeypatch.chdir(folder)
    plain = run([sys.executable, "-m", "pytest", "-rA", "--continue-on-collection-errors", "."])
    ours = cli_here("run", "--no-suite", "--pytest", ".", "--json", "r.json")
    assert ours.returncode == min(plain.returncode, 1), plain.output + ours.output
    return plain, load("r.json")["results"]


@pytest.mark.parametrize("files", FOLDERS.values(), ids=FOLDERS)
def test_the_same_exit_status_and_passes(tmp_path, monkeypatch, files):
    plain, results = both(tmp_path, files, monkeypatch)
    assert Counter(result["status"] for result in results)["pass"] == plain.stdout.count("\nPASSED ")


def test_the_same_verdict_on_each_test(tmp_path, monkeypatch):
    plain, results = both(tmp_path, {"test_a.py": MARKS}, monkeypatch)
    failing = set(re.findall(r"^(?:FAILED|ERROR|SUBFAILED\S*(?: \S+)*?) (test_a.py::\S+)", plain.stdout, re.MULTILINE))
    assert {result["id"].removeprefix("pytest/") for result in results if not result["expected"]} == failing
    assert all(result["expected"] == ("test_ok" in result["id"]) for result in results)
    assert not [result["id"] for result in results if result["status"] == "skip"]
