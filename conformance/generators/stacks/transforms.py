"""jax's transforms and control flow, which the reference has too."""

from dataclasses import replace
from functools import partial

from .context import Context
from .layer import Layer, by_name


def _forward(context: Context) -> Context:
    return context.differentiated("forward")


def _reverse(context: Context) -> Context:
    return context.differentiated("reverse")


def _can_map_rows(context: Context) -> bool:
    """A reduced `w` needs the axis that the mapped dimension would take away."""
    return context.rows % context.groups == 0 and (context.weights != "reduced" or bool(context.manual))


def _is_its_own_cotangent(context: Context) -> bool:
    """The gradient of reduced rows is unreduced, and so is not like them."""
    return not context.has_reduced_rows


def _has_no_forward_mode(context: Context) -> bool:
    """Whether a `custom_vjp` is valid. Only the nearest derivative sees it, and outer ones see only its rules."""
    return context.derivatives[-1:] != ("forward",)


def _has_no_reverse_mode(context: Context) -> bool:
    return not context.in_reverse


def _with_own_vjp(context: Context) -> Context:
    return _reverse(context) if context.derivatives else context


def _with_own_jvp(context: Context) -> Context:
    return _forward(context) if context.derivatives else context


def _can_be_exported(context: Context) -> bool:
    """An exported function has no rule for `vmap` or forward mode, and is made outside any `shard_map`."""
    is_plain = not context.batched and not context.manual and not context.in_partitioner
    return is_plain and "forward" not in context.derivatives


_jit = partial(Layer, kind="jit", takes="refs", is_transparent=True)
_JITS = (_jit("jit", text="jax.jit(f)(x, w)"), _jit("jit_keep_unused", text="jax.jit(f, keep_unused=True)(x, w)"))

_jvp = partial(Layer, kind="jvp", enter=_forward)
_vjp = partial(Layer, kind="vjp", fits=_is_its_own_cotangent, enter=_reverse)
_DERIVATIVES = (
    _jvp("jvp_x", text="jax.jvp(lambda x: f(x, w), (x,), (x,))[1]"),
    _jvp("jvp_w", text="sum(jax.jvp(lambda w: f(x, w), (w,), (w,)))"),
    _jvp(
        "jacfwd",
        text="jax.jacfwd(lambda scale: f(x * scale, w))(jnp.ones(6)).mean(2)",
        enter=lambda context: _forward(context).mapped(),
    ),
    Layer("linearize", "linearize", "jax.linearize(f, x, w)[1](x, w)", enter=_forward),
    Layer(
        "linear_transpose",
        "linearize",
        "jax.linear_transpose(lambda t: jax.jvp(lambda x: f(x, w), (x,), (t,))[1], x)(x)[0]",
        fits=_is_its_own_cotangent,
        enter=lambda context: context.differentiated("reverse", "forward"),
    ),
    _vjp("grad_x", text="jax.grad(lambda x: f(x, w).sum())(x)"),
    _vjp(
        "grad_w",
        text="x @ <<$summed>>(jax.grad(lambda w: f(x, w).sum())(w)) / 36",
        fits=lambda context: not context.by_row and _is_its_own_cotangent(context),
    ),
    _vjp("vjp", text="jax.vjp(f, x, w)[1](x)[0]"),
    _vjp(
        "jacrev",
        text="jax.jacrev(lambda x: f(x, w).sum(0))(x).mean(0)",
        enter=lambda context: _reverse(context).mapped(),
    ),
)

_GROUPED = "(x.reshape($groups, -1, 6), w).reshape(x.shape)"
_shared = partial(Layer, kind="vmap_shared", enter=Context.mapped)
_mapped = partial(Layer, kind="vmap_mapped", enter=Context.mapped)
_VMAPS = (
    _shared("vmap_w", text="jax.vmap(f, (None, 0))(x, jnp.stack([w, w / 2])).mean(0)"),
    _shared(
        "vmap_named",
        text="jax.vmap(lambda s: lax.pmean(f(x, w) * s, 'i'), out_axes=None, axis_name='i')(jnp.arange(2.0))",
    ),
    _mapped("vmap_x", text="jax.vmap(f, (0, None))(jnp.stack([x, x / 2]), w).mean(0)"),
    _mapped("vmap_last", text="jax.vmap(f, (1, 2), 2)(jnp.stack([x, x / 2], 1), jnp.stack([w, -w], 2)).mean(2)"),
    Layer("vmap_rows", "vmap_sharded", f"jax.vmap(f, (0, None)){_GROUPED}", _can_map_rows, Context.mapped_over_rows),
    Layer(
        "vmap_spmd",
        "vmap_sharded",
        f"jax.vmap(f, (0, None)<<, spmd_axis_name='x'>>){_GROUPED}",
        fits=lambda context: _can_map_rows(context) and (context.split or context.spare_auto) == ("x",),
        enter=lambda context: context.mapped_over_rows(taken=("x",)),
    ),
)

