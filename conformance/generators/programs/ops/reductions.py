"""Reductions, running reductions and sorts."""

from collections.abc import Callable

import numpy as np

from .draw import Draw, Params, alike_on_axis, one_axis, some_axes, two_alike
from .op import Array, Op, require


def _reduced(d: Draw) -> Params:
    return {**some_axes(d), "keep": d.chance(30)}


def _direction(d: Draw) -> Params:
    return {"axis": d.axis(), "reverse": d.chance(40)}


def _running(combine: np.ufunc) -> Callable[..., Array]:
    def apply(a: Array, axis: int, reverse: bool = False) -> Array:
        turn = lambda x: np.flip(x, axis) if reverse else x
        return turn(combine.accumulate(turn(a), axis))

    return apply


def _top_k(a: Array, k: int) -> Array:
    require(0 < k <= a.shape[-1])
    return np.flip(np.sort(a), -1)[..., :k]


def _sort_by(a: Array, b: Array, axis: int) -> Array:
    return np.take_along_axis(b, np.argsort(a, axis, kind="stable"), axis)


def _top_k_places(a: Array, k: int) -> Array:
    require(0 < k <= a.shape[-1])
    return np.argsort(-(a % 5), kind="stable")[..., :k]


def _some_of_last(d: Draw) -> Params:
    return {"k": d.integer(1, d.shape[-1])}


# fmt: off
OPS = (
    Op("sum", "jnp.sum({a}, {axes}, keepdims={keep})", _reduced, traits="sums casts", kind="reduce"),
    Op("max", "jnp.max({a}, {axes}, keepdims={keep})", _reduced, weight=1, kind="reduce"),
    Op("min", "jnp.min({a}, {axes}, keepdims={keep})", _reduced, weight=1, kind="reduce"),
    Op("all", "jnp.all({a} > 9, {axes}, keepdims={keep})", _reduced, traits="casts flat", weight=1, kind="reduce"),
    Op("any", "jnp.any({a} > 90, {axes}, keepdims={keep})", _reduced, traits="retypes flat", weight=1, kind="reduce"),
    Op("prod", "jnp.prod({a} % 2 * 2 - 1, {axes})", some_axes, traits="floats", weight=1),
    Op("xor", "lax.reduce({a}.astype('int32'), np.int32(0), lax.bitwise_xor, {axes})", some_axes,
       lambda a, axes: np.bitwise_xor.reduce(a.astype(int), axes), "retypes flat", weight=1),
    Op("reduce_pair",
       "lax.reduce(({a}, {b}), ({dtype}(0),) * 2, lambda p, q: (p[0] + q[0], lax.max(p[1], q[1])), ({axis},))[{part}]",
       lambda d: {**alike_on_axis(d), "part": d.integer(0, 1)},
       lambda a, b, axis, part: (a.sum(axis), b.max(axis, initial=0))[part], "sums flat"),
    Op("argmax", "jnp.argmax({a}, {axis})", one_axis, traits="casts flat"),
    Op("argmin", "jnp.argmin({a} % 3, {axis})", one_axis, traits="casts flat", weight=1, kind="argmax"),

    Op("cumsum", "lax.cumsum({a}, {axis}, {reverse})", _direction, _running(np.add), "sums", kind="window"),
    Op("cummax", "lax.cummax({a}, {axis}, {reverse})", _direction, _running(np.maximum), "flat", kind="window"),
    Op("cummin", "lax.cummin({a}, {axis}, {reverse})", _direction, _running(np.minimum), "flat", weight=1,
       kind="window"),
    Op("cumprod", "lax.cumprod({a} % 2 * 2 - 1, {axis}, {reverse})", _direction,
       lambda a, **params: _running(np.multiply)(a % 2 * 2 - 1, **params), "floats", weight=1, kind="window"),
    Op("cumlogsumexp", "100 * lax.cumlogsumexp({a} / 50, {axis}, {reverse})", _direction,
       lambda a, **params: 100 * _running(np.logaddexp)(a / 50, **params), "floats sums inexact small", weight=1,
       kind="window"),
    Op("associative_scan", "lax.associative_scan(jnp.add, {a}, {reverse}, {axis})", _direction, _running(np.add),
       "sums", weight=1),

    Op("sort", "jnp.sort({a}, {axis})", one_axis, weight=3),
    Op("argsort", "jnp.argsort({a} % 5, {axis})", one_axis, lambda a, axis: np.argsort(a % 5, axis, kind="stable"),
       "casts flat", kind="sort"),
    Op("sort_by", "lax.sort_key_val({a}, {b}, {axis})[1]", alike_on_axis, _sort_by, "flat", kind="sort"),
    Op("sort_by_two", "lax.sort(({a} % 3, {b} % 3, {c}), {axis}, num_keys=2)[2]",
       lambda d: {**two_alike(d), **one_axis(d)}, lambda a, b, c, axis: _sort_by(a % 3 * 3 + b % 3, c, axis), "flat",
       weight=1, kind="sort"),
    Op("top_k", "lax.top_k({a}, {k})[0]", _some_of_last, _top_k),
    Op("top_k_places", "lax.top_k({a} % 5, {k})[1]", _some_of_last, _top_k_places, "retypes flat", kind="top_k"),
    Op("approx_top_k", "lax.approx_max_k({a}, {k}, recall_target=1.0)[0]", _some_of_last, _top_k, "floats flat sums",
       weight=1),
)
# fmt: on
