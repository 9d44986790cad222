"""Meshes as plain data, and a NumPy model of what each device must hold."""

from .catalogue import CATALOGUE
from .placement import placement
from .spec import MeshSpec, parse_mesh

__all__ = ["CATALOGUE", "MeshSpec", "parse_mesh", "placement"]
