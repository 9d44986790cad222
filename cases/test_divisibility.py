"""Uneven shards are allowed inside jit and rejected at its boundary, and their padding never affects a result."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest
from jax.sharding import PartitionSpec as P

from shardcheck.cases.common import on_one_mesh
from shardcheck.cases.constructs import CONSTRUCTS
from shardcheck.compat import shard_map, since
from shardcheck.suite import (
    EAGER,
    JIT,
    NAMED,
    StrictSuite,
    case,
    several_axes,
    several_devices,
)


def uneven_rows(mesh, full):
    """Row counts that the widest axis does not divide."""
    size = max(mesh.shape)
    factor = next((factor for factor in range(2, size) if size % factor == 0), None)
    rows = {"one_over": size + 1, "fewer": size - 1} | ({"common_factor": size + factor} if factor else {})
    return rows if size > 1 else {}


class Divisibility(StrictSuite):
    one_mesh_in = 4

    def check_boundary(self, on, send):
        """`send(x, spec)` must take an even array and reject an uneven one."""
        size, spec = on.sizes[on.widest], P(None, on.widest)
        x = on.counting(5, 2 * size)
        self.assertSharded(send(x, spec), x + 1, spec)
        for columns in (size + 1, size - 1):
            kind = "IndivisibleError" if since("0.9.1") else "ValueError"
            with self.assertRefused(kind, rf"divisible by {size}\b|partitioned {size} times", rf"\b5, ?{columns}\b"):
                send(on.counting(5, columns), spec)

    @case(modes=JIT, each=uneven_rows)
    def test_inside_jit(self, on, rows):
        """Inside jit an uneven constraint is accepted, and it splits the value as if it were padded."""
        x, spec, size = on.counting(rows, 3), P(on.widest), on.sizes[on.widest]
        seen = []
        result = on.run(lambda a: on.watch(on.constrain(a + 1, spec), seen) * 2, x, out_shardings=on.sharding(P()))
        self.assertSharded(result, (x + 1) * 2, P())
        self.assertPlaced(seen, (math.ceil(rows / size) * size, 3), spec)

    @case(modes=JIT, each=uneven_rows)
    def test_returned_from_jit(self, on, rows):
        """An unevenly constrained value can be returned, and is correct."""
        x = on.counting(rows, 2)
        self.assertValues(on.run(lambda a: on.constrain(a + 1, P(on.widest)), x), x + 1)

    @case(modes=["jit"], each=uneven_rows)
    def test_returned_fully_replicated(self, on, rows):
        """As documented, an uneven result comes out fully replicated, so the constraint is silently dropped."""
        x = on.counting(rows, 2)
        self.assertSharded(on.run(lambda a: on.constrain(a + 1, P(on.widest)), x), x + 1, P())

    @case(modes=EAGER, where=several_devices)
    def test_eager(self, on):
        """Outside jit an uneven constraint is rejected: with ValueError, and from 0.9.1 with IndivisibleError."""
        self.check_boundary(on, lambda x, spec: on.run(lambda a: on.constrain(a + 1, spec), x))

    @case(modes=["eager"], where=several_devices)
    def test_device_put(self, on):
        """device_put rejects an uneven layout."""
        self.check_boundary(on, lambda x, spec: on.put(x + 1, spec))

    @case(modes=["jit"], where=several_devices, each=("in_shardings", "out_shardings"))
    def test_jit_option(self, on, option):
        """jit rejects an uneven layout for an argument or a result."""
        self.check_boundary(on, lambda x, spec: on.run(lambda a: a + 1, x, **{option: on.sharding(spec)}))

    @case(modes=["jit"], each=uneven_rows)
    def test_values_never_see_padding(self, on, rows):
        """Reductions, scans and reversals over an uneven dimension give NumPy's answers."""
        x = on.counting(rows, 3)

        def summarise(xp, a):
            reduced = [a.sum(0), a.mean(0), a.min(0), (-a).max(0), (-a).argmax(0), (a > 0).all(0), xp.sign(a).prod(0)]
            return [*reduced, a.cumsum(0), a[::-1], a.T @ xp.sign(a)]

        got = on.run(lambda a: summarise(jnp, on.constrain(a, P(on.widest))), x, out_shardings=on.sharding(P()))
        self.assertSharded(got, summarise(np, x), P())

    @case(modes=["jit"], each=uneven_rows)
    def test_gradients_never_see_padding(self, on, rows):
        """A gradient that would be NaN on padded zeros is finite and correct."""
        x, weights = on.counting(rows, 3), on.counting(1, 3)
        loss = lambda a, w: jnp.log(on.constrain(a * w, P(on.widest))).sum()
        got = on.run(jax.grad(loss, (0, 1)), x, weights, out_shardings=on.sharding(P()))
        self.assertSharded(got, (1 / x, rows / weights), P())

    @case(modes=["jit"], where=several_axes)
    def test_every_dim_uneven(self, on):
        """Padding does not affect the result, in two dimensions at once or under a tuple of axes."""
        x = on.counting(on.mesh.size + 1, on.mesh.size - 1 or 1)
        total = lambda a: [on.constrain(a + 1, spec).sum(1) for spec in (on.spec(2), P(on.axes))]
        self.assertSharded(on.run(total, x, out_shardings=on.sharding(P())), [(x + 1).sum(1)] * 2, P())

    @on_one_mesh(modes=["jit"], each=[name for name in CONSTRUCTS if name != "out_specs"])
    def test_every_construct(self, on, name):
        """Only a constraint accepts an uneven layout. Every other API that splits an array by a spec rejects it."""
        construct = CONSTRUCTS[name]
        on, size, spec = construct.on(on), on.sizes[on.widest], P(on.widest)
        x = on.counting(2 * size, 2)
        self.assertSharded(construct.apply(on, x, spec), x, spec)
        with self.assertRefused(ValueError, rf"divisible by {size}\b|partitioned {size} times|{size} does not evenly"):
            construct.apply(on, on.counting(size + 1, 2), spec)

    @on_one_mesh(modes=NAMED)
    def test_shard_map_names_the_operand(self, on):
        """Of several operands, shard_map says which is uneven, and over which axes."""
        x, spec = on.array(rank=1), P(on.axes)
        total = shard_map(lambda *blocks: sum(blocks), on.mesh, spec, spec)
        self.assertSharded(on.run(total, x, x), 2 * x, spec)
        with self.assertRefused(ValueError, r"args\[1\]", rf"size {on.mesh.size}\b"):
            on.run(total, x, x[1:])


if __name__ == "__main__":
    absltest.main()
