"""A user's suite in which no case but the last two may pass."""

import os
from pathlib import Path

import numpy as np
from absl.testing import parameterized
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P

from shardcheck import Suite, case, strategies
from shardcheck.compat import need

once = case(modes=["jit"], meshes=["2"])


class Mixin:
    @once
    def test_on_a_mixin(self, on):
        self.fail("it ran")


class Loopholes(Mixin, Suite):
    @once
    async def test_async(self, on):
        pass

    @once
    def test_generator(self, on):
        yield

    @once
    def test_cleanup(self, on):
        self.addCleanup(self.fail, "the cleanup ran")

    @once
    def test_wrong_once(self, on):
        marker = Path(os.environ["MARKER"])
        is_first = not marker.exists()
        marker.touch()
        self.assertFalse(is_first)

    @once
    def test_dropped_feature(self, on):
        need("jax.lax.no_longer_there")

    @once
    def test_lost_increment(self, on):
        x = np.full(2, 4e6, "float32")
        self.assertSharded(on.put(x, P("x")), x + 1, P("x"))

    @case(modes=["jit"], meshes=strategies.meshes())
    @given(st.data())
    def test_aborting_examples(self, on, data):
        spec = data.draw(strategies.partition_specs(on.mesh_spec), label="spec")
        if on.mesh.size > 2 and any(spec):
            os.abort()

    @parameterized.product(rank=[1], scale=[2])
    @once
    def test_parameters_above(self, on, rank, scale):
        self.assertEqual((rank, scale), (1, 2))

    @once
    @parameterized.named_parameters(("three", 3))
    def test_parameters_below(self, on, number):
        self.assertEqual(number, 3)
