"""A host callback gets the whole value under jit, and each device's shard under shard_map."""

import jax
import numpy as np
from absl.testing import absltest
from jax.experimental import io_callback
from jax.sharding import PartitionSpec as P

from shardcheck.cases.common import on_one_mesh, on_two_meshes
from shardcheck.compat import shard_map, typed_mesh_context
from shardcheck.suite import StrictSuite

CALLS = {
    "pure": lambda f, a: jax.pure_callback(f, jax.ShapeDtypeStruct(a.shape, a.dtype), a),
    "io": lambda f, a: io_callback(f, jax.ShapeDtypeStruct(a.shape, a.dtype), a),
    "ordered_io": lambda f, a: io_callback(f, jax.ShapeDtypeStruct(a.shape, a.dtype), a, ordered=True),
}


class Callbacks(StrictSuite):
    def setUp(self):
        self.on.require_values()
        self.on.require_one_process("only one of them would make the call")

    @on_two_meshes(modes=["jit"], each=CALLS)
    def test_whole_value(self, on, call):
        """Under jit a callback gets the whole value, once, and its result can be constrained."""
        x, spec, seen = on.array(rank=2), on.spec(rank=2), []
        reverse = lambda a: seen.append(a.shape) or np.asarray(a)[::-1].copy()
        result = on.run(lambda a: on.constrain(call(reverse, a + 1), spec), on.put(x, spec))
        self.assertSharded(result, x[::-1] + 1, spec)
        self.assertEqual(seen, [x.shape])

    @on_one_mesh(modes=["jit"], each=("pure", "io"))
    def test_returned_as_it_is(self, on, name):
        """With a mesh in context, every device holds a callback's result, even if no op follows the call."""
        x = on.array(rank=2)
        with typed_mesh_context(on.mesh):
            result = on.run(lambda a: CALLS[name](np.negative, a), on.put(x, P()))
        self.assertValues(result, -x, exact=True)

    @on_two_meshes(modes=["jit"], each=("pure", "io"))
    def test_blocks(self, on, name):
        """Under shard_map each device calls back with its own shard, and gets its own result."""
        x, spec = on.counting(on.mesh.size, 3), P(on.axes)
        mapped = shard_map(lambda block: CALLS[name](np.negative, block), on.mesh, spec, spec, check=False)
        self.assertSharded(on.run(mapped, x), -x, spec)

    @on_one_mesh(modes=["jit"])
    def test_debug_callback(self, on):
        """jax.debug.callback sees the whole value, and leaves its layout alone."""
        x, spec, seen = on.array(rank=2), on.spec(rank=2), []

        def step(a):
            jax.debug.callback(lambda value: seen.append(np.asarray(value).tolist()), a + 1)
            return on.constrain(a * 2, spec)

        self.assertSharded(on.run(step, on.put(x, spec)), 2 * x, spec)
        jax.effects_barrier()
        self.assertEqual(seen, [(x + 1).tolist()])


if __name__ == "__main__":
    absltest.main()
