"""Values and types are correct on meshes with Explicit axes, or with both Explicit and Auto axes."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from shardcheck.compat import need, reshard, since
from shardcheck.suite import BARE, JIT, NAMED, StrictSuite, case, several_axes, several_devices


class Explicit(StrictSuite):
    one_mesh_in = 4

    @case
    def test_reshard(self, on):
        """reshard places a value on Explicit axes, and its type says so."""
        on, x, axis = on.typed("Explicit"), on.array(rank=2), on.widest
        result = on.run(lambda a: reshard(a + 1, on.target(P(None, axis))), on.put(x, P(axis)))
        self.assertSharded(result, x + 1, P(None, axis))
        if on.sizes[axis] > 1:
            self.assertEqual(tuple(jax.typeof(result).sharding.spec), (None, axis))

    @case(modes=BARE)
    def test_reshard_cotangent(self, on):
        """A cotangent goes back through reshard to the layout of the input."""
        on, x, spec = on.typed("Explicit"), on.array(rank=2), on.spec(rank=2)
        pull_back = lambda a, cotangent: jax.vjp(lambda b: reshard(b * 3, P()), a)[1](cotangent)[0]
        self.assertSharded(on.run(pull_back, on.put(x, spec), on.put(x, P())), 3 * x, spec)

    @case(modes=BARE)
    def test_matching_constraint(self, on):
        """As documented, a constraint that agrees with a value's Explicit layout passes."""
        on, x, spec = on.typed("Explicit"), on.array(rank=2), on.spec(rank=2)
        arriving = on.put(x, spec)
        self.assertSharded(on.run(lambda a: a + 1, arriving), x + 1, spec)
        if since("0.7.1"):
            self.assertSharded(on.run(lambda a: on.constrain(a + 1, spec), arriving), x + 1, spec)
        else:
            with self.assertRefused(ValueError, "Auto axes"):
                on.run(lambda a: on.constrain(a + 1, spec), arriving)

    @case(modes=BARE, where=several_devices)
    def test_mismatching_constraint(self, on):
        """A constraint never moves data over Explicit axes: where it disagrees, it raises."""
        on, x, axis = on.typed("Explicit"), on.array(rank=2), on.widest
        arriving = on.put(x, P(axis))
        self.assertSharded(on.run(lambda a: reshard(a + 1, P(None, axis)), arriving), x + 1, P(None, axis))
        kind, words = (AssertionError, "acts as an assert") if since("0.7.1") else (ValueError, "Auto axes")
        with self.assertRefused(kind, words, f"'{axis}'"):
            on.run(lambda a: on.constrain(a + 1, P(None, axis)), arriving)

    @case(modes=JIT, where=several_axes)
    def test_mixed_constrains_auto_axis(self, on):
        """On a mixed mesh a constraint places the Auto axes, and keeps what is Explicit."""
        on, x, (fixed, free) = on.typed("Explicit", "Auto"), on.array(rank=2), on.axes[:2]
        result = on.run(lambda a: on.constrain(a + 1, P(None, free)), on.put(x, P(fixed)))
        self.assertSharded(result, x + 1, P(fixed, free))

    @case(modes=["jit-bare"], where=several_axes)
    def test_mixed_asserts_explicit_axis(self, on):
        """As documented, naming an Explicit axis acts as an assertion, so a true one passes on a mixed mesh."""
        on, x, (fixed, free) = on.typed("Explicit", "Auto"), on.array(rank=2), on.axes[:2]
        step = lambda: on.run(lambda a: on.constrain(a + 1, P(fixed, free)), on.put(x, P(fixed)))
        if since("0.7.1"):
            self.assertSharded(step(), x + 1, P(fixed, free))
        else:
            with self.assertRefused(ValueError, "Auto axes"):
                step()

    @case(modes=["jit-bare"])
    def test_constraint_under_auto_axes(self, on):
        """auto_axes makes a constraint legal again on an Explicit mesh."""
        on, x, spec = on.typed("Explicit"), on.array(rank=2), on.spec(rank=2)
        auto_axes = need("jax.sharding.auto_axes")
        seen = []
        inner = auto_axes(lambda a: on.watch(on.constrain(a + 1, spec), seen), out_sharding=P())
        self.assertSharded(on.run(inner, on.put(x, P())), x + 1, P())
        self.assertPlaced(seen, x.shape, spec)

    @case(modes=NAMED)
    def test_make_mesh_default(self, on):
        """make_mesh gives Auto axes before 0.9.0. From then on they are Explicit, and a constraint is rejected."""
        x, spec = on.array(rank=2), on.spec(rank=2)
        mesh = need("jax.make_mesh")(on.mesh_spec.shape, on.axes, devices=list(on.mesh.devices.flat))
        step = lambda: on.run(lambda a: lax.with_sharding_constraint(a + 1, NamedSharding(mesh, spec)), x)
        self.assertSharded(jax.device_put(x, NamedSharding(mesh, spec)), x, spec, mesh)
        if since("0.9.0"):
            with self.assertRefused(ValueError, "can only refer to Auto axes"):
                step()
        else:
            self.assertSharded(step(), x + 1, spec, mesh)

    @case(modes=["jit-bare"], each=("split", "split_with_unit", "merge", "split_minor", "swap"))
    def test_reshape(self, on, kind):
        """Reshaping a sharded dimension works or raises a sharding error, never a bare AssertionError."""
        on, size = on.typed("Explicit"), on.sizes[on.widest]
        before, after = {
            "split": ((3 * size, 2), (size, 3, 2)),
            "split_with_unit": ((3 * size, 1), (size, 3, 1)),
            "merge": ((size, 3, 2), (3 * size, 2)),
            "split_minor": ((5 * size,), (5, size)),
            "swap": ((size, 5), (5, size)),
        }[kind]
        x = on.counting(*before)
        refusable = self.assertWorksOrRefused("^ShardingTypeError|reshape is not supported")
        with contextlib.nullcontext() if kind in ("split", "merge") else refusable:
            self.assertValues(on.run(lambda a: a.reshape(after), on.put(x, P(on.widest))), x.reshape(after))

    @case(modes=BARE, each=("new_axis", "keepdims"))
    def test_gradient_with_one_row_a_device(self, on, kind):
        """The gradient of a broadcast is correct when each device has one row, also on an axis of size 1."""
        on, axis = on.typed("Explicit"), on.axes[0]
        x = on.counting(on.sizes[axis], 4)
        loss, value, want = {
            "new_axis": (lambda a: (a[:, None] ** 2).sum(), x[:, 0], 2 * x[:, 0]),
            "keepdims": (lambda a: (a * a.sum(1, keepdims=True)).sum(), x, 2 * x.sum(1, keepdims=True) + 0 * x),
        }[kind]
        self.assertSharded(on.run(jax.grad(loss), on.put(value, P(axis))), want, P(axis))

    @case(modes=["jit-bare"], each=("scalar", "vector"))
    def test_unreduced(self, on, kind):
        """A contraction left unreduced is summed by resharding it."""
        need("jax.sharding.auto_axes")
        if not jax.config.jax_use_shardy_partitioner:
            self.skipTest("only the Shardy partitioner has unreduced values")
        on, x, axis = on.typed("Explicit"), on.array(rank=2) % 7, on.widest
        formula, value, entries = ("i,i->", x[:, 0], ()) if kind == "scalar" else ("ij,ij->j", x, (None,))
        contract = lambda a: jnp.einsum(formula, a, a, out_sharding=P(*entries, unreduced={axis}))
        partial = on.run(contract, on.put(value, P(axis)))
        with on.context():
            self.assertSharded(reshard(partial, P()), np.einsum(formula, value, value), P())

    @case(modes=["jit-bare"], each=("categorical", "uniform"), meshes=["3p", "4x2"], where=lambda mesh: True)
    def test_vmap_random(self, on, sampler):
        """vmap of a sampler takes sharded keys, and draws what one device draws."""
        keys = jax.random.wrap_key_data(on.counting(12, 2).astype("uint32"))
        logits = on.counting(12, 5) / 60
        draw = jax.vmap(
            jax.random.categorical if sampler == "categorical" else lambda k, a: a + jax.random.uniform(k, a.shape)
        )
        want = np.asarray(jax.jit(draw)(keys, logits))
        on, spec = on.typed("Explicit"), P(on.widest if 12 % on.sizes[on.widest] == 0 else None)
        self.assertSharded(on.run(draw, on.put(keys, spec), on.put(logits, spec)), want, spec)


if __name__ == "__main__":
    absltest.main()
