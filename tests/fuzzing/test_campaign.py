import itertools
import json
import shutil
import signal
import subprocess
import sys
from dataclasses import replace

import pytest
from helpers import COMMAND, DATA, assert_refused, cli, cli_here, heeding_signals, load, planting, run

from shardcheck.faults.excusing import Excuses
from shardcheck.faults.outcomes import Outcome, outcome_in
from shardcheck.faults.results import Environment
from shardcheck.fuzzing import trial
from shardcheck.fuzzing.campaign import worker_options
from shardcheck.fuzzing.explorer import Explorer, Generation
from shardcheck.fuzzing.subjects import ProgramFinding
from shardcheck.fuzzing.triage import Triage
from shardcheck.fuzzing.worth import kinds_of
from shardcheck.generators.programs.model import Input, Program, Step, Transform
from shardcheck.generators.programs.source import source_of
from shardcheck.generators.script import ScriptWriter
from shardcheck.meshes import parse_mesh
from shardcheck.workers.target import Target
from shardcheck.workers.worker import Worker

WRONG_ON_A_MESH = """
def constrain(x, s):
    return real(x, s) + jnp.ones((), x.dtype)
jax.lax.with_sharding_constraint = constrain
"""
WRONG_ON_ONE_DEVICE = """
jit = jax.jit
jax.jit = lambda f, **options: jit(f, **options) if options else jit(lambda *a: f(*a) + 1)
"""
NEGATED = Program(parse_mesh("2"), (Input((4,), ("x",)),), (Step("negate", (0,)),))


@pytest.fixture(scope="module")
def worker():
    with Worker(**worker_options(Target())) as worker:
        yield worker


def test_programs_depend_on_the_seed_alone_and_come_in_every_mode():
    programs = lambda seed: [Generation(seed).fresh(number) for number in range(60)]
    assert programs(1) == programs(1) != programs(2)
    assert {program.mode for program in programs(1)} >= {"auto", "manual", "explicit"}


def test_programs_worth_compiling_favour_edges_and_leave_out_no_mode():
    drawn = [Generation(1).fresh(number) for number in range(400)]
    taken = list(itertools.takewhile(drawn.__contains__, Generation(1).worth_compiling()))
    convolves = lambda program: "conv" in program.ops and program.mode == "auto"
    assert list(filter(convolves, taken)) == list(filter(convolves, drawn)) != []
    assert len(taken) < 0.6 * len(drawn)
    assert {program.mode for program in taken} == {program.mode for program in drawn}
    assert any(not any(kinds_of(program).values()) for program in taken)


def test_a_form_is_run_until_it_has_had_its_worth_and_then_at_a_steady_share():
    explorer, forms = Explorer(Generation(1)), {("pad",): 2}
    wanted = lambda: sum(explorer.wants(number, forms) for number in range(100, 1100))
    explorer.settle(0, NEGATED, forms)
    assert wanted() == 1000
    explorer.settle(1, NEGATED, forms)
    assert 10 < wanted() < 60


def test_one_abort_for_several_dtypes_is_one_cause():
    abort = lambda words: ProgramFinding(NEGATED, Outcome("crash", f"SIGABRT: gather.cc:235] {words}"))
    assert abort("Unsupported indices type: U8").has_cause_of(abort("Unsupported indices type: S16"))
    assert not abort("Unsupported indices type: U8").has_cause_of(abort("Unsupported operand type: U8"))


@pytest.mark.needs_fault("pad-abort")
def test_a_real_abort_is_shrunk_confirmed_and_counted_once(tmp_path, worker):
    pad = Step("pad_interior", (2,), {"widths": ((0, 1, 0), (-1, 1, 2)), "value": 7}, (None, "x"))
    steps = (Step("add", (0, 1), spec=("y", "x")), pad, Step("negate", (3,)))
    program = Program(parse_mesh("2x2p"), (Input((4, 6)), Input((4, 6))), steps, transforms=(Transform("remat"),))
    triage = Triage(Excuses(Environment.of(worker), excuse_known=False), tmp_path)
    outcome = outcome_in(worker, trial.try_sharded, program, answer=lambda question: False)
    finding, again = (triage.examine(worker, ProgramFinding(program, outcome, needs_code=False)) for _ in range(2))
    assert (finding.kind, finding.program.ops, finding.program.kinds) == ("crash", ["pad_interior"], [])
    assert (again, finding.hits) == (None, 2)
    assert run([sys.executable, finding.reproducer]).returncode == -signal.SIGABRT


def test_what_is_dismissed_is_kept_with_the_reason(tmp_path, worker):
    triage = Triage(Excuses(Environment.of(worker)), tmp_path)
    assert triage.examine(worker, ProgramFinding(NEGATED, Outcome("error", "Imagined: x"))) is None
    assert [dismissal.reason for dismissal in triage.dismissals] == ["does not fail alone at default flags"]
    assert len(list(tmp_path.glob("dismissed/*.finding.json"))) == 1


def test_an_error_without_a_message_is_not_a_clear_rejection(worker):
    psum = Step("body_psum", (0,), {"over": ("x",), "groups": ((0, 1), (2, 3))})
    program = Program(parse_mesh("4"), (Input((2,)),), (psum,), (), (Transform("manual"),))
    outcome = outcome_in(worker, trial.try_sharded, program)
    assert (outcome.status, outcome.error_type) == ("error", "NotImplementedError")


