"""Ops that move elements about without reading indices."""

import math
from collections.abc import Sequence

import numpy as np

from ..model import Index
from .draw import Draw, Params, alike_on_axis, one_axis, resized_on_axis, some_axes
from .op import MATRICES, Array, Ints, Op, require


def _new_shape(d: Draw) -> Params:
    left, shape = math.prod(d.shape), []
    for _ in range(d.integer(0, 2)):
        shape.append(d.pick([size for size in range(1, 25) if left % size == 0]))
        left //= shape[-1]
    return {"shape": d.shuffled([*shape, left])}


def _widths(d: Draw, least: int = 0, interior: int = 0) -> Params:
    edge = lambda: d.integer(least, 4) if d.chance(75) else 0
    widths = [(edge(), edge(), d.integer(0, interior)) if d.chance(70) else (0, 0, 0) for _ in d.shape]
    return {"widths": tuple(widths), "value": d.pick((0, 7))}


def pad(a: Array, widths: Sequence[Ints], value: float) -> Array:
    require(len(widths) == a.ndim)
    for axis, (low, high, interior) in enumerate(widths):
        size = low + high + (a.shape[axis] - 1) * (interior + 1) + 1
        require(size > 0 and interior >= 0)
        targets = low + np.arange(a.shape[axis]) * (interior + 1)
        inside = (targets >= 0) & (targets < size)
        out = np.full((*a.shape[:axis], size, *a.shape[axis + 1 :]), value, a.dtype)
        np.moveaxis(out, axis, 0)[targets[inside]] = np.moveaxis(a, axis, 0)[inside]
        a = out
    return a


_PAD = "lax.pad({a}, {dtype}({value}), {widths})"


# fmt: off
OPS = (
    Op("transpose", "jnp.transpose({a}, {order})", lambda d: {"order": d.shuffled(range(d.rank))}, ranks=MATRICES,
       kind=""),
    Op("reshape", "{a}.reshape({shape})", _new_shape, weight=6),
    Op("flatten", "{a}.ravel()", ranks=MATRICES, kind="reshape"),
    Op("broadcast", "jnp.repeat(jnp.expand_dims({a}, {axis}), {size}, {axis})",
       lambda d: {"axis": d.integer(0, d.rank), "size": d.size()}, ranks=(0, 1, 2, 3)),
    Op("flip", "jnp.flip({a}, {axes})", some_axes, weight=4),
    Op("tile", "jnp.tile({a}, {times})", lambda d: {"times": tuple(d.pick((1, 2, 1, 3)) for _ in d.shape)},
       kind="reshape"),
    Op("repeat", "jnp.repeat({a}, {times}, {axis})", lambda d: {"axis": d.axis(), "times": d.integer(2, 3)},
       kind="reshape"),
    Op("roll", "jnp.roll({a}, {shift}, {axis})", lambda d: {"axis": d.axis(), "shift": d.integer(-7, 7)}, weight=4),
    Op("dynamic_roll", "jnp.roll({a}, {shift}, {axis})",
       lambda d: {"axis": d.axis(), "shift": Index(d.integer(-7, 7), traced=True)}, weight=1),
    Op("tril", "jnp.tril({a}, {k})", lambda d: {"k": d.integer(-1, 2)}, ranks=MATRICES, weight=1),
    Op("diagonal", "jnp.diagonal({a}, {k})", lambda d: {"k": d.integer(-1, 1)}, ranks=MATRICES, weight=1,
       kind="gather"),
    Op("concatenate", "jnp.concatenate([{a}, {b}], {axis})", resized_on_axis, weight=5),
    Op("stack", "jnp.stack([{a}, {b}, {a}], {axis})", alike_on_axis, ranks=(1, 2, 3), kind="concatenate"),
    Op("split", "jnp.split({a}, [{at}], {axis})[{part}]",
       lambda d: {"axis": (axis := d.axis()), "at": d.integer(1, d.shape[axis]), "part": d.integer(0, 1)}),
    Op("unstack", "jnp.unstack({a}, axis={axis})[-1]", one_axis, lambda a, axis: np.take(a, -1, axis), weight=1,
       since="0.4.31"),
    Op("pad", _PAD, _widths, pad, weight=3),
    Op("pad_negative", _PAD, lambda d: _widths(d, least=-3), pad, weight=3, kind="pad"),
    Op("pad_interior", _PAD, lambda d: _widths(d, least=-2, interior=2), pad, weight=4, kind="pad"),
    Op("pad_mode", "jnp.pad({a}, {widths}, {mode})",
       lambda d: {"widths": tuple((d.integer(0, 2), d.integer(0, 2)) for _ in d.shape),
                  "mode": d.pick(("edge", "wrap", "reflect"))}, ranks=(1, 2),
       marks=lambda a, widths, mode: {f"{mode}-padded"}),
)
# fmt: on
