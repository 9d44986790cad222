"""Which of a step's numbers are taken for sizes of its mesh."""

import functools
from types import SimpleNamespace

import pytest

from shardcheck.checks.steps.frozen_sizes import apply_guess, frozen_numbers, guesses_of
from shardcheck.checks.steps.variables import Reach
from shardcheck.meshes import MeshSpec

GIVEN, OTHER = MeshSpec.of("x=4"), MeshSpec.of("x=2")


def guesses(*roots):
    return guesses_of(frozen_numbers(Reach(roots, ()), GIVEN, {"x": {24}}), [OTHER])


def test_a_size_is_found_wherever_it_is_held():
    config, options, devices = SimpleNamespace(shards=4), {"ranks": 4}, 4

    def body(world, hint, replicas=4, *, mesh_size=4):
        return world, replicas, mesh_size, devices, config.shards, options["ranks"]

    step = functools.partial(body, 4, tuple[int, ...])
    apply_guess(guesses(step)[1], OTHER)
    assert step() == (2,) * 6


@pytest.mark.parametrize(
    ("source", "values"),
    [
        ("value = mesh.shape['x']", [2]),
        ("n = len(jax.devices())\nvalue = 24 // n", [12]),
        ("value = 1 / jax.device_count()", [0.5]),
        ("value = mesh.shape['x'] - 1", [1]),
        ("value = 4\nmesh = make_mesh((value,))", [2]),
        ("n = mesh.size\nvalue = [(i, (i + 1) % n) for i in range(n)]", [[(0, 1), (1, 0)]]),
        ("value = 6 * jax.device_count()", [24, 12]),
        ("value = 0.01 * jax.device_count()", [0.04]),
        ("value = 4", [4, 2]),
        ("value = 0.25", [0.25]),
        ("def elsewhere():\n    value = mesh.size\nvalue = 3", [3]),
    ],
)
def test_what_each_guess_makes_of_a_number(tmp_path, source, values):
    path = tmp_path / "program.py"
    path.write_text(f"{source}\ndef step(): return value\n")
    names = {
        "mesh": SimpleNamespace(shape={"x": 4}, size=4),
        "jax": SimpleNamespace(devices=lambda: "abcd", device_count=lambda: 4),
        "make_mesh": lambda shape: None,
    }
    exec(compile(path.read_text(), str(path), "exec"), names)
    own, seen = names["value"], []
    for guess in guesses(names["step"]):
        names["value"] = own
        apply_guess(guess, OTHER)
        seen.append(names["step"]())
    assert seen == values
