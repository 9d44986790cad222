"""Under vmap, a constraint leaves the batch dimension unconstrained, or shards it over spmd_axis_name."""

import jax
import numpy as np
from absl.testing import absltest
from jax import lax
from jax.sharding import PartitionSpec as P

from shardcheck.suite import JIT, NAMED, StrictSuite, case, several_axes


class Vmap(StrictSuite):
    one_mesh_in = 4

    @case(modes=JIT)
    def test_batch_dim_free_in_jaxpr(self, on):
        """In the jaxpr the batch dimension is UNCONSTRAINED, and the other dimensions keep their entries."""
        x, axis = on.counting(on.mesh.size, 2, 3), on.widest
        with on.context():
            jaxpr = jax.make_jaxpr(jax.vmap(lambda a: on.constrain(a, P(axis, None)), in_axes=1, out_axes=1))(x)
        constraints = [eqn for eqn in jaxpr.eqns if eqn.primitive.name == "sharding_constraint"]
        self.assertEqual(len(constraints), 1)
        spec = (*constraints[0].params["sharding"].spec, None)
        self.assertEqual(spec[:3], (axis, P.UNCONSTRAINED, None))

    @case
    def test_batch_dim_keeps_its_layout(self, on):
        """A sharded batch dimension stays sharded."""
        x, batch, inner = on.array(rank=2), on.widest, on.others
        result = on.run(jax.vmap(lambda a: on.constrain(a + 1, P(inner))), on.put(x, P(batch)))
        self.assertSharded(result, x + 1, P(batch, inner))

    @case(modes=NAMED, each={"2to0": (2, 0), "0to2": (0, 2), "last_to1": (-1, 1)})
    def test_in_and_out_axes(self, on, axes):
        """The spec follows the example's dimensions, wherever the batch dimension comes in and goes out."""
        (source, target), spec = axes, on.spec(rank=2)
        x = np.stack([on.array(rank=2) * scale for scale in (1, 2, 3)], source)
        result = on.run(jax.vmap(lambda a: on.constrain(a + 1, spec), source, target), x)
        entries = list(spec)
        entries.insert(target, None)
        self.assertSharded(result, np.moveaxis(x, source, target) + 1, P(*entries))

    @case(modes=NAMED)
    def test_nested(self, on):
        """Each vmap adds one free dimension."""
        x = on.counting(2, on.mesh.size, 3)
        nested = jax.vmap(jax.vmap(lambda a: on.constrain(a + 1, P(on.axes)), 1, 1))
        self.assertSharded(on.run(nested, x), x + 1, P(None, on.axes, None))

    @case(modes=NAMED)
    def test_unbatched_operand(self, on):
        """An unbatched value is constrained as it stands."""
        x, row, spec = on.array(rank=2), on.array(rank=2)[0], P(on.widest)
        both = jax.vmap(lambda a, b: on.constrain((a + b, b + 1), spec), (0, None), (0, None))
        self.assertSharded(on.run(both, x, row), (x + row, row + 1), (P(None, on.widest), spec))

    @case
    def test_spmd_axis_name(self, on):
        """spmd_axis_name shards the batch dimension at each constraint."""
        x, batch, inner = on.array(rank=2), on.widest, on.others
        result = on.run(jax.vmap(lambda a: on.constrain(a + 1, P(inner)), 1, 1, spmd_axis_name=batch), x)
        self.assertSharded(result, x + 1, P(inner, batch))

    @case(modes=NAMED, where=several_axes, each=("forward", "backward"))
    def test_spmd_axis_name_tuple(self, on, direction):
        """A tuple of names shards the batch dimension in the tuple's order."""
        x, batch = on.array(rank=2), on.axes if direction == "forward" else on.axes[::-1]
        result = on.run(jax.vmap(lambda a: on.constrain(a + 1, P(None)), spmd_axis_name=batch), x)
        self.assertSharded(result, x + 1, P(batch))

    @case(modes=NAMED, where=several_axes)
    def test_spmd_axis_name_nested(self, on):
        """Nested vmaps each shard their own dimension."""
        x, (outer, inner) = on.array(rank=2), on.axes[:2]
        mapped = jax.vmap(jax.vmap(lambda a: on.constrain(a + 1, P()), spmd_axis_name=inner), spmd_axis_name=outer)
        self.assertSharded(on.run(mapped, x), x + 1, P(outer, inner))

    @case
    def test_spmd_axis_name_conflict(self, on):
        """A spec may not use the axis that spmd_axis_name has taken."""
        x, axis = on.array(rank=2), on.widest
        mapped = lambda spec: jax.vmap(lambda a: on.constrain(a + 1, spec), spmd_axis_name=axis)
        self.assertSharded(on.run(mapped(P(None)), x), x + 1, P(axis))
        for spec in (P(axis), P(on.axes)):
            with self.assertRefused(ValueError, "spmd_axis_name", f"'{axis}'"):
                on.run(mapped(spec), x)

    @case(modes=["jit"])
    def test_unconstrained_moves_with_its_dim(self, on):
        """An UNCONSTRAINED entry still refers to the same dimension once the batch dimension is put before it."""
        arriving = P(None, None, on.widest)
        x = on.fitting(P(on.others, None, on.widest))
        mapped = jax.vmap(lambda a: on.constrain(a + 1, P(None, P.UNCONSTRAINED)), spmd_axis_name=on.others)
        self.assertSharded(on.run(mapped, on.put(x, arriving)), x + 1, P(on.others, None, on.widest))

    @case(modes=NAMED)
    def test_cotangent(self, on):
        """The batched constraint is transposed too."""
        x, batch, inner = on.array(rank=2), on.widest, on.others
        mapped = jax.vmap(lambda a: on.constrain(a, P(inner)), spmd_axis_name=batch)
        self.assertSharded(on.run(lambda a, b: jax.vjp(mapped, a)[1](b)[0], x, 2 * x), 2 * x, P(batch, inner))

    @case(modes=NAMED, each=("replicated", "sharded"), where=lambda mesh: len(mesh.names) == 1)
    def test_per_example_conv_gradients(self, on, layout):
        """vmap of grad of a convolution takes inputs that live on a mesh."""
        images, kernel = on.counting(on.mesh.size, 1, 5) % 11, on.counting(1, 1, 2)
        loss = lambda k, image: lax.conv(image[None], k, (1,), "VALID").sum()
        placed = on.put(kernel, P()), on.put(images, P(on.axes) if layout == "sharded" else P())
        want = np.stack([images[..., :-1].sum(-1), images[..., 1:].sum(-1)], -1)[:, None]
        self.assertValues(on.run(jax.vmap(jax.grad(loss), (None, 0)), *placed), want)


if __name__ == "__main__":
    absltest.main()
