"""The sharding constructs. None changes a value, so the reference leaves them out."""

from dataclasses import replace
from functools import partial

from shardcheck.meshes.placement import entry_of

from .context import Axes, Context, rows_over, without
from .layer import Layer, by_name

FIRST_WITH_REDUCED = "0.8.1"
_FIRST_WITH_PCAST = "0.8.2"


def _dealt(context: Context) -> tuple:
    return rows_over(context.dealt)


def _is_all_auto(context: Context) -> bool:
    return len(context.auto) == 2 and context.divides(context.auto)


def _is_all_explicit(context: Context) -> bool:
    return len(context.explicit) == 2


def _can_reshard(context: Context) -> bool:
    """Whether the rows can be resharded. A reduced `w` needs them to stay split over the same axis."""
    return bool(context.split) and context.weights == "replicated"


def _has_spare_auto(context: Context) -> bool:
    return bool(context.spare_auto)


_CONSTRAIN = "lax.with_sharding_constraint"
_constraint = partial(Layer, kind="constraint", fits=_has_spare_auto)
_CONSTRAINTS = (
    _constraint("constraint", text=f"{_CONSTRAIN}(f(x, w), $on(P($auto)))", takes="trees", places_result=_dealt),
    _constraint("constraint_x", text=f"f({_CONSTRAIN}(x, $on(P($auto))), w)", takes="trees", places_operand=_dealt),
    _constraint("constraint_w", text=f"f(x, {_CONSTRAIN}(w, $on(P($auto))))"),
    _constraint("constraint_whole", text=f"f(*{_CONSTRAIN}((x, w), $on(P())))", takes="trees"),
    _constraint(
        "constraint_columns",
        text=f"{_CONSTRAIN}(f(x, w), $on(P(None, $auto)))",
        places_result=lambda context: (entry_of(context.split), *context.spare_auto),
    ),
    _constraint(
        "constraint_tuple",
        text=f"{_CONSTRAIN}(f(x, w), $on(P(('y', 'x'))))",
        fits=_is_all_auto,
        takes="trees",
        places_result=lambda context: (("y", "x"),),
    ),
    _constraint(
        "constraint_open",
        text=f"{_CONSTRAIN}(f(x, w), $on(P(P.UNCONSTRAINED, $auto)))",
        fits=lambda context: context.spare_auto and not context.split,
    ),
    _constraint(
        "constraint_asserts",
        text=f"{_CONSTRAIN}(f(x, w), $rows)",
        fits=_is_all_explicit,
        since="0.9.1",
    ),
    _constraint(
        "device_put",
        text="jax.device_put(f(x, w), NamedSharding(mesh, P($auto)))",
        fits=lambda context: _is_all_auto(context) and not context.is_set,
        takes="trees",
    ),
)

_reshard = partial(Layer, kind="reshard", fits=_can_reshard)
_RESHARDS = (
    _reshard(
        "reshard",
        text="reshard(f(reshard(x, $other), w), $rows)",
        enter=lambda context: replace(context, split=context.spare_explicit),
        takes="trees",
    ),
    _reshard(
        "reshard_tuple",
        text="reshard(f(reshard(x, P(('y', 'x'))), w), $rows)",
        fits=lambda context: _can_reshard(context) and _is_all_explicit(context) and context.divides(("y", "x")),
        enter=lambda context: replace(context, split=("y", "x")),
        takes="trees",
    ),
    _reshard("reshard_columns", text="reshard(reshard(f(x, w), P(None, $explicit)), $rows)"),
    _reshard(
        "reshard_w",
        text="f(x, reshard(reshard(w, P($explicit)), $whole))",
        fits=lambda context: context.explicit and context.weights != "varying",
    ),
    _reshard(
        "reshard_mesh",
        text="reshard(on_flat_mesh(f(x, w)), $rows)",
        fits=lambda context: _is_all_explicit(context) and context.divides(context.explicit),
        since="0.8.0",
    ),
)

