import functools
import importlib.util
import re
import typing
from dataclasses import replace

import msgspec
import pytest
from helpers import ROOT, cli, cli_here, planting, results_file

from shardcheck.cases import test_workarounds as workarounds
from shardcheck.faults.excusing import Excuses
from shardcheck.faults.expectations import matches
from shardcheck.faults.known import known_faults
from shardcheck.faults.matching import fitting
from shardcheck.faults.occurrences import Seen, releases_of, shipped_occurrences
from shardcheck.faults.outcomes import Outcome, outcome_of_call
from shardcheck.faults.results import Environment, Result, RunResults, case_of
from shardcheck.faults.triggers import program_traits, triggered
from shardcheck.generators.programs.execute import check_program
from shardcheck.generators.programs.model import Input, Program, Step, Transform
from shardcheck.judging.errors import Fact
from shardcheck.meshes import parse_mesh
from shardcheck.suite.catalogue import count_causes, occurrences_on, settings_of, take_census, variants_showing
from shardcheck.suite.collect import collect
from shardcheck.suite.surface import listed_names, sharding_names
from shardcheck.workers.worker import Worker

PASS = Outcome("pass")
WRONG = Outcome("fail", "device 0 holds [1.0], but should hold [38.0]", error_type="WrongValue", facts=["values"])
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
    live = Excuses(on("0.12.1")).live_faults
    sliced = lambda limit: Program(
        parse_mesh("2"),
        (Input((8,), ("x",)),),
        (Step("slice", (0,), {"starts": (1,), "limits": (limit,), "strides": (3,)}),),
    )
    einsum = Step("einsum", (0, 1), {"formula": "ij,jk->ik"})
    product = Program(parse_mesh("5"), (Input((5, 5), ("x",)), Input((5, 5))), (einsum,))
    with Worker() as worker:
        fault_of = lambda program, outcome: triggered(worker, program, outcome, live, fitting(live, outcome))
        assert fault_of(sliced(2), WRONG).name == "strided-slice-wrong-value"
        assert fault_of(sliced(8), WRONG) is None
        assert fault_of(product, WRONG) is None
        assert fault_of(sliced(2), Outcome("crash", "SIGSEGV: no last words")) is None


def test_a_fault_of_the_partitioner_is_not_triggered_in_a_fully_manual_body(shardcheck_devices):
    step = Step("slice", (0,), {"starts": (1,), "limits": (2,), "strides": (3,)})
    auto = Program(parse_mesh("2"), (Input((8,)),), (step,))
    triggers = lambda program: bool(
        fitting([known_faults()["strided-slice-wrong-value"]], operations=program_traits(program))
    )
    assert triggers(auto) and not triggers(replace(auto, transforms=(Transform("manual"),)))


def conv_dim(size, window, stride=1, padding=(0, 0), base_dilation=1, dilation=1):
    return size, window, stride, padding, base_dilation, dilation


CONV_DIMS = {
    "one": conv_dim(4, 1),
    "one_strided": conv_dim(4, 1, stride=2),
    "one_padded": conv_dim(4, 1, padding=(1, 0)),
    "one_spread": conv_dim(4, 1, base_dilation=2),
    "one_dilated": conv_dim(4, 1, dilation=2),
    "whole": conv_dim(3, 3),
    "whole_strided": conv_dim(3, 3, stride=2),
    "whole_padded": conv_dim(3, 3, padding=(1, 0)),
    "whole_spread": conv_dim(3, 3, base_dilation=3),
    "paired": conv_dim(3, 3, stride=2, base_dilation=3),
    "part": conv_dim(4, 2),
}


@pytest.mark.parametrize("dims", [*CONV_DIMS, "one whole", "whole part"])
@pytest.mark.needs_fault("pointwise-conv-wrong-value")
def test_a_grouped_convolution_has_the_trigger_exactly_where_it_is_wrong(shardcheck_devices, dims):
    sizes, window, *settings = zip(*(CONV_DIMS[name] for name in dims.split()))
    params = dict(zip(("strides", "padding", "base_dilation", "dilation"), settings), groups=2)
    inputs = Input((1, 4, *sizes)), Input((4, 2, *window), placed=("x",))
    program = Program(parse_mesh("2"), inputs, (Step("grouped_conv", (0, 1), params),))
    has_trigger = bool(fitting([known_faults()["pointwise-conv-wrong-value"]], operations=program_traits(program)))
    assert outcome_of_call(check_program, program).status == ("fail" if has_trigger else "pass")


