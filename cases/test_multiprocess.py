"""Arrays and collectives work across processes. These cases always run on at least two processes."""

import jax
import numpy as np
from absl.testing import absltest
from jax import lax
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from shardcheck.compat import library, shard_map, skip_before
from shardcheck.suite import Suite, case, several_devices

CROSSING: dict = {"modes": ["eager"], "meshes": ["2", "3x2p"], "where": several_devices}
ONCE: dict = {"modes": ["eager"], "meshes": ["2"]}
# Each maps a device's shard to its result, and the shards of a pair of devices to both their results.
LARGE_COLLECTIVES = {
    "psum_scatter": (lambda b: lax.psum_scatter(b, "y", tiled=True), lambda pair: pair.sum(0)),
    "psum": (lambda b: lax.psum(b, "y"), lambda pair: np.tile(pair.sum(0), 2)),
    "all_gather": (lambda b: lax.all_gather(b, "y", tiled=True), lambda pair: np.tile(pair.ravel(), 2)),
    "all_to_all": (
        lambda b: lax.all_to_all(b, "y", 0, 0, tiled=True),
        lambda pair: pair.reshape(2, 2, -1).swapaxes(0, 1),
    ),
    "ppermute": (lambda b: lax.ppermute(b, "y", [(0, 1), (1, 0)]), lambda pair: pair[::-1]),
}


def by_process():
    """All the devices, with one row for each process."""
    return Mesh(np.array(jax.devices()).reshape(jax.process_count(), -1), ("process", "local"))


