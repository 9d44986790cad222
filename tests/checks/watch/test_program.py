"""A watched program runs as it would without us, and we leave nothing behind."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
from helpers import COMMAND, cli, heeding_signals, load, run
from watched import TWO_DEVICES, table, verdicts, watch, written


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return value


def has_ended(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


@contextlib.contextmanager
def started(folder, text, *options):
    """In a process group of its own, and with `folder/tmp` for its temporary files."""
    (folder / "tmp").mkdir()
    command = heeding_signals([*COMMAND, "watch", "--devices", "2", *options, written(folder, text)])
    variables = {**os.environ, "TMPDIR": str(folder / "tmp")}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=folder, env=variables, process_group=0, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def test_the_program_is_not_affected(tmp_path):
    text = """
    import copy, random, signal, threading
    from jax.experimental import io_callback
    log, lock, numbers = open("log", "a", buffering=1), threading.Lock(), (n for n in range(9))
    def write(text):
        with open("log", "a") as file: print(text, file=file)
    class Results:
        scale = 2
        def __del__(self): write("deleted")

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

    def region(block, results=Results()):
        write("in a region")
        return lax.psum(block.sum() * results.scale, "x")

    class Model:
        @functools.partial(jax.jit, static_argnums=np.int64(0))
        def method(self, x): return x + 1

    random.seed(0), np.random.seed(0)
    given, manual = rows(), shard_map(region, mesh, P("x"), P())
    print(step(step(step(given, scale=2), 2), 3), given.is_deleted(), inside(), inside(), Model().method(rows()))
    print(manual(rows()), jax.jit(manual)(rows()))
    del manual, region
    jax.clear_caches(), jax.effects_barrier()
    print(random.random(), np.random.rand(), sys.argv, __name__, __file__, sys.path, os.getenv("PYTHONPATH"))
    print([name for name in os.environ if "SHARDCHECK" in name], signal.getsignal(signal.SIGUSR1), type(step))
    print(step.__name__, step.__doc__, isinstance(step, jax.stages.Wrapped), step.trace(rows(), 2).out_info.shape)
    print(jax.jit(jnp.sin).lower(rows()).compile()(rows()), copy.deepcopy(jax.jit(abs))(-1))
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
    assert verdicts(done) == dict.fromkeys(["step", "inside", "method", "region"], "right")
    assert table(done)["step"][0] == 3


@pytest.mark.slow
def test_descriptors_a_full_disk_and_a_large_closure(tmp_path):
    text = """
    import resource
    print(open(sys.argv[1]).read().strip())
    class Trainer:
        data = np.ones(2**25, "float32")
        def total(self, block): return lax.psum(block.sum(), "x")
    def large(x): return x.sum()
    jax.jit(jnp.sin)(rows())
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(jax.jit(shard_map(Trainer().total, mesh, P("x"), P()))(rows()))
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 2**16)
    print(jax.jit(large)(jax.device_put(np.ones(2**20, "float32"), rows().sharding)))
    """
    command = [*COMMAND, "watch", "--devices", "2", "--max-mib", "10", written(tmp_path, text)]
    done = run(["bash", "-c", 'ulimit -f 2048; exec "$@" <(echo rate=1)', "-", *command], cwd=tmp_path)
    assert (done.returncode, done.stdout) == (3, "rate=1\n6.0\nTrue\n1.048576e+06\n"), done.output
    assert verdicts(done) == {"large": "not checked", "total": "right"} and "set TMPDIR" in done.stderr


@pytest.mark.parametrize(
    ("ending", "words"),
    [
        ("1 / 0", "exit status 1"),
        pytest.param("os.abort()", "SIGABRT", marks=pytest.mark.slow),
        pytest.param("os.kill(os.getpid(), 40)", "signal 40", marks=pytest.mark.slow),
    ],
)
def test_a_program_that_fails_keeps_what_was_found(tmp_path, ending, words):
    done = watch(tmp_path, f"step = jax.jit(lambda x: x + 1)\nstep(rows()), step(rows())\n{ending}")
    assert done.returncode == 1 and f"itself failed, with {words}" in done.stderr
    assert table(done) == {"<lambda>": (2, 1, "right")}