# The contraction is over a sharded dimension, so jax must be told where the result goes.
_CONTRACTED = "reshard(f(x, w), P(None, $explicit)), reshard(jnp.eye(6), P($explicit))"
_out_sharding = partial(Layer, kind="out_sharding", fits=lambda context: context.split)
_OUT_SHARDINGS = (
    _out_sharding("out_dot", text=f"jnp.dot({_CONTRACTED}, out_sharding=$rows)"),
    _out_sharding("out_einsum", text=f"jnp.einsum('ij,jk->ki', {_CONTRACTED}, out_sharding=P(None, $split)).T"),
    _out_sharding(
        "out_reshape",
        text="jnp.reshape(jnp.reshape(f(x, w), (2, -1), out_sharding=P(None, $split)), x.shape, out_sharding=$rows)",
    ),
    _out_sharding(
        "out_einsum_batched",
        text="jnp.einsum('ij,kj->kij', f(x, w), jnp.ones((2, 6)), out_sharding=P(None, $split))[1]",
    ),
    _out_sharding("out_gather", text="f(x, w).at[np.arange(len(x))].get(out_sharding=$rows)"),
    _out_sharding(
        "out_scatter",
        text="jnp.zeros(x.shape).at[np.arange(len(x))].add(f(x, w), out_sharding=$rows)",
        since="0.8.0",
    ),
    _out_sharding(
        "out_broadcast",
        text="jnp.broadcast_to(f(x, w), (2, *x.shape), out_sharding=P(None, $split)).mean(0)",
    ),
    _out_sharding(
        "out_repeat",
        text="jnp.repeat(f(x, w), jnp.ones(len(x), int), 0, total_repeat_length=len(x), out_sharding=$rows)",
    ),
    _out_sharding(
        "out_created",
        text="f(x + jnp.zeros(x.shape, out_sharding=$rows), w) * jnp.array(np.ones(x.shape, 'f'), out_sharding=$rows)",
        since="0.8.0",
    ),
)


def _takes_shardings(context: Context) -> bool:
    """Before a mesh could be in context, jit took no shardings in a body."""
    return bool(context.dealt) and (context.is_set or not context.manual)


_jit = partial(Layer, kind="jit_shardings", fits=_takes_shardings, takes="trees")
_JITS = (
    _jit("out_shardings", text="jax.jit(f, out_shardings=$on($dealt))(x, w)", places_result=_dealt),
    _jit("in_shardings", text="jax.jit(f, in_shardings=[$on($dealt), $on($whole)])(dealt_out(x, $on($dealt)), w)"),
    _jit(
        "donated",
        text="jax.jit(f, donate_argnums=0, out_shardings=$on($dealt))(x * 1, w)",
        fits=lambda context: _takes_shardings(context) and not context.in_reverse,  # The backward pass needs `x`.
        takes="arrays",
        places_result=_dealt,
    ),
)


def _made_auto(context: Context, axes: Axes) -> Context:
    auto = tuple(axis for axis in context.mesh.names if axis in context.auto + axes)
    weights = "replicated" if "x" in axes else context.weights
    explicit, split = without(context.explicit, axes), without(context.split, axes)
    return replace(context, auto=auto, explicit=explicit, split=split, weights=weights)


def _made_explicit(context: Context, axes: Axes) -> Context:
    return replace(context, auto=without(context.auto, axes), explicit=context.explicit + axes, split=context.dealt)


def _can_be_explicit(context: Context) -> bool:
    return context.is_set and bool(context.spare_auto) and not context.manual and context.weights == "replicated"


# jax documents that no axis may be Manual for these.
_AXIS_TYPES = (
    Layer(
        "auto_axes",
        "auto_axes",
        "auto_axes(f, out_sharding=$rows)(x, w)",
        fits=lambda context: context.explicit and not context.manual,
        enter=lambda context: _made_auto(context, context.explicit),
        takes="trees",
    ),
    Layer(
        "auto_axes_one",
        "auto_axes",
        "auto_axes(f, axes=$explicit)(x, w, out_sharding=$rows)",
        fits=lambda context: context.explicit and not context.manual,
        enter=lambda context: _made_auto(context, (context.split or context.explicit)[:1]),
        takes="trees",
    ),
    Layer(
        "explicit_axes",
        "explicit_axes",
        "explicit_axes(f, in_sharding=($dealt, P()))(x, w)",
        fits=lambda context: _can_be_explicit(context) and len(context.auto + context.explicit) == 2,
        enter=lambda context: _made_explicit(context, context.auto),
        takes="trees",
    ),
    Layer(
        "explicit_axes_one",
        "explicit_axes",
        "explicit_axes(f, axes=$auto)(x, w, in_sharding=($dealt, P()))",
        fits=_can_be_explicit,
        enter=lambda context: _made_explicit(context, context.spare_auto),
        takes="trees",
    ),
)


def _can_be_manual(context: Context) -> bool:
    return bool(context.dealt) and not context.manual


def _can_be_partly_manual(context: Context) -> bool:
    """jax has reduced values only where all axes are manual."""
    return _can_be_manual(context) and context.weights == "replicated"


def _all_manual(context: Context, checked: bool = True) -> Context:
    return context.in_body(context.auto + context.explicit, checked)


def _one_manual(context: Context, checked: bool = True) -> Context:
    return context.in_body(context.dealt[:1], checked)


