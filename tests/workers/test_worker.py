import contextlib
import os
import signal

import jax
import psutil
import pytest
from helpers import cli, cli_here, load

from shardcheck.suite.collect import find_variant
from shardcheck.suite.execution import execute
from shardcheck.support.quotas import default_jobs
from shardcheck.workers.boot import use_every_device
from shardcheck.workers.target import Target
from shardcheck.workers.worker import Worker, WorkerDied

GROUPS_THAT_MEET = """
import pathlib, time
from shardcheck import Suite, case

class Meet(Suite):
    @case(modes=["eager"], meshes=["2"], each=["a", "b"])
    def test_waits_for_the_other(self, on, name):
        pathlib.Path(name).touch()
        while not (pathlib.Path("a").exists() and pathlib.Path("b").exists()):
            time.sleep(0.05)
        x = on.counting(2)
        self.assertValues(on.put(x, on.spec(rank=1)).sum(), x.sum())
"""
ONE_PROCESS_GOES_WRONG = """
import os, jax, numpy as np
from jax.sharding import PartitionSpec as P
from shardcheck import Suite, case

class Second(Suite):
    @case(modes=["jit"], meshes=["2"])
    def test_aborts(self, on):
        jax.process_index() and os.abort()
        on.run(lambda a: a.sum(), on.put(on.counting(2), P("x")))

    @case(modes=["jit"], meshes=["2"])
    def test_last_shard_is_wrong(self, on):
        self.assertSharded(on.put(on.counting(2), P("x")), np.ones(2, "float32"), P("x"))

    @case(modes=["jit"], meshes=["2"])
    def test_right(self, on):
        self.assertValues(on.run(lambda a: a.sum(), on.put(on.counting(2), P("x"))), np.float32(3))
"""


def internet_sockets():
    """Those of every process that this one has started."""
    return [connection for child in psutil.Process().children(True) for connection in child.net_connections("inet")]


def test_a_worker_that_outgrows_its_memory_is_replaced():
    with Worker(runaway_bytes=2**29, flags=()) as worker:
        with pytest.raises(WorkerDied, match="memory"):
            worker.call(exec, "import time; ballast = b'x' * 2**30; time.sleep(30)", {})
        assert worker.call(abs, -1) == 1


def test_the_number_of_workers_respects_a_containers_quota(tmp_path):
    (tmp_path / "cpu.max").write_text("max 100000")
    assert default_jobs(tmp_path) == min(len(os.sched_getaffinity(0)), psutil.virtual_memory().total // 2**30)
    for name, limit in (("cpu.max", "50000 100000"), ("memory.max", str(2**30))):
        (tmp_path / name).write_text(limit)
        assert default_jobs(tmp_path) == 1
        (tmp_path / name).unlink()


@pytest.mark.slow
def test_the_users_variables_change_no_verdict_and_kept_ones_are_named():
    hostile = {"JAX_DISABLE_JIT": 1, "JAX_ENABLE_X64": 1, "PYTHONWARNINGS": "error", "PYTHONOPTIMIZE": 2}
    keyword = "strided_slice[2-jit-1-1-3] or placement/weak_type[2-"
    done = cli("run", "-k", keyword, "--strict", "--jobs", "1", XLA_FLAGS="--xla_cpu_enable_fast_math=false", **hostile)
    assert done.returncode == 0 and "XLA_FLAGS=--xla_cpu_enable_fast_math=false was kept" in done.stdout, done.output


def test_what_goes_wrong_in_the_second_process_is_the_variants_result(tmp_path):
    (tmp_path / "test_second.py").write_text(ONE_PROCESS_GOES_WRONG)
    before = set(psutil.Process().children(True))
    options = "--no-suite", "--suite", tmp_path / "test_second.py", "--json", tmp_path / "r.json"
    cli_here("run", "--processes", "2", "--jobs", "1", *options)
    results = load(tmp_path / "r.json")
    assert [result["status"] for result in results["results"]] == ["crash", "fail", "pass"]
    assert results["environment"]["processes"] == 2 and set(psutil.Process().children(True)) <= before


def test_processes_are_joined_on_loopback_alone():
    with Worker(Target(processes=2, devices=4), flags=()) as worker:
        assert worker.call_each(jax.process_index) == [0, 1]
        worker.call(use_every_device)
        listening = [found.laddr.ip for found in internet_sockets() if found.status == psutil.CONN_LISTEN]
    assert len(listening) >= 3 and set(listening) <= {"127.0.0.1", "::ffff:127.0.0.1"}


def test_processes_whose_descriptors_differ_in_length_do_not_hang():
    variant = find_variant("gradients/grad_of_sin[1x4-eager]")
    with contextlib.ExitStack() as held:
        while held.enter_context(open(os.devnull)).fileno() < 95:
            pass
        with Worker(Target(processes=2), flags=()) as worker:
            first, second = (process._server.args[-1] for process in worker._processes)
            assert len(first) < len(second)
            assert [outcome.status for outcome in worker.call_each(execute, variant, timeout=30)] == ["pass", "pass"]


def test_several_groups_of_processes_run_at_once(tmp_path):
    (tmp_path / "test_meet.py").write_text(GROUPS_THAT_MEET)
    done = cli("run", "--processes", "2", "--jobs", "2", "--no-suite", "--suite", "test_meet.py", cwd=tmp_path)
    assert done.returncode == 0 and "2 of 2 variants" in done.stdout, done.output


def test_a_worker_outlives_its_server():
    with Worker() as worker:
        for _ in range(2):
            server = worker.call(os.getppid)
            os.kill(server, signal.SIGKILL)
            worker.restart()
            assert worker.call(os.getppid) != server