def test_the_shipped_faults_are_narrow_and_have_exact_ends():
    verdict = lambda release, case_id, outcome: Excuses(on(release)).judge(Result.of(case_id, outcome)).expected
    assert verdict("0.12.1", RESHARD, ABORT) and not verdict("0.12.1", RESHARD, PASS)
    assert not verdict("0.12.1", RESHARD, WRONG) and not verdict("0.10.2", RESHARD, ABORT)
    assert not verdict("0.12.1", "reshard/two_constraints[2-jit-x,_-to-_,x]", ABORT)


def test_a_failed_check_is_known_by_its_facts_and_not_by_our_words():
    is_known = lambda outcome: (
        Excuses(on("0.12.2")).judge(Result.of("ops/strided_slice[2-jit-1-1-3]", outcome)).expected
    )
    assert is_known(msgspec.structs.replace(WRONG, message="in other words"))
    assert not is_known(msgspec.structs.replace(WRONG, message="wrong values on devices [0]", facts=["dtype"]))


def test_every_symptom_of_a_failed_check_is_a_fact():
    signs = {sign for fault in known_faults().values() for status, sign in fault.symptoms if status == "fail"}
    others = signs - set(typing.get_args(Fact))
    assert others and all(re.fullmatch(r"raised-\w+Error|all-(gather|reduce|to-all)", sign) for sign in others)


def test_between_two_releases_either_neighbours_outcome_is_expected():
    first = releases_of(known_faults()["reshard-slice-abort"]).split()[0]
    excuses = Excuses(on(f"{first}.dev1"))
    case_id = variants_showing(known_faults()["reshard-slice-abort"], first)[0][0].id
    assert all(excuses.judge(Result.of(case_id, outcome)).expected for outcome in (ABORT, PASS))


def test_a_target_that_was_measured_on_one_release_does_not_spread_a_fault_to_the_others():
    fault = known_faults()["reshard-slice-abort"]
    assert "cpu, 2 processes" in settings_of(fault) and occurrences_on(fault, "0.12.1")
    assert not occurrences_on(fault, "0.10.2") and not occurrences_on(fault, "0.10.2.dev1")
    assert occurrences_on(known_faults()["gloo-reduce-scatter"], "0.10.2")


def test_the_recorder_files_a_failure_by_its_trigger_and_touches_only_what_ran(shardcheck_devices, recorder):
    variants = [variant for variant in all_variants() if variant.case == "ops/clamped_start" and not variant.full_only]
    read, inside = "ops/clamped_start[3p-jit-read-beyond-traced-3]", "ops/clamped_start[3p-jit-write-last-constant-1]"

    def run_with(release, *failing):
        rows = [Result.of(v.id, WRONG if v.id in failing else PASS) for v in variants]
        return RunResults(environment=on(release), results=rows)

    ledger = recorder.Ledger(Seen(), variants)
    assert [result.id for result in ledger.add(run_with("0.9.0", read, inside))] == [inside]
    ledger = recorder.Ledger(ledger.seen(), variants)
    ledger.add(run_with("0.9.1", read))
    ledger.add(run_with("0.9.2"))
    assert [(s.fault, s.span, s.patterns) for s in ledger.seen().occurrences] == [
        ("clamped-read-wrong", "0.9.0-0.9.1", (read,))
    ]


