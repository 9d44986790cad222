"""The definitions that the texts of layers may use. A stack's source has only those that it mentions."""

from ...compat.snippets import INNER_MESH

# Their first home was in jax.experimental.
_MOVED = '{0} = getattr(jax.sharding, "{0}", None) or pkgutil.resolve_name("jax.experimental.shard.{0}")'

HELPERS = {
    **{name: _MOVED.format(name) for name in ("reshard", "auto_axes", "explicit_axes")},
    "checkpoint_name": "from jax.ad_checkpoint import checkpoint_name",
    "key_bits": "key_bits = jax.random.key_data",
    "on_mesh": "on_mesh = lambda spec: NamedSharding(mesh, spec)",
    "on_inner_mesh": f"on_inner_mesh = lambda spec: NamedSharding({INNER_MESH}, spec)",
    "on_flat_mesh": """\
def on_flat_mesh(y):
    flat = jax.sharding.AbstractMesh((mesh.size,), ("all",), (jax.sharding.AxisType.Explicit,))
    with jax.sharding.use_abstract_mesh(flat):
        return reshard(y, P("all")) * 1""",
    "any_shard_map": """\
def any_shard_map(f, axis_names=frozenset(mesh.axis_names), check_vma=True, **specs):
    if hasattr(jax, "shard_map"):
        return jax.shard_map(f, mesh=mesh, axis_names=axis_names, check_vma=check_vma, **specs)
    from jax.experimental.shard_map import shard_map
    return shard_map(f, mesh, check_rep=check_vma, auto=frozenset(mesh.axis_names) - axis_names, **specs)""",
    "inner_shard_map": """\
def inner_shard_map(f, axis_names, check_vma, **specs):
    if hasattr(jax, "shard_map"):
        return jax.shard_map(f, axis_names=axis_names, check_vma=check_vma, **specs)
    from jax.experimental.shard_map import shard_map
    return shard_map(f, mesh, check_rep=check_vma, **specs)""",
    # Outside any trace, jit refuses an argument that is committed to another sharding.
    "dealt_out": "dealt_out = lambda x, where: jax.jit(lambda x: x, out_shardings=where)(x)",
    "summed": "summed = lambda gradient: reshard(gradient, P())",
    "summing": """\
def summing(f):
    return lambda *a: [reshard(r, P()) if jax.typeof(r).sharding.spec.unreduced else r for r in f(*a)]""",
    "summed_in_body": "summed_in_body = lambda gradient: lax.psum(gradient, 'x')",
    "padded": "padded = lambda y, axis: (np.arange(mesh.shape[axis]) == lax.axis_index(axis))[:, None, None] * y",
    "shifted": """\
def shifted(rows, axis, by):
    return lax.ppermute(rows, axis, [(i, (i + by) % mesh.shape[axis]) for i in range(mesh.shape[axis])])""",
    "partitioned": """\
def partitioned(f, x, w):
    from jax.experimental.custom_partitioning import custom_partitioning
    op, rows, whole = custom_partitioning(f), NamedSharding(mesh, P("x")), NamedSharding(mesh, P())
    into, out = (jax.tree.map(lambda _: rows, tree) for tree in (x, jax.eval_shape(f, x, w)))
    rule = "{}, i j -> {}".format(*(", ".join("r c" for _ in jax.tree.leaves(tree)) for tree in (into, out)))
    rule = {"sharding_rule": rule} if "sharding_rule" in op.def_partition.__code__.co_varnames else {}
    op.def_partition(lambda mesh, *_: (mesh, f, out, (into, whole)), lambda *_: out, **rule)
    return op(x, w)""",
    "with_jvp_of": """\
def with_jvp_of(f, primal):
    op = jax.custom_jvp(primal)
    op.defjvp(lambda primals, tangents: (op(*primals), jax.jvp(f, primals, tangents)[1]))
    return op""",
    "with_jvp_of_zeros": """\
def with_jvp_of_zeros(f):
    g = lambda x, w, more: f(x, w) + more
    dense = lambda t, like: 0 * like if isinstance(t, jax.custom_derivatives.SymbolicZero) else t
    op = jax.custom_jvp(g)
    op.defjvp(lambda primals, ts: jax.jvp(g, primals, tuple(map(dense, ts, primals))), symbolic_zeros=True)
    return op""",
    "with_vjp": """\
def with_vjp(f, keep):
    op = jax.custom_vjp(f)
    op.defvjp(lambda x, w: (f(x, w), (x, w)), lambda saved, ct: keep(*jax.vjp(f, *saved)[1](ct)))
    return op""",
    "with_vjp_of_zeros": """\
def with_vjp_of_zeros(f):
    both = lambda x, w: (f(x, w), jnp.sin(x))
    dense = lambda ct, like: 0 * like if isinstance(ct, jax.custom_derivatives.SymbolicZero) else ct
    backward = lambda saved, cts: jax.vjp(f, *saved)[1](dense(cts[0], saved[0]))
    op = jax.custom_vjp(both)
    op.defvjp(lambda x, w: (both(x.value, w.value), (x.value, w.value)), backward, symbolic_zeros=True)
    return op""",
    "accumulated": """\
def accumulated(f, x, w):
    total = jax.new_ref(jnp.zeros_like(x))
    total[...] = f(x, w)
    total[:, 1:3] += x[:, :2]
    return total[...]""",
    "exported": """\
def exported(f, x, w):
    from jax import export
    return export.export(jax.jit(f))(x, w).call(x, w)""",
}
