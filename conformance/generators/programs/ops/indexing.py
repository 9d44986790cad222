"""Slices, gathers and scatters, as lax and as jax.numpy spell them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..model import Index, Shape
from .draw import Draw, Params, resized_on_axis
from .op import MATRICES, Array, Ints, Op, require
from .shapes import pad


def _cuts(d: Draw) -> Params:
    cuts = []
    for size in d.shape:
        start = d.integer(0, size - 1)
        cuts.append((start, d.integer(start + 1, size), d.pick((1, 1, 2, 3))) if d.chance(70) else (0, size, 1))
    return dict(zip(("starts", "limits", "strides"), zip(*cuts)))


def _block(d: Draw) -> tuple[Shape, Index]:
    sizes = tuple(d.integer(1, size) if d.chance(65) else size for size in d.shape)
    wild = d.chance(45)
    starts = tuple(d.integer(-2, size + 3) if wild else d.integer(0, size - part) for size, part in zip(d.shape, sizes))
    return sizes, d.index(starts, unsigned=min(starts) >= 0)


def _read_block(d: Draw) -> Params:
    return dict(zip(("sizes", "starts"), _block(d)))


def _write_block(d: Draw) -> Params:
    sizes, starts = _block(d)
    d.operands.append(sizes)
    return {"starts": starts}


def _positions(d: Draw, axis: int, count: int, beyond: int = 0) -> tuple[int, ...]:
    return tuple(d.integer(0, d.shape[axis] - 1 + beyond) for _ in range(count))


def _rows(d: Draw) -> Params:
    axis = d.axis()
    return {"axis": axis, "index": d.index(_positions(d, axis, d.size(), beyond=3), unsigned=True)}


def _points(d: Draw) -> Params:
    count = d.size()
    return {name: d.index(_positions(d, axis, count)) for axis, name in enumerate(("rows", "columns"))}


def _updates(d: Draw, unique: bool = False) -> Params:
    axis = d.axis()
    at = d.shuffled(range(d.shape[axis] + 2))[: d.size()] if unique else _positions(d, axis, d.size(), beyond=2)
    d.operands.append(d.resized(axis, len(at)))
    return {"axis": axis, "index": d.index(at, unsigned=True)}


def _slices(d: Draw) -> Params:
    """Arguments of `slice` for each dimension, with negative bounds and steps."""
    bound = lambda size: d.integer(-size, size) if d.chance(40) else None
    return {"cuts": tuple((bound(size), bound(size), d.pick((1, 1, 2, -1, -2, 3))) for size in d.shape)}


def _sliced_updates(d: Draw) -> Params:
    params = _slices(d)
    d.operands.append(tuple(max(1, len(range(size)[slice(*cut)])) for size, cut in zip(d.shape, params["cuts"])))
    return params


def _segments(d: Draw) -> Params:
    count = d.size()
    return {"count": count, "ids": d.index(tuple(d.integer(0, count) for _ in range(d.shape[0])))}


def _strided_slice(a: Array, starts: Ints, limits: Ints, strides: Ints) -> Array:
    require(all(0 <= s <= e <= n and k > 0 for s, e, k, n in zip(starts, limits, strides, a.shape, strict=True)))
    return a[tuple(map(slice, starts, limits, strides))]


def _clamped(shape: Ints, starts: Any, sizes: Ints) -> tuple[slice, ...]:
    block = []
    for whole, start, size in zip(shape, map(int, starts), sizes, strict=True):
        require(0 < size <= whole)
        start = min(max(start + whole if start < 0 else start, 0), whole - size)
        block.append(slice(start, start + size))
    return tuple(block)


def _dynamic_slice(a: Array, starts: Array, sizes: Ints) -> Array:
    return a[_clamped(a.shape, starts, sizes)]


def _dynamic_update_slice(a: Array, b: Array, starts: Array) -> Array:
    out = a.copy()
    out[_clamped(a.shape, starts, b.shape)] = b
    return out


def _clamping(a: Array, starts: Array, sizes: Ints) -> set[str]:
    asked = [int(start) + size * (start < 0) for start, size in zip(starts, a.shape)]
    return {"clamped"} if asked != [part.start for part in _clamped(a.shape, starts, sizes)] else set()


def _take_or_zero(a: Array, axis: int, index: Array) -> Array:
    padded = pad(a, [(0, int(dim == axis), 0) for dim in range(a.ndim)], 0)
    return np.take(padded, index, axis, mode="clip")


def _scatter(combine: Callable[[Array, Array], Array], unique: bool = False) -> Callable[..., Array]:
    def apply(a: Array, b: Array, axis: int, index: Array) -> Array:
        require(b.shape == (*a.shape[:axis], len(index), *a.shape[axis + 1 :]))
        require(not unique or len(set(index.tolist())) == len(index))
        out = np.moveaxis(a, axis, 0).copy()
        for position, update in zip(index, np.moveaxis(b, axis, 0)):
            if position < len(out):
                out[position] = combine(out[position], update)
        return np.moveaxis(out, 0, axis)

    return apply


def _update_slices(combine: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    def apply(a: Array, b: Array, cuts: Any) -> Array:
        out, where = a.copy(), tuple(slice(*cut) for cut in cuts)
        require(out[where].shape == b.shape)
        out[where] = combine(out[where], b)
        return out

    return apply


def _segment(combine: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    return lambda a, count, ids: _scatter(combine)(np.zeros((count, *a.shape[1:])), a, 0, ids)


_SLICES = "tuple(slice(*cut) for cut in {cuts})"
_AT = "{a}.at[{lead}{index}]."


# fmt: off
OPS = (
    Op("slice", "lax.slice({a}, {starts}, {limits}, {strides})", _cuts, _strided_slice, weight=6),
    Op("getitem", f"{{a}}[{_SLICES}]", _slices, lambda a, cuts: a[tuple(slice(*cut) for cut in cuts)], weight=4),
    Op("setitem", f"{{a}}.at[{_SLICES}].set({{b}})", _sliced_updates, _update_slices(lambda old, new: new), weight=3,
       kind="scatter"),
    Op("add_at_slices", f"{{a}}.at[{_SLICES}].add({{b}})", _sliced_updates, _update_slices(np.add), "sums",
       kind="scatter"),
    Op("dynamic_slice", "lax.dynamic_slice({a}, tuple({starts}), {sizes})", _read_block, _dynamic_slice, weight=5,
       marks=_clamping),
    Op("dynamic_update_slice", "lax.dynamic_update_slice({a}, {b}, tuple({starts}))", _write_block,
       _dynamic_update_slice, weight=6, marks=lambda a, b, starts: _clamping(a, starts, b.shape)),

    Op("take", "jnp.take({a}, {index}, {axis}, mode='clip')", _rows, weight=3, kind="gather"),
    Op("take_fill", "jnp.take({a}, {index}, {axis}, mode='fill', fill_value=0)", _rows, _take_or_zero, kind="gather"),
    Op("take_along_axis", "jnp.take_along_axis({a}, {b}.astype('int32') % {a}.shape[{axis}], {axis})",
       resized_on_axis, weight=3, kind="gather"),
    Op("gather_points", "{a}[{rows}, {columns}]", _points, ranks=MATRICES, kind="gather"),
    Op("one_hot", "jax.nn.one_hot({a}.astype('int32') % {size}, {size}, dtype={dtype}, axis={axis})",
       lambda d: {"size": d.size(), "axis": d.integer(0, d.rank)},
       lambda a, size, axis: np.moveaxis(np.eye(size)[a.astype(int) % size], -1, axis), "flat", (1, 2, 3), weight=1),

    Op("scatter_add", _AT + "add({b}, mode='drop')", _updates, _scatter(np.add), "sums", weight=3, kind="scatter"),
    Op("scatter_subtract", _AT + "subtract({b}, mode='drop')", _updates, _scatter(np.subtract), "sums", weight=1,
       kind="scatter", since="0.4.35"),
    Op("scatter_multiply", _AT + "multiply({b} % 3, mode='drop')", _updates, _scatter(lambda old, new: old * (new % 3)),
       "sums flat", kind="scatter"),
    Op("scatter_max", _AT + "max({b}, mode='drop')", _updates, _scatter(np.maximum), kind="scatter"),
    Op("scatter_min", _AT + "min({b}, mode='drop')", _updates, _scatter(np.minimum), weight=1, kind="scatter"),
    Op("scatter_set", _AT + "set({b}, mode='drop')", lambda d: _updates(d, unique=True),
       _scatter(lambda old, new: new, unique=True), weight=3, kind="scatter"),
    Op("segment_sum", "jax.ops.segment_sum({a}, {ids}, {count})", _segments, _segment(np.add), "sums", kind="scatter"),
    Op("segment_max", "jnp.maximum(jax.ops.segment_max({a}, {ids}, {count}), 0)", _segments, _segment(np.maximum),
       "flat", weight=1, kind="scatter"),
)
# fmt: on
