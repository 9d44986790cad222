import json

import pytest
from helpers import DATA, assert_refused, cli_here, results_file

from shardcheck.faults.known import known_faults
from shardcheck.reports.changes import fault_with_reason

FAILED = {"status": "fail", "message": "device 1 holds [0.0], but should hold [1.0]"}


def refusing(text):
    return {"status": "pass", "refusals": [text]}


def test_diff_groups_every_kind_of_change_by_case(tmp_path):
    old = {
        "a/worse[2]": "pass",
        "a/worse[3]": "pass",
        "a/better[2]": FAILED,
        "a/gone[2]": "pass",
        "a/skipped[2]": "pass",
    }
    old |= {"a/type[2]": refusing("ValueError: no"), "a/words[2]": refusing("ValueError: is undefined")}
    old |= {"a/same[2]": refusing("ValueError: bad PartitionSpec('x',) here"), "a/bad[2]": FAILED}
    new = {"a/worse[2]": FAILED, "a/worse[3]": FAILED, "a/better[2]": "pass", "a/skipped[2]": "skip"}
    new |= {"a/type[2]": refusing("SpecError: no"), "a/words[2]": refusing("ValueError: is not found")}
    new |= {"a/same[2]": refusing("ValueError: bad P('x') here"), "a/bad[2]": FAILED}
    done = cli_here("diff", results_file(tmp_path / "a", "0.9.2", old), results_file(tmp_path / "b", "0.10.2", new))
    sections = {part.partition(":")[0]: part for part in done.stdout.split("\n\n")}
    assert done.returncode == 1 and "a/same" not in done.stdout
    assert "a/worse[2] and 1 more, a known fault" in sections["Regressions"]
    assert "a/better" in sections["Fixes"] and "a/bad" in sections["Failing on both"]
    assert "a/type" in sections["Changed error types"] and "a/words" in sections["Changed wording"]
    assert "a/gone" in sections["No longer running"] and "a/skipped" in sections["No longer running"]


def test_a_group_is_not_named_after_the_error_of_one_member(tmp_path):
    old = {"a/b[1]": {"status": "error", "site": "jax/x.py:1 in f"}, "a/b[2]": "pass", "a/kept[2]": "pass"}
    files = results_file(tmp_path / "a", "0.9.2", old), results_file(tmp_path / "b", "0.10.2", {"a/kept[2]": "pass"})
    printed = cli_here("diff", *files).stdout
    assert "a/b[1] and 1 more" in printed and "jax/x.py" not in printed


def test_a_fix_alone_is_exit_0_and_nothing_in_common_is_exit_3(tmp_path):
    old = results_file(tmp_path / "a", "0.9.2", {"a/b[2]": FAILED})
    assert cli_here("diff", old, results_file(tmp_path / "b", "0.10.2", {"a/b[2]": "pass"})).returncode == 0
    assert cli_here("diff", old, results_file(tmp_path / "c", "0.10.2", {"c/d[2]": "pass"})).returncode == 3


def test_the_first_release_names_a_fault_by_its_reason():
    assert all(fault_with_reason(fault.reason) == name for name, fault in known_faults().items())
    assert fault_with_reason("A grouped convolution gathers its batch dim.") == "needless-gather-conv"
    assert fault_with_reason("") == fault_with_reason("A reason of the user's own.") == ""


def test_format_1_still_opens_whole(tmp_path):
    done = cli_here(
        "report", DATA / "format1.results.json", "--json", tmp_path / "r.json", "--html", tmp_path / "r.html"
    )
    assert done.returncode == 0, done.output
    assert json.loads((tmp_path / "r.json").read_text()) == json.loads((DATA / "format1.results.json").read_text())


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[: len(text) // 2],
        lambda text: "",
        lambda text: "[1, 2]",
        lambda text: '{"format": 1}',
        lambda text: text.replace('"format": 1', '"format": 2'),
        lambda text: text.replace('"status": "pass"', '"status": "fine"'),
    ],
)
def test_a_bad_file_is_named(tmp_path, damage):
    good = DATA / "format1.results.json"
    (tmp_path / "bad.json").write_text(damage(good.read_text()))
    assert_refused(cli_here("diff", good, tmp_path / "bad.json"), 2, "bad.json")


