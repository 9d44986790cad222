"""Is jax right? Writing a case, and running cases."""

from shardcheck.meshes import CATALOGUE, MeshSpec, parse_mesh

from .cases import BARE, EAGER, JIT, NAMED, StrictSuite, Suite, case, program_case, several_axes, several_devices
from .on import On
from .variants import MODES

__all__ = [
    "BARE",
    "CATALOGUE",
    "EAGER",
    "JIT",
    "MODES",
    "NAMED",
    "MeshSpec",
    "On",
    "StrictSuite",
    "Suite",
    "case",
    "parse_mesh",
    "program_case",
    "several_axes",
    "several_devices",
]
