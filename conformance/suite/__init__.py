"""Is jax right? Writing a case, and running cases."""

from shardcheck.meshes import CATALOGUE, MeshSpec, parse_mesh

from .asserts import Asserts as Checks
from .cases import BARE, EAGER, JIT, NAMED, StrictSuite, Suite, case, program_case, several_axes, several_devices
from .runners import run_for_test_runner, selection
from .variants import MODES, CaseOptions, Variant

__all__ = [
    "BARE",
    "CATALOGUE",
    "EAGER",
    "JIT",
    "MODES",
    "NAMED",
    "CaseOptions",
    "Checks",
    "MeshSpec",
    "StrictSuite",
    "Suite",
    "Variant",
    "case",
    "parse_mesh",
    "program_case",
    "run_for_test_runner",
    "selection",
    "several_axes",
    "several_devices",
]
