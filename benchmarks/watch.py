"""What `watch` costs on a Flax transformer: the whole run with its checks, two runs, each later call, and memory.

python benchmarks/watch.py
"""

import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import language_model

STEPS = 20
ROUNDS = 3
DEVICES = {"XLA_FLAGS": "--xla_force_host_platform_device_count=4", "JAX_PLATFORMS": "cpu"}
TRAINING = f"""
import sys
sys.path.insert(0, {sys.path[0]!r})
import jax, numpy as np
from language_model import transformer_step
mesh = jax.sharding.Mesh(np.array(jax.devices()).reshape(-1, int(sys.argv[2])), ("data", "model"))
step, (params, state, tokens) = transformer_step(mesh, layers=2, dtype=sys.argv[1])
for _ in range({STEPS}):
    params, state, loss = jax.block_until_ready(step(params, state, tokens))
"""
# Workers are killed and not waited for, so their time is in no count of children. This parent adopts them all.
ADOPTING = """
import contextlib, ctypes, os, subprocess, sys
ctypes.CDLL(None).prctl(36, 1)
subprocess.run(sys.argv[1:], check=True, capture_output=True)
with contextlib.suppress(ChildProcessError):
    while True: os.wait()
"""


def cpu_seconds_of(*command: str) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, "-c", ADOPTING, sys.executable, *command], check=True, env=os.environ | DEVICES)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def whole_runs(folder: str) -> None:
    script = Path(folder, "train.py")
    script.write_text(TRAINING)
    for dtype in ("float32", "bfloat16"):
        program = str(script), dtype, "2"
        pairs = [
            (cpu_seconds_of(*program), cpu_seconds_of("-m", "shardcheck", "watch", *program)) for _ in range(ROUNDS)
        ]
        plain, watched = map(statistics.median, zip(*pairs))
        print(f"{STEPS} steps in {dtype}: {watched:.1f} CPU s watched, {plain:.1f} plain, {watched / plain:.2f}x")


def two_runs(folder: str) -> None:
    """With tensor parallelism, against a baseline without."""
    script = str(Path(folder, "train.py"))
    for dtype in ("float32", "bfloat16"):
        plain = cpu_seconds_of(script, dtype, "2") + cpu_seconds_of(script, dtype, "1")
        watched = cpu_seconds_of("-m", "shardcheck", "watch", "--against", f"{dtype} 1", script, dtype, "2")
        print(f"--against in {dtype}: {watched:.1f} CPU s, the two plain runs {plain:.1f}, {watched / plain:.2f}x")


def stepper() -> Callable[[], float]:
    """Each call makes a step, and returns its seconds."""
    mesh = jax.sharding.Mesh([jax.devices()[:2], jax.devices()[2:]], ("data", "model"))
    step, (params, state, tokens) = language_model.transformer_step(mesh, layers=2, dtype="float32")
    carried: list[Any] = [params, state]

    def make_a_step() -> float:
        started = time.perf_counter()
        carried[:] = jax.block_until_ready(step(*carried, tokens))[:2]
        return time.perf_counter() - started

    make_a_step()
    make_a_step()
    return make_a_step


def later_calls(folder: str) -> None:
    """A step that has run before the watching starts stays on jax's own fast path, and is never seen."""
    from shardcheck.checks.watch.interception import listen
    from shardcheck.checks.watch.orders import Orders
    from shardcheck.checks.watch.spool import Spool
    from shardcheck.checks.watch.watcher import Watcher

    unwatched, spool = stepper(), Spool(folder)
    listen(lambda: Watcher(Orders(folder, first=1, most_bytes=2**30)))
    watched = stepper()
    for steps in (100, 900):
        ours, bare = map(statistics.median, zip(*[(watched(), unwatched()) for _ in range(steps)]))
        spool.take()
        seen, memory = max(spool.calls().values()), psutil.Process().memory_info().rss / 2**20
        print(
            f"{seen} calls seen: {1e3 * ours:.2f} ms, unwatched {1e3 * bare:.2f}, {ours / bare:.3f}x; {memory:.0f} MiB"
        )


os.environ.update(DEVICES)
with tempfile.TemporaryDirectory() as scratch:
    whole_runs(scratch)
    two_runs(scratch)
    later_calls(scratch)
