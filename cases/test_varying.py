"""shard_map with check_vma on is correct when values and control flow differ between devices."""

import jax
import jax.numpy as jnp
import jax.scipy.sparse.linalg
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax
from jax.sharding import PartitionSpec as P

from shardcheck.cases.common import on_one_mesh, on_three_devices, on_two_meshes
from shardcheck.compat import need, shard_map, skip_before
from shardcheck.suite import StrictSuite

# Each gives `first(value)` on device 0 and `second(value)` on the others.
BRANCHES = {
    "cond": lambda me, first, second, value: lax.cond(me < 1, first, second, value),
    "switch": lambda me, first, second, value: lax.switch(me, [first, second], value),
    "where": lambda me, first, second, value: jnp.where(me < 1, first(value), second(value)),
}
SOLVERS = {
    "cg": lambda scale, b: jax.scipy.sparse.linalg.cg(lambda v: v * scale, b, tol=1e-7)[0],
    "bicgstab": lambda scale, b: jax.scipy.sparse.linalg.bicgstab(lambda v: v * scale, b, tol=1e-7)[0],
    "gmres": lambda scale, b: jax.scipy.sparse.linalg.gmres(lambda v: v * scale, b, tol=1e-7, restart=3)[0],
    "solve": lambda scale, b: jnp.linalg.solve(jnp.diag(scale), b),
}


class Varying(StrictSuite):
    def setUp(self):
        skip_before("0.6.1", "jax.shard_map")

    @on_three_devices(each=BRANCHES)
    def test_gradient_through_branches(self, on, branch):
        """When devices take different branches, a replicated input's gradient sums all the branches taken."""
        body = lambda w: branch(lax.axis_index(on.axes), lambda v: 10 * v, lambda v: -v, w)
        loss = lambda w: jax.shard_map(body, mesh=on.mesh, in_specs=P(), out_specs=P(on.axes))(w).sum()
        want = np.full(2, 11.0 - on.mesh.size, "float32")
        self.assertValues(on.run(jax.grad(loss), on.counting(2)), want, exact=True)

    @on_three_devices(each=("cond",), timeout=6)
    def test_gradient_of_shared_factor(self, on, name):
        """When each branch multiplies per-device data by a replicated value, that value's gradient comes back."""
        x, w = on.counting(on.mesh.size, 2, 2), on.counting(2, 2)
        body = lambda a, b: BRANCHES[name](lax.axis_index(on.axes), lambda v: v * a[0], lambda v: a[0] * v.T, b)[None]
        loss = lambda b: shard_map(body, on.mesh, (P(on.axes), P()), P(on.axes))(x, b).sum()
        self.assertValues(on.run(jax.grad(loss), w), x[0] + x[1:].sum(0).T)

    @on_one_mesh(modes=["jit"], each=("cond", "while_loop", "where"))
    def test_varying_result_is_not_replicated(self, on, kind):
        """check_vma rejects P() for a result that a device's own index has decided."""
        by_index = {
            "cond": lambda me, w: lax.cond(me < 1, lambda: 10 * w, lambda: -w),
            "while_loop": lambda me, w: lax.while_loop(lambda v: v.sum() < 9 * me, lambda v: v + 1, w),
            "where": lambda me, w: jnp.where(me < 1, 10 * w, -w),
        }[kind]
        body = lambda w: by_index(lax.axis_index(on.axes), w)
        with self.assertRefused(Exception, "(?i)replicat|varying"):
            on.run(jax.shard_map(body, mesh=on.mesh, in_specs=P(), out_specs=P()), on.counting(2))

    @on_three_devices(each=list(SOLVERS))
    @parameterized.named_parameters(("shared_matrix", True), ("own_matrix", False))
    def test_solver(self, on, name, is_shared):
        """A linear solver works on per-device data."""
        scale, spec = np.array([[2, 2, 2]] * on.mesh.size, "float32"), P(on.axes)
        b, body = on.counting(on.mesh.size, 3) + 0.5, lambda s, v: SOLVERS[name](s[0], v[0])[None]
        self.assertValues(on.run(shard_map(body, on.mesh, (P() if is_shared else spec, spec), spec), scale, b), b / 2)

    @on_two_meshes(modes=["jit"])
    def test_type_says_what_varies(self, on):
        """A sum over one axis may be returned as replicated over that axis, and over no other."""
        x, axis = on.counting(on.mesh.size, 2), on.axes[0]
        total = lambda out: shard_map(lambda block: lax.psum(block, axis), on.mesh, P(on.axes), out)
        want = x.reshape(on.sizes[axis], -1, 2).sum(0)
        self.assertSharded(on.run(total(P(on.axes[1:])), x), want, P(on.axes[1:]))
        with self.assertRefused(ValueError, "(?i)replicat"):
            on.run(shard_map(lambda block: block + 1, on.mesh, P(on.axes), P()), x)

    @on_two_meshes(modes=["jit-bare"])
    def test_smap(self, on):
        """smap is manual on one axis, and maps over the dimension that in_axes names."""
        on, x, axis = on.typed("Auto"), on.array(rank=2), on.widest
        total = need("jax.smap")(lambda block: lax.psum(block.sum(1), axis), in_axes=1, out_axes=None, axis_name=axis)
        self.assertValues(on.run(total, on.put(x, P(None, axis))), x.sum(1))

    @on_one_mesh(modes=["jit"])
    def test_axis_size(self, on):
        """axis_size gives the size of a manual axis, and the product for a tuple of them."""
        x, spec = on.counting(on.mesh.size), P(on.axes)
        scaled = shard_map(lambda block: block * lax.axis_size(on.axes) + lax.axis_size(on.widest), on.mesh, spec, spec)
        self.assertSharded(on.run(scaled, x), x * on.mesh.size + on.sizes[on.widest], spec)

    @on_one_mesh(modes=["jit"])
    def test_named_collectives(self, on):
        """pshuffle, pswapaxes and pmean are the permutation, the exchange and the mean that they are named for."""
        axis, size = on.widest, on.sizes[on.widest]
        x, order = on.counting(size, size), [*range(1, size), 0]
        body = lambda b: (lax.pshuffle(b, axis, order), lax.pswapaxes(b, axis, 1), lax.pmean(b, axis) + 0 * b)
        got = on.run(shard_map(body, on.mesh, P(axis), P(axis)), x)
        self.assertSharded(got, (x[order], x.T, x.mean(0, keepdims=True) + 0 * x), P(axis))

    @on_one_mesh(modes=["eager"])
    def test_printed_eagerly(self, on):
        """Outside jit, printing a value in a body shows the shard of each device."""
        on.require_values()
        on.require_one_process("it prints every device's block")
        x, spec, printed = on.counting(on.mesh.size) * 111, P(on.axes), []
        on.run(shard_map(lambda block: printed.append(str(block)) or block, on.mesh, spec, spec), on.put(x, spec))
        self.assertEqual([line for line in printed[0].splitlines() if line.startswith("[")], [f"[{v:g}.]" for v in x])


if __name__ == "__main__":
    absltest.main()