def test_a_default_run_does_not_record_that_a_case_under_full_has_been_mended(shardcheck_devices, recorder):
    variants = [v for v in all_variants() if v.family == "equinox" and not v.beyond_default]
    hung = [Result.of(v.id, Outcome("crash", "Termination timeout")) for v in variants if v.full_only]
    passed = [Result.of(v.id, PASS) for v in variants if not v.full_only]
    ledger = recorder.Ledger(Seen(), variants)
    ledger.add(RunResults(environment=on("0.9.0"), results=passed + hung))
    ledger.add(RunResults(environment=on("0.9.1"), results=passed))
    assert [(s.fault, s.span) for s in ledger.seen().occurrences] == [("equinox-error-if-hangs", "0.9.0-0.9.1")]

    ledger.add(RunResults(environment=on("0.9.1"), results=[Result.of(r.id, PASS) for r in hung]))
    ledger.add(RunResults(environment=on("0.9.1"), results=passed))
    assert [s.span for s in ledger.seen().occurrences] == ["0.9.0"]


def test_the_recorder_keeps_a_function_that_this_release_lacks(recorder):
    variants = [v for v in all_variants() if v.case == "library/in_body" and not v.beyond_default][:30]
    gone = "library/in_body[3p-jit-numpy_piecewise_of_old]"
    rows = [Result.of(v.id, PASS) for v in variants[2:]]
    rows.append(Result.of(gone, Outcome("error", "TypeError: switch branches must have equal output types")))
    ledger = recorder.Ledger(Seen(), variants)
    assert ledger.add(RunResults(environment=on("0.9.0"), results=rows)) == []
    ledger = recorder.Ledger(ledger.seen(), variants)
    ledger.add(RunResults(environment=on("0.9.1"), results=rows[:3]))
    assert [(s.fault, s.span, s.patterns) for s in ledger.seen().occurrences] == [
        ("piecewise-in-shard-map", "0.9.0", (gone,))
    ]
    assert ledger.seen().measured == {"cpu": {"library": "0.9.0"}}


@pytest.mark.parametrize(
    ("named", "filed"),
    [
        ("padded-window-wrong-value", "padded-window-wrong-value"),
        ("strided-conv-wrong-value", "strided-conv-wrong-value"),
        ("clamped-read-wrong", "strided-conv-wrong-value"),
    ],
)
def test_the_recorder_keeps_the_fault_that_the_run_named_if_it_fits(shardcheck_devices, recorder, named, filed):
    (variant,) = [v for v in all_variants() if v.id == "ops/conv_with_sharded_kernel[3x2p-jit-3-3]"]
    failure = Result.of(variant.id, WRONG)
    failure.fault = named
    assert recorder.fault_behind(variant, failure).name == filed


def test_a_workaround_that_fails_is_never_recorded(shardcheck_devices, recorder):
    case_id = "workarounds/replicated[2-jit-pointwise-conv-wrong-value]"
    ledger = recorder.Ledger(Seen(), [variant for variant in all_variants() if variant.id == case_id])
    failure = Result.of(case_id, WRONG)
    assert ledger.add(RunResults(environment=on("0.12.1"), results=[failure])) == [failure]


def test_a_flaky_fault_covers_the_releases_on_which_it_was_missed(recorder):
    case_id = "multiprocess/large_blocks[6x2-jit-psum_scatter]"
    ledger = recorder.Ledger(Seen(), [variant for variant in all_variants() if variant.id == case_id])
    for release, outcome in [("0.9.0", WRONG), ("0.9.1", PASS), ("0.9.2", WRONG), ("0.9.2", PASS), ("1", PASS)]:
        ledger.add(RunResults(environment=on(release), results=[Result.of(case_id, outcome)]))
    assert [(s.fault, s.span) for s in ledger.seen().occurrences] == [("gloo-reduce-scatter", "0.9.0-0.9.2")]


def test_every_recorded_pattern_matches_a_variant_and_every_fault_has_been_seen():
    ids = {}
    for variant in all_variants():
        ids.setdefault(variant.case, []).append(variant.id)
    occurrences = shipped_occurrences().occurrences
    for pattern in {pattern for occurrence in occurrences for pattern in occurrence.patterns}:
        siblings = ids[case_of(pattern)]
        is_of_another_release = pattern.startswith("library/") and "*" not in pattern
        assert is_of_another_release or any(matches(pattern, case_id) for case_id in siblings), pattern
    assert {occurrence.fault for occurrence in occurrences} - {"refused"} == {
        name for name, f in known_faults().items() if not f.when_retried
    }


