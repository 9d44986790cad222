import re

import pytest
from helpers import ROOT

from shardcheck.errors import UsageError
from shardcheck.fuzzing.triggers import ANYWHERE, TRIGGERS
from shardcheck.running.collect import collect
from shardcheck.verdicts.expectations import judge, load_expectations, matches, read_expectations
from shardcheck.verdicts.outcomes import Outcome

ENTRY = (
    '[[expect]]\nid = "a/b[2x2-*]"\njax = ">=0.9,<0.11"\nstatus = "crash"\nmessage = "Check failed"\nreason = "Né"\n'
)


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "e.toml").write_bytes(text.encode(encoding))
    return read_expectations(tmp_path / "e.toml")


def test_an_expectation_is_narrow(tmp_path):
    entries = read(tmp_path, ENTRY)
    expected = lambda case_id, *outcome: judge(entries, case_id, Outcome(*outcome)).expected
    assert expected("a/b[2x2-jit]", "crash", "SIGABRT: Check failed: x")
    assert not expected("a/b[2x3-jit]", "crash", "SIGABRT: Check failed: x")
    assert not expected("a/b[2x2-jit]", "error", "Check failed")
    assert not expected("a/b[2x2-jit]", "crash", "SIGSEGV")
    assert judge(entries, "a/b[2x2-jit]", Outcome("pass")).fixed
    applies = [entries[0].applies({"jax": v, "partitioner": "shardy"}) for v in ("0.8.3", "0.10.3.dev1", "0.11.0")]
    assert applies == [False, True, False]


def test_may_also_counts_only_beyond_the_default_run(tmp_path):
    entries, crash = read(tmp_path, ENTRY + 'may_also = "a/*"'), Outcome("crash", "Check failed")
    assert [judge(entries, "a/c[5-jit]", crash, beyond).expected for beyond in (False, True)] == [False, True]


def test_library_version(tmp_path):
    (entry,) = read(tmp_path, ENTRY + 'library = "keras>=3.16"')
    on = lambda version: entry.applies({"jax": "0.10", "partitioner": "shardy", "libraries": {"keras": version}})
    assert on("3.16.0") and not on("3.15.1")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_saved_on_windows(tmp_path, encoding):
    assert read(tmp_path, ENTRY.replace("\n", "\r\n"), encoding) == read(tmp_path, ENTRY)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"crash"', "crash", "line 10"),
        ('"crash"', '"pass"', "line 7: status"),
        ("reason", "resaon", "line 7: unknown key 'resaon'"),
        ('"Check failed"', '""', "line 7: message is missing"),
        (">=0.9,<0.11", "0.9 to 0.11", "line 7: jax"),
        ("[[expect]]", "[[expected]]", "line 7: 'expected'"),
    ],
)
def test_malformed_file_names_the_line(tmp_path, old, new, words):
    with pytest.raises(UsageError, match=re.escape(words)):
        read(tmp_path, ENTRY + ENTRY.replace(old, new))


def test_every_shipped_pattern_matches_a_variant():
    by_case = {}
    for variant in collect(full=True):
        by_case.setdefault(variant.case, []).append(variant.id)
    for entry in load_expectations():
        assert entry.trigger in ("", ANYWHERE, *TRIGGERS)
        for pattern in entry.id:
            assert any(matches([pattern], case_id) for case_id in by_case[pattern.partition("[")[0]]), pattern


def first_column(page):
    return set(re.findall(r"^\| `([\w-]+)` \|", (ROOT / "docs" / page).read_text(), re.MULTILINE))


def test_docs_list_the_live_faults():
    assert first_column("known-faults.md") == {entry.fault for entry in load_expectations() if "<" not in entry.jax}


def test_docs_list_the_families_and_every_case_has_a_promise():
    variants = {variant.case: variant for variant in collect(full=True)}.values()
    assert first_column("families.md") == {variant.family for variant in variants}
    assert all(variant.promise() for variant in variants)
