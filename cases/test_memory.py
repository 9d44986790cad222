"""A value lives in the kind of memory that was asked for, and can be used there like any other value."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax.sharding import PartitionSpec as P

from shardcheck.cases.common import on_one_mesh, on_two_meshes
from shardcheck.compat import need, skip_before
from shardcheck.suite import NAMED, StrictSuite

USES = {
    "row": lambda a: a[1],
    "rows": lambda a: a[1:3],
    "strided": lambda a: a[::2],
    "gather": lambda a: a[np.array([0, 2])],
    "transpose": lambda a: a.T,
    "reshape": lambda a: a.reshape(-1),
    "astype": lambda a: a.astype("int32"),
    "add_scalar": lambda a: a + 1,
    "copy": lambda a: a.copy(),
}


def in_memory(on, spec, kind):
    return on.sharding(spec).with_memory_kind(kind)


class Memory(StrictSuite):
    def setUp(self):
        skip_before("0.7.1", "host memory kinds on CPU")
        self.on.require_values()

    @on_two_meshes(modes=["eager"])
    @parameterized.product(source=("device", "pinned_host"), target=("device", "pinned_host", "unpinned_host"))
    def test_device_put(self, on, source, target):
        """device_put moves a value to another memory, with or without a change of layout."""
        x, spec = on.array(rank=2), on.spec(rank=2)
        start = jax.device_put(x, in_memory(on, spec, source))
        for due in (in_memory(on, spec, target), in_memory(on, P(None, on.widest), target)):
            self.assertSharded(jax.device_put(start, due), x, due)

    @on_one_mesh(modes=NAMED, each=("constraint", "device_put"))
    def test_moved_inside(self, on, way):
        """A constraint or a device_put with a memory kind puts the result in that memory."""
        x, due = on.array(rank=2), in_memory(on, on.spec(rank=2), "pinned_host")
        move = jax.lax.with_sharding_constraint if way == "constraint" else jax.device_put
        options = {"out_shardings": due} if on.jitted else {}
        self.assertSharded(on.run(lambda a: move(a + 1, due), on.put(x, P()), **options), x + 1, due)

    @on_one_mesh(modes=["jit"])
    @parameterized.product(source=("device", "pinned_host"), target=("device", "pinned_host"))
    def test_jit_boundary(self, on, source, target):
        """out_shardings decides the result's memory, wherever the argument was."""
        x, spec = on.array(rank=2), on.spec(rank=2)
        step = lambda a: jax.device_put(a, in_memory(on, spec, "device")) + 1
        due = in_memory(on, spec, target)
        self.assertSharded(on.run(step, jax.device_put(x, in_memory(on, spec, source)), out_shardings=due), x + 1, due)

    @on_one_mesh(modes=["eager"], each=USES)
    def test_used_on_host(self, on, use):
        """An array in pinned host memory can be indexed and computed with like any other."""
        x = on.array(rank=2)
        self.assertValues(use(jax.device_put(x, in_memory(on, P(on.widest), "pinned_host"))), use(x))

    @on_one_mesh(modes=["eager"])
    def test_like(self, on):
        """zeros_like, and a constructor given the sharding, keep the memory kind."""
        x, due = on.array(rank=2), in_memory(on, on.spec(rank=2), "pinned_host")
        self.assertSharded(jax.make_array_from_callback(x.shape, due, x.__getitem__), x, due)
        self.assertSharded(jnp.zeros_like(jax.device_put(x, due)), 0 * x, due)

    @on_one_mesh(modes=["jit"], each=("device", "pinned_host"))
    def test_donation(self, on, target):
        """A donated argument never decides the memory of the result."""
        x, spec = on.array(rank=2), on.spec(rank=2)
        donated, due = jax.device_put(x, in_memory(on, spec, "pinned_host")), in_memory(on, spec, target)
        step = lambda a: jax.device_put(a, in_memory(on, spec, "device")) + 1
        self.assertSharded(on.run(step, donated, donate_argnums=0, out_shardings=due), x + 1, due)

    @on_one_mesh(modes=["jit"])
    def test_export(self, on):
        """The memory kinds of arguments and results survive serialization."""
        x, due = on.array(rank=2), in_memory(on, on.spec(rank=2), "pinned_host")
        arriving = jax.device_put(x, due)
        exported = need("jax.export.export")(jax.jit(lambda a: a, in_shardings=due, out_shardings=due))(arriving)
        restored = need("jax.export.deserialize")(exported.serialize())
        self.assertSharded(jax.jit(restored.call, out_shardings=due)(arriving), x, due)
        self.assertEqual([sharding.memory_kind for sharding in restored.out_shardings_jax(on.mesh)], ["pinned_host"])


if __name__ == "__main__":
    absltest.main()
