"""A spec with more entries than the value has dimensions is rejected."""

import jax
from absl.testing import absltest
from jax.sharding import PartitionSpec as P

from shardcheck.cases.common import on_one_mesh
from shardcheck.cases.constructs import CONSTRUCTS
from shardcheck.compat import shard_map
from shardcheck.suite import NAMED, StrictSuite, case


def too_low(needed, rank):
    return rf"rank at least {needed}", rf"rank {rank}"


class Rank(StrictSuite):
    one_mesh_in = 4

    @case(each=(1, 2))
    def test_spec_too_long(self, on, rank):
        """A spec that shards a dimension beyond the last is rejected, and the message gives both ranks."""
        x, fitting = on.array(rank), P(*[None] * (rank - 1), on.widest)
        self.assertSharded(on.run(lambda a: on.constrain(a + 1, fitting), x), x + 1, fitting)
        with self.assertRefused(ValueError, *too_low(rank + 1, rank)):
            on.run(lambda a: on.constrain(a + 1, P(None, *fitting)), x)

    @case
    def test_trailing_none(self, on):
        """A trailing None counts as an entry."""
        x = on.array(rank=1)
        self.assertSharded(on.run(lambda a: on.constrain(a + 1, P(on.widest)), x), x + 1, P(on.widest))
        with self.assertRefused(ValueError, *too_low(2, 1)):
            on.run(lambda a: on.constrain(a + 1, P(on.widest, None)), x)

    @case
    def test_scalar(self, on):
        """A scalar takes P() and nothing longer."""
        x = on.array(rank=0)
        self.assertSharded(on.run(lambda a: on.constrain(a + 1, P()), x), x + 1, P())
        for spec in (P(on.widest), P(None)):
            with self.assertRefused(ValueError, *too_low(1, 0)):
                on.run(lambda a, spec=spec: on.constrain(a + 1, spec), x)

    @case(modes=NAMED)
    def test_leaf_of_tree(self, on):
        """One spec over a tree must fit every leaf, not only the first."""
        matrix, vector, spec = on.array(rank=2), on.array(rank=1), P(None, on.widest)
        step = lambda tree: on.constrain(jax.tree.map(lambda a: a + 1, tree), spec)
        self.assertSharded(on.run(step, {"a": matrix, "b": matrix}), {"a": matrix + 1, "b": matrix + 1}, spec)
        with self.assertRefused(ValueError, *too_low(2, 1)):
            on.run(step, {"a": matrix, "b": vector})

    @case(modes=NAMED)
    def test_under_vmap(self, on):
        """The batch dimension does not count towards a value's rank."""
        x, axis = on.array(rank=2), on.widest
        self.assertSharded(on.run(jax.vmap(lambda a: on.constrain(a + 1, P(axis))), x), x + 1, P(None, axis))
        with self.assertRefused(ValueError, *too_low(2, 1)):
            on.run(jax.vmap(lambda a: on.constrain(a + 1, P(None, axis))), x)

    @case(modes=["jit"])
    def test_while_tracing(self, on):
        """The error comes while tracing, so it does not wait for a compile or depend on the value being used."""
        x = on.array(rank=1)
        self.assertEqual(jax.eval_shape(lambda a: on.constrain(a, P(on.widest)), x).shape, x.shape)
        with self.assertRefused(ValueError, *too_low(2, 1)):
            jax.eval_shape(lambda a: (on.constrain(a, P(None, on.widest)), a)[1], x)

    @on_one_mesh(modes=["jit"], each=list(CONSTRUCTS))
    def test_every_construct(self, on, name):
        """Every API that takes a spec rejects one that is too long, and the error mentions the rank or the length."""
        construct = CONSTRUCTS[name]
        on, x, spec = construct.on(on), on.array(rank=2), P(on.widest)
        self.assertSharded(construct.apply(on, x, spec), x, spec)
        with self.assertRefused(ValueError, r"rank at least 3|has length 3|spec \(3\).*ndim \(2\)"):
            construct.apply(on, x, P(None, None, on.widest))

    @on_one_mesh(modes=NAMED, each=("operand", "result"))
    def test_scalar_in_shard_map(self, on, side):
        """shard_map cannot split a scalar operand, or join scalar results, and says which it is."""
        x, spec = on.array(rank=1), P(on.widest)
        doubled = lambda *blocks: 2 * blocks[0]
        self.assertSharded(on.run(shard_map(doubled, on.mesh, spec, spec), x), 2 * x, spec)
        body, operand = (doubled, x[0]) if side == "operand" else (lambda block: block[0], x)
        with self.assertRefused(ValueError, "in_specs" if side == "operand" else "out_specs", "rank 0"):
            on.run(shard_map(body, on.mesh, spec, spec), jax.numpy.asarray(operand))


if __name__ == "__main__":
    absltest.main()
