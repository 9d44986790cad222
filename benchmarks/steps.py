"""`assert_matches_unsharded` against two bare runs: a pass on a Flax transformer, and a diagnosis on a CNN.

python benchmarks/steps.py [--against COMMIT] [LAYERS...]

The passes of the other commit are measured at the same time, on another core.
"""

import argparse
import contextlib
import subprocess
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from measuring import cpu_seconds_of, variables_for

import shardcheck
from shardcheck.meshes import parse_mesh
from shardcheck.workers.backends import use_fake_devices

use_fake_devices(4)
sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import causal_conv  # noqa: E402
import language_model  # noqa: E402

mesh = parse_mesh("data=2,model=2").build()


def faulty_cnn(layers: int) -> tuple[Callable, tuple]:
    """The guilty op is among the last of the backward pass."""

    def loss(kernels: list[jax.Array], x: jax.Array) -> jax.Array:
        x = jax.lax.conv_general_dilated(x, kernels[0], (4,), [(3, 0)], dimension_numbers=causal_conv.DIMS)
        for kernel in kernels[1:]:
            x += jnp.tanh(x @ kernel[0])
        return (x**2).mean()

    rng = np.random.default_rng(0)
    kernels = jax.device_put(list(rng.normal(0, 0.1, (4 * layers, 4, 8, 8))), NamedSharding(mesh, P()))
    audio = jax.device_put(rng.normal(size=(2, 8, 8)), NamedSharding(mesh, P(None, "data")))
    return jax.jit(jax.grad(loss)), (kernels, audio)


def measure(name: str, step: Any, arguments: tuple) -> None:
    def ours() -> None:
        with TemporaryDirectory() as folder, contextlib.chdir(folder), warnings.catch_warnings(action="ignore"):
            try:
                match = shardcheck.assert_matches_unsharded(step, *arguments)
                print(f"{name}: {len(match.unclear)} of {match.leaves} results are unclear")
            except AssertionError as error:
                assert name.startswith("diagnosis") and "padded-conv-gradient" in str(error), error

    def bare() -> None:
        jax.block_until_ready(jax.jit(step.__wrapped__)(*jax.device_get(arguments)))
        jax.block_until_ready(step(*arguments))

    cost, bare_cost = cpu_seconds_of(ours), cpu_seconds_of(bare)
    print(f"{name}: {cost:.1f} CPU s, two bare runs {bare_cost:.1f}, {cost / bare_cost:.2f}x", flush=True)


parser = argparse.ArgumentParser()
parser.add_argument("layers", type=int, nargs="*", default=[1, 10])
parser.add_argument("--against", metavar="COMMIT")
parser.add_argument("--label", default="now", help=argparse.SUPPRESS)
options = parser.parse_args()
with contextlib.ExitStack() as stack:
    if options.against:
        command = [sys.executable, __file__, "--label", options.against, *map(str, options.layers)]
        stack.enter_context(subprocess.Popen(command, env=stack.enter_context(variables_for(options.against))))
    for layers in options.layers:
        for dtype in ("float32", "bfloat16"):
            step = language_model.transformer_step(mesh, layers, dtype)
            measure(f"pass, {layers} layers, {dtype}, {options.label}", *step)
    for layers in options.layers if options.label == "now" else ():
        measure(f"diagnosis, {4 * layers} layers", *faulty_cnn(layers))
