import re
import signal
import subprocess
import sys
import textwrap

import pytest
from helpers import COMMAND, DATA, assert_refused, cli, cli_here, heeding_signals, load, run

OPENING = """\
import functools, os, sys, time
import jax, jax.numpy as jnp, numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
mesh = Mesh(np.array(jax.devices()[:2]), ("x",))
rows = lambda: jax.device_put(np.arange(4.0, dtype="float32"), NamedSharding(mesh, P("x")))
wrong_update = lambda x: lax.dynamic_update_slice(x, -jnp.ones(1), (x.size + x[1].astype(int),))
"""
TWO_DEVICES = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2"}


def written(folder, text, name="program.py"):
    (folder / name).write_text(OPENING + textwrap.dedent(text))
    return name


def watch(folder, text, *options):
    return cli("watch", "--devices", "2", *options, written(folder, text), cwd=folder)


def verdicts(done):
    rows = [re.split(r"  +", line, maxsplit=3) for line in done.stderr.partition("\nfunction ")[2].splitlines()[1:]]
    return {row[0]: (int(row[2]), row[3]) for row in rows if len(row) == 4}


@pytest.mark.needs_fault("padded-conv-gradient")
@pytest.mark.parametrize(
    "name",
    [
        "plain",
        pytest.param("in_flax", marks=[pytest.mark.slow, pytest.mark.needs_nnx]),
        pytest.param("in_equinox", marks=pytest.mark.slow),
        pytest.param("in_keras", marks=pytest.mark.slow),
    ],
)
def test_a_program_as_it_is_in_a_right_form_and_with_a_fault(tmp_path, name):
    script = DATA / "programs" / f"{name}.py"
    right = cli("watch", "--devices", "2", script, cwd=tmp_path)
    assert right.returncode == 0 and verdicts(right)["train_step"] == (3, "right"), right.output
    assert right.stdout == run([sys.executable, script], **TWO_DEVICES).stdout
    wrong = cli("watch", "--devices", "2", script, "--stride", "4", cwd=tmp_path)
    (line,) = [at for at, text in enumerate(script.read_text().splitlines(), 1) if text.endswith("# guilty")]
    assert wrong.returncode == 1 and verdicts(wrong)["train_step"] == (3, "WRONG"), wrong.output
    assert re.search(rf"goes wrong:\n  \S*{name}.py:{line}: (.|\n)*padded-conv-gradient(.|\n)*script: ", wrong.stderr)


def test_the_program_is_not_affected(tmp_path):
    text = """
    import copy, random, threading
    from jax.experimental import io_callback
    log, lock, numbers = open("log", "a", buffering=1), threading.Lock(), (n for n in range(9))
    def write(text):
        with open("log", "a") as file: print(text, file=file)

    @functools.partial(jax.jit, donate_argnums=0, static_argnames="scale")
    def step(x, scale):
        "Its own words."
        print("traced", lock is None, numbers is None, file=log), print("traced")
        jax.debug.print("{}", x.sum(), ordered=False)
        jax.debug.callback(lambda total: write(f"debug {total}"), x.sum())
        io_callback(lambda total: write(f"io {total}"), None, x.sum())
        return x * scale

    @jax.jit
    def inside():
        print("traced once")
        return lax.with_sharding_constraint(jnp.arange(4.0), NamedSharding(mesh, P("x")))

    class Model:
        @functools.partial(jax.jit, static_argnums=0)
        def method(self, x): return x + 1

    random.seed(0), np.random.seed(0)
    given = rows()
    print(step(step(step(given, scale=2), 2), 3), given.is_deleted(), inside(), Model().method(rows()))
    jax.effects_barrier()
    print(random.random(), np.random.rand(), sys.argv, __name__, __file__, sys.path[0], os.getenv("PYTHONPATH"))
    print(step.__name__, step.__doc__, isinstance(step, jax.stages.Wrapped), step.trace(rows(), 2).out_info.shape)
    print(jax.jit(jnp.sin).lower(rows()).compile()(rows()), copy.deepcopy(jax.jit(abs))(-1))
    try: jax.jit(lambda x: x @ np.ones(7))(rows())
    except TypeError: print("refused")
    try: inside(1)
    except TypeError as error: print(error)
    """
    name = written(tmp_path, text)
    plain = run([sys.executable, name, "--seconds", "x"], cwd=tmp_path, **TWO_DEVICES)
    log = sorted((tmp_path / "log").read_text().splitlines())
    (tmp_path / "log").unlink()
    done = cli("watch", "--devices", "2", name, "--seconds", "x", cwd=tmp_path)
    assert done.returncode == plain.returncode == 0, done.output
    assert sorted(done.stdout.splitlines()) == sorted(plain.stdout.splitlines())
    assert sorted((tmp_path / "log").read_text().splitlines()) == log
    assert verdicts(done) == {"step": (3, "right"), "inside": (1, "right"), "method": (1, "right")}


