"""Source text for standalone scripts, where it has to know how releases differ."""

PER_DEVICE = """\
def per_device(f, axis, sharded, manual):
    if not sharded:
        return jax.vmap(f, axis_name=axis)
    body = lambda *xs: f(*(x[0] for x in xs))[None]
    if hasattr(jax, "shard_map"):
        return jax.shard_map(body, mesh=mesh, in_specs=P(axis), out_specs=P(axis), axis_names=manual, check_vma=False)
    from jax.experimental.shard_map import shard_map
    return shard_map(body, mesh, P(axis), P(axis), check_rep=False, auto=frozenset(mesh.axis_names) - manual)
"""

# The CPU's own LAPACK routine stands in for a user's foreign code. jaxlib loads it when it is first needed.
FOREIGN_CHOLESKY = """\
jnp.linalg.cholesky(np.eye(2))
def foreign_cholesky(ffi_call, a):
    results = jax.eval_shape(lambda: (a, a[..., 0, 0].astype("int32")))
    return ffi_call("lapack_spotrf_ffi", results, vmap_method="broadcast_all")(a, uplo=np.uint8(ord("L")))[0]
"""

INNER_MESH = '(jax.sharding.get_abstract_mesh() if hasattr(jax, "shard_map") else mesh)'
