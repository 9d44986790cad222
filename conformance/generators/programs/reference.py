"""Evaluates a program in NumPy. The data are small integers, so results compare exactly."""

import functools
import math
import string
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from shardcheck.meshes import MeshSpec
from shardcheck.meshes.placement import device_groups

from .model import LIFTS, Index, Input, Program, Shape, Step
from .ops import OPS
from .ops.op import Array, require

# The integers that each dtype holds exactly, limited to the range of float32.
EXACT_RANGE = {
    **dict.fromkeys(("float32", "int32", "float64", "int64"), (-(2**23), 2**23)),
    "bfloat16": (-256, 256),
    "float16": (-2048, 2048),
    "int8": (-128, 127),
    "uint8": (0, 255),
}
MAX_ELEMENTS = 20_000
OPERANDS = "abcdef"
INVALID = (ValueError, LookupError, TypeError, ArithmeticError, NameError, AttributeError, MemoryError)
# A value of the program: one array for each position in the transforms' leading dimensions.
Examples = list[Array]


def data(seed: int, shape: Shape) -> Array:
    return ((11 * seed + 37 * np.arange(math.prod(shape))) % 97 + 1).reshape(shape)


def input_examples(frame: Program, number: int, item: Input) -> Examples:
    values = data(frame.seed + number, frame.full_shape(item)).astype(np.float64)
    return list(np.broadcast_to(values, frame.leading + item.shape).reshape(math.prod(frame.leading), *item.shape))


@functools.cache
def _compiled(text: str) -> Any:
    names = {name: name for _, name, _, _ in string.Formatter().parse(text) if name}
    return compile(text.format(**names), "<op>", "eval")


def _plain(value: Any) -> Any:
    if not isinstance(value, Index):
        return value
    limits, at = np.iinfo(value.dtype), np.array(value.at, np.int64)
    require(limits.min <= at.min() and at.max() <= limits.max)
    return at


def plain_params(step: Step) -> dict[str, Any]:
    return {name: _plain(value) for name, value in step.params.items()}


def peers(mesh: MeshSpec, step: Step) -> list[list[int]]:
    """Returns each device's group for a step in a `shard_map` body. Devices are numbered in row-major order."""
    rows, groups = device_groups(mesh, step.params["over"]), step.params.get("groups")
    require(step.params["over"])
    if groups:
        require(sorted(np.array(groups).flat) == list(range(len(rows[0]))))
        rows = [[row[member] for member in group] for row in rows for group in groups]
    return [next(row for row in rows if device in row) for device in range(mesh.size)]


def _views_of_group(frame: Program, step: Step, firsts: Examples) -> list[dict[str, Any]]:
    """For each example, what the `plain` text of a body op may name."""
    dim, groups = [lift.kind for lift in frame.lifts].index("manual"), peers(frame.mesh, step)
    grid, views = np.stack(firsts).reshape(frame.leading + firsts[0].shape), []
    for position in np.ndindex(*frame.leading):
        group = groups[position[dim]]
        stack = np.stack([grid[(*position[:dim], peer, *position[dim + 1 :])] for peer in group])
        views.append({"stack": stack, "count": len(group), "rank": np.int64(group.index(position[dim]))})
    return views


def _apply(step: Step, operands: Sequence[Array], view: dict[str, Any]) -> Array:
    op, params = OPS[step.op], plain_params(step)
    require(op.fits is None or op.fits(**params, **view))
    if op.reference:
        return np.asarray(op.reference(*operands, **params))
    names = {**params, **view, **dict(zip(OPERANDS, operands)), "jnp": np, "np": np, "dtype": np.float64}
    return np.asarray(eval(_compiled(op.plain or op.source), names))


def apply_step(frame: Program, step: Step, operands: Sequence[Examples]) -> Examples:
    """Evaluates a step. Raises one of `INVALID` if it is malformed, or if its result would round in the dtype."""
    op, (low, high), results = OPS[step.op], EXACT_RANGE[frame.dtype], []
    first = operands[0][0]
    require(first.ndim in op.ranks and (op.shaped is None or op.shaped(first.shape) == first.shape))
    views = _views_of_group(frame, step, operands[0]) if op.has("body") else [{}] * len(operands[0])
    for view, *arrays in zip(views, *operands):
        require(not op.has("small") or all(array.min() >= 0 and array.max() <= 100 for array in arrays))
        result = _apply(step, arrays, view)
        require(0 < result.size <= MAX_ELEMENTS and result.ndim <= 4)
        if not op.has("inexact"):
            require(low <= result.min() and result.max() <= high)
            if op.has("sums") and any(array.min() < 0 for array in arrays):
                require(_apply(step, [np.abs(array) for array in arrays], view).max() <= high)  # No partial sum rounds.
            result = result.astype(np.float64)
        results.append(result)
    return results


def evaluate(program: Program) -> list[Examples]:
    """Every value of the program before its transforms."""
    values = [input_examples(program, number, item) for number, item in enumerate(program.inputs)]
    for step in program.steps:
        values.append(apply_step(program, step, [values[number] for number in step.args]))
    return values


def value_shapes(program: Program) -> list[Shape]:
    return [examples[0].shape for examples in evaluate(program)]


def result_shape(program: Program, last_shape: Shape) -> Shape:
    shape = last_shape
    inner_dims: Shape = ()
    for transform in program.transforms:
        if transform.kind in LIFTS:
            size = program.size_of(transform)
            shape, inner_dims = (size, *shape), (size, *inner_dims)
        elif transform.kind == "grad":
            item = program.inputs[transform.number]
            shape = item.shape if item.shared else inner_dims + item.shape
    return shape


def expected(program: Program) -> Array | None:
    """Returns the result in its own dtype, or None for derivatives and opaque ops, which NumPy cannot compute."""
    if program.differentiates or any(OPS[name].has("opaque") for name in program.ops):
        return None
    examples = evaluate(program)[-1]
    result = np.stack(examples).reshape(program.leading + examples[0].shape)
    complex_dtype = "complex128" if program.dtype == "float64" else "complex64"
    return result.astype(complex_dtype if np.iscomplexobj(result) else getattr(jnp, program.dtype))
