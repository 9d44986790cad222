"""Meshes as plain data, and a NumPy model of which shard each device must hold.

`CATALOGUE` is the tuple of meshes that the suite uses by default.
"""

from .catalogue import CATALOGUE
from .placement import placement
from .spec import MeshSpec, parse_mesh

__all__ = ["CATALOGUE", "MeshSpec", "parse_mesh", "placement"]
