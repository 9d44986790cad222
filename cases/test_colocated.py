"""jax.experimental.colocated_python gives CPU devices and meshes that mirror the original ones."""

import jax
from absl.testing import absltest
from jax.sharding import NamedSharding

from shardcheck.compat import need, skip_before
from shardcheck.suite import NAMED, StrictSuite, case


def colocated(devices_or_mesh):
    return need("jax.experimental.colocated_python.colocated_cpu_devices")(devices_or_mesh)


class Colocated(StrictSuite):
    one_mesh_in = 4

    def setUp(self):
        skip_before("0.6.2", "colocated devices on CPU")
        self.on.require_values()
        self.on.require_one_process("colocated Python needs a runtime that sends functions between them")

    @case(modes=["eager"])
    def test_devices(self, on):
        """A CPU device is colocated with itself, and the order is kept."""
        devices = tuple(on.mesh.devices.flat)
        self.assertEqual(tuple(colocated(devices)), devices)

    @case(modes=["eager"])
    def test_mesh(self, on):
        """A Mesh gives a Mesh with the same names, shape and order."""
        mirror = colocated(on.mesh)
        self.assertEqual((mirror.axis_names, mirror.devices.tolist()), (on.axes, on.mesh.devices.tolist()))

    @case(modes=["eager"], each={"explicit": ("Explicit",), "mixed": ("Auto", "Explicit")})
    def test_axis_types_kept(self, on, kinds):
        """The colocated mesh has the same axis types as the original."""
        mesh = on.typed(*kinds).mesh
        self.assertEqual(colocated(mesh).axis_types, mesh.axis_types)

    @case(modes=NAMED)
    def test_array_moves_with_its_spec(self, on):
        """A constrained array moves to the colocated mesh and back, and keeps its spec."""
        x, spec, mirror = on.array(rank=2), on.spec(rank=2), colocated(on.mesh)
        there = jax.device_put(on.run(lambda a: on.constrain(a + 1, spec), x), NamedSharding(mirror, spec))
        self.assertSharded(there, x + 1, spec, mirror)
        self.assertSharded(on.put(there, spec), x + 1, spec)

    @case(modes=["eager"])
    def test_function_runs(self, on):
        """A colocated function sees the sharded array, and its result keeps the layout."""
        x, spec, mirror = on.array(rank=2), on.spec(rank=2), colocated(on.mesh)
        increment = need("jax.experimental.colocated_python.colocated_python")(lambda a: a + 1)
        self.assertSharded(increment(jax.device_put(x, NamedSharding(mirror, spec))), x + 1, spec, mirror)


if __name__ == "__main__":
    absltest.main()