@pytest.mark.parametrize("over", [("x", "y"), ("y", "x")])
def test_a_refusal_may_come_as_late_as_lowering(tmp_path, worker, over):
    permute = Step("body_permute", (0,), {"over": over, "sources": (3, 2, 1, 0, 5, 4)})
    program = Program(parse_mesh("2x3"), (Input((1, 1)),), (permute,), (), (Transform("manual"),))
    outcome = outcome_in(worker, trial.try_sharded, program, answer=lambda question: True)
    assert outcome.answer == (trial.CHECKED if over == ("x", "y") else trial.REFUSED)
    (tmp_path / "script.py").write_text(ScriptWriter("A permutation.").write(source_of(program)))
    done = run([sys.executable, tmp_path / "script.py"])
    assert done.returncode == 0 and ("jax refuses it" in done.stdout) == (outcome.answer == trial.REFUSED)


def test_one_key_for_data_that_varies_is_refused_on_purpose(worker):
    program = Program(parse_mesh("2"), (Input((3,)),), (Step("random_permutation", (0,), {"axis": 0}),))
    program = replace(program, transforms=(Transform("manual"),))
    outcome = outcome_in(worker, trial.try_sharded, program, answer=lambda question: True)
    assert outcome.answer == trial.REFUSED and "less varying" in outcome.message


def test_a_rule_for_explicit_axes_may_refuse_while_lowering(tmp_path, worker):
    pool = {"window": (3, 1), "strides": (2, 1), "padding": ((1, 0), (0, 0))}
    pool |= {"base_dilation": (1, 1), "dilation": (1, 1)}
    inputs, steps = (Input((3, 1), ("x", None)),), (Step("window_max", (0,), pool),)
    program = Program(parse_mesh("3"), inputs, steps, None, (Transform("grad"),), explicit=("x",))
    outcome = outcome_in(worker, trial.try_sharded, program, answer=lambda question: True)
    assert outcome.answer == trial.REFUSED and "padding on sharded dims" in outcome.message
    (tmp_path / "script.py").write_text(ScriptWriter("A pool.").write(source_of(program)))
    done = run([sys.executable, tmp_path / "script.py"])
    assert done.returncode == 0 and "jax refuses it" in done.stdout


def test_code_is_generated_only_when_the_owner_wants_it(worker):
    program = replace(NEGATED, steps=(Step("sum", (0,), {"axes": (0,), "keep": False}),))
    for wanted, answer in ((False, trial.COMPILED), (True, trial.CHECKED)):
        assert outcome_in(worker, trial.try_sharded, program, answer=lambda _, wanted=wanted: wanted).answer == answer


@pytest.mark.slow
def test_a_campaign_does_not_depend_on_its_workers(tmp_path):
    def campaign(jobs):
        options = "--seed", 5, "--programs", 40, "--jobs", jobs, "--out", tmp_path / str(jobs)
        cli_here("fuzz", *options, "--json", tmp_path / "f.json")
        results = load(tmp_path / "f.json")
        causes = sorted(finding["fault"] or finding["kind"] for finding in results["findings"])
        return results["on_several_devices"], results["only_compiled"], results["exercised"], causes

    first = campaign(1)
    assert first == campaign(2) and min(first[:2]) > 0


@pytest.mark.slow
def test_a_planted_fault_is_new_and_is_replayed_once_fixed(tmp_path):
    options = ["fuzz", "--seed", "3", "--out", tmp_path / "out", "--json", tmp_path / "f.json", "--jobs", "1"]
    done = cli(*options, "--programs", "6", "--run-all", **planting(tmp_path, WRONG_ON_A_MESH))
    finding = load(tmp_path / "f.json")["findings"][0]
    assert (done.returncode, finding["kind"], finding["known"]) == (1, "wrong-value", False)
    done = cli_here(*options, "--programs", "1")
    assert done.returncode == 0 and f"no longer fails: {finding['reproducer']}" in done.stdout


def test_a_wrong_reference_is_no_finding(tmp_path, worker):
    gradient = ProgramFinding(
        replace(NEGATED, transforms=(Transform("grad"),)), Outcome("fail", error_type="WrongValue")
    )
    gradient.save(tmp_path, Environment.of(worker))
    options = ["--programs", "1", "--seed", "1", "--jobs", "1", "--out", tmp_path, "--json", tmp_path / "f.json"]
    done = cli("fuzz", *options, **planting(tmp_path, WRONG_ON_ONE_DEVICE))
    assert done.returncode == 0 and "gives two answers on one device" in load(tmp_path / "f.json")["dismissed"]


@pytest.mark.slow
def test_a_saved_finding_of_format_1_is_replayed_and_survives_ctrl_c(tmp_path):
    shutil.copy(DATA / "format1.finding.json", tmp_path)
    command = [*COMMAND, "fuzz", "--jobs", "1", "--seed", "5", "--out", tmp_path, "--json", tmp_path / "f.json"]
    with subprocess.Popen(
        heeding_signals(command), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        next(line for line in process.stderr if "programs" in line)
        process.send_signal(signal.SIGINT)
        process.communicate(timeout=90)
    first = load(tmp_path / "f.json")["findings"][0]
    assert (process.returncode, first["replayed"], first["known"], first["ops"]) == (130, True, True, ["slice"])


@pytest.mark.parametrize(
    "damage",
    [
        lambda program: program.clear(),
        lambda program: program.update(dtype="float32, exit())#"),
        lambda program: program["steps"][0].update(op="exit"),
        lambda program: program["steps"][0]["params"].update(starts="exit()"),
        lambda program: program["inputs"][0].update(shape=[10**9]),
        lambda program: program.update(mesh="x');exit('=2"),
    ],
)
def test_a_saved_finding_is_data(tmp_path, damage):
    finding = load(DATA / "format1.finding.json")
    damage(finding["program"])
    (tmp_path / "a.finding.json").write_text(json.dumps(finding))
    assert_refused(cli_here("fuzz", "--programs", "1", "--out", tmp_path), 2, "a.finding.json")