_scan = partial(Layer, kind="scan")
_while = partial(Layer, kind="while", fits=_has_no_reverse_mode)
_cond = partial(Layer, kind="cond")
_CONTROL = (
    _scan("scan_carry", text="lax.scan(lambda h, _: (f(h, w), None), x, length=2)[0]"),
    _scan("scan_w", text="lax.scan(lambda h, v: (f(h, v), None), x, jnp.stack([w, w / 2]))[0]"),
    _scan("scan_x", text="lax.scan(lambda v, h: (v, f(h, v)), w, jnp.stack([x, x / 2]), reverse=True)[1].mean(0)"),
    _scan("scan_invariant", text="lax.scan(lambda h, _: (h + f(x, w), None), x, length=3, unroll=2)[0] / 4"),
    Layer("map", "map", "lax.map(lambda v: f(x, v), jnp.stack([w, w / 2])).mean(0)"),
    Layer(
        "map_batches",
        "map",
        "lax.map(lambda h: f(h, w), jnp.stack([x, x / 2, -x]), batch_size=2).mean(0)",
        enter=Context.mapped,
        since="0.4.31",
    ),
    _while("while", text="lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, f(c[1], w)), (0, x))[1]"),
    _while("fori_traced", text="lax.fori_loop(0, 1 + (w[0, 0] < 99), lambda _, h: f(h, w), x)"),
    _cond("cond", text="lax.cond(jnp.int32(1) > 0, f, lambda x, w: x, x, w)"),
    _cond("cond_both", text="lax.cond(jnp.int32(1) < 0, f, lambda x, w: f(x, w), x, w)", takes="refs"),
    _cond("switch_on_x", text="lax.switch((x.sum() < 1e30).astype(int), [lambda x, w: -x, f], x, w)"),
)

_POLICY = "policy=jax.checkpoint_policies"
_remat = partial(Layer, kind="remat", takes="trees", is_transparent=True)
_REMATS = (
    _remat("remat", text="jax.checkpoint(f)(x, w)"),
    _remat("remat_all", text=f"jax.checkpoint(f, {_POLICY}.everything_saveable)(x, w)"),
    _remat("remat_dots", text=f"jax.checkpoint(f, prevent_cse=False, {_POLICY}.dots_saveable)(x, w)"),
    _remat("remat_names", text=f"jax.checkpoint(f, {_POLICY}.save_only_these_names('kept'))(x, w)"),
)

_custom = partial(Layer, takes="trees", may_close_over=False)
_custom_vjp = partial(_custom, kind="custom_vjp", fits=_has_no_forward_mode, enter=_with_own_vjp)
_custom_jvp = partial(_custom, kind="custom_jvp", enter=_with_own_jvp)
_CUSTOM = (
    _custom_vjp("custom_vjp", text="with_vjp(f, lambda dx, dw: (dx, dw))(x, w)", is_transparent=True),
    _custom_vjp("custom_vjp_none", text="with_vjp(f, lambda dx, dw: (dx, None))(x, w)"),
    _custom_vjp("custom_vjp_zeros", text="with_vjp_of_zeros(f)(x, w)[0]", takes="arrays"),
    _custom_jvp("custom_jvp", text="with_jvp_of(f, f)(x, w)", is_transparent=True),
    _custom_jvp("custom_jvp_zeros", text="with_jvp_of_zeros(f)(x, w, lax.stop_gradient(x))", takes="arrays"),
)

_ref = partial(Layer, kind="ref", since="0.7.2")
_OTHERS = (
    _ref("ref_read", text="f(jax.new_ref(x)[...], jax.new_ref(w)[:, :])"),
    _ref("ref_write", text="accumulated(f, x, w)"),
    Layer("eval_shape", "eval_shape", "f(x, w).astype(jax.eval_shape(f, x, w).dtype)"),
    Layer(
        "export",
        "export",
        "exported(f, x, w)",
        fits=_can_be_exported,
        enter=lambda context: replace(context, exported=True),
    ),
)

TRANSFORMS = by_name(*_JITS, *_DERIVATIVES, *_VMAPS, *_CONTROL, *_REMATS, *_CUSTOM, *_OTHERS)
