import shlex
from pathlib import Path

import pytest
from helpers import assert_refused, cli, cli_here, load

from shardcheck.faults.results import Environment, RunResults
from shardcheck.reports.changes import compare
from shardcheck.reports.review import Review
from shardcheck.reports.terminal import describe_changes
from shardcheck.suite import pytest_tests
from shardcheck.suite.pytest_tests import PytestTests

ABORT = "import os; os.abort()\n"
PASSING = "def test_fine(): pass\n"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def results_of(files, *paths):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    return {result.id.removeprefix("pytest/"): result for result in PytestTests(paths).results()}


def statuses(results):
    return {name: result.status for name, result in results.items()}


def test_an_import_that_aborts_or_raises_is_named_and_the_rest_runs():
    files = {
        "pytest.ini": "[pytest]\naddopts = -x\n",
        "t/test_a.py": ABORT,
        "t/test_b.py": "import no_such_module\n",
        "t/inner/conftest.py": ABORT,
        "t/inner/test_c.py": PASSING,
        "t/test_d.py": PASSING,
    }
    assert statuses(results_of(files, "t")) == {
        "t/inner": "crash",
        "t/test_a.py": "crash",
        "t/test_b.py": "error",
        "t/test_d.py::test_fine": "pass",
    }


@pytest.mark.parametrize("path", ["./test_a.py", "test_a.py::test_fine"])
def test_a_file_that_was_named_and_aborts_on_import_is_the_only_result(path):
    results = results_of({"test_a.py": ABORT + PASSING, "test_other.py": PASSING}, path)
    assert statuses(results) == {"test_a.py": "crash"}


@pytest.mark.slow
def test_an_import_that_hangs_is_named(monkeypatch):
    monkeypatch.setattr(pytest_tests, "TEST_SECONDS", 10)
    results = results_of({"t/test_a.py": "import time; time.sleep(600)\n", "t/test_b.py": PASSING}, "t")
    assert statuses(results) == {"t/test_a.py": "timeout", "t/test_b.py::test_fine": "pass"}


def test_a_pytest_that_cannot_start_is_a_failure_with_a_command_that_shows_it():
    results = results_of({"conftest.py": ABORT, "t/test_a.py": PASSING}, "t")
    assert statuses(results) == {"session": "crash"}
    assert results["session"].command == "shardcheck run --no-suite --pytest=t"


def test_an_abort_has_its_own_last_words_alone():
    text = "import os\ndef test_loud(): os.write(2, b'Check failed: harmless\\n')\ndef test_aborts(): os.abort()\n"
    results = results_of({"test_a.py": text}, "test_a.py")
    assert results["test_a.py::test_aborts"].message == "SIGABRT: Fatal Python error: Aborted"


def test_the_gravest_part_of_a_test_is_its_result():
    text = """
import pytest

@pytest.fixture
def broken_teardown():
    yield
    raise RuntimeError("teardown")

def test_hidden(broken_teardown):
    pytest.xfail("known")

def test_known():
    pytest.xfail("known")

def test_partly_skipped(subtests):
    with subtests.test():
        pytest.skip("not here")

def test_partly_wrong(subtests):
    with subtests.test():
        assert 1 == 2

def test_skipped():
    pytest.skip("not here")
"""
    results = results_of({"test_a.py": text}, "test_a.py")
    assert {name.partition("::test_")[2]: result.standing for name, result in results.items()} == {
        "hidden": "unexpected",
        "known": "known",
        "partly_skipped": "pass",
        "partly_wrong": "unexpected",
        "skipped": "skip",
    }


def test_xlas_last_words_are_read_from_pytests_capture():
    text = "import os\ndef test_aborts():\n    os.write(2, b'Check failed: why\\n')\n    os.abort()\n"
    assert (
        results_of({"test_a.py": text}, "test_a.py")["test_a.py::test_aborts"].message == "SIGABRT: Check failed: why"
    )


@pytest.mark.slow
def test_every_command_works_when_pasted():
    files = {
        "package/pytest.ini": "[pytest]\n",
        "beside.py": "",
        "package/it's here/test_a.py": "import beside, pytest\n"
        "@pytest.mark.parametrize('text', ['a b::$c]'])\ndef test_wrong(text): assert 0\n" + PASSING,
        "package/[odd]/test_b.py": "def test_wrong(): assert 0\n",
    }
    failures = [result for result in results_of(files, "package").values() if result.failed]
    assert len(failures) == 2
    for result in failures:
        again = cli_here(*shlex.split(result.command)[1:])
        assert again.returncode == 1 and f"FAIL {result.id}" in again.stdout, again.output


@pytest.mark.parametrize("importer", ["t/test_a.py", "t/conftest.py"])
def test_a_library_that_cannot_be_imported_is_named(importer):
    files = {
        "t/test_a.py": PASSING,
        "theirs/__init__.py": "from . import inner",
        "theirs/inner.py": "from os import gone",
    }
    (result,) = results_of({**files, importer: "import theirs"}, "t").values()
    assert (result.standing, result.library) == ("unexpected", "theirs")
    assert "theirs cannot be imported" in result.message and "theirs.inner" in result.message


def test_a_library_that_stops_importing_is_one_regression_even_behind_importorskip():
    files = {
        "theirs.py": "",
        "t/test_a.py": "import theirs\n" + PASSING,
        "t/test_b.py": "import pytest\npytest.importorskip('theirs')\n" + PASSING,
        "t/test_c.py": "import pytest\ndef test_fine(): pytest.importorskip('theirs')\n",
    }
    environment = Environment("0.12.1", "0.12.1", "3.12.1", 1, "shardy")
    runs = [
        RunResults(environment=environment, results=list(results_of(files | {"theirs.py": text}, "t").values()))
        for text in ("", "import jax_has_dropped_this")
    ]
    (regression,) = [change for change in compare(*runs) if change.kind == "regression"]
    assert sorted(regression.ids) == ["pytest/t/test_a.py", "pytest/t/test_b.py", "pytest/t/test_c.py::test_fine"]
    assert "theirs cannot be imported" in describe_changes(Review(runs))


def test_the_summary_says_what_the_tests_saw_and_they_get_the_partitioner():
    Path("test_a.py").write_text("import os\ndef test_it(): assert os.environ['JAX_USE_SHARDY_PARTITIONER'] == 'True'")
    done = cli("run", "--no-suite", "--pytest", "test_a.py", "--partitioner", "shardy", "--json", "r.json")
    assert done.returncode == 0 and "1 CPU device" in done.stdout and "12 CPU" not in done.stdout, done.output
    assert load("r.json")["environment"]["devices"] == 1


def test_tests_that_run_on_another_jax_prove_nothing():
    Path("test_a.py").write_text("import jax\njax.__version__ = '0.1'\n" + PASSING)
    assert_refused(cli_here("run", "--no-suite", "--pytest", "test_a.py"), 3, "ran on jax 0.1 ")


def test_a_folder_without_tests_is_not_green_beside_the_suite():
    Path("t").mkdir()
    assert_refused(cli_here("run", "-k", "optax/imports", "--pytest", "t"), 3, "finds no test in t")
