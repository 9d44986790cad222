"""Meshes as users write them."""

from typing import Any

import jax

from shardcheck.meshes import MeshSpec, parse_mesh


def read_mesh(mesh: Any) -> MeshSpec:
    if isinstance(mesh, str):
        return parse_mesh(mesh)
    if isinstance(mesh, MeshSpec | jax.sharding.Mesh):
        return MeshSpec.of(mesh)
    sizes = mesh if isinstance(mesh, dict) else getattr(mesh, "shape", None)  # An abstract mesh has a shape.
    if not hasattr(sizes, "items"):
        raise TypeError(f"a mesh is written like 'x=2,y=3', and meshes= takes a list of them, got {mesh!r}")
    return parse_mesh(",".join(f"{name}={size}" for name, size in sizes.items()))  # type: ignore[union-attr]
