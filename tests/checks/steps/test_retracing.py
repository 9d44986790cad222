"""The second trace sees what the first saw, and changes nothing. These run on the oldest and the newest jax."""

import contextvars
import gc
import os
import random
import subprocess
import threading
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from shardcheck import Inconclusive, assert_matches_unsharded
from shardcheck.compat.spellings import shard_map
from shardcheck.meshes import parse_mesh
from shardcheck.workers import forking


@pytest.fixture
def check(shardcheck_devices):
    mesh = parse_mesh("x=4").build()
    rows = jax.device_put(np.arange(8, dtype="float32"), NamedSharding(mesh, P("x")))
    return lambda body: assert_matches_unsharded(jax.jit(shard_map(body, mesh, P("x"), P())), rows)


def test_it_sees_the_state_of_the_process_and_leaves_it_as_it_is(check, tmp_path, monkeypatch):
    monkeypatch.setenv("FACTOR", "3")
    factor, draws, log = contextvars.ContextVar("factor"), np.random.default_rng(0), tmp_path / "log"
    factor.set(2.0)
    (tmp_path / "read").write_text("1\n2\n")
    traces, finalized = [], tmp_path / "finalized"

    def body(x):
        traces.append(1)
        with log.open("a") as file:
            file.write("traced\n")
        print("more", file=opened, flush=True)
        with jax.ensure_compile_time_eval():
            table = float(jnp.cos(jnp.zeros(3)).sum())
        scale = factor.get() * int(os.environ["FACTOR"]) * int(source.readline()) * table
        return lax.pmean(x.mean(), "x") * scale * draws.normal() * np.random.rand() * random.random()

    weakref.finalize(body, lambda: finalized.write_text(str(os.getpid())))
    with (tmp_path / "opened").open("w") as opened, (tmp_path / "read").open("rb", buffering=0) as source:
        assert "matches its run on one device" in check(body).text
        assert source.readline() == b"2\n"
    assert (traces, log.read_text(), (tmp_path / "opened").read_text()) == ([1], "traced\n", "more\n")
    assert draws.normal() == np.random.default_rng(0).normal(size=2)[1] and not finalized.exists() and gc.isenabled()


def test_a_mistake_is_found_beside_numpys_draws(check):
    with pytest.raises(AssertionError, match="4 times too large"):
        check(lambda x: lax.psum(x.mean(), "x") * np.random.rand())


def test_what_it_may_not_do_makes_it_inconclusive(check, tmp_path):
    def body(x):
        subprocess.run(["sh", "-c", "echo >> count"], cwd=tmp_path, check=True)
        return lax.psum(x.sum(), "x")

    with pytest.raises(Inconclusive, match="may change nothing"):
        check(body)
    assert (tmp_path / "count").read_text() == "\n"


@pytest.mark.slow
def test_a_wait_for_another_thread_ends(check, monkeypatch):
    monkeypatch.setattr(forking, "IDLE_SECONDS", 1)
    process = os.getpid()

    def body(x):
        if os.getpid() != process:
            threading.Event().wait()
        return lax.psum(x.sum(), "x")

    with pytest.raises(Inconclusive, match="waits for another thread"):
        check(body)


def test_other_meshes_of_the_process_stay_out_of_it(check):
    others = [parse_mesh(f"x={size}").build() for size in (1, 2, 3)]
    sizes = lambda: [other.shape["x"] for other in others]
    assert check(lambda x: lax.psum(x.sum(), "x") * sum(sizes())).leaves == 1


def test_a_written_out_size_follows_the_mesh_in_both_passes(shardcheck_devices):
    mesh = parse_mesh("x=4").build()
    loss = shard_map(lambda x: lax.psum(jnp.sin(x).mean(), "x") / 4, mesh, P("x"), P())
    with pytest.warns(RuntimeWarning, match="mesh size: the 4 at"):
        match = assert_matches_unsharded(jax.value_and_grad(loss), np.arange(8, dtype="float32"))
    assert (match.unclear, match.is_guessed, match.has_notes) == ([], True, True)
