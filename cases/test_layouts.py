"""The order of dimensions in memory is independent of the sharding, and never changes a value."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax.sharding import PartitionSpec as P

from shardcheck.cases.common import on_one_mesh, on_two_meshes
from shardcheck.compat import need, skip_before
from shardcheck.compat.spellings import dim_order, local_layout, with_dim_order
from shardcheck.suite import StrictSuite

BY_COLUMNS = (1, 0)


class Layouts(StrictSuite):
    def setUp(self):
        skip_before("0.4.31", "layouts by order of dims")
        self.on.require_values()

    @on_one_mesh(modes=["jit"])
    @parameterized.product(argument=("numpy", "uncommitted", "placed"), where=("mesh", "one_device"))
    def test_argument(self, on, argument, where):
        """Asking for a column-major argument never changes its values: it is converted, or rejected."""
        x = on.array(rank=2)
        sharding = on.sharding(P(on.widest)) if where == "mesh" else jnp.asarray(x).sharding
        given = {"numpy": x, "uncommitted": jnp.asarray(x), "placed": jax.device_put(x, sharding)}[argument]
        with self.assertWorksOrRefused("^ValueError: .*ayout"):
            self.assertValues(on.run(lambda a: a * 2, given, in_shardings=with_dim_order(BY_COLUMNS, sharding)), x * 2)

    @on_two_meshes(modes=["jit"])
    def test_result(self, on):
        """A column-major result has that order, its sharding and its values, and can be used again."""
        x, spec = on.array(rank=2), on.spec(rank=2)
        result = on.run(lambda a: a + 1, on.put(x, spec), out_shardings=with_dim_order(BY_COLUMNS, on.sharding(spec)))
        self.assertSharded(result, x + 1, spec)
        self.assertEqual(dim_order(result), BY_COLUMNS)
        self.assertValues(on.run(lambda a: a.reshape(-1) * 2, result), (2 * x + 2).ravel())

    @on_one_mesh(modes=["eager"], each=("same_spec", "other_spec"))
    def test_device_put(self, on, kind):
        """device_put can make a value column-major and then reshard it, without changing its values."""
        x, spec = on.array(rank=2), on.spec(rank=2)
        by_columns = jax.device_put(on.put(x, spec), with_dim_order(BY_COLUMNS, on.sharding(spec)))
        self.assertSharded(by_columns, x, spec)
        self.assertEqual(dim_order(by_columns), BY_COLUMNS)
        target = spec if kind == "same_spec" else P(None, on.widest)
        self.assertSharded(on.put(by_columns, target), x, target)

    @on_one_mesh(modes=["eager"])
    def test_column_major_numpy(self, on):
        """A NumPy source that is column-major, or a strided view, is placed by its values."""
        x, spec = on.array(rank=2), on.spec(rank=2)
        for source in (np.asfortranarray(x), np.repeat(x, 2, 1)[:, ::2], x[::-1].copy()[::-1]):
            self.assertSharded(on.put(source, spec), x, spec)

    @on_one_mesh(modes=["jit"])
    def test_constraint(self, on):
        """A layout constraint on an intermediate changes neither its values nor its sharding, in a gradient too."""
        x, spec = on.array(rank=2), on.spec(rank=2)
        pin = need("jax.experimental.layout.with_layout_constraint")
        square = lambda a: pin(on.constrain(a, spec), local_layout(BY_COLUMNS)) ** 2
        both = lambda a: on.constrain((square(a), jax.grad(lambda b: square(b).sum())(a)), spec)
        self.assertSharded(on.run(both, x), (x**2, 2 * x), spec)

    @on_one_mesh(modes=["jit"])
    def test_donation_across_orders(self, on):
        """A donated row-major argument does not make a column-major result wrong."""
        x, spec = on.array(rank=2), on.spec(rank=2)
        options = {"donate_argnums": 0, "out_shardings": with_dim_order(BY_COLUMNS, on.sharding(spec))}
        with self.assertWorksOrRefused("ayout"):
            self.assertSharded(on.run(lambda a: a + 1, on.put(x, spec) + 0, **options), x + 1, spec)


if __name__ == "__main__":
    absltest.main()
