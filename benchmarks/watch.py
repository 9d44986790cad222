"""The time of a watched step's later calls against unwatched ones, and memory at ten times the steps.

shardcheck watch --devices 4 benchmarks/watch.py
"""

import statistics
import sys
import time
from pathlib import Path
from typing import Any

import jax
import psutil

from shardcheck.meshes import parse_mesh

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import language_model

watched, (params, state, tokens) = language_model.transformer_step(parse_mesh("data=2,model=2").build(), 1, "float32")
unwatched = watched.__reduce__()[1][0][0]


def seconds_of(step: Any) -> float:
    global params, state
    started = time.perf_counter()
    params, state, _ = jax.block_until_ready(step(params, state, tokens))
    return time.perf_counter() - started


for steps in (100, 900):
    pairs = [(seconds_of(watched), seconds_of(unwatched)) for _ in range(steps)]
    ours, bare = map(statistics.median, zip(*pairs))
    memory = psutil.Process().memory_info().rss / 2**20
    print(f"{steps} more steps: {1e3 * ours:.2f} ms, unwatched {1e3 * bare:.2f}, {ours / bare:.3f}x; {memory:.0f} MiB")
