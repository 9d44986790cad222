"""pmap works together with sharded arrays. Releases differ in what they reject, but no value may be wrong."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest
from jax import lax
from jax.sharding import PartitionSpec as P

from shardcheck.compat import need, since
from shardcheck.judging.errors import ShardingError
from shardcheck.suite import JIT, StrictSuite, case, several_devices


def devices_of(on):
    return list(on.mesh.devices.flat)


def one_row_each(on):
    return on.counting(on.mesh.size, on.mesh.size)


class Pmap(StrictSuite):
    one_mesh_in = 4

    def setUp(self):
        self.on.require_values()
        self.on.require_one_process("pmap takes each process's own rows")

    def assertRowsOn(self, result, want, devices):
        self.assertValues(result, want)
        for row, device in enumerate(devices):
            held = [np.asarray(shard.data) for shard in result.addressable_shards if shard.device == device]
            if len(held) != 1 or not np.array_equal(held[0].ravel(), want[row].ravel()):
                raise ShardingError(f"device {device.id} holds {held}, but should hold row {row}")

    @case(modes=["eager"], where=several_devices)
    def test_in_axes_against_layout(self, on):
        """An input sharded along another dimension than in_axes is moved before 0.9.1, and rejected from then on."""
        x, devices = one_row_each(on), devices_of(on)
        step = jax.pmap(lambda row: row + 1, in_axes=1, devices=devices)
        self.assertRowsOn(step(x), x.T + 1, devices)
        by_rows = jax.pmap(lambda row: row * 1, devices=devices)(x)
        if since("0.9.1"):
            with self.assertRefused(ValueError, "(?i)sharding"):
                step(by_rows)
        else:
            self.assertRowsOn(step(by_rows), x.T + 1, devices)

    def check_moved(self, call, want, devices):
        if since("0.8.0") and not since("0.9.1"):
            with self.assertRefused(ValueError, "(?i)devices|sharding"):
                call()
        else:
            self.assertRowsOn(call(), want, devices)

    @case(modes=["eager"], where=several_devices)
    def test_input_against_devices(self, on):
        """An input on other devices than devices= is moved there. Only 0.8.0 to 0.9.0 reject it."""
        x, devices = one_row_each(on), devices_of(on)
        step, place = (jax.pmap(lambda row: row + 1, devices=order) for order in (devices, devices[::-1]))
        self.assertRowsOn(step(step(x)), x + 2, devices)
        self.check_moved(lambda: step(place(x)), x + 2, devices)

    @case(modes=["eager"], where=several_devices)
    def test_inputs_on_different_devices(self, on):
        """Two inputs that disagree about devices are brought together. Only 0.8.0 to 0.9.0 reject them."""
        x, devices = one_row_each(on), devices_of(on)
        here, there = (jax.pmap(lambda row: row + 1, devices=order)(x) for order in (devices, devices[::-1]))
        step = jax.pmap(lambda a, b: a + 2 * b, devices=devices)
        self.assertRowsOn(step(here, here), 3 * x + 3, devices)
        self.check_moved(lambda: step(here, there), 3 * x + 3, devices)

    @case(modes=["eager"], where=several_devices)
    def test_devices_not_taken_from_input(self, on):
        """Without devices=, pmap runs on the first devices, wherever its input is."""
        x, first = one_row_each(on), jax.devices()[: on.mesh.size]
        step = jax.pmap(lambda row: row + 1)
        self.assertRowsOn(step(x), x + 1, first)
        elsewhere = jax.pmap(lambda row: row + 1, devices=jax.devices()[::-1][: on.mesh.size])(x)
        self.check_moved(lambda: step(elsewhere), x + 2, first)

    @case(modes=JIT)
    def test_output_into_jit(self, on):
        """A pmap result can be constrained under jit."""
        x, spec = one_row_each(on), P(on.widest)
        mapped = jax.pmap(lambda row: row + 1, devices=devices_of(on))(x)
        self.assertSharded(on.run(lambda a: on.constrain(a * 2, spec), mapped), 2 * x + 2, spec)

    @case(modes=["eager"])
    def test_constrained_input(self, on):
        """A value that is constrained to one row per device can be passed to pmap."""
        x, devices = one_row_each(on), devices_of(on)
        rows = on.constrain(jnp.asarray(x), P(on.axes))
        self.assertRowsOn(jax.pmap(lambda row: row + 1, devices=devices)(rows), x + 1, devices)

    @case(modes=["eager"])
    def test_device_put_sharded(self, on):
        """device_put_sharded puts row i on device i, and pmap and jit both take the result."""
        x, devices = one_row_each(on), devices_of(on)
        rows = need("jax.device_put_sharded")(list(x), devices)
        self.assertRowsOn(rows, x, devices)
        self.assertRowsOn(jax.pmap(lambda row: row + 1, devices=devices)(rows), x + 1, devices)
        self.assertSharded(jax.jit(lambda a: on.constrain(a + 1, P()))(rows), x + 1, P())

    @case(modes=["eager"])
    def test_key_arrays(self, on):
        """Typed keys go through pmap, and on into a constraint."""
        data, spec = on.counting(on.mesh.size, 2).astype("uint32"), P(on.widest)
        advance = lambda key: jax.random.wrap_key_data(jax.random.key_data(key) + 1)
        mapped = jax.pmap(advance, devices=devices_of(on))(jax.random.wrap_key_data(data))
        self.assertSharded(jax.jit(lambda k: on.constrain(k, spec))(mapped), jax.random.wrap_key_data(data + 1), spec)

    @case(modes=["eager"])
    def test_permutation(self, on):
        """ppermute sends each row forwards, which only three or more devices can tell from backwards."""
        x, devices = one_row_each(on), devices_of(on)
        pairs = [(i, (i + 1) % len(x)) for i in range(len(x))]
        shifted = jax.pmap(lambda row: lax.ppermute(row, "i", pairs), "i", devices=devices)(x)
        self.assertRowsOn(shifted, np.roll(x, 1, 0), devices)


if __name__ == "__main__":
    absltest.main()
