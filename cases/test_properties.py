"""The core rules of constraints and resharding hold for any mesh, shape and spec that Hypothesis draws."""

import math

import jax
import numpy as np
from absl.testing import absltest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P

from shardcheck import strategies
from shardcheck.meshes.placement import axes_of, entry_of, ways
from shardcheck.suite import NAMED, StrictSuite, case

MESHES = strategies.meshes(min_devices=2)
REFUSALS = {"undefined-axis": "axis: not_", "duplicate-axis": "duplicate entries"}


def splitting_specs(mesh, rank):
    """Specs of this rank that really split a dimension."""
    specs = strategies.partition_specs(mesh, min_rank=rank, max_rank=rank)
    return specs.filter(lambda spec: any(ways(mesh, entry) > 1 for entry in spec))


def values(shape):
    """Integers too large for a 16-bit float, so that no rounding goes unseen."""
    return np.arange(3001, 3001 + math.prod(shape), dtype="float32").reshape(shape)


def fitting_both(on, first, second):
    return values(on.fitting(first, second).shape)


class Properties(StrictSuite):
    @case(meshes=MESHES, modes=NAMED)
    @given(st.data())
    def test_gradient(self, on, data):
        """A replicated cotangent comes back through any constraint with its values, laid out like the primal."""
        spec = data.draw(splitting_specs(on.mesh_spec, 2), label="spec")
        x = values(data.draw(strategies.sharded_shapes(on.mesh_spec, spec), label="shape"))
        pull_back = lambda a, cotangent: jax.vjp(lambda b: on.constrain(b, spec) * 3, a)[1](cotangent)[0]
        self.assertSharded(on.run(pull_back, x, on.put(x, P())), 3 * x, spec)

    @case(meshes=MESHES, modes=NAMED)
    @given(st.data())
    def test_spec_longer_than_rank(self, on, data):
        """A spec fits a value of its own rank, and is rejected for any value of a lower one."""
        spec = data.draw(strategies.partition_specs(on.mesh_spec, min_rank=1), label="spec")
        x = values(data.draw(strategies.sharded_shapes(on.mesh_spec, spec, max_extra_dims=0), label="shape"))
        rank = data.draw(st.integers(0, len(spec) - 1), label="lower rank")
        step = lambda a: on.constrain(a + 1, spec)
        self.assertSharded(on.run(step, x), x + 1, spec)
        with self.assertRefused(ValueError, f"rank at least {len(spec)}", f"rank {rank}"):
            on.run(step, values(x.shape[:rank]))

    @case(meshes=MESHES, modes=NAMED)
    @given(st.data())
    def test_undefined_or_doubled_axis(self, on, data):
        """An axis that the mesh lacks, or that a spec uses twice, is rejected wherever it stands."""
        invalid = strategies.invalid_specs(on.mesh_spec).filter(lambda drawn: drawn.error in REFUSALS)
        shape, spec, error = data.draw(invalid, label="shape, spec and error")
        with self.assertRefused(Exception, REFUSALS[error]):
            on.run(lambda a: on.constrain(a + 1, spec), values(shape))

    @case(meshes=MESHES, modes=["jit"])
    @given(st.data())
    def test_uneven_inside_jit(self, on, data):
        """Inside jit, a constraint may be uneven, and its padding does not affect the result."""
        spec = data.draw(splitting_specs(on.mesh_spec, 2), label="spec")
        x = values(data.draw(strategies.sharded_shapes(on.mesh_spec, spec, even=False), label="shape"))
        summarise = lambda a: (a, a.sum(0), a.min(1))
        got = on.run(lambda a: summarise(on.constrain(a + 1, spec)), x, out_shardings=on.sharding(P()))
        self.assertSharded(got, summarise(x + 1), P())

    @case(meshes=MESHES, modes=["eager"])
    @given(st.data())
    def test_uneven_outside_jit(self, on, data):
        """Outside jit, an uneven constraint is rejected."""
        spec = data.draw(splitting_specs(on.mesh_spec, 2), label="spec")
        shape = data.draw(strategies.sharded_shapes(on.mesh_spec, spec, even=False), label="shape")
        with self.assertRefused(ValueError, "divisible|evenly"):
            on.run(lambda a: on.constrain(a, spec), values(shape))

    @case(meshes=MESHES, modes=["jit"], each=("free", "spmd_axis_name"))
    @given(data=st.data())
    def test_vmap(self, on, kind, data):
        """Wherever the batch dimension comes in and goes out, it keeps its layout or takes spmd_axis_name."""
        whole = splitting_specs(on.mesh_spec, 3).filter(lambda spec: ways(on.mesh_spec, spec[0]) > 1)
        batch, *inner = data.draw(whole, label="spec, batch dim first")
        in_axis, out_axis = (data.draw(st.integers(0, 2), label=label) for label in ("in_axes", "out_axes"))
        moved = lambda entries, to: P(*entries[1 : to + 1], entries[0], *entries[to + 1 :])
        x = values(on.fitting(P(batch, *inner)).shape)
        arriving = on.put(np.moveaxis(x, 0, in_axis), moved([batch, None, None], in_axis) if kind == "free" else P())
        options = {} if kind == "free" else {"spmd_axis_name": batch}
        mapped = jax.vmap(lambda a: on.constrain(a + 1, P(*inner)), in_axis, out_axis, **options)
        self.assertSharded(on.run(mapped, arriving), np.moveaxis(x, 0, out_axis) + 1, moved([batch, *inner], out_axis))

    @case(meshes=MESHES, modes=NAMED)
    @given(st.data())
    def test_tree_of_specs(self, on, data):
        """Each spec of a prefix tree covers its own subtree, and a tree that is not a prefix is rejected."""
        shapes, specs = data.draw(strategies.spec_trees(on.mesh_spec, max_leaves=3), label="shapes and specs")
        tree = jax.tree.map(lambda leaf: values(leaf.shape), [shapes])
        plus_one = lambda leaves: jax.tree.map(lambda a: a + 1, leaves)
        self.assertSharded(on.run(lambda t: on.constrain(plus_one(t), [specs]), tree), plus_one(tree), [specs])
        with self.assertRefused(ValueError, "prefix"):
            on.run(lambda t: on.constrain(t, [specs, specs]), tree)

    @case(meshes=MESHES, modes=NAMED)
    @given(st.data())
    def test_any_spec_to_any_other(self, on, data):
        """A value that arrives with any layout can be constrained to any other."""
        source = data.draw(splitting_specs(on.mesh_spec, 2), label="from")
        target = data.draw(strategies.partition_specs(on.mesh_spec, min_rank=2, max_rank=2), label="to")
        x = fitting_both(on, source, target)
        self.assertSharded(on.run(lambda a: on.constrain(a + 1, target), on.put(x, source)), x + 1, target)

    @case(meshes=MESHES, modes=["jit"])
    @given(st.data())
    def test_unconstrained(self, on, data):
        """An UNCONSTRAINED dimension keeps the layout that it arrives with, while the others follow the spec."""
        kept, other = data.draw(splitting_specs(on.mesh_spec, 2), label="spec")
        arriving = data.draw(st.sampled_from([None, entry_of(axes_of(other)[:1])]), label="the other dim's arrival")
        x = values(on.fitting(P(kept, other)).shape)
        result = on.run(lambda a: on.constrain(a + 1, P(P.UNCONSTRAINED, other)), on.put(x, P(kept, arriving)))
        self.assertSharded(result, x + 1, P(kept, other))


if __name__ == "__main__":
    absltest.main()