_SPECS = "in_specs=($dealt, $whole), out_specs=$dealt"
_ONE_AXIS = "in_specs=(P($outer), P()), out_specs=P($outer), axis_names={$outer}"
_full = partial(Layer, kind="shard_map", fits=_can_be_manual, enter=_all_manual, takes="trees")
_partial = partial(Layer, kind="partial_shard_map", fits=_can_be_partly_manual, enter=_one_manual, takes="trees")
_SHARD_MAPS = (
    _full("shard_map", text=f"$shard_map(f, {_SPECS})(x, w)", takes="refs", places_result=_dealt),
    _full(
        "shard_map_inferred",
        text="jax.shard_map(out_specs=$rows)(f)(x, w)",
        fits=lambda context: _can_be_manual(context) and not context.auto,
    ),
    _full(
        "shard_map_unmapped",
        text="$shard_map(f, in_specs=($dealt, None), out_specs=$dealt)(x, w)",
        fits=_can_be_partly_manual,
        since="0.4.31",
    ),
    _full(
        "shard_map_summed",
        text="$shard_map(lambda x, w: lax.psum(padded(f(x, w), $outer), $outer), in_specs=(P($outer), $whole), "
        "out_specs=P())(x, w).reshape(x.shape) + 0 * x",
        fits=lambda context: _can_be_manual(context) and len(context.dealt) == 1,
        takes="arrays",
    ),
    _full(
        "shard_map_resharded",
        text="reshard(jax.shard_map(f, in_specs=($other, P()), out_specs=$other)(reshard(x, $other), w), $rows)",
        fits=lambda context: (
            context.spare_explicit and not (context.manual or context.auto) and context.weights == "replicated"
        ),
        enter=lambda context: _all_manual(replace(context, split=context.spare_explicit)),
    ),
    _full(
        "shard_map_unchecked",
        kind="unchecked_shard_map",
        text=f"$shard_map(f, {_SPECS}, check_vma=False)(x, w)",
        fits=_can_be_partly_manual,
        enter=partial(_all_manual, checked=False),
        places_result=_dealt,
    ),
    _partial("partial", text=f"$shard_map(f, {_ONE_AXIS})(x, w)"),
    _partial(
        "partial_unchecked",
        text=f"$shard_map(f, {_ONE_AXIS}, check_vma=False)(x, w)",
        enter=partial(_one_manual, checked=False),
    ),
    Layer(
        "nested",
        "nested_shard_map",
        "$shard_map(f, in_specs=($dealt, P()), out_specs=$dealt, axis_names={$last}, check_vma=$checked)(x, w)",
        fits=lambda context: context.manual and (context.auto or context.explicit) and context.weights != "reduced",
        enter=lambda context: _all_manual(context, context.checked),
        takes="trees",
    ),
    _partial(
        "smap",
        kind="smap",
        text="jax.smap(f, in_axes=(0, None), out_axes=0, axis_name=$outer)(x, w)",
        fits=lambda context: _can_be_partly_manual(context) and context.is_set,
        since="0.7.0",
    ),
    _partial(
        "smap_inferred",
        kind="smap",
        text="jax.smap(out_axes=0, axis_name=$outer)(f)(x, w)",
        fits=lambda context: _can_be_partly_manual(context) and context.split,
        since="0.7.0",
    ),
)


def _can_be_partitioned(context: Context) -> bool:
    """It is a custom call, which jax neither maps nor exports."""
    is_plain = len(context.auto) == 2 and context.divides(("x",))
    return is_plain and not context.batched and not context.exported


