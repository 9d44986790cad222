"""Helpers for writing conformance cases and for running them.

The tuples `JIT`, `EAGER`, `NAMED`, `BARE` and `MODES` are values for `case(modes=...)`. They select the modes under
`jax.jit`, outside it, with a `NamedSharding`, with a bare `PartitionSpec`, and all four.
"""

from shardcheck.meshes import CATALOGUE, MeshSpec, parse_mesh

from .cases import BARE, EAGER, JIT, NAMED, StrictSuite, Suite, case, program_case, several_axes, several_devices
from .on import On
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
    "MeshSpec",
    "On",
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
