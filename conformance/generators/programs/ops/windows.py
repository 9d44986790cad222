"""Convolutions and pools."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .draw import Draw, Params
from .op import Array, Ints, Op, require
from .shapes import pad


def _sliding(d: Draw, active: list[bool], least_padding: int) -> Params:
    edge = lambda: d.integer(least_padding, 3) if d.chance(60) else 0
    return {
        "strides": tuple(d.pick((1, 1, 2, 3)) if on else 1 for on in active),
        "padding": tuple((edge(), edge()) if on else (0, 0) for on in active),
        "base_dilation": tuple(d.integer(2, 3) if on and d.chance(20) else 1 for on in active),
        "dilation": tuple(2 if on and d.chance(20) else 1 for on in active),
    }


def _window(d: Draw) -> Params:
    active = [d.chance(65) for _ in d.shape]
    sizes = tuple(d.integer(1, min(size, 4)) if on else 1 for size, on in zip(d.shape, active))
    return {"window": sizes, **_sliding(d, active, 0)}


def _pool(d: Draw) -> Params:
    """Without window dilation, for which jax has no gradient."""
    return {**_window(d), "dilation": (1,) * d.rank}


def _convolution(d: Draw, grouped: bool = False) -> Params:
    channels, space = d.shape[1], d.shape[2:]
    groups = d.pick([g for g in range(2, channels + 1) if channels % g == 0] or [1]) if grouped else 1
    features = groups * d.integer(1, 2) if grouped else d.size()
    d.operands.append((features, channels // groups, *(d.integer(1, min(size, 4)) for size in space)))
    return {**_sliding(d, [True] * len(space), -1), "groups": groups}


def _windows(a: Array, fill: float, window: Ints, strides: Ints, padding: Any, base: Ints, dilation: Ints) -> Array:
    """Returns a view of every window. The output dimensions come first, and then those of the window."""
    require(min([*window, *strides, *base, *dilation]) > 0)
    a = pad(a, [(*edges, gap - 1) for edges, gap in zip(padding, base, strict=True)], fill)
    spans = [(size - 1) * gap + 1 for size, gap in zip(window, dilation, strict=True)]
    views = np.lib.stride_tricks.sliding_window_view(a, tuple(spans))
    return views[tuple(slice(None, None, step) for step in (*strides, *dilation))]


def _reduce_window(combine: np.ufunc, identity: float) -> Callable[..., Array]:
    def apply(a: Array, window: Ints, strides: Ints, padding: Any, base_dilation: Ints, dilation: Ints) -> Array:
        views = _windows(a, identity, window, strides, padding, base_dilation, dilation)
        return combine.reduce(views, tuple(range(a.ndim, 2 * a.ndim)))

    return apply


def _convolve(
    a: Array, b: Array, strides: Ints, padding: Any, base_dilation: Ints, dilation: Ints, groups: int
) -> Array:
    require(groups > 0 and a.shape[1] == groups * b.shape[1])
    whole = lambda values, neutral=1: (neutral, neutral, *values)
    views = _windows(
        a, 0, whole(b.shape[2:]), whole(strides), whole(padding, (0, 0)), whole(base_dilation), whole(dilation)
    )
    space, taps = "hw"[: a.ndim - 2], "pq"[: a.ndim - 2]
    formula = f"nc{space}uv{taps},oc{taps}->no{space}"
    parts = [np.einsum(formula, x, k) for x, k in zip(np.split(views, groups, 1), np.split(b, groups))]
    return np.concatenate(parts, 1)


_WINDOW = "{window}, {strides}, {padding}, {base_dilation}, {dilation})"
_CONV = "lax.conv_general_dilated({a}, {b}, {strides}, {padding}, {base_dilation}, {dilation}, None, {groups})"


# fmt: off
OPS = (
    Op("conv", _CONV, _convolution, _convolve, "sums floats", (3, 4), weight=8),
    Op("grouped_conv", _CONV, lambda d: _convolution(d, grouped=True), _convolve, "sums floats", (3, 4), weight=5,
       kind="conv"),
    Op("window_sum", "lax.reduce_window({a}, {dtype}(0), lax.add, " + _WINDOW, _window, _reduce_window(np.add, 0),
       "sums", weight=5, kind="window"),
    Op("window_max", "lax.reduce_window({a}, -np.inf, lax.max, " + _WINDOW, _pool,
       _reduce_window(np.maximum, -np.inf), "sums floats", weight=4, kind="window"),
    Op("window_min", "lax.reduce_window({a}, np.inf, lax.min, " + _WINDOW, _pool, _reduce_window(np.minimum, np.inf),
       "sums floats", weight=1, kind="window"),
    Op("window_or", "lax.reduce_window({a}.astype('int32'), np.int32(0), lax.bitwise_or, " + _WINDOW, _window,
       lambda a, **params: _reduce_window(np.bitwise_or, 0)(a.astype(int), **params), "retypes flat", weight=1,
       kind="window"),
    Op("resize", "jax.image.resize({a}, {shape}, 'linear')", lambda d: {"shape": d.resized(d.axis(), d.size())},
       lambda a, shape: np.resize(a, shape), "sums floats inexact opaque", weight=1),
)
# fmt: on
