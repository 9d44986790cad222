"""What the comparison with one device adds to a check, and what each further mesh costs against a bare run on it."""

import sys
from collections.abc import Callable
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


def check(make: Callable, allow: list[str]) -> float:
    step, arguments = make(parse_mesh("data=2,model=2").build(), real_steps.flax_layer)
    return cpu_seconds_of(lambda: shardcheck.assert_matches_unsharded(step, *arguments, allow=allow))


bare("data=2,model=1")  # The first compile of a process costs more.
for make in (real_steps.fsdp, real_steps.experts, real_steps.ring_attention, real_steps.pipeline):
    without, compared = (min(check(make, allow) for _ in range(3)) for allow in (["*=mesh"], []))
    print(f"{make.__name__}: {compared:.1f} CPU s, without the comparison {without:.1f}, {compared / without:.2f}x")
further = ours(["data=2,model=1", *FURTHER]) - ours(["data=2,model=1"])
plain = sum(map(bare, FURTHER))
print(f"{len(FURTHER)} further meshes: {further:.1f} CPU s, bare {plain:.1f}, {further / plain:.2f}x")
