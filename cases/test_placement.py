"""A constraint puts each shard on the device that the spec names, and changes no value."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest
from jax.sharding import PartitionSpec as P

from shardcheck.compat import configured
from shardcheck.suite import (
    JIT,
    NAMED,
    StrictSuite,
    case,
    several_axes,
)

DTYPES = ("bool", "int8", "uint32", "float16", "bfloat16", "float8_e4m3fn", "complex64", "int64", "float64")


def axis_orders(mesh, full):
    return {"+".join(order): order for size in (2, 3) for order in itertools.permutations(mesh.names, size)}


class Placement(StrictSuite):
    one_mesh_in = 4

    @case
    def test_add_constrain_double(self, on):
        """The layout of a constrained value carries through to what is computed from it."""
        x, spec = on.array(rank=2), on.spec(rank=2)
        self.assertSharded(on.run(lambda a: on.constrain(a + 1, spec) * 2, x), (x + 1) * 2, spec)

    @case
    def test_tile_constrain_slice(self, on):
        """A 12x8 array that is tiled to 24x8, constrained and sliced to 6x8 has the first six rows."""
        x, spec = on.counting(12, 8), P(on.widest if 24 % on.sizes[on.widest] == 0 else None)

        def cut(a):
            tiled = on.constrain(jnp.tile(a, (2, 1)), spec)
            return tiled, tiled[:6]

        tiled, rows = on.run(cut, x)
        self.assertSharded(tiled, np.tile(x, (2, 1)), spec)
        self.assertValues(rows, x[:6])

    @case
    def test_short_spec(self, on):
        """Dimensions beyond the end of a spec are replicated, even if they arrive sharded."""
        x, spec = on.array(rank=2), P(on.widest)
        arriving = on.put(x, P(on.widest, on.others) if on.others else P(None, on.widest))
        self.assertSharded(on.run(lambda a: on.constrain(a + 1, spec), arriving), x + 1, spec)

    @case(modes=NAMED, each=axis_orders)
    def test_axis_tuple(self, on, order):
        """In a tuple of axes the first is major, whatever the mesh's own order."""
        x, spec = on.array(rank=2), P(order)
        self.assertSharded(on.run(lambda a: on.constrain(a + 1, spec), x), x + 1, spec)

    @case(modes=JIT)
    def test_entry_forms(self, on):
        """A name, a tuple of one name, and a list of names mean the same; an empty tuple means None."""
        x, axis = on.array(rank=2), on.widest
        specs = [P((axis,), ()), P([axis], None), P((), list(on.axes))]
        results = on.run(lambda a: on.constrain([a + 1, a + 2, a + 3], specs), x)
        self.assertSharded(results, [x + 1, x + 2, x + 3], [P(axis), P(axis), P(None, on.axes)])

    @case(modes=NAMED, each=range(5))
    def test_rank(self, on, rank):
        """Values of every rank are placed, whichever dimensions carry the axes."""
        x, spec = on.array(rank), on.other_spec(rank)
        self.assertSharded(on.run(lambda a: on.constrain(a + 1, spec), x), x + 1, spec)

    @case
    def test_replicate_sharded(self, on):
        """P() and P(None, None) gather a sharded value onto every device."""
        x = on.array(rank=2)
        results = on.run(lambda a: on.constrain([a + 1, a + 2], [P(), P(None, None)]), on.put(x, on.spec(2)))
        self.assertSharded(results, [x + 1, x + 2], P())

    @case
    def test_unconstrained_against_none(self, on):
        """An UNCONSTRAINED dimension keeps the layout that it arrives with, where None replicates it."""
        x, axis, rest = on.array(rank=2), on.widest, on.others
        arriving = on.put(x, P(axis))
        kept = on.run(lambda a: on.constrain(a + 1, P(P.UNCONSTRAINED, rest)), arriving)
        closed = on.run(lambda a: on.constrain(a + 1, P(None, rest)), arriving)
        self.assertSharded([closed, kept], [x + 1, x + 1], [P(None, rest), P(axis, rest)])

    @case(modes=JIT, where=several_axes)
    def test_none_beside_unconstrained(self, on):
        """None stays closed when another dimension of the constraint is UNCONSTRAINED."""
        first, second = on.axes[:2]
        x = on.fitting(P(first, second))
        result = on.run(lambda a: on.constrain(a + 1, P(P.UNCONSTRAINED, None)), on.put(x, P(first, second)))
        self.assertSharded(result, x + 1, P(first, None))

    @case(modes=["jit"], where=several_axes)
    def test_none_beside_unconstrained_output(self, on):
        """None in out_shardings stays closed when another dimension is UNCONSTRAINED, or the spec is rejected."""
        inner = P(None, on.widest, on.others)
        x, pin = on.fitting(inner), on.sharding(P(P.UNCONSTRAINED, None, on.others))
        with self.assertWorksOrRefused("^ValueError: .*(?i:unconstrained)"):
            result = on.run(lambda a: on.constrain(a + 1, inner), x, out_shardings=pin)
            self.assertValues(result, x + 1)
            length = result.sharding.shard_shape(x.shape)[1]
            self.assertEqual(length, x.shape[1], "dim 1 is split, but should be whole")

    @case(modes=NAMED)
    def test_zero_size(self, on):
        """An empty array passes through with its shape and dtype, and its neighbour is still placed."""
        x, spec = on.array(rank=2), on.spec(rank=2)
        empty, full = on.run(lambda a, b: on.constrain([a + 1, b + 1], spec), x[:0], x)
        self.assertValues(empty, x[:0])
        self.assertSharded(full, x + 1, spec)

    @case(modes=["jit"], each=DTYPES)
    def test_dtype(self, on, name):
        """Every class of dtype is placed, and keeps its dtype and all its bits."""
        counts, spec = on.array(rank=2), on.spec(rank=2)
        values = {"bool": counts % 3 == 0, "complex64": counts - 2j * counts, "uint32": 2.0**32 - counts.astype(int)}
        values |= {"int64": counts.astype(int) + 2**40, "float64": 1 + counts.astype(float) / 2**40}
        x = values.get(name, counts % 113).astype(getattr(jnp, name.replace("bool", "bool_")))
        with configured(jax_enable_x64=name in ("int64", "float64")):
            self.assertSharded(on.run(lambda a: on.constrain(a.T, spec), x.T), x, spec, exact=True)

    @case(modes=["eager"])
    def test_dtypes_eagerly(self, on):
        """Outside jit too, values other than float32 are placed and keep their dtype."""
        spec = on.spec(rank=2)
        values = [(on.array(rank=2) % 113).astype(dtype) for dtype in (bool, np.int8, jnp.bfloat16, np.complex64)]
        self.assertSharded(on.run(lambda arrays: on.constrain(arrays, spec), values), values, spec, exact=True)

    @case
    def test_typed_keys(self, on):
        """A spec counts a key array's own dimensions, not those of its hidden data."""
        spec = on.spec(rank=2)
        data, wrap = on.counting(*on.array(rank=2).shape, 2).astype("uint32"), jax.random.wrap_key_data
        self.assertSharded(on.run(lambda d: on.constrain(wrap(d), spec), data), wrap(data), spec)

    @case(modes=NAMED)
    def test_special_values(self, on):
        """NaN, infinities and the sign of zero survive being moved."""
        x, spec = np.resize(np.array([np.nan, np.inf, -np.inf, -0.0, 1], "f"), on.array(2).shape), on.spec(rank=2)
        result = on.run(lambda a: on.constrain(-a, P()), on.put(-x, spec))
        self.assertSharded(result, x, P())
        for shard in result.addressable_shards:
            self.assertTrue(np.signbit(np.asarray(shard.data)[x == 0]).all(), "a zero lost its sign")

    @case(modes=NAMED)
    def test_weak_type(self, on):
        """A constraint does not make a weakly typed value strong, nor the reverse."""
        x = on.array(rank=1).astype("float16")
        weak, strong = on.run(lambda a: (a * on.constrain(jnp.asarray(2.0), P()), on.constrain(a, on.spec(1)) * 2.0), x)
        self.assertValues([weak, strong], [x * 2, x * 2])

    @case(modes=JIT)
    def test_intermediate(self, on):
        """Seen from inside jit, a constrained value has its own layout, not its input's or the output's."""
        x, spec = on.array(rank=2), on.spec(rank=2)
        seen = []
        compute = lambda a: on.watch(on.constrain(a + 1, spec), seen) * 2
        result = on.run(compute, on.put(x, P()), out_shardings=on.sharding(P()))
        self.assertPlaced(seen, x.shape, spec)
        self.assertSharded(result, (x + 1) * 2, P())

    @case(modes=JIT)
    def test_intermediate_replicated(self, on):
        """A constraint to P() holds between a sharded input and a sharded output."""
        x, spec = on.array(rank=2), on.spec(rank=2)
        seen = []
        compute = lambda a: on.watch(on.constrain(a + 1, P()), seen) * 2
        result = on.run(compute, on.put(x, spec), out_shardings=on.sharding(spec))
        self.assertPlaced(seen, x.shape, P())
        self.assertSharded(result, (x + 1) * 2, spec)

    @case(modes=NAMED)
    def test_two_uses(self, on):
        """One value constrained in two ways gives two results, each with its own layout."""
        x, specs = on.array(rank=2), [P(on.widest), P(None, on.widest)]
        self.assertSharded(on.run(lambda a: on.constrain([a + 1] * 2, specs), x), [x + 1, x + 1], specs)

    @case
    def test_no_input(self, on):
        """A value that depends on no input is placed as well."""
        x, spec = on.array(rank=2), on.spec(rank=2)
        make = lambda: on.constrain(jnp.arange(1.0, x.size + 1).reshape(x.shape), spec)
        self.assertSharded(on.run(make), x, spec)

    @case(modes=JIT)
    def test_like_follows_argument(self, on):
        """Outside jit, zeros_like copies its argument's layout. Under jit it is replicated unless constrained."""
        x, spec = on.array(rank=2), on.spec(rank=2)
        arriving = on.put(x, spec)
        self.assertSharded(jnp.zeros_like(arriving), 0 * x, spec)
        self.assertTrue(on.run(jnp.zeros_like, arriving).sharding.is_fully_replicated)
        self.assertSharded(on.run(lambda a: on.constrain(jnp.ones_like(a), spec), arriving), np.ones_like(x), spec)


if __name__ == "__main__":
    absltest.main()
