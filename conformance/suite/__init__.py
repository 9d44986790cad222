"""Writing a case, and running one."""

from shardcheck.meshes import CATALOGUE, MeshSpec, parse_mesh

from .cases import BARE, EAGER, JIT, NAMED, StrictSuite, Suite, case, program_case, several_axes, several_devices
from .variants import MODES, CaseOptions, Variant

__all__ = [
    "BARE",
    "CATALOGUE",
    "EAGER",
    "JIT",
    "MODES",
    "NAMED",
    "CaseOptions",
    "MeshSpec",
    "StrictSuite",
    "Suite",
    "Variant",
    "case",
    "parse_mesh",
    "program_case",
    "several_axes",
    "several_devices",
]