class Multiprocess(Suite):
    processes = 2

    def setUp(self):
        skip_before("0.6.1", "a way to keep gloo on loopback")
        self.on.require_values()

    @case(**CROSSING)
    def test_process_local_rows(self, on):
        """make_array_from_process_local_data takes just the rows that this process's devices hold."""
        x, sharding = on.array(rank=2), on.sharding(P(on.axes))
        mine = sorted(index[0].start for index in sharding.addressable_devices_indices_map(x.shape).values())
        local = np.concatenate([x[:0], *(x[start : start + 2] for start in mine)])
        if len(on.mesh.devices.flat) < jax.process_count():
            self.skipTest("a process without devices in the mesh has no rows to give")
        self.assertSharded(jax.make_array_from_process_local_data(sharding, local, x.shape), x, P(on.axes))

    @case(**CROSSING)
    def test_callback_is_asked_for_local_blocks(self, on):
        """make_array_from_callback asks each process for its own shards alone."""
        x, sharding, asked = on.array(rank=2), on.sharding(P(on.axes)), []
        result = jax.make_array_from_callback(x.shape, sharding, lambda at: asked.append(at) or x[at], dtype=x.dtype)
        self.assertSharded(result, x, P(on.axes))
        self.assertCountEqual(asked, sharding.addressable_devices_indices_map(x.shape).values())

    @case(**CROSSING)
    def test_not_fully_addressable(self, on):
        """A split array cannot be read whole in one process, and says so. Once replicated, it can."""
        x = on.array(rank=2)
        split = on.put(x, P(on.axes))
        self.assertFalse(split.is_fully_addressable)
        with self.assertRefused(RuntimeError, "non-addressable"):
            np.asarray(split)
        self.assertSharded(on.put(split, P()), x, P())

    @case(**ONCE)
    def test_process_with_no_shard(self, on):
        """A process that has none of a mesh's devices still knows the result's layout, and holds nothing of it."""
        skip_before("0.7.0", "computations on a part of the processes")
        mesh, x = Mesh(by_process().devices[0], ("x",)), on.counting(jax.local_device_count(), 2)
        result = jax.jit(lambda a: a + 1)(jax.device_put(x, NamedSharding(mesh, P("x"))))
        self.assertSharded(result, x + 1, P("x"), mesh)
        self.assertEqual(len(result.addressable_shards), 0 if jax.process_index() else mesh.size)

    def assertSomeProcessObjects(self, words, call):
        """Older releases compare with the first process's value, so only the others object."""
        try:
            call()
            objects = False
        except AssertionError as error:
            objects = words in str(error)
        self.assertEqual(multihost_utils.process_allgather(np.int32(objects)).max(), 1, "no process objected")

    @case(**ONCE)
    def test_gather_and_broadcast(self, on):
        """process_allgather stacks each process's value, and broadcast_one_to_all gives everyone the first's."""
        mine = on.counting(2) + jax.process_index()
        multihost_utils.sync_global_devices("start")
        gathered = multihost_utils.process_allgather(mine)
        self.assertEqual(gathered.tolist(), [[1.0 + n, 2.0 + n] for n in range(jax.process_count())])
        self.assertEqual(multihost_utils.broadcast_one_to_all(mine).tolist(), [1.0, 2.0])
        self.assertSomeProcessObjects("differs", lambda: multihost_utils.assert_equal(mine, "differs"))

    @case(**ONCE)
    def test_host_local_round_trip(self, on):
        """Each process's rows become one global array, and come back to their process."""
        mesh, spec, x = by_process(), P(("process", "local")), on.counting(jax.device_count(), 2)
        mine = np.split(x, jax.process_count())[jax.process_index()]
        whole = multihost_utils.host_local_array_to_global_array(mine, mesh, spec)
        self.assertSharded(whole, x, spec, mesh)
        self.assertEqual(multihost_utils.process_allgather(whole, tiled=True).tolist(), x.tolist())
        self.assertEqual(
            np.asarray(multihost_utils.global_array_to_host_local_array(whole, mesh, spec)).tolist(), mine.tolist()
        )

    @case(**ONCE)
    def test_unequal_inputs_are_refused(self, on):
        """device_put rejects a host value that differs between the processes."""
        put = lambda: jax.device_put(on.counting(2) + jax.process_index(), NamedSharding(by_process(), P()))
        self.assertSomeProcessObjects("not the same on each process", put)

    @case(**ONCE, full=True)
    def test_keras_layout(self, on):
        """A Keras variable with a layout across the processes is created with it, and keeps it when assigned to."""
        keras, mesh, x = (
            library("keras", "3.11"),
            by_process(),
            on.counting(jax.process_count(), jax.local_device_count()),
        )
        devices = keras.distribution.DeviceMesh(mesh.devices.shape, list(mesh.axis_names), mesh.devices)
        variable = keras.Variable(x, layout=keras.distribution.TensorLayout(mesh.axis_names, devices))
        variable.assign(variable.value + 1)
        self.assertSharded(variable.value, x + 1, P(*mesh.axis_names), mesh)

    @case(
        modes=["jit"],
        meshes=["6x2"],
        each=lambda mesh, full: list(LARGE_COLLECTIVES)[: None if full else 1],
        timeout=120,
    )
    def test_large_blocks(self, on, name):
        """A collective on shards of several MiB is exact on every call."""
        self.check_collective(on, name, length=2**22)

    @case(modes=["jit"], meshes=["6x2"])
    def test_small_blocks(self, on):
        """psum_scatter on shards of a few KiB is exact on every call."""
        self.check_collective(on, "psum_scatter", length=2**10)

    def check_collective(self, on, name, length):
        (collective, model), spec = LARGE_COLLECTIVES[name], P(on.axes)
        x = (np.arange(on.mesh.size * length, dtype="int32") % 1009).astype("float32")
        want = np.concatenate([model(pair).ravel() for pair in x.reshape(-1, 2, length)])
        placed = jax.make_array_from_callback(x.shape, on.sharding(spec), x.__getitem__)
        step = jax.jit(shard_map(collective, on.mesh, spec, spec, check=False))
        for _ in range(16):
            self.assertSharded(step(placed), want, spec)


if __name__ == "__main__":
    absltest.main()
