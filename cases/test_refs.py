"""A mutable array (a ref) keeps its layout, however it is read and written."""

import jax
import numpy as np
from absl.testing import absltest
from jax import lax
from jax.sharding import PartitionSpec as P

from shardcheck.cases.common import on_one_mesh, on_two_meshes
from shardcheck.compat import shard_map, skip_before
from shardcheck.compat.spellings import new_ref, ref_contents
from shardcheck.suite import NAMED, StrictSuite


def read(ref, x):
    return ref[...] + x


def read_row(ref, x):
    return ref[1] + x[1]


def write(ref, x):
    ref[...] = x + 1
    return x


def add_to_rows(ref, x):
    ref[1:3] += x[1:3]
    return x


USES = {use.__name__: use for use in (read, read_row, write, add_to_rows)}


class Refs(StrictSuite):
    def setUp(self):
        skip_before("0.5.0", "mutable arrays that can be sharded")
        self.on.require_values()

    @on_two_meshes(modes=NAMED, each=list(USES))
    def test_keeps_layout(self, on, name):
        """After a read or a write, a ref holds the correct values in the layout that it was made with."""
        x, spec = on.array(rank=2), on.spec(rank=2)
        ref, model = new_ref(on.put(x, spec) + 0), x.copy()
        self.assertValues(on.run(USES[name], ref, on.put(x, spec)), USES[name](model, x))
        self.assertSharded(ref_contents(ref), model, spec)

    @on_one_mesh(modes=["jit"])
    def test_write_of_other_layout(self, on):
        """Writing a value that has another layout leaves the ref's own as it was."""
        x, spec = on.array(rank=2), on.spec(rank=2)
        ref = new_ref(on.put(x, spec) + 0)
        on.run(write, ref, on.put(x, P()))
        self.assertSharded(ref_contents(ref), x + 1, spec)

    @on_one_mesh(modes=["jit"])
    def test_closed_over_in_loop(self, on):
        """A ref that a loop closes over is updated on every trip, and keeps its layout."""
        skip_before("0.7.2", "public refs")
        x, spec = on.array(rank=2), on.spec(rank=2)
        ref = new_ref(on.put(x, spec) + 0)
        on.run(lambda a: lax.fori_loop(0, 3, lambda _, b: write(ref, ref[...]), a), on.put(x, spec))
        self.assertSharded(ref_contents(ref), x + 3, spec)

    @on_one_mesh(modes=["jit"])
    def test_in_shard_map(self, on):
        """Inside shard_map, each device writes its own shard of a ref."""
        skip_before("0.8.0", "refs as arguments of shard_map")
        x, spec = on.counting(on.mesh.size, 2), P(on.axes)
        ref = new_ref(on.put(x, spec) + 0)
        body = lambda block, a: write(block, a + lax.axis_index(on.axes))
        on.run(shard_map(body, on.mesh, (spec, spec), spec), ref, on.put(x, spec))
        self.assertSharded(jax.freeze(ref), x + 1 + np.arange(len(x), dtype="float32")[:, None], spec)


if __name__ == "__main__":
    absltest.main()
