"""The APIs other than `with_sharding_constraint` that take a spec, in one form for the families that test errors."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

from shardcheck.compat import need, reshard, shard_map, skip_before


@dataclass(frozen=True)
class Construct:
    """An API that takes a spec. `call(on, tree, specs)` returns `tree` sharded as `specs`.

    A construct with `since` needs that jax release, and runs on Explicit axes.
    """

    call: Callable
    since: str = ""
    takes_trees: bool = True

    def on(self, on):
        if not self.since:
            return on
        skip_before(self.since, "this construct")
        return on.typed("Explicit")

    def apply(self, on, tree, specs):
        return on.run(lambda value: self.call(on, value, specs), tree)


def same(tree):
    return jax.tree.map(lambda leaf: leaf * 1, tree)


def as_blocks(on, tree, specs):
    """Test the in_specs of shard_map. The out_specs are the first of those specs, or empty if that one is invalid."""
    first = jax.tree.leaves(specs, is_leaf=lambda node: isinstance(node, P))[0]
    return shard_map(same, on.mesh, (specs,), first if set(first) <= {None, *on.axes} else P())(tree)


def from_blocks(on, tree, specs):
    """Test the out_specs of shard_map. Each device slices its own rows out of the whole array."""

    def own_rows(leaf):
        rows = len(leaf) // on.sizes[on.widest]
        return jax.lax.dynamic_slice_in_dim(leaf, jax.lax.axis_index(on.widest) * rows, rows)

    return shard_map(lambda whole: jax.tree.map(own_rows, whole), on.mesh, P(), specs)(tree)


def explicit_axes(on, tree, specs):
    inner = need("jax.sharding.explicit_axes")(same, in_sharding=(specs,))
    return need("jax.sharding.auto_axes")(inner, out_sharding=specs)(tree)


def shape_with(on, x, spec):
    shape = jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=spec)
    return reshard(x, jax.jit(same).trace(shape).jaxpr.out_avals[0].sharding.spec)


def out_sharding(call, since="0.7.1"):
    return Construct(lambda on, x, spec: call(x, spec), since, takes_trees=False)


CONSTRUCTS = {
    "in_shardings": Construct(lambda on, tree, specs: jax.jit(same, in_shardings=(on.target(specs),))(tree)),
    "out_shardings": Construct(lambda on, tree, specs: jax.jit(same, out_shardings=on.target(specs))(tree)),
    "device_put": Construct(lambda on, tree, specs: jax.device_put(tree, specs), "0.8.2"),
    "in_specs": Construct(as_blocks),
    "out_specs": Construct(from_blocks),
    "reshard": Construct(lambda on, tree, specs: reshard(tree, specs), "0.7.1"),
    "auto_axes": Construct(
        lambda on, tree, specs: need("jax.sharding.auto_axes")(same, out_sharding=specs)(tree), "0.7.1"
    ),
    "explicit_axes": Construct(explicit_axes, "0.7.1"),
    "shape": Construct(shape_with, "0.7.1", takes_trees=False),
    "dot": out_sharding(lambda x, spec: jnp.dot(x, np.eye(x.shape[1], dtype="f"), out_sharding=spec)),
    "einsum": out_sharding(lambda x, spec: jnp.einsum("ij,jk", x, np.eye(x.shape[1], dtype="f"), out_sharding=spec)),
    "reshape": out_sharding(lambda x, spec: jnp.reshape(x.ravel(), x.shape, out_sharding=spec)),
    "reshape_by_columns": out_sharding(lambda x, spec: jnp.reshape(x.T.ravel(), x.shape, "F", out_sharding=spec)),
    "matmul": out_sharding(lambda x, spec: jnp.matmul(x, np.eye(x.shape[1], dtype="f"), out_sharding=spec)),
    "repeat": out_sharding(lambda x, spec: jnp.repeat(x, 1, axis=1, out_sharding=spec)),
    "array": out_sharding(lambda x, spec: jnp.array(x, out_sharding=spec), "0.8.0"),
    "zeros_like": out_sharding(lambda x, spec: x + jnp.zeros_like(x, out_sharding=spec), "0.8.0"),
    "gather": out_sharding(lambda x, spec: x.at[np.arange(len(x))].get(out_sharding=spec)),
    "scatter": out_sharding(lambda x, spec: x.at[np.arange(2)].add(0.0, out_sharding=spec), "0.8.0"),
    "zeros": out_sharding(lambda x, spec: x + jnp.zeros(x.shape, out_sharding=spec)),
    "broadcast_to": out_sharding(lambda x, spec: x + jnp.broadcast_to(0.0, x.shape, out_sharding=spec)),
    "random": out_sharding(lambda x, spec: x + 0 * jax.random.bits(jax.random.key(0), x.shape, out_sharding=spec)),
}
