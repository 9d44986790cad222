import sys

import pytest
from helpers import run

from shardcheck.meshes import CATALOGUE, MeshSpec, parse_mesh, placement
from shardcheck.meshes.placement import all_specs, spec_of, unused_axes


def test_placement_by_hand():
    mesh = MeshSpec(("x", "y"), (2, 3), (5, 4, 3, 2, 1, 0))
    starts = {device: block[0][0] for device, block in placement(mesh, (6,), [("y", "x")]).items()}
    assert starts == {5: 0, 2: 1, 4: 2, 1: 3, 3: 4, 0: 5}
    assert placement(parse_mesh("4"), (5, 2), ["x"])[3] == ((5, 5), (0, 2))


def test_every_spec_is_listed_once_and_can_be_read_back_from_its_placement():
    mesh, specs = parse_mesh("2x3x2p"), all_specs("xyz", 2)
    assert len(set(specs)) == len(specs) == 49
    assert [spec_of(mesh, (12, 12), placement(mesh, (12, 12), spec)) for spec in specs] == specs
    assert unused_axes(mesh, placement(mesh, (12,), ["y"])) == ["x", "z"]


def test_catalogue_has_its_corners():
    assert len(CATALOGUE) >= 8
    assert {len(mesh.shape) for mesh in CATALOGUE} == {1, 2, 3}
    assert {size for mesh in CATALOGUE for size in mesh.shape} == {1, 2, 3, 4}
    assert {mesh.in_order for mesh in CATALOGUE} == {mesh.size == 12 for mesh in CATALOGUE} == {True, False}


@pytest.mark.parametrize("text", ["3x4", "3x2p", "data=2,model=3", "2x2@3,0,1,2", "y=2,x=2p", "256"])
def test_name_reads_back(text):
    assert parse_mesh(text).name == text


@pytest.mark.parametrize(
    "text", ["", "x", "x=", "x=0", "x=-2", "x=2,x=3", "x=2;y=3", "x=1.5", "x=257", "2@0,0", "x=2 3"]
)
def test_malformed_mesh(text):
    with pytest.raises(ValueError, match="mesh"):
        parse_mesh(text)


def test_devices_keep_the_users_flags_and_beat_their_count():
    code = (
        "import os, jax; from shardcheck.workers.backends import use_fake_devices; use_fake_devices(12);"
        "print(jax.device_count(), os.environ['XLA_FLAGS'])"
    )
    flags = "--xla_force_host_platform_device_count=2 --xla_cpu_enable_fast_math=false"
    done = run([sys.executable, "-c", code], XLA_FLAGS=flags, JAX_NUM_CPU_DEVICES=3, JAX_PLATFORMS="cuda")
    assert done.stdout.startswith("12 ") and "fast_math=false" in done.stdout, done.output


def test_too_few_devices_is_an_error():
    code = "import jax; jax.devices(); from shardcheck.workers.backends import use_fake_devices; use_fake_devices(12)"
    assert "should have 12 CPU devices" in run([sys.executable, "-c", code]).stderr