def _in_partitioner(context: Context) -> Context:
    return replace(context, auto=(), in_partitioner=True, by_row=True, rows=context.rows // context.mesh.shape[0])


_partitioned = partial(Layer, kind="custom_partitioning", enter=_in_partitioner)
_PARTITIONERS = (
    _partitioned(
        "partitioned",
        text="partitioned(f, x, w)",
        fits=lambda context: _can_be_partitioned(context) and not context.derivatives,
        takes="tuples",
    ),
    _partitioned(
        "partitioned_jvp",
        text="with_jvp_of(f, lambda x, w: <<partitioned(f, x, w)||f(x, w)>>)(x, w)",
        fits=_can_be_partitioned,
        enter=lambda context: _in_partitioner(context.differentiated("forward") if context.derivatives else context),
    ),
)

# Each gives every device its own rows back. `padded` puts them among zeros, in that device's place.
_OWN = "[lax.axis_index($axis)]"
_collective = partial(Layer, kind="collective", fits=lambda context: context.varying)
_COLLECTIVES = (
    _collective("psum", text=f"lax.psum(padded(f(x, w), $axis), $axis){_OWN}"),
    _collective("psum_scatter", text="lax.psum_scatter(padded(f(x, w), $axis), $axis)"),
    _collective("all_gather", text=f"lax.all_gather(f(x, w), $axis){_OWN}"),
    _collective("ppermute", text="shifted(f(shifted(x, $axis, 1), w), $axis, -1)", takes="trees"),
    _collective(
        "all_to_all", text="lax.all_to_all(lax.all_to_all(f(x, w), $axis, 1, 0, tiled=True), $axis, 0, 1, tiled=True)"
    ),
    _collective(
        "gathered_w",
        text=f"f(x, lax.all_gather(w.reshape($size, -1, 6){_OWN}, $axis, tiled=True))",
        fits=lambda context: context.varying and context.weights == "replicated",
        enter=lambda context: replace(context, weights="varying", by_row=True),
    ),
    _collective(
        "all_gather_invariant",
        text=f"lax.all_gather(f(x, w), $axis, to='invarying'){_OWN}",
        fits=lambda context: _has_varying_types(context),
        since="0.10.0",
    ),
)


def _has_varying_types(context: Context) -> bool:
    return bool(context.varying) and context.checked and context.is_set


def _has_reduced_types(context: Context) -> bool:
    return _has_varying_types(context) and not (context.auto or context.explicit)


def _can_be_reduced_in_body(context: Context) -> bool:
    return _has_reduced_types(context) and context.varying == ("x",) and context.weights == "replicated"


def _made_reduced(context: Context) -> Context:
    return replace(context, weights="reduced")


_reduced = partial(Layer, kind="reduced", fits=_can_be_reduced_in_body, enter=_made_reduced, since=_FIRST_WITH_PCAST)
_REDUCED = (
    _reduced(
        "reduced",
        text="f(x, reshard(w, P(reduced={'x'})))",
        fits=lambda context: _can_reshard(context) and context.split == ("x",) and not context.manual,
        since=FIRST_WITH_REDUCED,
    ),
    _reduced("pcast_reduced", text="f(x, lax.pcast(w, 'x', to='reduced'))"),
    _reduced(
        "gathered_reduced", text=f"f(x, lax.all_gather(w.reshape($size, -1, 6){_OWN}, 'x', tiled=True, to='reduced'))"
    ),
    _reduced(
        "reduced_elsewhere",
        text="lax.pmean(lax.pcast(f(*lax.pcast((x, w), 'y', to='reduced')), 'y', to='varying'), 'y')",
        fits=lambda context: (
            _can_be_reduced_in_body(context) and "y" in context.manual and not context.has_reduced_rows
        ),
        enter=lambda context: replace(context, weights="varying", has_reduced_rows=True, by_row=True),
    ),
    _reduced(
        "pcast_varying",
        text="f(x, lax.pcast(w, $axis, to='varying'))",
        fits=lambda context: _has_varying_types(context) and context.weights != "varying",
        enter=lambda context: replace(context, weights="varying", by_row=True),
    ),
)

_PARTS = "lax.pcast(padded(f(x, w), $axis), $axis, to='unreduced')"
_UNREDUCED_OUT = "out_sharding=P(unreduced={$explicit})"
_unreduced = partial(Layer, kind="unreduced", fits=_has_reduced_types, since=_FIRST_WITH_PCAST)
_UNREDUCED = (
    _unreduced(
        "unreduced_dot",
        text=f"reshard(jnp.dot({_CONTRACTED}, {_UNREDUCED_OUT}), $rows)",
        fits=lambda context: context.split and not context.manual,
        since="0.7.0",
    ),
    _unreduced(
        "unreduced_sum",
        text="reshard(lax.reduce_sum(reshard(jnp.stack([f(x, w) / 6] * 6), P($explicit)), (0,), "
        f"{_UNREDUCED_OUT}).T.reshape(-1).reshape(6, -1).T, $rows)",
        fits=lambda context: context.split and not context.manual,
    ),
    _unreduced(
        "unreduced_out_specs",
        text="reshard(jax.shard_map(lambda x, w: lax.pcast(padded(f(x, w), $outer), $outer, to='unreduced'), "
        "in_specs=($rows, $whole), out_specs=P(unreduced={$outer}))(x, w), P($outer)).reshape(x.shape)",
        fits=lambda context: _is_all_explicit(context) and len(context.split) == 1,
        enter=_all_manual,
    ),
    _unreduced("unreduced_psum", text=f"lax.psum({_PARTS}, $axis){_OWN}"),
    _unreduced("unreduced_psum_scatter", text=f"lax.psum_scatter({_PARTS}, $axis)"),
)

CONSTRUCTS = by_name(
    *(*_CONSTRAINTS, *_RESHARDS, *_OUT_SHARDINGS, *_JITS, *_AXIS_TYPES, *_SHARD_MAPS),
    *(*_PARTITIONERS, *_COLLECTIVES, *_REDUCED, *_UNREDUCED),
)
