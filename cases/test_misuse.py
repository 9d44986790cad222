"""A call that breaks one of jax's rules about meshes, types or collectives raises an error that names the rule."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from shardcheck.compat import reshard, shard_map, skip_before
from shardcheck.suite import Suite, case

ROWS = P("x")
NO_SIZES: Any = (None,)
UNREDUCED = {"unreduced": {"x"}}
REDUCED = {"reduced": {"x"}}


@dataclass(frozen=True)
class Rule:
    """One rule of jax. `call(on, x, bad)` returns `x`, but breaks the rule if `bad` is true.

    `x` is split by rows. The error must match the regex `words`. With `kinds`, a mesh of those axis types is set.
    """

    call: Callable
    words: str
    since: str = "0"
    kinds: tuple[str, ...] = ()


def explicit(call, words, since="0.9.0"):
    return Rule(call, words, since, ("Explicit",))


def same(x):
    return x * 1


def in_body(body, out_specs=ROWS):
    return jax.jit(jax.shard_map(body, out_specs=out_specs))


def reversed_mesh(on):
    return Mesh(on.mesh.devices[::-1], on.axes, axis_types=on.mesh.axis_types)


def smaller_mesh(on):
    return Mesh(on.mesh.devices[:1], on.axes, axis_types=on.mesh.axis_types)


def as_parts(x):
    """The same value, as one part on each device along `x`."""
    return jnp.dot(reshard(x, P(None, "x")), reshard(jnp.eye(x.shape[1]), ROWS), out_sharding=P(**UNREDUCED))


def compiled_for(x):
    return jax.jit(same).lower(x).compile()


def in_abstract_mesh(mesh, function, x):
    with jax.sharding.use_abstract_mesh(mesh):
        return function(x)


def in_mesh(mesh, function, x):
    with jax.set_mesh(mesh):
        return function(x)


def on_one_device(x, **options):
    with warnings.catch_warnings(action="ignore"):  # `device=` is deprecated.
        return jax.jit(same, device=jax.local_devices()[1], **options)(np.asarray(x))


def lowered_abstractly(on, x, **options):
    shape = jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(on.mesh.abstract_mesh, ROWS))
    return jax.jit(same).trace(shape).lower(**options)


def to_abstract(on, x):
    return lax.with_sharding_constraint(x, NamedSharding(on.mesh.abstract_mesh, ROWS))


def on_smaller_mesh(on, x):
    return jax.device_put(x, NamedSharding(smaller_mesh(on), P()))


NO_MESH = "(?i)mesh"
OF_MESHES = {
    "device_put_no_mesh": Rule(lambda on, x, bad: jax.device_put(x, ROWS if bad else x.sharding), NO_MESH, "0.6.1"),
    "reshard_no_mesh": Rule(lambda on, x, bad: reshard(x, ROWS) if bad else x, NO_MESH, "0.6.1"),
    "shape_no_mesh": Rule(
        lambda on, x, bad: jax.device_put(x, jax.ShapeDtypeStruct((6,), "f", sharding=ROWS if bad else None).sharding),
        NO_MESH,
        "0.7.0",
    ),
    "shard_map_no_mesh": Rule(
        lambda on, x, bad: jax.shard_map(same, mesh=None if bad else on.mesh, in_specs=ROWS, out_specs=ROWS)(x),
        NO_MESH,
        "0.6.1",
    ),
    "shard_map_other_mesh": explicit(
        lambda on, x, bad: jax.shard_map(same, mesh=smaller_mesh(on) if bad else on.mesh, out_specs=ROWS)(x),
        "should match the mesh",
    ),
    "shard_map_other_axis": explicit(
        lambda on, x, bad: jax.shard_map(same, axis_names={"ghost" if bad else "x"}, out_specs=ROWS)(x), "ghost"
    ),
    "shard_map_abstract_mesh_of_numpy": Rule(
        lambda on, x, bad: shard_map(same, on.mesh.abstract_mesh, ROWS, ROWS)(np.asarray(x) if bad else x),
        "NamedSharding",
        "0.4.33",
    ),
    "shard_map_abstract_mesh_differs": Rule(
        lambda on, x, bad: shard_map(same, on.mesh.abstract_mesh, ROWS, ROWS)(on_smaller_mesh(on, x) if bad else x),
        "(?i)mesh shape",
        "0.4.33",
    ),
    "constraint_abstract_mesh_of_one_device": Rule(
        lambda on, x, bad: to_abstract(on, jnp.asarray(np.asarray(x)) if bad else x), "NamedSharding", "0.4.33"
    ),
    "constraint_abstract_mesh_differs": Rule(
        lambda on, x, bad: to_abstract(on, on_smaller_mesh(on, x) if bad else x), "(?i)mesh shape", "0.4.33"
    ),
    "constraint_abstract_mesh_of_other_size": Rule(
        lambda on, x, bad: jax.jit(lambda a: to_abstract(on, a))(on_smaller_mesh(on, x) if bad else x),
        "(?i)mesh",
        "0.5.0",
    ),
    "context_on_other_devices": explicit(
        lambda on, x, bad: in_mesh(reversed_mesh(on) if bad else on.mesh, jax.jit(same), x), "incompatible devices"
    ),
    "context_of_other_size": explicit(
        lambda on, x, bad: in_abstract_mesh((smaller_mesh(on) if bad else on.mesh).abstract_mesh, same, x), "size"
    ),
    "context_with_manual_axes": explicit(
        lambda on, x, bad: in_mesh(on.typed("Manual" if bad else "Explicit").mesh, same, x), "(?i)manual"
    ),
    "reshard_to_other_mesh": explicit(
        lambda on, x, bad: jnp.reshape(
            x, x.shape, out_sharding=NamedSharding(smaller_mesh(on) if bad else on.mesh, P())
        ),
        "should match the mesh",
    ),
    "make_mesh_of_no_size": Rule(
        lambda on, x, bad: jax.make_mesh(NO_SIZES if bad else (2,), ("x",)) and x, "sequence of ints", "0.5.0"
    ),
}
OF_JIT = {
    "no_sharding": Rule(lambda on, x, bad: jax.jit(same, out_shardings="x" if bad else x.sharding)(x), "but got x"),
    "keywords": Rule(
        lambda on, x, bad: (lambda f: f(x=x) if bad else f(x))(jax.jit(same, in_shardings=x.sharding)), "kwargs"
    ),
    "device_and_backend": Rule(lambda on, x, bad: on_one_device(x, backend="cpu" if bad else None), "both a device"),
    "device_and_in_shardings": Rule(
        lambda on, x, bad: on_one_device(x, **{"in_shardings": x.sharding} if bad else {}), "in_shardings"
    ),
    "device_and_out_shardings": Rule(
        lambda on, x, bad: on_one_device(x, **{"out_shardings": x.sharding} if bad else {}), "out_shardings"
    ),
    "compiled_for_other_shape": Rule(lambda on, x, bad: compiled_for(x[:, :1] if bad else x)(x), "types differ"),
    "compiled_for_other_sharding": Rule(
        lambda on, x, bad: compiled_for(on.put(x, P()) if bad else x)(x), r"sharding.* (does not match|disagree)"
    ),
    "lowered_with_no_platform": Rule(
        lambda on, x, bad: (
            in_abstract_mesh(
                on.mesh.abstract_mesh,
                lambda x: lowered_abstractly(on, x, lowering_platforms=None if bad else ("cpu",)),
                x,
            )
            and x
        ),
        "lowering_platforms",
        "0.9.0",
    ),
    "compiled_with_no_devices": Rule(
        lambda on, x, bad: lowered_abstractly(on, x, lowering_platforms=("cpu",)).compile(
            device_assignment=None if bad else tuple(on.mesh.devices.flat)
        )(x),
        "device_assignment",
        "0.9.1",
    ),
    "compiled_for_other_devices": Rule(
        lambda on, x, bad: (
            jax.jit(same)
            .lower(x)
            .compile(device_assignment=tuple((reversed_mesh(on) if bad else on.mesh).devices.flat))(x)
        ),
        "device_assignment",
        "0.7.1",
    ),
}
OF_TYPES = {
    "out_sharding_on_auto_axis": Rule(
        lambda on, x, bad: jnp.reshape(x, x.shape, out_sharding=P("x", "y" if bad else None)),
        "Auto",
        "0.7.1",
        ("Explicit", "Auto"),
    ),
    "vmap_over_other_axis": explicit(
        lambda on, x, bad: jax.vmap(same, spmd_axis_name="y" if bad else "x")(x), "spmd_axis_name"
    ),
    "vmap_over_unlike_operands": explicit(
        lambda on, x, bad: jax.vmap(lambda a, b: a)(x, reshard(x, P("y" if bad else "x"))),
        "sharded the same",
        "0.7.1",
    ),
    "vmap_over_axis_of_shard_map": Rule(
        lambda on, x, bad: jax.jit(
            jax.vmap(shard_map(jnp.copy, on.mesh, ROWS, ROWS), spmd_axis_name="x" if bad else "y")
        )(x),
        "spmd_axis_name cannot appear",
    ),
    "contraction_over_unlike_axes": explicit(
        lambda on, x, bad: reshard(x, P(None, "x")) @ reshard(jnp.eye(6), P("y" if bad else None)),
        "contracting",
        "0.7.1",
    ),
    "unreduced_over_other_axis": explicit(
        lambda on, x, bad: reshard(
            jnp.dot(
                reshard(x, P(None, "x")), reshard(jnp.eye(6), ROWS), out_sharding=P(unreduced={"y" if bad else "x"})
            ),
            ROWS,
        ),
        "unreduced axes",
    ),
    "unreduced_from_unlike_operands": explicit(
        lambda on, x, bad: reshard(
            jnp.dot(reshard(x, P(None, "x")), reshard(jnp.eye(6), P() if bad else ROWS), out_sharding=P(**UNREDUCED)),
            ROWS,
        ),
        "sharded identically",
    ),
    "unreduced_squared": explicit(
        lambda on, x, bad: (lambda parts: parts[:6] @ parts[:6] if bad else reshard(parts, ROWS))(as_parts(x)),
        "unreduced",
    ),
    "unreduced_product": explicit(
        lambda on, x, bad: (lambda parts: jnp.dot(parts, parts.T) if bad else reshard(parts, ROWS))(as_parts(x)),
        "unreduced",
    ),
    "unreduced_sum_over_other_axis": explicit(
        lambda on, x, bad: reshard(
            lax.reduce_sum(
                reshard(jnp.stack([x / 3] * 3), ROWS), (0,), out_sharding=P(unreduced={"y" if bad else "x"})
            ),
            ROWS,
        ),
        "unreduced axes",
    ),
    "reshape_makes_unreduced": explicit(
        lambda on, x, bad: jnp.reshape(x, x.shape, out_sharding=P(**UNREDUCED) if bad else P()), "unreduced"
    ),
    "reshape_makes_reduced": explicit(
        lambda on, x, bad: jnp.reshape(x, x.shape, out_sharding=P(**REDUCED) if bad else P()), "reduced", "0.10.0"
    ),
    "reshape_drops_unreduced": explicit(
        lambda on, x, bad: reshard(
            jnp.reshape(as_parts(x), x.shape, out_sharding=P() if bad else P(**UNREDUCED)), ROWS
        ),
        "unreduced",
        "0.10.0",
    ),
    "reshape_drops_reduced": explicit(
        lambda on, x, bad: jnp.reshape(reshard(x, P(**REDUCED)), x.shape, out_sharding=P() if bad else P(**REDUCED)),
        "reduced",
        "0.10.0",
    ),
    "unreduced_on_auto_axis": Rule(
        lambda on, x, bad: NamedSharding(on.mesh, P(unreduced={"y" if bad else "x"})) and x,
        "Auto",
        "0.7.1",
        ("Explicit", "Auto"),
    ),
}
OF_BODIES = {
    "no_in_specs_on_auto_axes": Rule(
        lambda on, x, bad: (in_body(same) if bad else jax.shard_map(same, in_specs=ROWS, out_specs=ROWS))(x),
        "in_specs",
        "0.7.1",
        ("Auto",),
    ),
    "no_in_axes_on_auto_axes": Rule(
        lambda on, x, bad: jax.jit(jax.smap(same, out_axes=0, axis_name="x", **{} if bad else {"in_axes": 0}))(x),
        "in_axes",
        "0.7.1",
        ("Auto",),
    ),
    "no_spec": Rule(lambda on, x, bad: shard_map(same, on.mesh, "x" if bad else ROWS, ROWS)(x), "PartitionSpec"),
    "unbound_axis": explicit(lambda on, x, bad: in_body(lambda a: lax.pmin(a, "ghost" if bad else "y"))(x), "ghost"),
    "axis_outside_any_body": Rule(lambda on, x, bad: jax.jit(lambda a: lax.pmax(a, "x") if bad else a)(x), "axis name"),
    "pcast_of_a_set": explicit(
        lambda on, x, bad: in_body(lambda a: lax.pmax(lax.pcast(a, {"y"} if bad else "y", to="varying"), "y"))(x),
        "tuple",
    ),
    "pcast_of_unlike_axes": explicit(
        lambda on, x, bad: in_body(lambda a: lax.pcast(a, ("x", "y"), to="unreduced") if bad else a)(x), "axis_name"
    ),
    "auto_axes_in_body": explicit(
        lambda on, x, bad: in_body(jax.sharding.auto_axes(same, axes="x", out_sharding=P()) if bad else same)(x),
        "Manual",
    ),
    "device_put_in_eager_body": Rule(
        lambda on, x, bad: shard_map(
            lambda a: jax.device_put(a, jax.devices()[0] if bad else None), on.mesh, ROWS, ROWS
        )(x),
        "device_put",
    ),
}
RULES = OF_MESHES | OF_JIT | OF_TYPES | OF_BODIES


class Misuse(Suite):
    @case(meshes=["3x2p"], modes=["eager"], each=list(RULES))
    def test_refused(self, on, name):
        """A call that breaks a rule raises an error that names the rule, and the corrected call works."""
        rule = RULES[name]
        skip_before(rule.since, "this rule")
        on.require_one_process("some calls read a whole array")
        on = on.typed(*rule.kinds) if rule.kinds else on
        x = on.array(rank=2)
        with on.context():
            self.assertValues(rule.call(on, on.put(x, ROWS), False), x)
            with self.assertRefused(Exception, rule.words):
                jax.block_until_ready(rule.call(on, on.put(x, ROWS), True))


if __name__ == "__main__":
    absltest.main()