@pytest.mark.needs_fault("clamped-update-dropped")
def test_pmap_shard_map_later_calls_limits_and_results(tmp_path):
    text = """
    @jax.shard_map(mesh=mesh, in_specs=P("x"), out_specs=P(), check_vma=False)
    def forgets_psum(x): return x.sum()
    @functools.partial(jax.pmap, axis_name="i")
    def total(x): return lax.psum(x, "i")
    @jax.jit
    def only_later(x, start): return lax.dynamic_update_slice(x, -jnp.ones(1), (start,))
    @jax.jit
    def large(x, weights): return x + weights.sum()
    @jax.jit
    def reads(x): return x + jax.experimental.io_callback(lambda: np.float32(1), jax.ShapeDtypeStruct((), "float32"))
    forgets_psum(rows()), total(np.ones(2)), only_later(rows(), 1), only_later(rows(), 9), reads(rows())
    large(rows(), np.ones(2**19, "float32")), jax.jit(abs)(np.ones(2))
    """
    done = watch(tmp_path, text, "--max-mib", "1", "--json", "first.json", "--accept", "watch/*forgets_psum")
    assert done.returncode == 0, done.output
    assert verdicts(done) == {
        "forgets_psum": (1, "WRONG"),
        "total": (1, "right"),
        "only_later": (2, "right"),
        "reads": (1, "not checked: it takes a value from an io_callback, which must not run twice"),
        "large": (1, "not checked: it holds 2.0 MiB, and --max-mib allows 1.0 MiB"),
    }
    assert watch(tmp_path, text, "--first", "2", "--json", "second.json").returncode == 1
    changes = cli_here("diff", tmp_path / "first.json", tmp_path / "second.json")
    assert changes.returncode == 1 and "clamped-update-dropped" in changes.stdout.partition("Regressions")[2]
    assert cli_here("report", tmp_path / "second.json", "--html", tmp_path / "page.html").returncode == 1


def test_the_audit_and_other_meshes(tmp_path):
    text = """
    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=P("x"), out_specs=P())
    def sum_of_means(x): return lax.psum(x.mean(), "x")
    @jax.jit
    def replicates(x): return lax.with_sharding_constraint(x.sum() + jnp.ones(2**19), NamedSharding(mesh, P()))
    sum_of_means(rows()), replicates(rows())
    """
    done = watch(tmp_path, text, "--audit", "--meshes", "x=4")
    wrong = {name for name, (_, verdict) in verdicts(done).items() if verdict == "WRONG"}
    assert done.returncode == 1 and wrong == {"sum_of_means [meshes]", "replicates [audit]"}, done.output


@pytest.mark.parametrize(("ending", "words"), [("1 / 0", "exit status 1"), ("os.abort()", "SIGABRT")])
def test_a_program_that_fails_keeps_what_was_found(tmp_path, ending, words):
    done = watch(tmp_path, f"step = jax.jit(lambda x: x + 1)\nstep(rows()), step(rows())\n{ending}")
    assert done.returncode == 1 and f"itself failed, with {words}" in done.stderr
    assert verdicts(done) == {"<lambda>": (2, "right")}


def test_a_check_that_aborts_leaves_the_program_alone(tmp_path):
    text = "own = os.getpid()\nprint(jax.jit(lambda x: x if os.getpid() == own else os.abort())(rows()))"
    done = watch(tmp_path, text)
    assert (done.returncode, done.stdout) == (3, "[0. 1. 2. 3.]\n") and "SIGABRT" in verdicts(done)["<lambda>"][1]


def test_nothing_sharded_is_no_pass(tmp_path):
    assert_refused(cli("watch", "-m", "this", cwd=tmp_path), 3, "nothing was checked", "--devices 8")


ENDLESS = """
step = jax.jit(lambda x: x + 1)
try:
    while True: step(rows()), print("stepped", flush=True), time.sleep(0.2)
finally: print("saved")
"""


@pytest.mark.slow
def test_a_long_run_ends_cleanly_after_its_seconds(tmp_path):
    done = watch(tmp_path, ENDLESS, "--seconds", "12")
    assert done.returncode == 0 and done.stdout.endswith("saved\n") and "Traceback" not in done.stderr, done.output


def test_ctrl_c_keeps_the_results(tmp_path):
    command = heeding_signals([*COMMAND, "watch", "--devices", "2", "--json", "r.json", written(tmp_path, ENDLESS)])
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        process.communicate(timeout=120)
    assert process.returncode == 130
    assert [result["status"] for result in load(tmp_path / "r.json")["results"]] == ["pass", "pass"]


@pytest.mark.parametrize(
    ("words", "message"),
    [([], "name the program"), (["python", "a.py"], "no script python"), (["-m", "absent"], "no module absent")],
)
def test_bad_input(words, message):
    assert_refused(cli_here("watch", "--meshes", *words), 2, message)


TESTS = """
import unittest
from shardcheck import audit
step = jax.jit(wrong_update)
def test_right(): jax.jit(jnp.sin)(rows())
def test_weak(): assert step(rows()).shape == (4,)
class Old(unittest.TestCase):
    def test_weak_too(self): step(rows())
"""


@pytest.mark.parametrize("options", [[], pytest.param(["-n", "2"], marks=pytest.mark.slow)])
@pytest.mark.needs_fault("clamped-update-dropped")
def test_under_pytest_a_wrong_call_fails_the_test_that_made_it(tmp_path, options):
    command = [sys.executable, "-m", "pytest", written(tmp_path, TESTS, "test_it.py"), "--shardcheck-watch", *options]
    done = run(command, cwd=tmp_path, **TWO_DEVICES)
    assert "2 failed, 1 passed" in done.stdout and "clamped-update-dropped" in done.stdout, done.output
    assert re.search(r"<lambda> +test_it.py:7 +2 +WRONG", done.stdout)


@pytest.mark.needs_fault("clamped-update-dropped")
@pytest.mark.slow
def test_the_gate_can_watch_and_is_not_green_if_it_saw_nothing(tmp_path):
    name = written(tmp_path, TESTS, "test_it.py")
    options = "run", "--no-suite", "--pytest", f"{name}::test_weak"
    assert cli(*options, "--watch", "--json", "r.json", cwd=tmp_path, **TWO_DEVICES).returncode == 1
    assert load(tmp_path / "r.json")["results"][0]["fault"] == "clamped-update-dropped"
    (tmp_path / name).write_text("def test_weak(): pass")
    done = cli(*options, "--watch", cwd=tmp_path)
    assert done.returncode == 1 and "nothing was checked" in done.stdout, done.output
