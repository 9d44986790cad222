"""How many programs of each kind are worth compiling, and how many of each partitioned form are worth running."""

from collections.abc import Hashable

from ..generators.programs.model import Program
from ..generators.programs.ops import OPS, Op

Form = tuple[Hashable, ...]  # What some programs have in common.
Worth = dict[Form, int]  # For each form, how many such programs are worth their time.

# Shards of these exchange their edges, and the partitioner computes that exchange separately for every size, stride
# and padding. About half of its known faults are in these ops.
_EDGE_OPS = frozenset(
    {"conv", "grouped_conv", "window_sum", "window_max", "window_min", "pad_negative", "pad_interior", "slice"}
)
_EDGE_PRIMITIVES = ("conv_", "pad", "slice", "reduce_window", "select_and")
# Other primitives only carry a neighbour's reshard.
_SHAPING_PRIMITIVES = (
    *_EDGE_PRIMITIVES,
    *("dot", "dynamic_", "reduce", "gather", "scatter", "sort", "top_k", "rev", "fft", "concatenate", "stack"),
    *("split", "reshape", "tile", "arg", "cum", "while", "cond"),
)
_COMMUNICATION = frozenset({"collective-permute", "all-to-all", "all-reduce", "all-gather"})


def _worth_compiling(op: Op, program: Program) -> int:
    if op.name in _EDGE_OPS and program.local:
        return 8
    if op.name in _EDGE_OPS and program.mode == "auto":
        return 150 if program.differentiates else 50
    # In these modes jax's own rule for the op does the work, and a rule that is missing fails at the first try.
    if program.mode == "manual":
        return int(op.has("body") or op.kind == "solver")
    return int(program.local and program.mode == "explicit")


def kinds_of(program: Program) -> Worth:
    """Returns the quota for each kind in a program. A kind is an op in one mode, with or without a derivative."""
    setting = program.mode, program.local, program.differentiates
    return {(name, *setting): _worth_compiling(OPS[name], program) for name in program.ops}


def forms_of(program: Program, parts: dict[str, frozenset[str]]) -> Worth:
    """Returns the quota for each form in a program.

    A form is a primitive together with the opcodes that the partitioner turned it into. In the body of a `shard_map`,
    it is an op together with its derivatives.
    """
    if program.mode == "manual":  # There the partitioner does nothing.
        derivative = tuple(kind for kind in program.kinds if kind in ("grad", "jvp"))
        shares = any(item.shared for item in program.inputs)
        return {(name, derivative, shares): 1 for name in program.ops if OPS[name].has("body")}
    forms: Worth = {}
    is_edge_gradient = "grad" in program.kinds and not _EDGE_OPS.isdisjoint(program.ops)
    for primitive, opcodes in parts.items():
        if is_edge_gradient and primitive.startswith(_EDGE_PRIMITIVES) and "dynamic-slice" in opcodes:
            forms[primitive, "grad", opcodes] = 1  # Most wrong values are here, so any difference counts.
        elif primitive.startswith(_SHAPING_PRIMITIVES) and opcodes & {*_COMMUNICATION, "dynamic-slice", "fft"}:
            forms[primitive, opcodes & _COMMUNICATION] = 3 if primitive.startswith(("dot", "dynamic_update")) else 1
    return forms
