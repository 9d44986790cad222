"""Constraints and collectives work on manual mesh axes, under shard_map and xmap."""

import contextlib
import itertools

import jax
import numpy as np
from absl.testing import absltest
from jax import lax
from jax.sharding import PartitionSpec as P

from shardcheck.cases.common import two_axes
from shardcheck.compat import configured, find, inside_manual, need, shard_map, since, skip_before
from shardcheck.meshes.placement import entry_of, ways
from shardcheck.suite import NAMED, StrictSuite, case, several_axes


def axis_names(mesh, full):
    return mesh.names


def axis_tuples(mesh, full):
    return {"+".join(order): order for order in itertools.permutations(mesh.names, min(2, len(mesh.names)))}


# Each maps (block, axes, dim) to its result, and the list of all blocks to the list of all results.
COLLECTIVES = {
    "all_gather": (
        lambda block, axes, dim: lax.all_gather(block, axes, axis=dim, tiled=True),
        lambda blocks: [np.concatenate(blocks, 1)] * len(blocks),
    ),
    "psum_scatter": (
        lambda block, axes, dim: lax.psum_scatter(block, axes, scatter_dimension=dim, tiled=True),
        lambda blocks: np.split(sum(blocks), len(blocks), 1),
    ),
    "all_to_all": (
        lambda block, axes, dim: lax.all_to_all(block, axes, dim, dim - 1, tiled=True),
        lambda blocks: np.split(np.concatenate(blocks), len(blocks), 1),
    ),
}


