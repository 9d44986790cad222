"""The options of jit, pmap and vmap that affect placement work as documented, and so do the mesh helpers."""

import importlib

import jax
import numpy as np
from absl.testing import absltest
from jax import lax
from jax.experimental import mesh_utils
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from shardcheck.cases.common import on_one_mesh
from shardcheck.compat import need, reshard, skip_before
from shardcheck.suite import StrictSuite


class Options(StrictSuite):
    @on_one_mesh(modes=["jit"])
    def test_in_shardings(self, on):
        """in_shardings places a host argument, skips static ones, and rejects one that is committed otherwise."""
        x, spec = on.array(rank=2), on.spec(rank=2)
        options = {"in_shardings": (on.sharding(spec),), "static_argnums": 0}
        on.require_one_process("jit takes no host array for a layout across them")
        self.assertSharded(on.run(lambda n, a: a + n, 1, x, **options), x + 1, spec)
        with self.assertRefused(ValueError, "(?i)sharding"):
            on.run(lambda n, a: a + n, 1, on.put(x, P(None, on.widest)), **options)

    @on_one_mesh(modes=["jit"], each={"kept": True, "dropped": False})
    def test_unused_argument(self, on, keep):
        """An unused argument, kept or dropped, does not shift the layouts of the others."""
        x, spec = on.array(rank=2), on.spec(rank=2)
        result = on.run(lambda unused, a: a + 1, on.put(x, P(None, on.widest)), on.put(x, spec), keep_unused=keep)
        self.assertSharded(result, x + 1, spec)

    @on_one_mesh(modes=["jit"])
    def test_donation_by_name(self, on):
        """An argument donated by name gives its buffers only to a result of its own layout."""
        x, specs = on.array(rank=2), (P(None, on.widest), on.spec(rank=2))
        step = lambda state: on.constrain((state + 1, state + 2), specs)
        self.assertSharded(on.run(step, on.put(x, specs[1]) + 0, donate_argnames="state"), (x + 1, x + 2), specs)

    @on_one_mesh(modes=["jit"], each={"inline": True, "call": False})
    def test_inner_out_shardings(self, on, inline):
        """The out_shardings of an inner jit hold, whether it is inlined or not."""
        x, spec = on.array(rank=2), on.spec(rank=2)
        inner = jax.jit(lambda a: a + 1, out_shardings=on.sharding(spec), inline=inline)
        self.assertSharded(on.run(lambda a: inner(a) * 2, on.put(x, P())), 2 * x + 2, spec)

    @on_one_mesh(modes=["eager"])
    def test_pmap(self, on):
        """pmap's in_axes, out_axes, static and donated arguments, and axis name, work together."""
        on.require_values()
        on.require_one_process("pmap takes each process's own rows")
        x, row = on.counting(on.mesh.size, 3), on.counting(3)
        step = lambda a, shared, scale: (a * scale + shared, lax.psum(a, "i"))
        mapped = jax.pmap(
            step, "i", in_axes=(0, None, None), out_axes=(1, None), static_broadcasted_argnums=2, donate_argnums=0
        )
        self.assertEqual(
            [np.asarray(part).tolist() for part in mapped(x, row, 2)], [(2 * x + row).T.tolist(), x.sum(0).tolist()]
        )

    @on_one_mesh(modes=["jit"])
    def test_vmap_axis_name(self, on):
        """A collective over vmap's own axis works when that dimension is sharded."""
        x = on.array(rank=2)
        centred = jax.vmap(lambda a: lax.psum(a, "i") - a + lax.axis_index("i"), axis_name="i", axis_size=len(x))
        self.assertValues(
            on.run(centred, on.put(x, P(on.widest))), x.sum(0) - x + np.arange(len(x), dtype="f")[:, None]
        )

    @on_one_mesh(modes=["jit"])
    def test_export_platforms(self, on):
        """A function exported for several platforms keeps its constraint on this one."""
        on.require_values()
        skip_before("0.4.35", "platforms= in export")
        x, spec = on.array(rank=2), on.spec(rank=2)
        exported = need("jax.export.export")(jax.jit(lambda a: on.constrain(a + 1, spec)), platforms=["tpu", "cpu"])(x)
        self.assertSharded(on.run(exported.call, on.put(x, P())), x + 1, spec)

    @on_one_mesh(modes=["jit"])
    def test_rule_object(self, on):
        """A partitioning rule with batch dimensions and a compound factor carries a layout through a custom op."""
        skip_before("0.8.0", "the parts of a rule object")
        rules, x, spec = (
            importlib.import_module("jax.experimental.custom_partitioning"),
            on.counting(on.mesh.size, 6),
            P(on.widest),
        )
        merge = lambda a: a.reshape(len(a), -1)
        op = rules.custom_partitioning(merge)
        operand, result = (
            rules.ArrayMapping(rules.BATCHING, "i", "j"),
            rules.ArrayMapping(rules.BATCHING, rules.CompoundFactor("i", "j")),
        )
        partition = lambda mesh, args, out: (mesh, merge, out.sharding, (args[0].sharding,))
        op.def_partition(partition=partition, sharding_rule=rules.SdyShardingRule((operand,), (result,)))
        self.assertSharded(on.run(op, on.put(x.reshape(len(x), 2, 3), spec)), x, spec)

    @on_one_mesh(modes=["eager"])
    def test_create_device_mesh(self, on):
        """create_device_mesh arranges exactly the devices that it is given."""
        on.require_values()
        devices = list(on.mesh.devices.flat)
        grid = mesh_utils.create_device_mesh(on.mesh_spec.shape, devices)
        self.assertEqual((grid.shape, set(grid.flat)), (on.mesh_spec.shape, set(devices)))

    @on_one_mesh(modes=["jit-bare"])
    def test_mesh_in_context(self, on):
        """get_mesh and get_abstract_mesh give the mesh in context, and use_abstract_mesh changes its axis types."""
        on, explicit = on.typed("Auto"), on.typed("Explicit").mesh.abstract_mesh
        with on.context():
            self.assertEqual(need("jax.sharding.get_mesh")(), on.mesh)
            self.assertEqual(jax.sharding.get_abstract_mesh(), on.mesh.abstract_mesh)
            with need("jax.sharding.use_abstract_mesh")(explicit):
                self.assertEqual(jax.sharding.get_abstract_mesh(), explicit)

    @on_one_mesh(modes=["jit-bare"])
    def test_explicit_axes(self, on):
        """explicit_axes gives a value on an Auto mesh a type with the layout that it names."""
        skip_before("0.7.1", "explicit_axes with in_sharding")
        on, x, spec, seen = on.typed("Auto"), on.array(rank=2), on.spec(rank=2), []
        body = lambda a: seen.append(jax.typeof(a).sharding.spec) or a + 1
        self.assertValues(on.run(need("jax.sharding.explicit_axes")(body, in_sharding=(spec,)), on.put(x, P())), x + 1)
        self.assertPlaced([on.sharding(seen[0])], x.shape, spec)

    @on_one_mesh(modes=["jit-bare"])
    def test_no_collectives(self, on):
        """Under no_collectives a local op works, and one that must communicate is rejected."""
        forbid = need("jax.sharding.no_collectives")
        on, x, spec = on.typed("Explicit"), on.array(rank=2), P(on.widest)

        def guarded(op):
            def step(a):
                with forbid(frozenset(on.axes)):
                    return op(a)

            return on.run(step, on.put(x, spec))

        self.assertSharded(guarded(lambda a: a + 1), x + 1, spec)
        with self.assertRefused(Exception, "(?i)collective"):
            guarded(lambda a: reshard(a, P()))

    @on_one_mesh(modes=["jit"])
    def test_compiled_shardings(self, on):
        """A compiled function says where it wants each argument, also behind an unused one, and takes it there."""
        x, spec = on.array(rank=2), on.spec(rank=2)
        args = on.put(x, P()), on.put(x, spec)
        compiled = jax.jit(lambda unused, a: on.constrain(a + 1, spec)).lower(*args).compile()
        self.assertPlaced(compiled.input_shardings[0][-1:], x.shape, spec)
        on.require_values()
        self.assertSharded(compiled(*args), x + 1, spec)

    @on_one_mesh(modes=["jit"])
    def test_token_argument(self, on):
        """A token passes through jit beside a sharded array."""
        on.require_values()
        on.require_one_process("a token lives on one device")
        x, spec = on.array(rank=2), on.spec(rank=2)
        _, result = jax.jit(lambda token, a: (token, on.constrain(a + 1, spec)))(lax.create_token(), on.put(x, spec))
        self.assertSharded(result, x + 1, spec)

    @on_one_mesh(modes=["jit-bare"])
    def test_updated_mesh(self, on):
        """Mesh.update changes the axis types, and keeps each device in its place."""
        skip_before("0.7.1", "Mesh.update")
        typed, x, spec = on.typed("Explicit"), on.array(rank=2), on.spec(rank=2)
        updated = on.mesh.update(axis_types=typed.mesh.axis_types)
        self.assertSharded(typed.run(lambda a: reshard(a + 1, NamedSharding(updated, spec)), x), x + 1, spec)


if __name__ == "__main__":
    absltest.main()
