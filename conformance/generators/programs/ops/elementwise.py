"""Ops on each element alone, in the program's dtype or by way of another."""

import numpy as np

from .draw import Draw, Params, alike, one_axis, two_alike
from .op import ANY_RANK, Op


def broadcastable(d: Draw) -> Params:
    d.operands.append(tuple(1 if d.chance(50) else size for size in d.shape[d.axis() :]))
    return {}


# fmt: off
OPS = (
    Op("constrain", "{a}", ranks=ANY_RANK, weight=3, kind=""),
    Op("increment", "{a} + 1", ranks=ANY_RANK, weight=1, kind=""),
    Op("negate", "-{a}", ranks=ANY_RANK, weight=1, kind=""),
    Op("add", "{a} + {b}", alike, ranks=ANY_RANK, kind=""),
    Op("multiply", "{a} * {b}", alike, weight=1, kind=""),
    Op("maximum", "jnp.maximum({a}, {b})", alike, weight=1, kind=""),
    Op("where", "jnp.where({a} > 48, {a}, {b})", alike, weight=1, kind=""),
    Op("broadcast_subtract", "{a} - {b}", broadcastable),
    Op("iota", "{a} + lax.broadcasted_iota({dtype}, {a}.shape, {axis})", one_axis,
       lambda a, axis: a + np.indices(a.shape)[axis], "sums"),
    Op("clamp", "lax.clamp({b}, {a}, {c})", two_alike, lambda a, b, c: np.minimum(np.maximum(a, b), c), weight=1),
    Op("select", "lax.select_n({a}.astype('int32') % 3, {a}, {b}, {c})", two_alike,
       lambda a, b, c: np.choose(a.astype(int) % 3, [a, b, c]), weight=1),
    Op("barrier", "lax.optimization_barrier(({a}, {b}))[1]", alike, lambda a, b: b, "flat", weight=1, since="0.5.0"),
    Op("compare", "{a} > {b}", alike, traits="retypes flat", weight=1, kind=""),
    Op("to_int4", "({a} % 7).astype(jnp.int4)", reference=lambda a: a % 7, traits="retypes flat", weight=1),
    Op("to_float8", "({a} % 7).astype(jnp.float8_e4m3fn)", reference=lambda a: a % 7, traits="retypes flat", weight=1),
    Op("reduce_precision", "lax.reduce_precision({a} % 97, 5, 10)", reference=lambda a: a % 97, traits="floats flat",
       weight=1),
    Op("bitcast_narrow", "lax.bitcast_convert_type({a}.astype('int16'), 'uint8') % 100",
       reference=lambda a: a.astype("int16", order="C")[..., None].view("uint8") % 100, traits="retypes flat small",
       kind="bitcast"),
    Op("view_wide", "{a}.astype('uint8').view('uint16') % 100",
       reference=lambda a: a.astype("uint8", order="C").view("uint16") % 100, traits="retypes flat small",
       kind="bitcast"),
    Op("complex_product", "(({a} + 1j * {b}) * jnp.conj({b} + 2j * {a})).real", alike, traits="floats sums small",
       weight=1),
    Op("to_complex", "{a} + 1j * {b}", alike, traits="floats sums inexact", weight=1, kind=""),
)
# fmt: on
