import os
import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest
from helpers import ROOT, run


def blocks(page, heading=""):
    return re.findall(r"```\w+\n(.*?)```", (ROOT / page).read_text().partition(heading or "\n")[2], re.DOTALL)


def replay(session, folder):
    """Runs the commands of a console block in one shell, and finds the lines shown in what they print."""
    lines = session.splitlines()
    commands = [line.removeprefix("$ ") for line in lines if line.startswith("$ ")]
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    done = run(["bash", "-c", "\n".join(["exec 2>&1", *commands])], cwd=folder, PATH=path)
    printed = iter(done.stdout.splitlines())
    for line in lines:
        if line and not line.startswith("$ "):
            start, cut, _ = line.partition("...")
            assert any(found.startswith(start) if cut else found == line for found in printed), (line, done.stdout)
    return done


def test_the_generated_tables_are_current(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools")
    tool = runpy.run_path(str(ROOT / "tools" / "tables.py"))
    for page in tool["PAGES"]:
        text = (ROOT / page).read_text()
        assert "<!-- end -->" in text and tool["refreshed"](text) == text, "run tools/tables.py"


@pytest.mark.needs_fault("padded-conv-gradient")
def test_the_readmes_fault_is_found_as_shown(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    assert replay(blocks("README.md", "## Check my code")[0], tmp_path).returncode == 1


def follow(page, folder):
    """Does what a page says: saves its files, applies its diffs and replays its sessions. Returns their kinds."""
    text, kinds, latest = (ROOT / "docs" / page).read_text(), [], None
    for prose, kind, block in re.findall(r"(.*?)```(\w+)\n(.*?)```", text, re.DOTALL):
        if named := re.search(r"Save this as\s+`([\w.]+)`", prose):
            latest = folder / named[1]
            latest.write_text(block)
        elif kind == "diff":
            old, new = (line[1:] for line in block.splitlines())
            latest.write_text(latest.read_text().replace(old, new))
        elif kind == "console":
            replay(block, folder)
        else:
            continue
        kinds.append(kind)
    return kinds


@pytest.mark.slow
def test_the_tutorial_goes_as_told(tmp_path):
    assert set(follow("tutorial.md", tmp_path)) == {"python", "console", "diff"}
    text = (ROOT / "docs" / "tutorial.md").read_text()
    _install, *checks = re.findall(r"- run: (.*)", text)
    assert checks and all(f"$ {command}\n" in text for command in checks)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [
        pytest.param("watch.md", marks=pytest.mark.needs_fault("padded-conv-gradient")),
        pytest.param("expectations.md", marks=pytest.mark.needs_fault("strided-slice-wrong-value")),
        *("steps.md", "meshes.md", "two-runs.md", "audit.md", "partitioners.md"),
    ],
)
def test_the_examples_of_a_page_give_what_it_shows(tmp_path, page):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    assert "console" in follow(page, tmp_path)


def test_every_variable_for_users_is_in_the_reference():
    source = "".join(path.read_text() for path in (ROOT / "conformance").rglob("*.py"))
    between_our_processes = {"SHARDCHECK_PYTEST_ORDERS", "SHARDCHECK_RERUN", "SHARDCHECK_WATCH"}
    names = lambda text: set(re.findall(r"SHARDCHECK_[A-Z_]+", text))
    assert names(source) - between_our_processes == names((ROOT / "docs" / "commands.md").read_text())


@pytest.mark.slow
def test_the_properties_in_the_docs_pass(tmp_path):
    (tmp_path / "test_negation.py").write_text(blocks("docs/writing-cases.md", "## Properties")[0])
    (tmp_path / "test_put.py").write_text(blocks("docs/fuzzing.md", "## Strategies")[0])
    (tmp_path / "conftest.py").write_text(
        "from hypothesis import settings\nsettings.register_profile('few', max_examples=8, derandomize=True)"
    )
    done = run([sys.executable, "-m", "pytest", "-q", "--hypothesis-profile", "few"], cwd=tmp_path)
    assert done.returncode == 0 and "2 passed" in done.stdout, done.output
