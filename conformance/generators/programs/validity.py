"""Decides which programs are valid, so that jax must run them correctly. Shrunk and saved programs are checked here."""

import math

from shardcheck.meshes.placement import spec_problem, used_axes

from .model import Program, Shape
from .ops import OPS, Op
from .reference import INVALID, MAX_ELEMENTS, result_shape, value_shapes

MAX_VALUES = 64
MAX_EXAMPLES = 2048


def suits(op: Op, frame: Program) -> bool:
    """Whether the op has an exact meaning in the frame's dtype and mode, and under its transforms."""
    kinds = frame.kinds
    unfit = {
        "floats": "float" not in frame.dtype,
        "sums": frame.dtype.endswith("float16"),
        "flat": frame.differentiates,
        "forward-only": "grad" in kinds,
        "reverse-only": "jvp" in kinds,
        "unbatched": bool({"vmap", "shard_map", "manual"} & set(kinds)),
        "gathers": frame.local,
        "host": "shard_map" in kinds,  # jax refuses callbacks where only some axes are manual.
        "blocks": "shard_map" in kinds or frame.mode != "auto",
        "body": "manual" not in kinds,
    }
    return not any(unfit.get(trait) for trait in op.traits.split())


def _is_small(program: Program) -> bool:
    sizes = [math.prod(item.shape) for item in program.inputs]
    return (
        0 < len(program.constraints) <= MAX_VALUES
        and 0 < math.prod(program.leading) <= MAX_EXAMPLES
        and 0 < min(sizes) <= max(sizes) <= MAX_ELEMENTS
    )


def _specs_fit(program: Program, shapes: list[Shape]) -> bool:
    mesh = program.mesh
    manual = set(mesh.names) if program.mode == "manual" else {transform.axis for transform in program.transforms}
    tolerated = (None,) if program.explicit else (None, "indivisible")
    for shape, spec in zip(shapes, program.constraints):
        if spec is not None and (spec_problem(mesh, shape, spec) not in tolerated or manual & set(used_axes(spec))):
            return False
    committed = [(program.full_shape(item), item.placed) for item in program.inputs]
    if program.out is not None or not program.explicit:
        committed.append((result_shape(program, shapes[-1]), program.result_spec))
    return not any(spec_problem(mesh, shape, spec) for shape, spec in committed)


def _mode_fits(program: Program) -> bool:
    kinds, constrained = program.kinds, any(spec is not None for spec in program.constraints)
    mapped = [kind for kind in kinds if kind in ("shard_map", "manual")]
    if len(mapped) > 1 or kinds.count("grad") + kinds.count("jvp") > 1 or (mapped and program.explicit):
        return False
    if not set(program.explicit) <= set(program.mesh.names) or (constrained and program.mode == "manual"):
        return False
    if "shard_map" in kinds and any(item.shared for item in program.inputs):
        return False
    if program.explicit and program.out is not None:
        return False
    if not program.explicit and program.out is None and (kinds or program.constraints[-1] is None):
        return False
    return not program.local or (not constrained and not mapped and _only_batch_is_sharded(program))


def _only_batch_is_sharded(program: Program) -> bool:
    batched = {item.placed for item in program.inputs if not item.shared}
    if program.kinds[-1:] != ["vmap"] or len(batched) != 1 or any(i.shared and i.placed for i in program.inputs):
        return False
    (spec,) = batched
    return len(spec) == 1 and bool(spec[0]) and program.out in (None, spec)


def is_valid(program: Program) -> bool:
    try:
        return (
            _is_small(program)
            and _mode_fits(program)
            and all(suits(OPS[name], program) for name in program.ops)
            and not any(OPS[name].has("inexact") for name in program.ops[:-1])
            and all(program.mesh.sizes[s.params["mesh_axis"]] == s.params["ways"] for s in _on_blocks(program))
            and all(transform.number < len(program.inputs) for transform in _derivatives(program))
            and (not program.differentiates or program.dtype in ("float32", "float64"))
            and (program.x64 or not program.dtype.endswith("64"))
            and _specs_fit(program, value_shapes(program))
        )
    except INVALID:
        return False


def _on_blocks(program: Program) -> list:
    return [step for step in program.steps if OPS[step.op].has("blocks")]


def _derivatives(program: Program) -> list:
    return [transform for transform in program.transforms if transform.kind in ("grad", "jvp")]
