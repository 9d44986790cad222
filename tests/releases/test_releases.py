"""These build real environments, so they need the package index."""

import os
import shlex
import sys

import pytest
from helpers import DATA, assert_refused, cli, cli_here, load

from shardcheck.releases.bisection import all_changes, first_change
from shardcheck.releases.index import index_settings
from shardcheck.releases.naming import parse_release


@pytest.fixture
def cache(tmp_path_factory):
    """Each test has its own: some count the environments in it."""
    return {"SHARDCHECK_CACHE": tmp_path_factory.mktemp("cache")}


def verdicts(letters):
    return range(len(letters)), lambda at: {"g": "good", "b": "bad", "?": "untestable"}[letters[at]]


def test_searches():
    assert first_change(*verdicts("ggggbbb")) == [3, 4]
    assert first_change(*verdicts("gg??bb")) == [1, 2, 3, 4]
    assert first_change(*verdicts("bbbg")) == [2, 3]
    assert all_changes(*verdicts("gb?ggb")) == [[0, 1], [1, 2, 3], [4, 5]]


PROJECT = """\
[project]
name = "mine"
version = "1"
[tool.setuptools]
py-modules = ["mine"]
[tool.uv]
override-dependencies = ["jax==0.9.2", "JAXlib==0.9.2", "absl-py==2.1.0"]
constraint-dependencies = ["jax<0.10"]
[tool.shardcheck]
with = ["."]
pytest = ["test_mine.py"]
"""
TESTS = """\
import os, jax, mine
def test_answer(): assert mine.ANSWER == 1
def test_release(): jax.__version__ == "0.10.2" or os.abort()
"""


@pytest.mark.slow
def test_a_projects_own_tests_on_two_releases_and_an_unknown_one(tmp_path, cache):
    for name, text in {"pyproject.toml": PROJECT, "test_mine.py": TESTS, "mine.py": "ANSWER = 1"}.items():
        (tmp_path / name).write_text(text)
    keyword = "two_constraints[3x2p-jit-x,_-to-_,x+y] or strided_slice[2-jit-1-1-3] or /e_right or test_mine"
    passed_on = ["--", "-k", keyword, "--suite", DATA / "troubles.py", "--jobs", "1"]
    done = cli("releases", "0.10.2", "0.77.0", "0.12.1", "--html", "r.html", *passed_on, cwd=tmp_path, **cache)
    assert done.returncode == 2 and "no jax 0.77.0" in done.stderr, done.output
    regressions = done.stdout.partition("Regressions")[2].partition("\n\n")[0]
    assert "reshard-slice-abort" in regressions and "pytest/test_mine.py::test_release" in regressions
    assert "ops/strided_slice" in done.stdout.partition("Failing on both")[2]
    results = load(tmp_path / "shardcheck-results" / "0.10.2.json")
    assert (results["environment"]["jax"], len(results["results"])) == ("0.10.2", 5)
    assert len(list(cache["SHARDCHECK_CACHE"].glob("environments/*/lib/*/site-packages/absl_py-2.1.0*"))) == 2
    newer = tmp_path / "shardcheck-results" / "0.12.1.json"
    command = next(result["command"] for result in load(newer)["results"] if "test_release" in result["id"])
    again = cli(*shlex.split(command)[1:], cwd=tmp_path, **cache)
    assert again.returncode == 1 and "test_release" in again.stdout and "0/1" in again.stdout, again.output
    assert len(load(newer)["results"]) == 5

    (marker,) = cache["SHARDCHECK_CACHE"].glob("environments/0.10.2-*/shardcheck-environment.json")
    marker.unlink()
    assert "half-built" in cli("releases", "--show-cache", **cache).stdout
    (tmp_path / "mine.py").write_text("ANSWER = 22")
    done = cli("releases", "0.10.2", "--no-suite", "--", "--partitioner", "gspmd", cwd=tmp_path, **cache)
    assert done.returncode == 1 and "test_mine.py::test_answer" in done.stdout, done.output
    assert load(tmp_path / "shardcheck-results" / "0.10.2.json")["environment"]["partitioner"] == "gspmd"
    cli("releases", "--clear-cache", **cache)
    assert cli("releases", "--show-cache", **cache).stdout.startswith("0 environment")


