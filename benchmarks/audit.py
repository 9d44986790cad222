"""An audit against a bare compile, of a 7-billion-parameter transformer on 64 fake devices.

python benchmarks/audit.py [LAYERS...]
"""

import math
import resource
import sys
import time
from pathlib import Path
from typing import Any

import equinox as eqx
import jax

import shardcheck
from shardcheck.workers.backends import use_fake_devices

use_fake_devices(64)
sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import transformer  # noqa: E402

mesh = transformer.make_mesh(8, 8)


def bare_compile(arguments: Any) -> None:
    arrays, rest = eqx.partition(arguments, transformer.is_weight)
    step = transformer.make_step(mesh)
    jax.jit(lambda given: eqx.filter(step(*eqx.combine(given, rest)), eqx.is_array)).lower(arrays).compile()


def audit(arguments: Any) -> None:
    report = shardcheck.audit(transformer.make_step(mesh), *arguments)
    report.assert_clean()
    str(report)


for layers in map(int, sys.argv[1:] or ("34", "340")):
    config = transformer.Config(vocabulary=32000, width=4096, heads=32, layers=layers, batch=64, length=1024)
    arguments = transformer.abstract_arguments(mesh, config)
    size = sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(arguments[0]) if transformer.is_weight(leaf))
    seconds = []
    for work in (audit, bare_compile):  # The audit goes first, so it pays for any warming up.
        started = time.process_time()
        work(arguments)
        seconds.append(time.process_time() - started)
        if work is audit:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        jax.clear_caches()
    print(
        f"{layers} layers, {size / 1e9:.1f} billion parameters: audit {seconds[0]:.1f} CPU s, bare compile "
        f"{seconds[1]:.1f} CPU s, {seconds[0] / seconds[1]:.2f}x; peak {peak:.2f} GiB"
    )
