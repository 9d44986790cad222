"""What only the body of a `shard_map` can do: collectives, and whatever a device's own index drives.

Each op works `over` a tuple of mesh axes, and with `groups` within those sets of devices. Its `plain` text says what
it means without any collective or control flow: `{stack}` holds the first operand of each device in the group,
`{count}` is their number, and `{rank}` is this device's place among them.
"""

import math
from collections.abc import Callable
from typing import Any

from ..model import Index
from .draw import Draw, Params, alike, one_axis
from .op import Op


def _over(d: Draw) -> Params:
    return {"over": d.shuffled(list(d.sizes))[: d.integer(1, len(d.sizes))]}


def _count(d: Draw, params: Params) -> int:
    groups = params.get("groups")
    return len(groups[0]) if groups else math.prod(d.sizes[axis] for axis in params["over"])


def _grouped(d: Draw) -> Params:
    params = {**_over(d), "groups": None}
    total = _count(d, params)
    sizes = [size for size in range(2, total) if total % size == 0]
    if sizes and d.chance(35):
        size, order = d.pick(sizes), d.shuffled(range(total))
        params["groups"] = tuple(order[start : start + size] for start in range(0, total, size))
    return params


def _gathering(d: Draw, tiled: bool) -> Params:
    return {**_grouped(d), "axis": d.integer(0, d.rank - tiled)}


def _scattering(d: Draw, tiled: bool) -> Params:
    params = _grouped(d)
    count = _count(d, params)
    fitting = [dim for dim, size in enumerate(d.shape) if size == count or (tiled and size % count == 0)]
    return {**params, "axis": d.pick(fitting or [0])}


def _exchanging(d: Draw, tiled: bool) -> Params:
    return {**_scattering(d, tiled), "to": d.axis()}


def _permutation(d: Draw) -> Params:
    """`sources` names each device's sender, or -1: then it gets zeros."""
    params = _over(d)
    return {**params, "sources": tuple(-1 if d.chance(15) else n for n in d.shuffled(range(_count(d, params))))}


def _with(*draws: Callable[[Draw], Params]) -> Callable[[Draw], Params]:
    return lambda d: {name: value for draw in (_over, *draws) for name, value in draw(d).items()}


def _op(name: str, source: str, plain: str, draw: Callable = _over, traits: str = "", **options: Any) -> Op:
    return Op(name, source, draw, None, f"body {traits}", plain=plain, **options)


_GROUPS = "axis_index_groups={groups}"
_ME = "lax.axis_index({over})"
_VARYING = f"(0 * {_ME}).astype({{dtype}})"  # Added to a carry, so that it has one type on every trip.
_MY_PART = "jnp.stack(jnp.split({stack}, {count}, {axis} + 1))[{rank}]"
_MY_ROW = "jnp.stack(jnp.split({stack}, {count}, {axis} + 1)).squeeze({axis} + 2)[{rank}]"
_ROW_MASK = "(jnp.arange(len({a})) == {rank} % len({a})).reshape(-1, *[1] * ({a}.ndim - 1))"
_NEXT = "[(i, (i + 1) % {count}) for i in range({count})]"


