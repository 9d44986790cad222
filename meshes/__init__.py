"""Meshes as plain data, and a NumPy model of what each device must hold."""

from .catalogue import CATALOGUE, parse_mesh
from .placement import placement
from .spec import MeshSpec

__all__ = ["CATALOGUE", "MeshSpec", "parse_mesh", "placement"]
