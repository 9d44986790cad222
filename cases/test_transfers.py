"""Sharded arrays can be created, copied and read back, with device_put's options and with each constructor."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax.sharding import PartitionSpec as P

from shardcheck.cases.common import aligned, on_one_mesh, on_two_meshes
from shardcheck.compat import need, skip_before
from shardcheck.suite import StrictSuite

CONSTRUCTORS = {
    "callback": lambda x, s: jax.make_array_from_callback(x.shape, s, x.__getitem__),
    "single_device_arrays": lambda x, s: jax.make_array_from_single_device_arrays(
        x.shape, s, [jax.device_put(x[at], d) for d, at in s.addressable_devices_indices_map(x.shape).items()]
    ),
    "process_local_data": lambda x, s: jax.make_array_from_process_local_data(s, x, x.shape),
}


class Transfers(StrictSuite):
    def setUp(self):
        self.on.require_values()

    @on_two_meshes(modes=["eager"], each={"sharded": True, "replicated": False})
    def test_no_alias_of_numpy(self, on, is_split):
        """With may_alias=False, later writes to a NumPy source do not reach the shards."""
        skip_before("0.4.34", "may_alias")
        x, spec = on.counting(on.mesh.size, 1024), P(on.axes) if is_split else P()
        source = aligned(x)
        placed = jax.block_until_ready(jax.device_put(source, on.sharding(spec), may_alias=False))
        source += 1
        self.assertSharded(placed, x, spec, exact=True)

    @on_two_meshes(modes=["eager"])
    @parameterized.product(target=("same", "other"), ending=("deleted", "donated"))
    def test_no_alias_of_array(self, on, target, ending):
        """With may_alias=False the result outlives its source, even where the layout does not change."""
        skip_before("0.4.34", "may_alias")
        x, spec = on.array(rank=2), on.spec(rank=2) if target == "same" else P(None, on.widest)
        source = on.put(x, on.spec(rank=2)) + 0
        placed = jax.block_until_ready(jax.device_put(source, on.sharding(spec), may_alias=False))
        if ending == "deleted":
            source.delete()
        else:
            jax.jit(lambda a: a + 1, donate_argnums=0)(source).block_until_ready()
        self.assertSharded(placed, x, spec)

    @on_two_meshes(modes=["eager"], each=("same", "other"))
    def test_donate(self, on, target):
        """With donate=True the result is correct, and it cannot be combined with may_alias=True."""
        skip_before("0.4.34", "donate")
        x, spec = on.array(rank=2), on.spec(rank=2) if target == "same" else P(None, on.widest)
        self.assertSharded(jax.device_put(on.put(x, on.spec(rank=2)) + 0, on.sharding(spec), donate=True), x, spec)
        with self.assertRefused(ValueError, "donate"):
            jax.device_put(on.put(x, spec), on.sharding(spec), donate=True, may_alias=True)

    @on_one_mesh(modes=["eager"])
    def test_tree_and_source(self, on):
        """device_put takes a prefix tree of shardings, and `src` changes nothing about the result."""
        x, specs = on.array(rank=2), {"a": P(on.widest), "b": P(None, on.widest)}
        tree = {"a": [x, x + 1], "b": on.put(x + 2, P())}
        placed = jax.device_put(tree, on.target(specs), src={"a": None, "b": on.sharding(P())})
        self.assertSharded(placed, {"a": [x, x + 1], "b": x + 2}, specs)

    @on_two_meshes(modes=["eager"], each=CONSTRUCTORS)
    def test_constructor(self, on, make):
        """Each constructor gives every device its shard, for split, partly split and replicated layouts."""
        x = on.array(rank=2)
        for spec in (on.spec(rank=2), P(None, on.axes[::-1]), P(on.widest), P()):
            self.assertSharded(make(x, on.sharding(spec)), x, spec)

    @on_one_mesh(modes=["eager"], each=("callback", "single_device_arrays"))
    def test_constructor_refuses_wrong_blocks(self, on, kind):
        """Shards of another shape than the sharding gives are rejected."""
        x, sharding = on.array(rank=2), on.sharding(P(on.widest))
        whole_copies = [jax.device_put(x, device) for device in sharding.addressable_devices]
        with self.assertRefused(ValueError, "(?i)shape"):
            if kind == "callback":
                jax.make_array_from_callback(x.shape, sharding, lambda index: x)
            else:
                jax.make_array_from_single_device_arrays(x.shape, sharding, whole_copies)

    @on_one_mesh(modes=["eager"], each=("zeros", "full", "arange", "eye", "asarray", "ones_like"))
    def test_created_on_device(self, on, name):
        """A jax.numpy constructor places its result as `device=` says."""
        skip_before("0.4.31", "device= in every constructor")
        size, spec = on.mesh.size, P(on.axes)
        args = {"zeros": [(size, 2)], "full": [(size, 2), 3.0], "arange": [2.0 * size], "eye": [size]}
        args = args.get(name, [on.array(rank=2)])
        self.assertSharded(getattr(jnp, name)(*args, device=on.sharding(spec)), getattr(np, name)(*args), spec)

    @on_two_meshes(modes=["eager"])
    def test_read_back(self, on):
        """device_get, np.asarray, a copy and a pickle all give the whole value."""
        x, spec = on.array(rank=2), on.other_spec(rank=2)
        placed = on.put(x, spec)
        placed.copy_to_host_async()
        for whole in (jax.device_get(placed), np.asarray(placed), pickle.loads(pickle.dumps(placed))):
            self.assertEqual(np.asarray(whole).tolist(), x.tolist())
        self.assertSharded([placed.copy(), copy.deepcopy(placed)], [x, x], spec)

    @on_two_meshes(modes=["eager"])
    def test_sharding_describes_array(self, on):
        """What a sharding's methods report agrees with the shards that its array has."""
        x, spec = on.array(rank=2), P(None, on.widest)
        placed, sharding = on.put(x, spec), on.sharding(spec)
        self.assertEqual({shard.data.shape for shard in placed.addressable_shards}, {sharding.shard_shape(x.shape)})
        self.assertEqual(sharding.device_set, set(on.mesh.devices.flat))
        self.assertEqual(sum(shard.replica_id == 0 for shard in placed.global_shards), on.sizes[on.widest])
        self.assertTrue(sharding.is_equivalent_to(on.sharding(P(None, (on.widest,))), 2))
        self.assertFalse(sharding.is_equivalent_to(on.sharding(P(on.widest)), 2) or sharding.is_fully_replicated)

    @on_one_mesh(modes=["eager"])
    def test_device_put_replicated(self, on):
        """device_put_replicated stacks one copy for each device."""
        on.require_one_process("it takes this process's own devices")
        x = on.counting(3)
        stacked = need("jax.device_put_replicated")(x, list(on.mesh.devices.flat))
        self.assertValues(jax.jit(lambda a: a + 1)(stacked), np.tile(x + 1, (on.mesh.size, 1)))

    @on_one_mesh(modes=["eager"])
    def test_shard_to_other_device(self, on):
        """One shard of an array can go to another device, and keeps its values."""
        on.require_values()
        x, device = on.array(rank=2), jax.local_devices()[-1]
        shard = on.put(x, on.spec(rank=2)).addressable_shards[0]
        moved = jax.device_put(shard.data, device)
        self.assertValues(moved, x[shard.index])
        self.assertEqual(moved.devices(), {device})


if __name__ == "__main__":
    absltest.main()
