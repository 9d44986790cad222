"""The default meshes."""

from collections.abc import Iterable

from .spec import MeshSpec, parse_mesh

DEFAULT_DEVICES = 12


def devices_needed(meshes: Iterable[MeshSpec]) -> int:
    """Return how many fake devices a worker needs for these meshes."""
    return max([DEFAULT_DEVICES, *(max(mesh.ids) + 1 for mesh in meshes)])


# Axes of size 2 hide permutations, so most meshes have an axis of size 3.
CATALOGUE = tuple(parse_mesh(name) for name in ("2", "3p", "1x4", "4x2", "3x2p", "3x4", "2x3x2", "2x2x3p"))
