import re
import sys

import pytest
from helpers import DATA, ROOT, cli, cli_here, load, run

from shardcheck.suite import execution
from shardcheck.suite.collect import collect


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loopholes")
    options = "--no-suite", "--suite", DATA / "loopholes.py", "--jobs", "1", "--json", "r.json", "--junit", "r.xml"
    assert cli("run", *options, cwd=folder, MARKER=folder / "marker").returncode == 1
    assert "Wrong once" in (folder / "r.xml").read_text()
    document = load(folder / "r.json")
    script = lambda result: "\n\n".join(document["script_paragraphs"][n] for n in result.get("script", ()))
    return {result["id"].partition("/")[2]: {**result, "script": script(result)} for result in document["results"]}


@pytest.mark.slow
def test_nothing_passes_without_checking(results, tmp_path):
    failures = {
        "on_a_mixin[2-jit]": "it ran",
        "async[2-jit]": "would never run",
        "generator[2-jit]": "would never run",
        "cleanup[2-jit]": "the cleanup ran",
        "wrong_once[2-jit]": "Wrong once, and then pass",
        "dropped_feature[2-jit]": "but should have it",
        "lost_increment[2-jit]": "but should hold [4.000001e+06]",
    }
    for name, words in failures.items():
        assert not results[name]["expected"] and words in results[name]["message"], results[name]
    passing = {name for name, result in results.items() if result["status"] == "pass"}
    assert passing == {"parameters_above[2-jit-rank=1,scale=2]", "parameters_below[2-jit-three]"}

    shrunk = results["aborting_examples[drawn-jit]"]
    assert shrunk["status"] == "crash"
    assert re.search(r"the mesh: .*\(0, 1, 2(, 3)?\)\)\n  spec: P\('\w'\)$", shrunk["message"])
    (tmp_path / "r.py").write_text(shrunk["script"])
    assert run([sys.executable, tmp_path / "r.py"]).returncode == -6


@pytest.mark.slow
def test_the_same_under_pytest(tmp_path):
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        DATA / "loopholes.py",
        "-k",
        "not aborting",
    ]
    assert "7 failed, 2 passed" in run(command, cwd=ROOT, MARKER=tmp_path / "marker").stdout


def test_a_case_with_no_variants_is_reported(tmp_path):
    (tmp_path / "test_idle.py").write_text(
        "from shardcheck import Suite, case\n"
        "class Idle(Suite):\n"
        "    @case(where=lambda mesh: False)\n"
        "    def test_never(self, on): pass\n"
    )
    done = cli_here("run", "--no-suite", "--suite", tmp_path / "test_idle.py")
    assert done.returncode != 0 and "idle/never has no variants" in done.output


def test_a_shipped_case_that_reaches_no_check_fails(shardcheck_devices, tmp_path, monkeypatch):
    (tmp_path / "test_lazy.py").write_text(
        "from shardcheck import Suite, case\n"
        "class Lazy(Suite):\n"
        "    @case(modes=['jit'], meshes=['2'])\n"
        "    def test_nothing(self, on): on.run(abs, on.counting(2))\n"
    )
    (variant,) = collect(paths=[str(tmp_path / "test_lazy.py")], shipped=False).variants
    assert execution.execute(variant).status == "pass"  # A user's case may check with a bare assert.
    monkeypatch.setattr(execution, "CASES", variant.module)
    assert execution.execute(variant).message == "the case reached no check"
