"""More functions for the middle of a stack: everyday ways to index, make, reshape and contract arrays.

`library` calls each function of jax in its plainest form, and jax's rules go wrong on the other forms: an empty slice,
a dimension of size 1, a third operand, a value that is not sharded at all. There are too many to pair with every layer.
"""

from ...compat.features import FIRST_WITH_VARYING_TYPES
from .context import Context
from .layer import Layer, by_name

_INDEXING = {
    "empty_slice": "jnp.concatenate([x[:, 9:12], x @ w, x[:, 3:3]], 1)",
    "strided_slice": "jnp.concatenate([x[:, ::2], x[:, -1:0:-2]], 1) @ w",
    "new_axis": "(x[:, None, ..., None] * w[None, :, :, None])[:, 0, :, 0]",
    "one_element": "x * x[:, 2][:, None] * w[1, -1]",
    "traced_index": "x * x[:, jnp.int32(2), None] * w[jnp.int32(1)]",
    "mask": "jnp.tile(x[:, np.arange(6) % 2 == 0], (1, 2)) @ w",
    "take_columns": "jnp.take(x, jnp.arange(6)[::-1], axis=1) @ jnp.take(w, jnp.arange(6), axis=0)",
    "take_along_axis": "jnp.take_along_axis(x @ w, jnp.ones_like(x, 'int32'), 1)",
    "dynamic_index": "x * lax.dynamic_index_in_dim(x @ w, jnp.int32(4), 1)",
    "set_in_w": "x @ w.at[::2, ::2].set(jnp.ones((3, 3)))",
    "set_in_constant": "x @ (w + jnp.zeros((6, 6)).at[::2, 1].set(2.0))",
    "set_scalar": "(x @ w).at[:, 0].set(1.0)",
    "add_at_indices": "(x @ w).at[:, np.array([0, 0, 3])].add(x[:, :3])",
    "multiply_at": "(x @ w).at[:, 1:3].multiply(2.0).at[:, 4].max(-9.0)",
    "update_with_constant": "lax.dynamic_update_slice_in_dim(x @ w, jnp.ones_like(x[:, :2]), 1, 1)",
    "segment_sum": "x @ jax.ops.segment_sum(w, jnp.arange(6) // 2, 6)",
}
_MAKING = {
    "like": "jnp.zeros_like(x) + jnp.full_like(x, 2.0) * (x @ w) + 0 * jnp.empty_like(x, 'int32')",
    "like_other_shape": "x @ (w + jnp.ones_like(x, shape=(6,)) + lax.full_like(w, 1, shape=()))",
    "array": "jnp.array(x) @ jnp.asarray([w[0], w[1], w[2], w[3], w[4], w[5]]).copy()",
    "ranges": "x * jnp.linspace(0, 1, 6) @ (w + jnp.diag(jnp.arange(6.0)) + lax.broadcasted_iota('f', (6, 6), 1))",
    "one_hot": "jax.nn.one_hot(jnp.argmax(x + 9 * jnp.arange(6), 1), 6) @ w + x",
    "triangle": "jnp.triu(x[:, :, None] * w).sum(1)",
    "pad_modes": "sum(jnp.pad(x, ((0, 0), (2, 1)), mode)[:, 3:] for mode in ('wrap', 'symmetric', 'mean')) @ w",
    "pad_interior": "lax.pad(x[:, :3] @ w[:3, :3], 0.0, ((0, 0, 0), (1, 0, 1)))",
    "random_like": "x @ w * jax.random.bernoulli(jax.random.split(jax.random.key(0))[1], 0.5, (6,))",
    "key_per_row": "x @ w + jax.vmap(lambda n: jax.random.uniform(jax.random.fold_in(jax.random.key(0), n), (6,)))"
    "(jnp.ones_like(x[:, 0], 'int32'))",
}
_RESHAPING = {
    "size_1_dims": "(x @ w).reshape(len(x), 1, 6, 1).reshape(1, len(x), 6).squeeze(0)",
    "flat": "(x @ w).ravel().reshape(x.shape)",
    "expand": "jnp.broadcast_to(jnp.expand_dims(x, (0, 2)), (2, len(x), 3, 6)).mean((0, 2)) @ w",
    "stack": "jnp.stack(list(jnp.moveaxis(x @ w, 1, 0)), -1)",
    "roll": "jnp.flip(jnp.roll(x @ w, 2, 1), 1)",
    "repeat": "jnp.repeat(x @ w, 2, 1)[:, 1:7]",
    "diff": "jnp.diff(x @ w, axis=1, prepend=0.0)",
    "bitcast": "x @ w * lax.bitcast_convert_type(lax.bitcast_convert_type(jnp.ones_like(x), 'int8'), 'float32')",
    "fourier": "jnp.fft.irfft(jnp.conj(jnp.fft.rfft(x @ w)))",
}
_COMPUTING = {
    "scalars": "jnp.where(x < 9, jnp.clip(x @ w, -9, 9) ** 2, 0) + lax.select(True, x, x) + 2.0**x",
    "outer": "(x[:, :, None] * x[:, None, :] + w).mean(1)",
    "vector_products": "x * (x @ w[0])[:, None] + jnp.vecdot(x, x)[:, None] + jnp.tensordot(x, w, 1)",
    "batched_product": "jnp.einsum('rij,rj->ri', x[:, :, None] * w, x)",
    "reductions": "x * jnp.prod(jnp.cos(x @ w), 1, keepdims=True) + jax.nn.logsumexp(x, 1)[:, None]",
    "norm": "x @ w / (1 + jnp.linalg.norm(x + 2, axis=1, keepdims=True))",
    "scans": "lax.associative_scan(jnp.add, x @ w, axis=1) + jnp.cumprod(jnp.cos(x), 1)",
    "top_k": "lax.top_k(jnp.tanh(x @ w) + 3 * jnp.arange(6), 6)[0]",
    "matrices": "jnp.linalg.cholesky(x[:, :, None] * x[:, None, :] + w @ w.T + jnp.eye(6)).sum(2)",
    "attention": "jax.nn.dot_product_attention(*[(x @ w).reshape(-1, 2, 1, 3)] * 3).reshape(x.shape)",
    "map_whole_batches": "lax.map(lambda v: x * v, w, batch_size=3).sum(0)",
    "scan_of_nothing": "lax.scan(lambda h, v: (h * v, h), x @ w, w[:0])[0]",
    "cond_of_constants": "x @ lax.cond(w[0, 0] < 9, lambda: w, lambda: jnp.eye(6))",
}
_FIRST = {"vector_products": "0.4.31", "attention": "0.4.31", "map_whole_batches": "0.4.31"}
# Elsewhere these idioms break jax's type rules themselves, so its error is correct.
_FITS = {
    "cond_of_constants": lambda context: context.weights == "replicated",  # Both branches must have one type.
    "take_along_axis": lambda context: not context.has_reduced_rows,  # Indices cannot be reduced.
}