@pytest.mark.parametrize(
    ("second", "words"),
    [
        (None, "shard 2/2 of jax 0.9.2 is missing"),
        ({"shard": {"index": 1, "count": 2, "selection": "s"}}, "both shard 1"),
        ({"shard": {"index": 2, "count": 3, "selection": "s"}}, "differ in shards"),
        ({"shard": {"index": 2, "count": 2, "selection": "t"}}, "differ in selection"),
        ({"shard": {"index": 2, "count": 2, "selection": "s"}, "complete": False}, "cut short"),
    ],
)
def test_parts_that_make_no_whole_are_refused(tmp_path, second, words):
    files = [
        results_file(tmp_path / "1", "0.9.2", {"a/b[2]": "pass"}, shard={"index": 1, "count": 2, "selection": "s"})
    ]
    files += [results_file(tmp_path / "2", "0.9.2", {"a/b[3]": "pass"}, **second)] if second else []
    assert_refused(cli_here("report", *files), 2, words)


def test_an_input_is_never_overwritten(tmp_path):
    path = results_file(tmp_path / "a.json", "0.9.2", {"a/b[2]": "pass"})
    assert_refused(cli_here("report", path, "--html", path), 2, "is an input")


def test_markdown_keeps_text_as_text(tmp_path):
    hostile = {"status": "error", "expected": False, "message": "<img src=x> | `a` [b](http://c) @d\n# e"}
    files = [results_file(tmp_path / v, v, {"a/b[2]": row}) for v, row in (("0.10.2", hostile), ("0.9.2", "pass"))]
    assert cli_here("report", *files, "--markdown", tmp_path / "r.md").returncode == 1
    text = (tmp_path / "r.md").read_text()
    assert "Regressions, 0.9.2 to 0.10.2" in text and "| a | 1/1 | 0/1, 1 unexpected |" in text
    assert not any(markup in text for markup in ("<img", "`", "](", "@d", "\n# e", "> |"))


def known(fault, status="fail"):
    kind = {"error_type": "WrongValue"} if status == "fail" else {}
    return {"status": status, "message": "m", "fault": fault, "reason": "Why.", **kind}


@pytest.fixture
def two_faults(tmp_path):
    after = {
        "a/b[2]": known("pad-abort", "crash"),
        "a/b[3]": known("max-pool-gradient"),
        "c/d[2]": known("pad-abort", "crash"),
    }
    return results_file(tmp_path / "a", "0.9.2", dict.fromkeys(after, "pass")), results_file(
        tmp_path / "b", "0.10.2", after
    )


def test_regressions_are_grouped_by_fault_with_wrong_values_first(two_faults):
    text = cli_here("diff", *two_faults).stdout
    assert (
        text.index("max-pool-gradient (1 × wrong-value)")
        < text.index("workaround: ")
        < text.index("pad-abort (2 × crash)")
    )


def test_accept_takes_faults_and_patterns_and_says_what_is_needless(two_faults):
    assert cli_here("diff", *two_faults, "--accept", "pad-abort").returncode == 1
    done = cli_here("diff", *two_faults, *(f"--accept={entry}" for entry in ("pad-abort", "a/*", "fft-layout")))
    assert done.returncode == 0 and "--accept fft-layout is no longer needed" in done.stdout


def test_settings_come_from_pyproject_and_an_unknown_key_is_named(two_faults, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pyproject.toml").write_text('[tool.shardcheck]\naccept = ["*"]\njobs = 1')
    assert cli_here("diff", *two_faults).returncode == 0
    assert cli_here("diff", *two_faults, "--accept", "pad-abort").returncode == 1
    (tmp_path / "pyproject.toml").write_text('[tool.shardcheck]\nacept = ["*"]')
    assert_refused(cli_here("diff", *two_faults), 2, "'acept': did you mean accept?")


def test_a_refusal_that_comes_is_a_change(tmp_path):
    files = [
        results_file(tmp_path / answer, release, {"a/b[2]": {"status": "pass", "answer": answer}})
        for release, answer in (("0.9.2", "works"), ("0.10.2", "refused"))
    ]
    done = cli_here("diff", *files)
    assert done.returncode == 1 and "Worked, and now refused" in done.stdout


def test_a_run_that_was_cut_short_is_no_pass(tmp_path):
    done = cli_here("report", results_file(tmp_path / "a", "0.9.2", {"a/b[2]": "pass"}, complete=False))
    assert done.returncode == 1 and "cut short" in done.stdout


def test_targets_are_kept_apart(tmp_path):
    cpu, tpu = (
        results_file(tmp_path / name, "0.12.1", {"a/b[2]": row}) for name, row in (("a", "pass"), ("b", FAILED))
    )
    tpu.write_text(tpu.read_text().replace('"devices"', '"target": "tpu:v5e", "devices"'))
    assert_refused(cli_here("diff", cpu, tpu), 2, "one target")
    done = cli_here("report", cpu, tpu)
    assert done.returncode == 0 and "0.12.1 (tpu:v5e): Programs were compiled and never run" in done.stdout