# fmt: off
OPS = (
    _op("body_psum", f"lax.psum({{a}}, {{over}}, {_GROUPS})", "{stack}.sum(0)", _grouped, "sums casts", weight=6,
        marks=lambda a, groups, **_: {"psum-groups"} if groups else set()),
    _op("body_pmean", "lax.pmean({a}, {over})", "{stack}.mean(0)", traits="sums floats inexact", kind="body_psum"),
    _op("body_pmax", f"lax.pmax({{a}}, {{over}}, {_GROUPS})", "{stack}.max(0)", _grouped, "flat"),
    _op("body_pmin", f"lax.pmin({{a}}, {{over}}, {_GROUPS})", "{stack}.min(0)", _grouped, "flat", weight=1,
        kind="body_pmax"),
    _op("body_gather", f"lax.all_gather({{a}}, {{over}}, axis={{axis}}, {_GROUPS})", "jnp.moveaxis({stack}, 0, {axis})",
        lambda d: _gathering(d, False), ranks=(1, 2, 3)),
    _op("body_gather_tiled", f"lax.all_gather({{a}}, {{over}}, axis={{axis}}, tiled=True, {_GROUPS})",
        "jnp.concatenate(list({stack}), {axis})", lambda d: _gathering(d, True), kind="body_gather"),
    _op("body_scatter", f"lax.psum_scatter({{a}}, {{over}}, scatter_dimension={{axis}}, {_GROUPS})",
        _MY_ROW + ".sum(0)", lambda d: _scattering(d, False), "sums casts", weight=3),
    _op("body_scatter_tiled", f"lax.psum_scatter({{a}}, {{over}}, scatter_dimension={{axis}}, tiled=True, {_GROUPS})",
        _MY_PART + ".sum(0)", lambda d: _scattering(d, True), "sums casts", weight=3, kind="body_scatter"),
    _op("body_exchange", f"lax.all_to_all({{a}}, {{over}}, {{axis}}, {{to}}, {_GROUPS})",
        f"jnp.moveaxis({_MY_ROW}, 0, {{to}})", lambda d: _exchanging(d, False), weight=4),
    _op("body_exchange_tiled", f"lax.all_to_all({{a}}, {{over}}, {{axis}}, {{to}}, tiled=True, {_GROUPS})",
        f"jnp.concatenate(list({_MY_PART}), {{to}})", lambda d: _exchanging(d, True), weight=4, kind="body_exchange"),
    _op("body_permute", "lax.ppermute({a}, {over}, [(s, t) for t, s in enumerate({sources}) if s >= 0])",
        "{stack}[jnp.array({sources})[{rank}]] * (jnp.array({sources})[{rank}] >= 0)", _permutation, weight=3,
        fits=lambda count, sources, **_: len(sources) == count and len({*sources} - {-1}) == count - sources.count(-1)),
    _op("body_ring", f"lax.scan(lambda v, _: (lax.ppermute(v, {{over}}, {_NEXT}) + {{a}}, None), {{a}} + {_VARYING},"
        " None, length=2)[0]", "{a} + {stack}[{rank} - 1] + {stack}[({rank} - 2) % {count}]", traits="sums"),
    _op("body_cond_psum", "lax.cond({flag} > 0, lambda v: lax.psum(v, {over}), lambda v: lax.psum(2 * v, {over}), {a})",
        "{stack}.sum(0) * jnp.where({flag} > 0, 1, 2)", _with(lambda d: {"flag": Index(d.integer(0, 1), traced=True)}),
        "sums casts"),

    _op("device_add", f"{{a}} + {_ME}.astype({{dtype}})", "{a} + {rank}", traits="casts"),
    _op("device_cond", f"lax.cond({_ME} < 1, lambda v: 3 * v, lambda v: v + 1, {{a}})",
        "jnp.where({rank} < 1, 3 * {a}, {a} + 1)", weight=3),
    _op("device_cond_pair", f"lax.cond({_ME} < 1, lambda: {{a}} * {{b}}, lambda: {{a}} + {{b}})",
        "jnp.where({rank} < 1, {a} * {b}, {a} + {b})", _with(alike), weight=3, kind="device_cond"),
    _op("device_switch", f"lax.switch({_ME}, [jnp.add, jnp.subtract, lambda u, v: 2 * u + v], {{a}}, {{b}})",
        "jnp.where({rank} < 1, {a} + {b}, jnp.where({rank} < 2, {a} - {b}, 2 * {a} + {b}))", _with(alike),
        kind="device_cond"),
    _op("device_while", f"lax.fori_loop(0, {_ME}, lambda _, v: v + {{b}}, {{a}} + {{b}} + {_VARYING})",
        "{a} + {b} * ({rank} + 1)", _with(alike), "sums casts forward-only", weight=3),
    _op("device_scan", f"lax.scan(lambda v, i: (jnp.where(i < {_ME}, v + {{b}}, v), None), {{a}} + {{b}} + {_VARYING},"
        " jnp.arange(2))[0]", "{a} + {b} * (jnp.minimum({rank}, 2) + 1)", _with(alike), "sums casts"),
    _op("device_slice", f"lax.dynamic_index_in_dim({{a}}, {_ME}, 0)", "{a}[jnp.minimum({rank}, len({a}) - 1)][None]"),
    _op("device_update", f"lax.dynamic_update_index_in_dim({{a}}, {{b}}[0], {_ME} % len({{a}}), 0)",
        f"jnp.where({_ROW_MASK}, {{b}}[0], {{a}})", _with(alike)),
    _op("device_take", f"{{a}}[(np.arange(2) + {_ME}) % len({{a}})]", "{a}[(np.arange(2) + {rank}) % len({a})]"),
    _op("device_scatter", f"{{a}}.at[{_ME} % len({{a}})].add({{b}}[0])", f"{{a}} + jnp.where({_ROW_MASK}, {{b}}[0], 0)",
        _with(alike), "sums"),
    _op("device_roll", f"jnp.roll({{a}}, {_ME}, {{axis}})", "jnp.roll({a}, {rank}, {axis})", _with(one_axis), weight=1),
)
# fmt: on
