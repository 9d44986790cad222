"""equinox.filter_shard places a real model that has leaves other than arrays."""

import jax
import numpy as np
from absl.testing import absltest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from shardcheck.cases.common import once
from shardcheck.compat import library, need
from shardcheck.suite import NAMED, StrictSuite, case


def make_mlp(on):
    """An MLP with distinct weights, and its array leaves in NumPy."""
    eqx, width = library("equinox"), on.mesh.size
    model = eqx.filter_eval_shape(eqx.nn.MLP, width, width, 2 * width, 1, key=jax.random.key(0))
    fill = lambda leaf: on.counting(*leaf.shape) % 5 if isinstance(leaf, jax.ShapeDtypeStruct) else leaf
    return eqx, jax.tree.map(fill, model)


def doubled(eqx, model):
    return jax.tree.map(lambda leaf: 2 * leaf if eqx.is_array(leaf) else leaf, model)


def arrays(eqx, model):
    return eqx.filter(model, eqx.is_array)


def shard_doubled(on, eqx, model, target):
    step = lambda m: eqx.filter_shard(doubled(eqx, m), target)
    return (eqx.filter_jit(step) if on.jitted else step)(model)


class Equinox(StrictSuite):
    one_mesh_in = 4

    def setUp(self):
        self.on.require_values()

    @once
    def test_imports(self, on):
        """Equinox can be imported on this jax."""
        self.assertTrue(library("equinox", must_import=True).filter_shard)

    @case(modes=NAMED)
    def test_to_sharding(self, on):
        """Every array leaf is placed, the others come back as they were, and the model still computes."""
        (eqx, model), spec = make_mlp(on), P(on.axes)
        placed, want = shard_doubled(on, eqx, model, on.sharding(spec)), doubled(eqx, model)
        self.assertSharded(arrays(eqx, placed), arrays(eqx, want), spec)
        self.assertIs(placed.activation, model.activation)
        x, (first, second) = on.counting(on.mesh.size), want.layers
        output = second.weight @ np.maximum(first.weight @ x + first.bias, 0) + second.bias
        self.assertValues(eqx.filter_jit(lambda m, a: m(a))(placed, x), output)

    @case(modes=NAMED)
    def test_to_device(self, on):
        """A device as the target puts every array leaf there."""
        (eqx, model), device = make_mlp(on), on.mesh.devices.flat[-1]
        placed = arrays(eqx, shard_doubled(on, eqx, model, device))
        self.assertValues(placed, arrays(eqx, doubled(eqx, model)))
        self.assertEqual([leaf.devices() for leaf in jax.tree.leaves(placed)], [{device}] * 4)

    @case(modes=NAMED)
    def test_to_prefix_tree(self, on):
        """A prefix tree gives each subtree its own layout."""
        (eqx, model), specs = make_mlp(on), {"sharded": P(on.widest), "replicated": P()}
        models = dict.fromkeys(specs, model)
        placed = shard_doubled(on, eqx, models, on.target(specs))
        self.assertSharded(arrays(eqx, placed), arrays(eqx, doubled(eqx, models)), specs)

    @case(modes=NAMED)
    def test_on_default_mesh(self, on):
        """filter_shard takes a sharding over whatever jax.make_mesh gives by default."""
        (eqx, model), spec = make_mlp(on), P(on.widest)
        mesh = need("jax.make_mesh")(on.mesh_spec.shape, on.axes, devices=list(on.mesh.devices.flat))
        placed = shard_doubled(on, eqx, model, NamedSharding(mesh, spec))
        self.assertSharded(arrays(eqx, placed), arrays(eqx, doubled(eqx, model)), spec, mesh)

    @case(modes=["eager"], meshes=["2", "3p"], full=True, timeout=20)
    def test_error_if_raises(self, on):
        """error_if raises on inputs that live on several devices, and does not hang."""
        eqx, x = library("equinox"), on.array(rank=0)
        guarded = lambda bad: jax.block_until_ready(eqx.error_if(on.put(x, P()), on.put(np.bool_(bad), P()), "boom"))
        self.assertValues(guarded(False), x)
        with self.assertRefused(Exception, "boom"):
            guarded(True)


if __name__ == "__main__":
    absltest.main()
