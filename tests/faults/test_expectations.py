import re

import pytest

from shardcheck.errors import UsageError
from shardcheck.faults.excusing import Excuses
from shardcheck.faults.expectations import read_expectations
from shardcheck.faults.outcomes import Outcome
from shardcheck.faults.results import Environment, Result

ENTRY = (
    '[[expect]]\nid = "a/b[2x2-*]"\njax = ">=0.9,<0.11"\nstatus = "crash"\nmessage = "Check failed"\nreason = "Né"\n'
)


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "e.toml").write_bytes(text.encode(encoding))
    return read_expectations(tmp_path / "e.toml")


def on(release, **fields):
    return Environment(release, release, "3.12.1", 12, "shardy", **fields)


def is_expected(excuses, case_id, outcome, beyond_default=False):
    return excuses.judge(Result.of(case_id, outcome), beyond_default).expected


def test_an_expectation_is_narrow(tmp_path):
    entries = read(tmp_path, ENTRY)
    expected = lambda case_id, *outcome: is_expected(Excuses(on("0.10.2"), entries), case_id, Outcome(*outcome))
    assert expected("a/b[2x2-jit]", "crash", "SIGABRT: Check failed: x")
    assert not expected("a/b[2x3-jit]", "crash", "SIGABRT: Check failed: x")
    assert not expected("a/b[2x2-jit]", "error", "Check failed")
    assert not expected("a/b[2x2-jit]", "crash", "SIGSEGV")
    assert not expected("a/b[2x2-jit]", "pass")
    assert [entries[0].applies(on(release)) for release in ("0.8.3", "0.10.3.dev1", "0.11.0")] == [False, True, False]


def test_a_nightly_at_the_edge_of_a_range_may_go_either_way(tmp_path):
    judge = Excuses(on("0.11.0.dev20260101"), read(tmp_path, ENTRY))
    for outcome in (Outcome("pass"), Outcome("crash", "Check failed")):
        assert is_expected(judge, "a/b[2x2-jit]", outcome)


def test_may_also_counts_only_beyond_the_default_run(tmp_path):
    judge, crash = Excuses(on("0.10.2"), read(tmp_path, ENTRY + 'may_also = "a/*"')), Outcome("crash", "Check failed")
    assert [is_expected(judge, "a/c[5-jit]", crash, beyond) for beyond in (False, True)] == [False, True]


def test_library_and_target(tmp_path):
    (entry,) = read(tmp_path, ENTRY + 'library = "keras>=3.16"')
    assert [entry.applies(on("0.10", libraries={"keras": version})) for version in ("3.16.0", "3.15.1")] == [
        True,
        False,
    ]
    (entry,) = read(tmp_path, ENTRY + 'target = "tpu"')
    assert [entry.applies(on("0.10", target=target)) for target in ("tpu:v5e", "cpu")] == [True, False]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_saved_on_windows(tmp_path, encoding):
    assert read(tmp_path, ENTRY.replace("\n", "\r\n"), encoding) == read(tmp_path, ENTRY)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"crash"', "crash", "line 10"),
        ('"crash"', '"pass"', "line 7: Invalid enum value 'pass' - at `$.status`"),
        ("reason", "resaon", "line 7: Object contains unknown field `resaon`"),
        ('"Check failed"', '""', "line 7: message is missing"),
        (">=0.9,<0.11", "0.9 to 0.11", "line 7: jax"),
        ("[[expect]]", "[[expected]]", "line 7: start each entry with [[expect]]"),
    ],
)
def test_malformed_file_names_the_line(tmp_path, old, new, words):
    with pytest.raises(UsageError, match=re.escape(words)):
        read(tmp_path, ENTRY + ENTRY.replace(old, new))


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('status = "failed"', "crash, error, fail, timeout"),
        ('status = "fail"\npartitioner = "sdy"', "gspmd, shardy"),
        ('status = "fail"\ntarget = "gpu"', "cpu, or tpu: and one of v2"),
    ],
)
def test_a_wrong_choice_lists_the_right_ones(tmp_path, line, words):
    (tmp_path / "e.toml").write_text(f'[[expect]]\nid = "a/b"\nmessage = "m"\nreason = "r"\n{line}')
    with pytest.raises(UsageError, match=words):
        read_expectations(tmp_path / "e.toml")
