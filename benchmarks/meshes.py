"""What each further mesh of `assert_same_on_meshes` costs, against a bare compile and run on that mesh."""

import sys
from pathlib import Path

import jax
from measuring import cpu_seconds_of

import shardcheck
from shardcheck.meshes import parse_mesh
from shardcheck.workers.backends import use_fake_devices

use_fake_devices(12)
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import real_steps  # noqa: E402

FURTHER = ["data=1,model=2", "data=1,model=4", "data=2,model=4", "data=4,model=1", "data=4,model=2"]


def step_on(mesh: str) -> tuple:
    return real_steps.pipeline(parse_mesh(mesh).build(), real_steps.flax_layer)


def ours(meshes: list[str]) -> float:
    step, arguments = step_on("data=2,model=2")
    return cpu_seconds_of(lambda: shardcheck.assert_same_on_meshes(step, *arguments, meshes=meshes))


def bare(mesh: str) -> float:
    step, arguments = step_on(mesh)
    return cpu_seconds_of(lambda: jax.block_until_ready(step(*arguments)))


bare("data=2,model=1")  # The first compile of a process costs more.
further = ours(["data=2,model=1", *FURTHER]) - ours(["data=2,model=1"])
plain = sum(map(bare, FURTHER))
print(f"{len(FURTHER)} further meshes: {further:.1f} CPU s, bare {plain:.1f}, {further / plain:.2f}x")
