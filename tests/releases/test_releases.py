"""These build real environments, so they need the package index."""

import os

import pytest
from helpers import DATA, assert_refused, cli, load

from shardcheck.releases.bisection import all_changes, first_change
from shardcheck.releases.index import index_environment


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return {"SHARDCHECK_CACHE": tmp_path_factory.getbasetemp() / "cache"}


def verdicts(letters):
    return range(len(letters)), lambda at: {"g": "good", "b": "bad", "?": "untestable"}[letters[at]]


def test_searches():
    assert first_change(*verdicts("ggggbbb")) == [3, 4]
    assert first_change(*verdicts("gg??bb")) == [1, 2, 3, 4]
    assert first_change(*verdicts("bbbg")) == [2, 3]
    assert all_changes(*verdicts("gb?ggb")) == [[0, 1], [1, 2, 3], [4, 5]]


def test_two_releases_an_unknown_one_and_the_cache(tmp_path, cache):
    keyword = "two_constraints[3x2p-jit-x,_-to-_,x+y] or strided_slice[2-jit-1-1-3] or e_right"
    passed_on = ["--", "-k", keyword, "--suite", DATA / "troubles.py", "--jobs", "1"]
    done = cli("releases", "0.10.2", "0.77.0", "0.12.1", "--html", "r.html", *passed_on, cwd=tmp_path, **cache)
    assert done.returncode == 2 and "no jax 0.77.0" in done.stderr, done.output
    assert "reshard/two_constraints" in done.stdout.partition("Regressions")[2].partition("\n\n")[0]
    assert "ops/strided_slice" in done.stdout.partition("Failing on both")[2]
    results = load(tmp_path / "shardcheck-results" / "0.10.2.json")
    assert (results["environment"]["jax"], len(results["results"])) == ("0.10.2", 3)

    (marker,) = cache["SHARDCHECK_CACHE"].glob("environments/0.10.2-*/shardcheck-environment.json")
    marker.unlink()
    assert "half-built" in cli("releases", "--show-cache", **cache).stdout
    done = cli("releases", "0.10.2", "--", "-k", "rank/scalar[2-", "--partitioner", "gspmd", cwd=tmp_path, **cache)
    assert done.returncode == 0 and "Building" in done.stderr, done.output
    assert load(tmp_path / "shardcheck-results" / "0.10.2.json")["environment"]["partitioner"] == "gspmd"
    cli("releases", "--clear-cache", **cache)
    assert cli("releases", "--show-cache", **cache).stdout.startswith("0 environment")


def test_bisect_names_the_release(tmp_path, cache):
    (tmp_path / "s.py").write_text(
        "from importlib.metadata import version\nraise SystemExit(version('jax') != '0.10.2')"
    )
    done = cli("bisect", tmp_path / "s.py", "--good", "0.10.2", "--bad", "0.11.1", **cache)
    assert done.returncode == 0 and "The first bad release is 0.11.0 " in done.stdout, done.output
    assert_refused(cli("bisect", tmp_path / "s.py", "--good", "0.11.0", "--bad", "0.11.1", **cache), 2, "given as good")


def test_no_network(tmp_path):
    offline = {"UV_OFFLINE": 1, "UV_CACHE_DIR": tmp_path / "uv", "SHARDCHECK_CACHE": tmp_path}
    offline |= {"PIP_CONFIG_FILE": os.devnull, "PIP_FIND_LINKS": "", "PIP_EXTRA_INDEX_URL": ""}
    done = cli("releases", "latest", "0.10.2", cwd=tmp_path, **offline)
    assert_refused(done, 3, "latest: uv failed; check the network", "0.10.2: uv failed")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["newest"], "is no release"),
        (["0.3.25"], "too old"),
        (["jax-1.whl"], "no wheel"),
        (["0.10.2", "--python", "no-such-python"], "--python"),
        (["0.10.2", "--", "--mesh", "x"], "malformed"),
    ],
)
def test_bad_input(tmp_path, arguments, words):
    assert_refused(cli("releases", *arguments, cwd=tmp_path, SHARDCHECK_CACHE=tmp_path), 2, words)


def test_pips_index_is_passed_to_uv(tmp_path, monkeypatch):
    (tmp_path / "pip.conf").write_text("[global]\nindex-url = file:///from-the-file\n")
    for name in ("PIP_INDEX_URL", "UV_INDEX_URL", "UV_DEFAULT_INDEX"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    assert index_environment()["UV_INDEX_URL"] == "file:///from-the-file"
    monkeypatch.setenv("UV_INDEX_URL", "file:///uvs-own")
    assert index_environment()["UV_INDEX_URL"] == "file:///uvs-own"
