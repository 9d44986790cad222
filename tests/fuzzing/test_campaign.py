import shutil
import signal
import subprocess
import sys

import pytest
from helpers import COMMAND, DATA, assert_refused, cli, load, planting, run

from shardcheck.cases.test_findings import PROGRAMS
from shardcheck.fuzzing import trial
from shardcheck.fuzzing.campaign import WORKER_OPTIONS, nth_program
from shardcheck.fuzzing.findings import Finding
from shardcheck.fuzzing.known import invites_known_fault, recognise
from shardcheck.fuzzing.triage import Triage, same_cause
from shardcheck.isolation.worker import Worker, WorkerDied
from shardcheck.meshes import parse_mesh
from shardcheck.programs.execute import check_unsharded
from shardcheck.programs.generate import one_op_program
from shardcheck.programs.model import Input, Program, Step, Transform
from shardcheck.programs.ops import OPS
from shardcheck.verdicts.expectations import load_expectations, matches
from shardcheck.verdicts.outcomes import Outcome

KNOWN = [entry for entry in load_expectations() if entry.trigger and "<" not in entry.jax]
WRONG_FLIP = "flip = jnp.flip\nimport inspect\nsharded = lambda: 'sharded' in [f.function for f in inspect.stack(0)]\n"
WRONG_FLIP += "jnp.flip = lambda a, axes: flip(a, axes) + jnp.ones((), a.dtype) * sharded()\n"


@pytest.mark.parametrize("name", OPS)
def test_reference_agrees_with_jax_on_one_device(shardcheck_devices, name):
    program = one_op_program(OPS[name], parse_mesh("3x2"), even=False, grad=False)
    assert program.ops == [name]
    check_unsharded(program)


def test_programs_depend_on_the_seed_alone():
    programs = lambda seed: [nth_program(seed, number, []) for number in range(20)]
    assert programs(1) == programs(1) != programs(2)


def test_steering_avoids_known_faults():
    invited = lambda avoid: sum(invites_known_fault(KNOWN, nth_program(1, number, avoid)) for number in range(100))
    assert invited([]) > 5 and invited(KNOWN) == 0


def test_a_known_fault_is_recognised_narrowly():
    sliced = lambda limit: Program(
        parse_mesh("2"),
        (Input((8,), ("x",)),),
        (Step("slice", (0,), {"starts": (1,), "limits": (limit,), "strides": (3,)}),),
    )
    wrong = Outcome("fail", "device 0 holds [1.0], but should hold [38.0] from index [0] (wrong values on devices [0])")
    assert recognise(KNOWN, sliced(2), wrong)
    assert not recognise(KNOWN, sliced(8), wrong)
    assert not recognise(KNOWN, sliced(2), Outcome("crash", "SIGSEGV: no last words"))


def test_one_abort_for_several_dtypes_is_one_cause():
    abort = lambda words: Finding(nth_program(1, 0, []), Outcome("crash", f"SIGABRT: gather.cc:235] {words}"), None)
    assert same_cause(abort("Unsupported indices type: U8"), abort("Unsupported indices type: S16"))
    assert not same_cause(abort("Unsupported indices type: U8"), abort("Unsupported operand type: U8"))


def test_every_found_program_that_still_fails_is_recognised():
    for name, program in PROGRAMS.items():
        for entry in load_expectations():
            if "<" not in entry.jax and matches(entry.id, f"findings/program[{program.mesh.name}-jit-{name}]"):
                assert recognise(KNOWN, program, Outcome(entry.status, entry.message)), name


def test_a_real_abort_is_shrunk_confirmed_and_counted_once(tmp_path):
    pad = Step("pad_interior", (2,), {"widths": ((0, 1, 0), (-1, 1, 2)), "value": 7}, (None, "x"))
    steps = (Step("add", (0, 1), spec=("y", "x")), pad, Step("negate", (3,)))
    program = Program(parse_mesh("2x2p"), (Input((4, 6)), Input((4, 6))), steps, transforms=(Transform("remat"),))
    with Worker(**WORKER_OPTIONS) as worker:
        triage, outcome = Triage([], tmp_path, worker.environment()), worker.outcome(trial.try_sharded, program)
        finding, again = (triage.examine(worker, Finding(program, outcome, None)) for _ in range(2))
        assert triage.examine(worker, Finding(nth_program(1, 0, KNOWN), Outcome("error", "Imagined: x"), None)) is None
    assert (finding.kind, finding.program.ops, finding.program.kinds) == ("crash", ["pad_interior"], [])
    assert (again, finding.hits, dict(triage.dismissed)) == (None, 2, {"does not fail alone at default flags": 1})
    assert run([sys.executable, finding.reproducer]).returncode == -signal.SIGABRT


def test_a_planted_fault_is_new_and_is_replayed_once_mended(tmp_path):
    options = ["fuzz", "--seed", "3", "--out", tmp_path / "out", "--json", tmp_path / "f.json"]
    done = cli(*options, "--programs", "25", **planting(tmp_path, WRONG_FLIP))
    (finding,) = [finding for finding in load(tmp_path / "f.json")["findings"] if not finding["known"]]
    assert (done.returncode, finding["kind"], finding["ops"]) == (1, "wrong-value", ["flip"])
    assert load(tmp_path / "f.json")["programs"] == 25
    done = cli(*options, "--programs", "1")
    assert done.returncode == 0 and f"no longer fails: {finding['reproducer']}" in done.stdout


def test_a_saved_finding_of_format_1_is_replayed_and_survives_ctrl_c(tmp_path):
    shutil.copy(DATA / "format1.finding.json", tmp_path)
    command = [*COMMAND, "fuzz", "--jobs", "1", "--out", tmp_path, "--json", tmp_path / "f.json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if "programs" in line)
        process.send_signal(signal.SIGINT)
        process.communicate(timeout=90)
    first = load(tmp_path / "f.json")["findings"][0]
    assert (process.returncode, first["replayed"], first["known"], first["ops"]) == (130, True, True, ["slice"])


def test_a_damaged_finding_is_named(tmp_path):
    (tmp_path / "a.finding.json").write_text('{"format": 1, "program": {}}')
    assert_refused(cli("fuzz", "--out", tmp_path), 2, "a.finding.json")


def test_a_worker_that_outgrows_its_memory_is_replaced():
    with Worker(runaway_bytes=2**29, fast=False) as worker:
        with pytest.raises(WorkerDied, match="memory"):
            worker.call(exec, "import time; ballast = b'x' * 2**30; time.sleep(30)", {})
        assert worker.call(abs, -1) == 1
