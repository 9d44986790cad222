"""A constraint uses the correct mesh across contexts, caches, devices and control flow."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from shardcheck.compat import need
from shardcheck.meshes import MeshSpec
from shardcheck.suite import BARE, JIT, NAMED, StrictSuite, case, several_axes, several_devices


def in_reverse(on):
    """The same axes over the same devices, in the opposite order."""
    return type(on)(MeshSpec(on.axes, on.mesh_spec.shape, on.mesh_spec.ids[::-1]), on.mode)


class Context(StrictSuite):
    one_mesh_in = 4

    @case(modes=BARE)
    def test_with_mesh(self, on):
        """`with mesh` gives a bare spec its mesh."""
        x, spec = on.array(rank=2), on.spec(rank=2)
        step = lambda a: on.constrain(a + 1, spec)
        with on.mesh:
            result = (jax.jit(step) if on.jitted else step)(x)
        self.assertSharded(result, x + 1, spec)

    @case(modes=BARE)
    def test_set_mesh(self, on):
        """set_mesh gives a bare spec its mesh."""
        on, x, spec = on.typed("Auto"), on.array(rank=2), on.spec(rank=2)
        self.assertSharded(on.run(lambda a: on.constrain(a + 1, spec), x), x + 1, spec)

    @case(modes=["eager-bare"])
    def test_array_from_before_the_context(self, on):
        """An uncommitted array that was made before the context was entered takes a bare spec."""
        x, spec = on.array(rank=2), on.spec(rank=2)
        self.assertSharded(on.run(lambda a: on.constrain(a, spec), jnp.asarray(x)), x, spec)

    @case(modes=BARE)
    def test_innermost_context_wins(self, on):
        """A nested context overrides the outer one until it is left."""
        x, spec, other = on.array(rank=2), on.spec(rank=2), in_reverse(on)
        step = lambda a: on.constrain(a + 1, spec)
        step = jax.jit(step) if on.jitted else step
        with on.context():
            with other.context():
                inner = step(x)
            outer = step(x)
        self.assertSharded(inner, x + 1, spec, other.mesh)
        self.assertSharded(outer, x + 1, spec)

    @case(modes=["jit-bare"], where=several_axes)
    def test_one_function_under_two_shapes(self, on):
        """A jitted function is compiled anew for a mesh with the same names and devices but other sizes."""
        x, spec = on.array(rank=2), on.spec(rank=2)
        other = type(on)(MeshSpec(on.axes, on.mesh_spec.shape[1:] + on.mesh_spec.shape[:1], on.mesh_spec.ids), on.mode)
        step = jax.jit(lambda a: on.constrain(a + 1, spec))
        for other_on in (on, other, on):
            with other_on.context():
                result = step(x)
            self.assertSharded(result, x + 1, spec, other_on.mesh)

    @case(modes=NAMED)
    def test_abstract_mesh(self, on):
        """A constraint over an AbstractMesh takes its devices from the input, on every call."""
        need("jax.sharding.AbstractMesh")
        x, spec = on.array(rank=2), on.spec(rank=2)
        step = lambda a: lax.with_sharding_constraint(a + 1, NamedSharding(on.mesh.abstract_mesh, spec))
        for other_on in (on, in_reverse(on)):
            self.assertSharded(on.run(step, other_on.put(x, P())), x + 1, spec, other_on.mesh)

    @case(modes=["jit"], each=("ones", "iota"), where=several_devices)
    def test_abstract_mesh_without_dependency(self, on, kind):
        """A constraint over an AbstractMesh holds even if the value does not depend on the input."""
        need("jax.sharding.AbstractMesh")
        x, spec = on.array(rank=1), on.spec(rank=1)
        make = lambda xp, a: xp.ones(a.shape, "float32") if kind == "ones" else xp.arange(a.size, dtype="float32")
        step = lambda a: 3 * lax.with_sharding_constraint(make(jnp, a), NamedSharding(on.mesh.abstract_mesh, spec))
        self.assertSharded(on.run(step, on.put(x, spec)), 3 * make(np, x), spec)

    @case(modes=["eager"])
    def test_abstract_mesh_needs_devices(self, on):
        """Outside jit, a constraint over an AbstractMesh is rejected unless its input is on a mesh."""
        need("jax.sharding.AbstractMesh")
        x, target = on.array(rank=2), NamedSharding(on.mesh.abstract_mesh, on.spec(rank=2))
        self.assertSharded(lax.with_sharding_constraint(on.put(x, P()), target), x, on.spec(rank=2))
        with self.assertRefused(TypeError, "AbstractMesh", "NamedSharding"):
            lax.with_sharding_constraint(jnp.asarray(x), target)

    @case(modes=JIT, each=("array", "keys"))
    def test_cached_call(self, on, kind):
        """The second, cached call returns the same layout as the first, down to its spec."""
        spec, data = P(on.widest), on.counting(on.mesh.size, 2).astype("uint32")
        wrap, unwrap = (jax.random.wrap_key_data, jax.random.key_data) if kind == "keys" else (jnp.copy, lambda a: a)
        step = jax.jit(lambda a: wrap(a + 1), out_shardings=on.sharding(spec))
        with on.context():
            first, second = (unwrap(step(jnp.asarray(data + offset))) for offset in (0, 5))
        self.assertSharded([first, second], [data + 1, data + 6], spec)
        self.assertTrue(first.sharding == second.sharding, "the cached call's sharding differs from the first call's")

    @case(modes=JIT)
    def test_cached_call_with_new_layout(self, on):
        """The constraint holds on every call, however each call's input is laid out."""
        x, spec = on.array(rank=2), P(on.widest)
        step = jax.jit(lambda a: on.constrain(a + 1, spec))
        for number, arriving in enumerate((P(), P(), P(None, on.widest))):
            with on.context():
                result = step(on.put(x + number, arriving))
            self.assertSharded(result, x + number + 1, spec)

    @case(modes=["jit"], where=several_devices, each=("one_device", "other_order"))
    def test_committed_elsewhere(self, on, place):
        """Under jit, an input committed to other devices than the constraint's is rejected."""
        x, spec = on.array(rank=2), on.spec(rank=2)
        step = lambda a: on.constrain(a + 1, spec)
        self.assertSharded(on.run(step, on.put(x, P())), x + 1, spec)
        elsewhere = jax.device_put(x, jax.devices()[-1]) if place == "one_device" else in_reverse(on).put(x, P())
        with self.assertRefused(ValueError, "incompatible devices", "sharding_constraint"):
            on.run(step, elsewhere)

    @case(modes=["jit"], where=several_devices)
    def test_two_meshes_in_one_function(self, on):
        """Constraints may use two meshes if both list the same devices in the same order, and not otherwise."""
        x, spec = on.array(rank=2), P(on.widest)
        flat = type(on)(MeshSpec(("all",), (on.mesh.size,), on.mesh_spec.ids), on.mode)
        self.assertSharded(on.run(lambda a: on.constrain(flat.constrain(a, P("all")) + 1, spec), x), x + 1, spec)
        with self.assertRefused(ValueError, "incompatible devices", "sharding_constraint"):
            on.run(lambda a: on.constrain(in_reverse(on).constrain(a, spec) + 1, spec), x)

    @case(modes=JIT)
    def test_donation(self, on):
        """A donated input is consumed, and the result is placed."""
        x, spec = on.array(rank=2), on.spec(rank=2)
        donated = on.put(x, spec) + 0
        self.assertSharded(on.run(lambda a: on.constrain(a + 1, spec), donated, donate_argnums=0), x + 1, spec)
        self.assertTrue(donated.is_deleted(), "the donated input is still alive")

    @case(modes=["eager"])
    def test_eager_result_is_a_copy(self, on):
        """An eager constraint leaves its input alone, and its result outlives the input."""
        x, spec = on.array(rank=2), on.spec(rank=2)
        original = on.put(x, spec) + 0
        replicated, same = on.constrain(original, P()), on.constrain(original, spec)
        self.assertSharded(original, x, spec)
        original.delete()
        self.assertSharded([replicated, same], [x, x], [P(), spec])

    @case(modes=NAMED, each=("scan", "while_loop", "cond", "jit"))
    def test_control_flow(self, on, kind):
        """A constraint holds inside a loop body, a branch and an inner jit."""
        x, spec = on.array(rank=2), on.spec(rank=2)
        body = lambda a: on.constrain(a + 1, spec)
        step = {
            "scan": lambda a, n: lax.scan(lambda carry, _: (body(carry), None), a, None, length=2)[0],
            "while_loop": lambda a, n: lax.fori_loop(0, n, lambda _, carry: body(carry), a),
            "cond": lambda a, n: lax.cond(n > 0, lambda b: body(b + 1), body, a),
            "jit": lambda a, n: jax.jit(body)(a + 1),
        }[kind]
        self.assertSharded(on.run(step, x, np.array(2, "int32")), x + 2, spec)

    @case(modes=["jit"])
    def test_ahead_of_time(self, on):
        """A function compiled from shapes alone reports the constraint's layout, and delivers it."""
        x, spec = on.array(rank=2), on.spec(rank=2)
        shape = jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=on.sharding(P()))
        compiled = jax.jit(lambda a: on.constrain(a + 1, spec)).lower(shape).compile()
        self.assertPlaced([compiled.output_shardings], x.shape, spec)
        self.assertSharded(compiled(on.put(x, P())), x + 1, spec)


if __name__ == "__main__":
    absltest.main()