ENDLESS = """
import subprocess
step = jax.jit(lambda x: x + 1)
step(rows())
print(subprocess.Popen(["sleep", "500"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL).pid, flush=True)
try:
    while True: step(rows()), time.sleep(0.2)
finally:
    time.sleep(2.5)
    print("saved")
"""


@pytest.mark.slow
@pytest.mark.parametrize(("tidying", "status"), [("", 0), ("    sys.exit(7)", 1)])
def test_after_its_seconds_its_status_counts_and_its_children_are_gone(tmp_path, tidying, status):
    done = watch(tmp_path, ENDLESS + tidying, "--seconds", "10")
    assert done.returncode == status and done.stdout.endswith("saved\n") and "Traceback" not in done.stderr, done.output
    assert has_ended(int(done.stdout.split()[0]))


@pytest.mark.parametrize(
    ("send", "number"),
    [
        (os.killpg, signal.SIGINT),
        pytest.param(os.kill, signal.SIGINT, marks=pytest.mark.slow),
        pytest.param(os.kill, signal.SIGTERM, marks=pytest.mark.slow),
    ],
)
def test_a_signal_reaches_the_program_once_and_the_results_are_kept(tmp_path, send, number):
    text = "import signal\nsignal.signal(signal.SIGTERM, lambda *_: sys.exit())" + ENDLESS
    with started(tmp_path, text, "--json", "r.json") as process:
        child = int(process.stdout.readline())
        time.sleep(0.2)
        send(process.pid, number)
        printed, _ = process.communicate(timeout=120)
    assert (process.returncode, printed) == (130, "saved\n") and has_ended(child)
    assert [result["status"] for result in load(tmp_path / "r.json")["results"]] == ["pass", "pass"]
    assert not list((tmp_path / "tmp").iterdir())


def test_nothing_is_left_when_we_are_killed(tmp_path):
    with started(tmp_path, ENDLESS) as process:
        process.stdout.readline()
        assert list((tmp_path / "tmp").glob("*/*.trace"))
        family = [child.pid for child in psutil.Process(process.pid).children(recursive=True)]
        process.kill()
        wait_until(lambda: all(map(has_ended, family)) and not list((tmp_path / "tmp").iterdir()), seconds=20)


# Its partition rule is the one part of it that a worker runs, for the other data. There, that waits for a while.
WAITING_IN_THE_WORKER = """
from jax.experimental.custom_partitioning import custom_partitioning
own = os.getpid()
def partition(mesh, args, result):
    if os.getpid() != own and not os.path.exists("worker"):
        with open("pid", "w") as file: print(os.getpid(), file=file)
        os.rename("pid", "worker")
        time.sleep(15)
    return mesh, lambda x: x, args[0].sharding, (args[0].sharding,)
waiting = custom_partitioning(lambda x: x)
waiting.def_partition(partition, sharding_rule="i -> i")
def quick(x): return x + 1
def slow(x, zeros): return waiting(x) + zeros
jax.jit(quick)(rows()), jax.jit(slow)(rows(), np.zeros(4))
"""


@pytest.mark.slow
def test_a_worker_that_is_killed_from_outside_is_not_blamed(tmp_path):
    with started(tmp_path, WAITING_IN_THE_WORKER) as process:
        wait_until((tmp_path / "worker").exists)
        os.kill(int((tmp_path / "worker").read_text()), signal.SIGKILL)
        _, process.output = process.communicate(timeout=120)
    assert (process.returncode, verdicts(process)) == (0, {"quick": "right", "slow": "right"}), process.output


@pytest.mark.slow
def test_verdicts_come_as_they_are_made_and_outlast_an_interruption(tmp_path):
    with started(tmp_path, WAITING_IN_THE_WORKER, "--json", "r.json") as process:
        assert [process.stderr.readline() for _ in range(2)][1] == "  quick: right\n"
        wait_until((tmp_path / "worker").exists)
        process.terminate()
        process.output = process.stderr.read()
        assert process.wait() == 130 and verdicts(process) == {"slow": "not checked", "quick": "right"}, process.output
    assert not load(tmp_path / "r.json")["complete"] and has_ended(int((tmp_path / "worker").read_text()))