@pytest.mark.slow
def test_a_source_that_replaces_jax_is_named(tmp_path, cache):
    (tmp_path / "fork").mkdir()
    (tmp_path / "fork" / "pyproject.toml").write_text('[project]\nname = "jax"\nversion = "0.12.2"')
    mine = '[project]\nname = "mine"\nversion = "1"\ndependencies = ["jax"]\n[tool.setuptools]\npackages = []\n'
    (tmp_path / "pyproject.toml").write_text(mine + '[tool.uv.sources]\njax = { path = "fork" }')
    done = cli("releases", "0.12.2", "--with", ".", cwd=tmp_path, **cache)
    assert_refused(done, 3, "jax 0.12.2 was not installed from the package index", "[tool.uv.sources]")


@pytest.mark.slow
def test_bisect_names_the_release(tmp_path, cache):
    (tmp_path / "s.py").write_text(
        "from importlib.metadata import version\nraise SystemExit(version('jax') != '0.10.2')"
    )
    done = cli("bisect", tmp_path / "s.py", "--good", "0.10.2", "--bad", "0.11.1", **cache)
    assert done.returncode == 0 and "The first bad release is 0.11.0 " in done.stdout, done.output
    assert_refused(cli("bisect", tmp_path / "s.py", "--good", "0.11.0", "--bad", "0.11.1", **cache), 2, "given as good")


@pytest.mark.parametrize(("test", "seen"), [("test_sum", "bad: fail, assert (1 + 1) == 3"), ("test_smu", "not found")])
def test_bisect_says_why_a_test_is_bad(tmp_path, monkeypatch, test, seen):
    monkeypatch.setattr("shardcheck.cli.bisect.environment_for", lambda *_: sys.executable)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "test_mine.py").write_text("def test_sum(): assert 1 + 1 == 3")
    done = cli_here("bisect", f"pytest/test_mine.py::{test}", "--good", "0.10.2", "--bad", "0.11.1")
    assert done.returncode == 2 and seen in done.stdout, done.output


def test_no_network(tmp_path):
    offline = {"UV_OFFLINE": 1, "UV_CACHE_DIR": tmp_path / "uv", "SHARDCHECK_CACHE": tmp_path}
    offline |= {"PIP_CONFIG_FILE": os.devnull, "PIP_FIND_LINKS": "", "PIP_EXTRA_INDEX_URL": ""}
    done = cli("releases", "latest", "0.10.2", cwd=tmp_path, **offline)
    assert_refused(done, 3, "latest: uv failed; check the network", "0.10.2: uv failed")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["newest"], "is not a release"),
        (["0.3.25"], "too old"),
        (["jax-1.whl"], "no wheel"),
        (["0.10.2", "--accept", "no-such-fault"], "no fault is called"),
        (["0.10.2", "--pytest", "nowhere"], "no such file"),
        (["0.10.2", "--python", "no-such-python"], "--python"),
        (["0.10.2", "--", "--mesh", "x"], "malformed"),
    ],
)
def test_bad_input(tmp_path, monkeypatch, arguments, words):
    monkeypatch.chdir(tmp_path)
    assert_refused(cli_here("releases", *arguments), 2, words)


def test_pips_index_counts_only_where_uv_has_none(tmp_path, monkeypatch):
    (tmp_path / "pip.conf").write_text("[global]\nindex_url = file:///from-the-file\nno-index = true\n")
    for name in (
        "PIP_INDEX_URL",
        "UV_INDEX_URL",
        "UV_DEFAULT_INDEX",
        "UV_INDEX",
        "UV_EXTRA_INDEX_URL",
        "UV_FIND_LINKS",
    ):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    monkeypatch.setenv("UV_NO_CONFIG", "1")
    variables, options = index_settings.__wrapped__()
    assert (variables["UV_INDEX_URL"], options) == ("file:///from-the-file", ["--no-index"])
    monkeypatch.setenv("UV_DEFAULT_INDEX", "file:///uvs-own")
    variables, options = index_settings.__wrapped__()
    assert "UV_INDEX_URL" not in variables and not options


def test_a_nightly_jax_gets_its_own_jaxlib():
    assert parse_release("0.12.3.dev20270101").requirements == ("jax==0.12.3.dev20270101", "jaxlib==0.12.3.dev20270101")
