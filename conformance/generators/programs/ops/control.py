"""Loops, branches, custom derivatives, refs and callbacks, driven by values that every device has."""

import numpy as np

from ..model import Index
from .draw import Draw, alike, alike_on_axis
from .op import Op


def _flag(d: Draw, highest: int) -> Index:
    return Index(d.integer(0, highest), traced=True)


_CUSTOM_VJP = "jax.custom_gradient(lambda u, v: (u * v, lambda g: (g * v + 0 * u, g * u + 0 * v)))"
_CALLBACK = "jax.pure_callback(np.negative, jax.ShapeDtypeStruct({a}.shape, {dtype}), {a}, vmap_method='expand_dims')"


# fmt: off
OPS = (
    Op("scan_rows", "lax.scan(lambda total, row: (total + row,) * 2, jnp.zeros_like({a}[0]), {a})[1]",
       reference=lambda a: np.cumsum(a, 0), traits="sums"),
    Op("scan_closure", "lax.scan(lambda carry, row: (carry, row * {b}[0]), None, {a}, reverse={reverse})[1]",
       lambda d: {**alike(d), "reverse": d.chance(50)}, lambda a, b, reverse: a * b[0], "sums", kind="scan_rows"),
    Op("cond", "lax.cond({flag} > 0, lambda v: jnp.flip(v, {axis}), lambda v: v + 1, {a})",
       lambda d: {"axis": d.axis(), "flag": _flag(d, 1)},
       lambda a, axis, flag: np.flip(a, axis) if flag > 0 else a + 1, weight=1),
    Op("switch", "lax.switch({which}, [jnp.add, jnp.subtract, lambda u, v: 2 * u + v], {a}, {b})",
       lambda d: {**alike(d), "which": _flag(d, 3)},
       lambda a, b, which: (a + b, a - b, 2 * a + b)[np.clip(which, 0, 2)], weight=1, kind="cond"),
    Op("while", "lax.fori_loop(0, {trips}, lambda _, v: jnp.flip(v, {axis}) + {b}, {a} + {b})",
       lambda d: {**alike_on_axis(d), "trips": _flag(d, 2)},
       lambda a, b, axis, trips: (a + b, np.flip(a + b, axis) + b, a + 2 * b + np.flip(b, axis))[trips],
       "forward-only"),
    Op("remat", "jax.checkpoint(lambda u, v: u * v * 2)({a}, {b})", alike, lambda a, b: a * b * 2, weight=1),
    Op("custom_vjp", _CUSTOM_VJP + "({a} + 0 * {b}, {b} + 0 * {a})", alike, np.multiply, "reverse-only", weight=1),
    Op("custom_jvp", "jax.nn.relu({a} * 2 - 97)", reference=lambda a: np.maximum(a * 2 - 97, 0), traits="floats",
       weight=1),
    Op("ref_add", "(lambda r: (jax.ref.addupdate(r, 0, {b}[0]), r[...])[1])(jax.new_ref({a} + {b}))", alike,
       lambda a, b: np.concatenate([a[:1] + 2 * b[:1], a[1:] + b[1:]]), since="0.8.0", kind="ref",
       derivative_since="0.10.1"),
    Op("ref_swap", "(lambda r: jax.ref.swap(r, ..., {a} + 2 * {b}) + r[...])(jax.new_ref({a} + {b}))", alike,
       lambda a, b: 2 * a + 3 * b, weight=1, since="0.8.0", kind="ref"),
    Op("callback", _CALLBACK, reference=np.negative, traits="flat gathers host", weight=1, since="0.4.35"),
)
# fmt: on