class Manual(StrictSuite):
    one_mesh_in = 4

    @case(modes=["eager"])
    def test_xmap_axis_refused(self, on):
        """A constraint may not use a mesh axis that an enclosing xmap has taken."""
        xmap, x, axis = need("jax.experimental.maps.xmap"), on.array(rank=2), on.widest

        def mapped(spec):
            body = lambda row: lax.with_sharding_constraint(row + 1, spec)
            with on.mesh, configured(experimental_xmap_spmd_lowering=True):
                return xmap(body, in_axes=["i", ...], out_axes=["i", ...], axis_resources={"i": axis})(x)

        self.assertSharded(mapped(P(None)), x + 1, P(axis))
        with self.assertRefused("JAXTypeError", "already used by xmap", axis):
            mapped(P(axis))

    @case(modes=["jit"])
    def test_manual_axis_refused(self, on):
        """A constraint on a manual axis is rejected: NotImplementedError before 0.5.0, then ValueError."""
        x, spec = on.array(rank=2), P(on.widest)
        outside = lambda a: on.constrain(shard_map(lambda block: block + 1, on.mesh, spec, spec)(a), spec)
        self.assertSharded(on.run(outside, x), x + 1, spec)
        inside = shard_map(lambda block: on.constrain(block + 1, P(None, on.widest)), on.mesh, spec, spec)
        kind, culprit = (ValueError, "(?i)manual") if since("0.5.0") else (NotImplementedError, "sharding_constraint")
        with self.assertRefused(kind, culprit):
            on.run(inside, x)

    @case(modes=["jit"])
    def test_blocks_follow_in_specs(self, on):
        """Each device sees the shard that in_specs gives it, whatever constraint came before."""
        x, spec, count = on.array(rank=2), P(on.axes[::-1]), on.mesh.size
        number = shard_map(lambda block: block * lax.axis_index(on.axes[::-1]), on.mesh, spec, spec)
        result = on.run(lambda a: number(on.constrain(a, P())), x)
        self.assertSharded(result, x * np.repeat(np.arange(count, dtype="f"), 2)[:, None], spec)

    @case(modes=["jit"], where=several_axes)
    def test_constraint_on_auto_axis(self, on):
        """On a partly manual mesh, a constraint inside places the axes that are still automatic."""
        x, axis, rest = on.array(rank=2), on.axes[0], entry_of(on.axes[1:])
        body = lambda block: lax.with_sharding_constraint(block + 1, inside_manual(on.mesh, P(None, rest)))
        mapped = shard_map(body, on.mesh, P(axis), P(axis), manual=[axis], check=False)
        self.assertSharded(on.run(mapped, x), x + 1, P(axis, rest))

    @case(modes=["jit"], where=several_axes, each=axis_names)
    def test_axis_index_partly_manual(self, on, axis):
        """axis_index works on each axis of a partly manual mesh, one of size 1 included."""
        x = on.counting(on.sizes[axis], 4)
        if 1 not in on.sizes.values() or (since("0.4.33") and on.sizes[axis] == 1):
            skip_before("0.4.38", "axis_index on a partly manual mesh")
        mapped = shard_map(lambda block: block + lax.axis_index(axis), on.mesh, P(axis), P(axis), [axis], check=False)
        self.assertValues(on.run(mapped, x), x + np.arange(len(x), dtype="f")[:, None])

    @case(modes=["jit"], where=several_axes, each=("psum", "ppermute", "all_gather"))
    def test_collective_partly_manual(self, on, name):
        """Collectives over the manual axis work while the other axes stay automatic."""
        axis, size, x = on.widest, on.sizes[on.widest], on.counting(on.sizes[on.widest], on.mesh.size)
        body, want = {
            "psum": (lambda b: lax.psum(b, axis), np.tile(x.sum(0), (size, 1))),
            "ppermute": (lambda b: lax.ppermute(b, axis, [(i, (i + 1) % size) for i in range(size)]), np.roll(x, 1, 0)),
            "all_gather": (lambda b: lax.all_gather(b, axis, tiled=True), np.tile(x, (size, 1))),
        }[name]
        mapped = shard_map(body, on.mesh, P(axis), P(axis), [axis], check=False)
        self.assertValues(on.run(mapped, on.put(x, P(axis, on.others))), want)

    @case(modes=["jit"], each=("fully", "partly"))
    def test_typed_keys(self, on, how):
        """Typed keys pass through a fully or a partly manual shard_map."""
        keys, axis = jax.random.wrap_key_data(on.counting(on.mesh.size, 2).astype("uint32")), on.widest
        mapped = shard_map(lambda k: k, on.mesh, P(axis), P(axis), [axis] if how == "partly" else None, check=False)
        self.assertValues(on.run(mapped, keys), keys)

    @case(modes=["jit"], where=two_axes, each=("map", "fori_loop"))
    def test_loop_in_nested_maps(self, on, loop):
        """Loops work inside nested, partly manual shard_maps."""
        x, (outer, inner) = on.array(rank=2), on.axes
        double = {
            "map": lambda v: lax.map(lambda element: element * 2, v),
            "fori_loop": lambda v: lax.fori_loop(0, 1, lambda _, a: a * 2, v),
        }[loop]

        def row(values):
            if find("jax.shard_map"):
                return jax.shard_map(
                    double, in_specs=P(inner), out_specs=P(inner), axis_names={inner}, check_vma=False
                )(values)
            return shard_map(double, on.mesh, P(inner), P(inner), check=False)(values)

        mapped = shard_map(lambda block: lax.map(row, block), on.mesh, P(outer), P(outer), [outer], check=False)
        self.assertValues(on.run(mapped, x), 2 * x)

    @case(modes=["jit"], each=axis_tuples)
    def test_ppermute_over_tuple(self, on, axes):
        """ppermute numbers devices in the order of its tuple of axes, or rejects that order."""
        size, spec = ways(on.mesh_spec, axes), P(axes)
        x = on.counting(size, 2)
        shift = lambda block: lax.ppermute(block, axes, [(i, (i + 1) % size) for i in range(size)])
        in_mesh_order = list(axes) == [axis for axis in on.axes if axis in axes]
        with contextlib.nullcontext() if in_mesh_order else self.assertWorksOrRefused("^RuntimeError: .*ppermute"):
            self.assertSharded(on.run(shard_map(shift, on.mesh, spec, spec), x), np.roll(x, 1, 0), spec)

    def check_collectives(self, on, names, axes, dim):
        size, spec = ways(on.mesh_spec, axes), P(axes)
        x = on.counting(size, 2 * size)
        body = lambda block: [COLLECTIVES[name][0](block, axes, dim) for name in names]
        want = [np.concatenate(COLLECTIVES[name][1](np.split(x, size))) for name in names]
        self.assertSharded(on.run(shard_map(body, on.mesh, spec, spec, check=False), x), want, spec)

    @case(modes=["jit"], each=axis_tuples)
    def test_collectives_over_tuple(self, on, axes):
        """all_gather, psum_scatter and all_to_all order shards as their tuple of axes does."""
        self.check_collectives(on, list(COLLECTIVES), axes, 1)

    @case(modes=["jit"], each=list(COLLECTIVES))
    def test_negative_dim(self, on, name):
        """A collective counts a negative dimension from the end."""
        self.check_collectives(on, [name], on.widest, -1)

    @case(modes=NAMED, each=("psum", "pmax"))
    def test_under_vmap(self, on, name):
        """vmap of a shard_map that reduces over its axis reduces each example."""
        axis, x = on.widest, on.counting(3, on.sizes[on.widest], 2)
        mapped = jax.vmap(
            shard_map(lambda block: getattr(lax, name)(block, axis), on.mesh, P(axis), P(), check=name == "psum")
        )
        self.assertValues(on.run(mapped, x), (np.sum if name == "psum" else np.max)(x, 1, keepdims=True))

    @case(modes=["jit"], where=several_axes)
    def test_under_vmap_with_spmd_axis_name(self, on):
        """spmd_axis_name shards the batch dimension of a shard_map's arguments and results."""
        x, (batch, inner) = on.array(rank=2), on.axes[:2]
        mapped = jax.vmap(shard_map(lambda block: block + 1, on.mesh, P(inner), P(inner)), spmd_axis_name=batch)
        self.assertSharded(on.run(mapped, x), x + 1, P(batch, inner))

    @case(modes=NAMED)
    def test_closure_under_spmd_axis_name(self, on):
        """A shard_map that only closes over the batched value keeps the batch size."""
        x = on.array(rank=1)
        example = lambda element: shard_map(lambda: element * 2, on.mesh, (), P())()
        self.assertValues(on.run(jax.vmap(example, spmd_axis_name=on.widest), x), 2 * x)

    @case(modes=NAMED, where=several_axes)
    def test_capture_under_spmd_axis_name(self, on):
        """A shard_map can combine a batched argument with a batched value that it closes over."""
        x, (batch, inner) = on.array(rank=2), on.axes[:2]
        row = lambda offset, values: shard_map(jax.vmap(lambda e: e + offset), on.mesh, P(inner), P(inner))(values)
        result = on.run(jax.vmap(row, spmd_axis_name=batch), on.put(x[:, 0], P(batch)), on.put(x, P(batch, inner)))
        self.assertValues(result, x + x[:, :1])

    @case(modes=["jit"])
    def test_under_grad(self, on):
        """Gradients are summed over a manual axis exactly once, and not over the axes that are unused."""
        x, w, spec = on.array(rank=2) % 7, on.counting(1, on.mesh.size), P(on.widest)
        total = shard_map(lambda a, b: lax.psum((a * b).sum(), on.widest), on.mesh, (spec, P()), P())
        got = on.run(jax.grad(lambda a, b: total(on.constrain(a, spec), b), (0, 1)), x, w)
        self.assertSharded(got, (w + 0 * x, x.sum(0, keepdims=True)), (spec, P()))


if __name__ == "__main__":
    absltest.main()
