"""Orbax restores a checkpoint onto any layout that is asked for."""

import tempfile

import jax
import jax.numpy as jnp
from absl.testing import absltest, parameterized
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from shardcheck.cases.common import on_one_mesh, once
from shardcheck.compat import library, skip_before
from shardcheck.meshes import MeshSpec
from shardcheck.suite import Suite


def saved_and_restored(tree, shardings):
    shapes = jax.tree.map(lambda leaf, to: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=to), tree, shardings)
    with (
        tempfile.TemporaryDirectory() as folder,
        library("orbax.checkpoint", "0.11").StandardCheckpointer() as checkpointer,
    ):
        checkpointer.save(f"{folder}/step", tree)
        checkpointer.wait_until_finished()
        return checkpointer.restore(f"{folder}/step", shapes)


class Orbax(Suite):
    def setUp(self):
        skip_before("0.8.1", "what Orbax needs")
        self.on.require_values()
        self.on.require_one_process("each would save to a folder of its own")

    @once
    def test_imports(self, on):
        """Orbax can be imported on this jax."""
        self.assertTrue(library("orbax.checkpoint", "0.11", must_import=True).StandardCheckpointer)

    @on_one_mesh(modes=["eager"])
    @parameterized.parameters("float32", "bfloat16", "int8")
    def test_other_spec(self, on, dtype):
        """Leaves saved split, partly split and replicated each come back under another spec."""
        x = (on.array(rank=2) % 113).astype(getattr(jnp, dtype))
        moves = {
            "split": (on.spec(2), P(None, on.axes[::-1])),
            "partly": (P(on.widest), P()),
            "whole": (P(), on.spec(2)),
        }
        tree, specs = (
            {name: on.put(x, old) for name, (old, _) in moves.items()},
            {name: new for name, (_, new) in moves.items()},
        )
        self.assertSharded(saved_and_restored(tree, on.target(specs)), dict.fromkeys(moves, x), specs)

    @on_one_mesh(modes=["eager"], each=("reversed", "fewer_devices"))
    def test_other_mesh(self, on, kind):
        """A checkpoint comes back on a mesh of other devices, or of the same ones in another order."""
        ids = on.mesh_spec.ids[::-1] if kind == "reversed" else on.mesh_spec.ids[:2]
        x, other = on.array(rank=2), MeshSpec(("all",), (len(ids),), ids).build()
        restored = saved_and_restored({"w": on.put(x, on.spec(rank=2))}, {"w": NamedSharding(other, P("all"))})
        self.assertSharded(restored, {"w": x}, P("all"), other)

    @on_one_mesh(modes=["eager"])
    def test_typed_keys(self, on):
        """Typed keys come back with their bits, under another spec."""
        keys = jax.random.wrap_key_data(on.counting(on.mesh.size, 2).astype("uint32"))
        restored = saved_and_restored({"k": on.put(keys, P(on.axes))}, {"k": on.sharding(P(on.widest))})
        self.assertSharded(restored, {"k": keys}, P(on.widest))


if __name__ == "__main__":
    absltest.main()
