import re
import runpy
import shlex
import sys

from helpers import ROOT, cli, run


def blocks(page, heading=""):
    return re.findall(r"```\w+\n(.*?)```", (ROOT / page).read_text().partition(heading or "\n")[2], re.DOTALL)


def assert_shows(excerpt, output):
    for line in excerpt:
        assert line.partition("...")[0] in output, output


def test_the_generated_tables_are_current():
    tool = runpy.run_path(str(ROOT / "tools" / "tables.py"))
    for page in tool["PAGES"]:
        text = (ROOT / page).read_text()
        assert "<!-- end -->" in text and tool["refreshed"](text) == text, "run tools/tables.py"


def test_the_readmes_case_fails_as_shown(tmp_path):
    code, session = blocks("README.md")[:2]
    command, _, *shown = session.splitlines()
    (tmp_path / "test_slices.py").write_text(code)
    assert_shows(shown, cli(*shlex.split(command)[2:], cwd=tmp_path).stdout)


def test_the_readmes_step_fails_as_shown(tmp_path):
    report = blocks("README.md", "## Is my own step right?")[1]
    done = run([sys.executable, ROOT / "examples" / "causal_conv.py"], cwd=tmp_path)
    assert_shows(report.splitlines(), done.stderr.replace(f"{ROOT}/", ""))


def test_the_properties_in_the_docs_pass(tmp_path):
    (tmp_path / "test_negation.py").write_text(blocks("docs/writing-cases.md", "## Properties")[0])
    (tmp_path / "test_put.py").write_text(blocks("docs/fuzzing.md", "## Strategies")[0])
    (tmp_path / "conftest.py").write_text(
        "from hypothesis import settings\nsettings.register_profile('few', max_examples=8, derandomize=True)"
    )
    done = run([sys.executable, "-m", "pytest", "-q", "--hypothesis-profile", "few"], cwd=tmp_path)
    assert done.returncode == 0 and "2 passed" in done.stdout, done.output