def test_every_live_wrong_value_has_a_workaround_that_a_case_proves():
    promises = " ".join(variant.promise() for variant in all_variants() if variant.family == "workarounds")
    for fault in Excuses(on("0.12.1")).live_faults:
        if fault.kind == "wrong-value":
            assert fault.workaround and (fault.name in workarounds.FAULTY or fault.name in promises), fault.name


def test_the_count_of_jaxs_bugs_has_only_those_seen_on_the_release():
    census = take_census("0.12.2")
    group_of = {fault.name: group for group, faults in vars(census).items() for fault in faults}
    assert group_of["pad-wrong-value"] == "jax_bugs" and "max-pool-gradient" not in group_of
    assert group_of["nnx-import-error"] == group_of["keras-rnn-explicit"] == "library_bugs"
    assert group_of["explicit-vmap-reshape"] == group_of["psum-index-groups"] == "limits"
    assert group_of["tpu-explicit-svd"] == group_of["device-put-nan"] == "unconfirmed"
    sparse = [fault for fault in census.jax_bugs if fault.name.startswith("sparse-")]
    assert (len(sparse), count_causes(sparse)) == (2, 1)
    assert take_census("0.13.0") == census


def test_a_shared_cause_is_a_fault_that_has_its_own():
    causes = {fault.same_cause_as for fault in known_faults().values()} - {""}
    assert causes and not any(known_faults()[name].same_cause_as for name in causes)


def test_faults_lists_limits_apart_and_gives_one_in_full():
    bugs, _, limits = cli_here("faults", "--all").stdout.partition("Limits and pitfalls")
    assert "max-pool-gradient" in bugs and "optax-jitted-init" in limits and "optax-jitted-init" not in bugs
    assert "ppermute-axis-order" not in cli_here("faults").stdout
    text = cli_here("faults", "clamped-update-dropped").stdout
    assert all(words in text for words in ("workaround: Clamp", "releases: 0.4.30 to", "49118", "update_clamped]"))


def test_a_release_on_which_one_cpu_process_does_not_show_a_fault_says_what_does():
    releases = lambda name: releases_of(known_faults()[name])
    assert releases("needless-gather-linalg") == "0.4.30 to 0.5.2, 0.7.1; 0.12.1 (seen only through the TPU compiler)"
    assert releases("tpu-explicit-svd") == "0.12.1 (seen only through the TPU compiler)"
    assert releases("device-put-nan") == "0.12.1 (seen only over several processes)"
    assert "only" not in releases("reshard-slice-abort")


def test_every_public_name_about_sharding_has_a_case_or_a_reason():
    listed = listed_names()
    assert sorted([*listed["cases"], *listed["reasons"]]) == sharding_names()
    assert set(listed["cases"].values()) <= {variant.case for variant in all_variants()}


def test_every_case_has_a_promise():
    assert all(variant.promise() for variant in {variant.case: variant for variant in all_variants()}.values())


def test_a_refusal_that_comes_is_seen_against_the_record(tmp_path):
    refusing = "def refuse(*args, **options): raise ValueError('no longer')\njax.sharding.reshard = refuse\n"
    options = "run", "-k", "modes/explicit[3p-jit-stack-plain]", "--jobs", "1"
    unchanged = cli(*options)
    assert unchanged.returncode == 0 and "unlike on the recorded release" not in unchanged.stdout
    assert "Worked, and now refused, unlike on" in cli(*options, **planting(tmp_path, refusing)).stdout


def test_a_fault_that_was_split_off_answers_to_its_old_name(tmp_path):
    old = results_file(tmp_path / "old.json", "0.10.0", {"a/b[2]": "pass"})
    new = results_file(tmp_path / "new.json", "0.10.1", {"a/b[2]": {"status": "error", "fault": "scatter-invalid-hlo"}})
    assert cli_here("diff", old, new).returncode == 1
    assert cli_here("diff", old, new, "--accept", "gather-scatter-wrong").returncode == 0
