"""Constraints survive when a function is exported with jax.export, serialized and read back."""

import jax
from absl.testing import absltest
from jax.sharding import PartitionSpec as P

from shardcheck.compat import need
from shardcheck.suite import JIT, StrictSuite, case, several_devices


def round_trip(on, fn, *args, vjp_order=0):
    platform = on.mesh.devices.flat[0].platform
    options = {} if platform == "cpu" else {"platforms": [platform]}
    exported = need("jax.export.export")(jax.jit(fn), **options)(*args)
    return need("jax.export.deserialize")(exported.serialize(vjp_order=vjp_order))


class Export(StrictSuite):
    one_mesh_in = 4

    @case(modes=JIT)
    def test_constraint_survives(self, on):
        """The function that is read back computes the same values in the same layout."""
        x, spec = on.array(rank=2), on.spec(rank=2)
        arriving = on.put(x, P())
        with on.context():
            restored = round_trip(on, lambda a: on.constrain(a + 1, spec) * 2, arriving)
        self.assertEqual(restored.nr_devices, on.mesh.size)
        self.assertSharded(on.run(restored.call, arriving), 2 * x + 2, spec)

    @case(modes=["jit"])
    def test_gradient_survives(self, on):
        """The serialized vjp still constrains a replicated cotangent."""
        x, spec = on.array(rank=2), on.spec(rank=2)
        restored = round_trip(on, lambda a: on.constrain(a + 1, spec) * 3, x, vjp_order=1)
        pull_back = lambda a, cotangent: jax.vjp(restored.call, a)[1](cotangent)[0]
        self.assertSharded(on.run(pull_back, on.put(x, P()), on.put(2 * x, P())), 6 * x, spec)

    @case(modes=["jit"])
    def test_tree_of_specs_survives(self, on):
        """Each leaf keeps its own spec."""
        x, specs = on.array(rank=2), {"a": P(on.widest), "b": P(None, on.axes)}
        restored = round_trip(on, lambda a: on.constrain({"a": a + 1, "b": a + 2}, specs), on.put(x, P()))
        self.assertSharded(on.run(restored.call, on.put(x, P())), {"a": x + 1, "b": x + 2}, specs)

    @case(modes=["jit"], where=several_devices)
    def test_other_device_count_refused(self, on):
        """A constrained function cannot be called on another number of devices."""
        x, spec = on.array(rank=2), on.spec(rank=2)
        restored = round_trip(on, lambda a: on.constrain(a + 1, spec), x)
        self.assertSharded(on.run(restored.call, on.put(x, P())), x + 1, spec)
        with self.assertRefused(Exception, rf"for {on.mesh.size} devices"):
            on.run(restored.call, jax.device_put(x, jax.devices()[0]))


if __name__ == "__main__":
    absltest.main()
