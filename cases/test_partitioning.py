"""custom_partitioning passes its callbacks the correct shapes, shardings and meshes."""

import jax.numpy as jnp
from absl.testing import absltest
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from shardcheck.compat import def_partition
from shardcheck.suite import JIT, StrictSuite, case, several_devices


def elementwise(body, seen):
    """A custom op that keeps its operand's layout, and records in `seen` what its callbacks were given."""
    op = custom_partitioning(body)

    def partition(mesh, args, result):
        seen.update(mesh=mesh, arg=args[0], result=result)

        def lower(block):
            seen["block"] = block.shape
            return body(block)

        return mesh, lower, args[0].sharding, (args[0].sharding,)

    def_partition(op, partition, lambda mesh, args, result: args[0].sharding, "i j -> i j")
    return op


class Partitioning(StrictSuite):
    one_mesh_in = 4

    @case(modes=JIT)
    def test_callback_sees_constraint(self, on):
        """partition gets global shapes and the constrained layout, and its lowering gets one shard."""
        x, spec = on.array(rank=2), on.spec(rank=2)
        seen = {}
        op = elementwise(lambda a: a + 1, seen)
        result = on.run(lambda a: op(on.constrain(a * 2, spec)), on.put(x, P()))
        self.assertSharded(result, 2 * x + 1, spec)
        if on.mesh.size > 1:
            self.assertEqual((seen["arg"].shape, seen["result"].shape), (x.shape, x.shape))
            self.assertPlaced([seen["arg"].sharding, seen["result"].sharding], x.shape, spec)
            self.assertEqual(seen["block"], result.addressable_shards[0].data.shape)

    @case(modes=JIT, where=several_devices)
    def test_callback_sees_named_shardings(self, on):
        """A caller who only uses NamedSharding has callbacks that get one, on the caller's mesh."""
        x, spec = on.array(rank=2), on.spec(rank=2)
        seen = {}
        self.assertSharded(on.run(elementwise(lambda a: a + 1, seen), on.put(x, spec)), x + 1, spec)
        self.assertTrue(isinstance(seen["arg"].sharding, NamedSharding), "the callback got no NamedSharding")
        self.assertEqual(dict(seen["mesh"].shape), on.sizes)

    @case(modes=["jit"], where=several_devices, each=("Auto", "Explicit"))
    def test_callback_sees_axis_types(self, on, kind):
        """The callback's mesh has the caller's axis types."""
        on, x, spec, seen = on.typed(kind), on.array(rank=2), on.spec(rank=2), {}
        self.assertValues(on.run(elementwise(lambda a: a + 1, seen), on.put(x, spec)), x + 1)
        self.assertTrue(seen["mesh"].axis_types == on.mesh.axis_types, "the callback's mesh has other axis types")

    @case(modes=["jit"], each=("numpy", "jax"))
    def test_array_constant(self, on, kind):
        """The function can close over an array, or jax raises a clear error that says it cannot."""
        x, weights = on.counting(on.mesh.size, 3), on.counting(1, 3)
        constant = weights if kind == "numpy" else jnp.asarray(weights)
        with self.assertWorksOrRefused("^(ValueError|NotImplementedError): .*(?i:const|clos)"):
            result = on.run(elementwise(lambda a: a * constant, {}), on.put(x, P(on.widest)))
            self.assertSharded(result, x * weights, P(on.widest))

    @case(modes=["jit-bare"])
    def test_operand_is_moved_as_asked(self, on):
        """The operand reaches the lowering in the layout that partition returns, and axis names work in it."""
        x, axis = on.array(rank=2) % 7, on.widest
        op = custom_partitioning(lambda a: a.sum(0))

        def partition(mesh, args, result):
            return (
                mesh,
                lambda block: lax.psum(block.sum(0), axis),
                NamedSharding(mesh, P()),
                (NamedSharding(mesh, P(axis)),),
            )

        def_partition(op, partition, lambda mesh, args, result: NamedSharding(mesh, P()), "i j -> j")
        result = on.run(lambda a: on.constrain(op(a), P()), on.put(x, P(None, axis)))
        self.assertSharded(result, x.sum(0), P())

    @case(modes=["jit"], where=several_devices)
    def test_wrong_block_shape_refused(self, on):
        """A lowering whose result does not fit the layout that partition returned is rejected."""
        x, spec = on.array(rank=2), P(on.widest)

        def with_result_spec(result_spec):
            op = custom_partitioning(lambda a: a + 1)
            partition = lambda mesh, *_: (mesh, lambda b: b + 1, on.sharding(result_spec), (on.sharding(spec),))
            def_partition(op, partition, lambda *_: on.sharding(spec), "i j -> i j")
            return on.run(op, on.put(x, spec))

        self.assertSharded(with_result_spec(spec), x + 1, spec)
        with self.assertRefused(RuntimeError, "Mismatch in result shapes"):
            with_result_spec(P())

    @case(modes=["jit"])
    def test_one_device_skips_partition(self, on):
        """On one device the plain function runs, and partition is never called."""
        x = on.array(rank=2)
        seen = {}
        self.assertValues(on.run(elementwise(lambda a: a + 1, seen), x), x + 1)
        self.assertEqual(seen, {})


if __name__ == "__main__":
    absltest.main()
