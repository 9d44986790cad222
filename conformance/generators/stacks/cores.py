"""The function in the middle of a stack. Each is smooth and bounded, and uses another few of jax's primitives.

The families `ops` and `library` try ops on their own. These are here for the rules that only a stack reaches.
"""

from functools import partial

from .context import Context
from .layer import Layer, by_name


def _can_call_back(context: Context) -> bool:
    """jax exports no callback, and has none where only some axes are manual."""
    is_partly_manual = context.manual and (context.auto or context.explicit)
    return not (context.exported or context.in_partitioner or is_partly_manual)


def _can_call_back_for_values(context: Context) -> bool:
    return _can_call_back(context) and not context.derivatives


_core = partial(Layer, kind="core")
_SHAPE = "jax.ShapeDtypeStruct(x.shape, x.dtype)"
NARROW_CORE = "bfloat16"
CORES = by_name(
    _core("matmul", text="jnp.tanh(x @ w)"),
    _core("scale", text="jnp.sin(x * w[0])"),
    _core("identity", text="x"),
    _core("exp", text="jnp.exp(-x * x)"),
    _core("fan_out", text="x + x"),
    _core("fan_out_w", text="x @ (w + w)"),
    _core("penalty", text="x + (w + w).sum() / 36"),
    _core("add_whole", text="jnp.sin(x + jnp.tile(w[:1], (len(x), 1)))"),
    _core("where", text="jnp.where(jnp.arange(6) < 3, x @ w, 0.5)"),
    _core("einsum", text="jnp.einsum('ri,ij,kj->rk', jnp.sin(x), w, w)"),
    _core("softmax", text="jax.nn.softmax(x @ w.T)"),
    _core("normalize", text="(x - x.mean(1, keepdims=True)) * lax.rsqrt(x.var(1, keepdims=True) + 1) * w[1]"),
    _core("named", text="jnp.sin(checkpoint_name(jnp.sin(x @ w), 'kept'))"),
    _core("stop_gradient", text="jnp.sin(x @ lax.stop_gradient(w))"),
    _core("barrier", text="jnp.sin(jnp.matmul(*lax.optimization_barrier((x, w))))", since="0.5.1"),
    _core(NARROW_CORE, text="jnp.sin(x.astype(jnp.bfloat16) @ w.astype(jnp.bfloat16)).astype(x.dtype)"),
    _core("view", text="x * jnp.cos(lax.stop_gradient(x).view(jnp.complex64).view(x.dtype) @ w)"),
    _core(
        "embedding",
        text="x * w.at[jnp.ones_like(x[:, 0], 'int32')].get(<<out_sharding=$rows>>)",
        fits=lambda context: context.split,
    ),
    _core("take", text="jnp.sin(x[:, np.array([2, 0, 1, 5, 5, 3])] @ w)"),
    _core("scatter", text="x.at[:, 1].set(jnp.sin(x @ w[0])).at[:, 2:4].add(0.5)"),
    _core(
        "dynamic_update",
        text="lax.dynamic_update_slice(x, lax.dynamic_slice_in_dim(x @ w, jnp.int32(1), 2, 1), (0, 3))",
    ),
    _core("pad", text="sum(jnp.pad(x, ((0, 0), (1, 1)), mode)[:, 2:] for mode in ('constant', 'reflect', 'edge')) @ w"),
    _core("split", text="jnp.concatenate(jnp.split(jnp.sin(x @ w), 2, 1)[::-1], 1)"),
    _core(
        "constants", text="jnp.sin(x @ w + sum(jnp.split(np.arange(12, dtype='f'), 2)) * jnp.tril(jnp.ones((6, 6)))[2])"
    ),
    _core("reshape", text="jnp.sin(x.reshape(-1, 2, 3).swapaxes(1, 2).reshape(x.shape) @ w.ravel().reshape(6, 6))"),
    _core("cumsum", text="jnp.sin(jnp.cumsum(x[:, ::-1] * w[0], 1))"),
    _core("sort", text="jnp.sort(jnp.tanh(x) - 3 * jnp.arange(6), 1) @ w / 9"),
    _core("max", text="x * jnp.tanh((jnp.sin(x @ w) + 3 * jnp.arange(6)).max(1, keepdims=True) - 15)"),
    _core("conv", text="jnp.tanh(lax.conv(x[:, None], w[None, :1, :3], (1,), 'SAME')[:, 0])"),
    _core("pool", text="lax.reduce_window(x @ w, 0.0, lax.add, (1, 3), (1, 1), 'SAME')"),
    _core("solve", text="jnp.linalg.solve(w + 3 * jnp.eye(6), x.T).T"),
    _core("random", text="x * jax.random.uniform(jax.random.key(0), (6,)) @ w"),
    _core("softplus", text="jax.nn.softplus(x @ w) * jax.nn.sigmoid(jnp.ones_like(x))"),
    _core(
        "callback",
        text=f"sum(jax.pure_callback(lambda a: (a / 2, -a), ({_SHAPE},) * 2, x, vmap_method='sequential')) @ w + x",
        fits=_can_call_back_for_values,
        since="0.4.35",
    ),
    _core("debug", text="jax.debug.callback(lambda a: None, x) or jnp.sin(x @ w)", fits=_can_call_back),
    _core(
        "inspect",
        text="<<jax.debug.inspect_array_sharding(x, callback=id) or >>jnp.sin(x @ w)",
        fits=_can_call_back,
    ),
)
