import functools
import importlib.util

import pytest
from helpers import ROOT, cli_here

from shardcheck.cases import test_workarounds as workarounds
from shardcheck.isolation.worker import Worker
from shardcheck.meshes import parse_mesh
from shardcheck.programs.model import Input, Program, Step
from shardcheck.running.catalogue import Entry
from shardcheck.running.collect import collect
from shardcheck.running.surface import listed_names, sharding_names
from shardcheck.verdicts.expectations import matches
from shardcheck.verdicts.faults import known_faults
from shardcheck.verdicts.judging import Judge
from shardcheck.verdicts.outcomes import Outcome
from shardcheck.verdicts.results import Environment, Result, RunResults, case_of
from shardcheck.verdicts.sightings import Seen, shipped_sightings
from shardcheck.verdicts.triggers import triggered

WRONG = Outcome("fail", "device 0 holds [1.0], but should hold [38.0] (wrong values on devices [0])", "WrongValue")
ABORT = Outcome("crash", "SIGABRT: Check failed: sliced.has_value()")
RESHARD = "reshard/two_constraints[3x2p-jit-x,_-to-_,x+y]"


def on(release):
    return Environment(release, release, "3.12.1", 12, "shardy")


@functools.cache
def all_variants():
    return collect(full=True).variants


@pytest.fixture(scope="module")
def recorder():
    spec = importlib.util.spec_from_file_location("record", ROOT / "tools" / "record.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def test_a_failure_is_known_only_if_its_program_has_the_trigger():
    live = Judge(on("0.12.1")).live_faults
    sliced = lambda limit: Program(
        parse_mesh("2"),
        (Input((8,), ("x",)),),
        (Step("slice", (0,), {"starts": (1,), "limits": (limit,), "strides": (3,)}),),
    )
    einsum = Step("einsum", (0, 1), {"formula": "ij,jk->ik"})
    product = Program(parse_mesh("5"), (Input((5, 5), ("x",)), Input((5, 5))), (einsum,))
    with Worker() as worker:
        fault_of = lambda program, outcome: triggered(
            worker, program, outcome, live, [fault for fault in live if fault.has_symptom(outcome)]
        )
        assert fault_of(sliced(2), WRONG).name == "strided-slice-wrong-value"
        assert fault_of(sliced(8), WRONG) is None
        assert fault_of(product, WRONG) is None
        assert fault_of(sliced(2), Outcome("crash", "SIGSEGV: no last words")) is None


def test_the_shipped_faults_are_narrow_and_have_exact_ends():
    verdict = lambda release, case_id, outcome: Judge(on(release)).verdict(case_id, outcome).expected
    assert verdict("0.12.1", RESHARD, ABORT) and not verdict("0.12.1", RESHARD, Outcome("pass"))
    assert not verdict("0.12.1", RESHARD, WRONG) and not verdict("0.10.2", RESHARD, ABORT)
    assert not verdict("0.12.1", "reshard/two_constraints[2-jit-x,_-to-_,x]", ABORT)


def test_between_two_releases_either_neighbours_outcome_is_expected():
    first = Entry(known_faults()["reshard-slice-abort"]).releases().split()[0]
    judge = Judge(on(f"{first}.dev1"))
    case_id = Entry(known_faults()["reshard-slice-abort"]).variants(first)[0][0].id
    assert judge.verdict(case_id, ABORT).expected and judge.verdict(case_id, Outcome("pass")).expected


def test_the_recorder_files_a_failure_by_its_trigger_and_touches_only_what_ran(shardcheck_devices, recorder):
    variants = [variant for variant in all_variants() if variant.case == "ops/clamped_start" and not variant.full_only]
    read, inside = "ops/clamped_start[3p-jit-read-beyond-traced-3]", "ops/clamped_start[3p-jit-write-last-constant-1]"

    def run_with(release, *failing):
        rows = [
            Result(v.id, *(("fail", False, WRONG.message) if v.id in failing else ("pass", True, ""))) for v in variants
        ]
        return RunResults(environment=on(release), results=rows)

    ledger = recorder.Ledger(Seen(), variants)
    assert [result.id for result in ledger.add(run_with("0.9.0", read, inside))] == [inside]
    ledger = recorder.Ledger(ledger.seen(), variants)
    ledger.add(run_with("0.9.1", read))
    ledger.add(run_with("0.9.2"))
    assert [(s.fault, s.span, s.patterns) for s in ledger.seen().sightings] == [
        ("clamped-read-wrong", "0.9.0-0.9.1", (read,))
    ]


def test_every_recorded_pattern_matches_a_variant_and_every_fault_has_been_seen():
    ids = {}
    for variant in all_variants():
        ids.setdefault(variant.case, []).append(variant.id)
    sightings = shipped_sightings().sightings
    for pattern in {pattern for sighting in sightings for pattern in sighting.patterns}:
        assert any(matches(pattern, case_id) for case_id in ids[case_of(pattern)]), pattern
    assert {sighting.fault for sighting in sightings} == {
        name for name, f in known_faults().items() if not f.when_retried
    }


def test_every_live_wrong_value_has_a_workaround_that_a_case_proves():
    promises = " ".join(variant.promise() for variant in all_variants() if variant.family == "workarounds")
    for fault in Judge(on("0.12.1")).live_faults:
        if fault.kind == "wrong-value":
            assert fault.workaround and (fault.name in workarounds.FAULTY or fault.name in promises), fault.name


def test_faults_lists_pitfalls_apart_and_gives_one_in_full():
    faults, _, pitfalls = cli_here("faults").stdout.partition("Pitfalls")
    assert "max-pool-gradient" in faults and "optax-jitted-init" in pitfalls and "ppermute-axis-order" not in faults
    text = cli_here("faults", "clamped-update-dropped").stdout
    assert all(words in text for words in ("workaround: Clamp", "releases: 0.4.30 to", "49118", "update_clamped]"))


def test_every_public_name_about_sharding_has_a_case_or_a_reason():
    listed = listed_names()
    assert sorted([*listed["cases"], *listed["reasons"]]) == sharding_names()
    assert set(listed["cases"].values()) <= {variant.case for variant in all_variants()}


def test_every_case_has_a_promise():
    assert all(variant.promise() for variant in {variant.case: variant for variant in all_variants()}.values())
