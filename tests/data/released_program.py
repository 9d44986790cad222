"""A user's program, written for the first release. It passes there, and must never need a change."""

import jax
import numpy as np
from hypothesis import find
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import shardcheck
from shardcheck import strategies
from shardcheck.meshes import CATALOGUE, MeshSpec, parse_mesh, placement
from shardcheck.suite import BARE, EAGER, JIT, MODES, NAMED, StrictSuite, Suite, case, several_axes, several_devices

X = np.arange(24, dtype="float32").reshape(6, 4)


class Mine(StrictSuite):
    family = "theirs"

    @case(modes=JIT[:1], meshes=["2x2"], where=several_axes, each={"one": 1}, timeout=100)
    def test_everything_that_on_gives(self, on, offset):
        x, spec, seen = on.array(rank=2), on.spec(rank=2), []
        self.assertSharded(on.run(lambda a: on.watch(on.constrain(a + offset, spec), seen), x), x + 1, spec)
        self.assertPlaced(seen, x.shape, spec)
        self.assertValues(on.put(on.fitting(spec), on.other_spec(2)), on.counting(4, 4))
        with self.assertRefused(ValueError, "ghost"):
            on.typed("Auto").sharding(P("ghost"))


def test_names():
    assert shardcheck.Suite is Suite and {*BARE, *EAGER, *JIT, *NAMED} == set(MODES)
    assert several_devices(CATALOGUE[0]) and parse_mesh("2") == MeshSpec(("x",), (2,), (0, 1))
    assert placement(parse_mesh("2"), (4,), P("x")) == {0: ((0, 2),), 1: ((2, 4),)}


def test_arrays_and_audits(shardcheck_devices, tmp_path, monkeypatch):
    mesh = parse_mesh("3x2").build()
    x = jax.device_put(X, NamedSharding(mesh, P("x")))
    shardcheck.assert_sharded({"x": x}, {"x": X}, P("x"), mesh=mesh, exact=True)
    shardcheck.assert_state_follows(params={"w": x}, state={"mu": {"w": x}})
    step = lambda w: jax.lax.with_sharding_constraint(w + w.sum(), NamedSharding(mesh, P("x")))
    report = shardcheck.audit(step, x, large=8)
    assert [(finding.kind, finding.where) for finding in report.findings] == [
        ("unused-axis", "args[0]"),
        ("unused-axis", "out"),
    ]
    report.assert_clean(allow={"args[0]": "unused-axis", "out": ["unused-axis"]})
    monkeypatch.setenv("CI", "true")
    report.assert_snapshot(__file__.replace("released_program.py", "format1.audit.json"))


def test_check():
    summary = shardcheck.check(lambda x: 2 * x, X, reference=lambda x: x + x, meshes=["x=2"], specs=P("x"), grad=True)
    assert (summary.passed, summary.refused, summary.xla_faults) == (1, 0, 0)


def test_strategies(shardcheck_devices):
    mesh = find(strategies.meshes(min_devices=2, max_devices=4, max_axes=1), lambda _: True)
    assert find(strategies.sharded_shapes(mesh, P("x"), even=True, max_shard=1, max_extra_dims=0), bool) == (2,)
    program = find(strategies.programs(mesh, max_ops=1), lambda _: True)
    program.check()
    assert program.ops == ["constrain"] and "import jax" in program.script()