_ONE_AXIS, _BOTH_AXES = "P(None, 'y')", "P(None, ('x', 'y'))"


def _has_both_axes(context: Context) -> bool:
    return context.split == ("x",) and len(context.explicit) == 2 and context.weights == "replicated"


def _contraction(name: str, text: str, since: str = FIRST_WITH_VARYING_TYPES) -> Layer:
    """Makes an idiom that contracts over a sharded dimension, so that jax must be told where the result goes."""
    return Layer(name, "idiom", text, _has_both_axes, since=since)


_CONTRACTIONS = (
    _contraction(
        "three_operands",
        f"jnp.einsum('ri,ij,jk->rk', x, <<reshard(w, {_ONE_AXIS})||w>>, <<reshard(w, P('y'))||w>>"
        "<<, out_sharding=$rows>>)",
    ),
    _contraction(
        "three_operands_to_vector",
        "jnp.einsum('i,ri,i->r', w[0], <<reshard(x, P('x', 'y'))||x>>, w[1]<<, out_sharding=$rows>>)[:, None] * x",
    ),
    _contraction(
        "two_axes_unreduced",
        f"<<reshard(>>jnp.dot(<<reshard(x, {_BOTH_AXES})||x>>, <<reshard(w, P(('x', 'y')))||w>>"
        "<<, out_sharding=P(unreduced={'x', 'y'})>>)<<, $rows)>>",
        since="0.7.0",
    ),
    _contraction(
        "columns_split",
        "<<reshard(>>jax.nn.softmax(x @ <<reshard(w, P(None, 'y'))||w>>)<<, $rows)>>",
    ),
    _contraction(
        "rows_and_columns_broadcast",
        "<<reshard(>>x[:, :1] * <<reshard(w[:1], P(None, 'y'))||w[:1]>> + x<<, $rows)>>",
    ),
)


def _plain(name: str, text: str) -> Layer:
    return Layer(name, "idiom", text, _FITS.get(name, lambda context: True), since=_FIRST.get(name, "0"))


_PLAIN = _INDEXING | _MAKING | _RESHAPING | _COMPUTING
IDIOMS = by_name(*(_plain(name, text) for name, text in _PLAIN.items()), *_CONTRACTIONS)
