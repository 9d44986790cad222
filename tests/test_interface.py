"""The fronts agree with each other: on a step's keywords, on meshes, and on what it means to verify nothing."""

import ast
import typing
from collections import Counter

import jax
import numpy as np
import pytest
from helpers import ROOT
from hypothesis import find
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import shardcheck
from shardcheck import strategies
from shardcheck.cli.main import COMMANDS, parser_for
from shardcheck.cli.settings import parse_with_settings
from shardcheck.meshes import parse_mesh

X = np.arange(1, 25, dtype="float32").reshape(12, 2)
FRONTS = {
    "audit": shardcheck.audit,
    "audit_on_mesh": lambda *args, **kwargs: shardcheck.audit_on_mesh("x=4", *args, **kwargs),
    "assert_matches_unsharded": shardcheck.assert_matches_unsharded,
    "assert_same_on_meshes": shardcheck.assert_same_on_meshes,
}


@pytest.fixture
def x(shardcheck_devices):
    return jax.device_put(X, NamedSharding(parse_mesh("x=2").build(), P("x")))


@pytest.mark.parametrize("front", FRONTS)
def test_a_steps_keywords_reach_it_whatever_they_are_called(x, front):
    def step(a, *, target, large, step, mesh, meshes, allow=None):
        return a * target + large + step + mesh + meshes + allow

    report = FRONTS[front](step, x, target=x, large=3, step=1.0, mesh=x, meshes=x, allow=x)
    assert isinstance(report, shardcheck.Audit if "audit" in front else shardcheck.Match)


def test_an_ops_keywords_reach_it_and_its_arrays_are_sharded():
    def scaled(a, *, fn, weights):
        return fn(a) * weights

    summary = shardcheck.check(scaled, X, fn=jax.numpy.tanh, weights=X, meshes="x=2", specs=(P("x"), P("x")))
    assert isinstance(summary, shardcheck.Summary) and summary.passed == 1


def test_a_keyword_that_both_could_take_is_ours_and_warns(x):
    with pytest.warns(RuntimeWarning, match="large= was taken"):
        report = shardcheck.audit(lambda a, large=0: a.sum(0) + large, x, large=1)
    assert "replicated" in [finding.kind for finding in report.findings]


@pytest.mark.parametrize(
    "check",
    [
        *(lambda front=front: front(lambda a: a + 1, X) for front in FRONTS.values()),
        lambda: shardcheck.check(lambda a: a + 1, X, meshes="x=1"),
        lambda: shardcheck.check(lambda a: a * 2, 0 * X, meshes="x=2"),
        lambda: shardcheck.assert_sharded({}, {}, P()),
        lambda: shardcheck.assert_state_follows({"w": jax.numpy.ones(2)}, {}),
    ],
)
def test_to_verify_nothing_is_inconclusive(shardcheck_devices, check):
    with pytest.raises(shardcheck.Inconclusive):
        check()


MESH_FORMS = {
    "text": lambda: "x=2",
    "dict": lambda: {"x": 2},
    "MeshSpec": lambda: parse_mesh("x=2"),
    "Mesh": lambda: parse_mesh("x=2").build(),
    "AbstractMesh": lambda: parse_mesh("x=2").build().abstract_mesh,
}


@pytest.mark.parametrize("form", MESH_FORMS)
def test_a_mesh_may_have_any_form(x, form):
    mesh = MESH_FORMS[form]()
    shardcheck.assert_sharded(x, X, P("x"), mesh)
    with pytest.raises(AssertionError, match="misplaced"):
        shardcheck.assert_sharded(x, X, P(None, "x"), mesh)
    assert find(strategies.partition_specs(mesh), any) == P("x")


@pytest.mark.slow
@pytest.mark.parametrize("form", MESH_FORMS)
def test_also_where_a_worker_builds_it(shardcheck_devices, form):
    mesh, x = MESH_FORMS[form](), jax.device_put(X, NamedSharding(parse_mesh("x=3").build(), P("x")))
    assert shardcheck.audit_on_mesh(mesh, lambda a: a + 1, x).mesh.sizes == {"x": 2}
    assert "x=2" in str(shardcheck.assert_same_on_meshes(lambda a: a + 1, x, meshes=mesh))
    assert shardcheck.check(lambda a: a + 1, X, meshes=mesh, specs=P("x")).passed == 1


def test_what_a_function_returns_is_exported():
    functions = [value for name in shardcheck.__all__ if isinstance(value := getattr(shardcheck, name), type(find))]
    returned = {typing.get_type_hints(function)["return"] for function in functions} - {type(None), typing.Any}
    assert returned and {kind.__name__ for kind in returned} <= set(shardcheck.__all__)


def test_each_class_has_a_name_of_its_own():
    trees = [ast.parse(path.read_text()) for path in (ROOT / "conformance").rglob("*.py") if path.stem != "stand_ins"]
    names = Counter(node.name.lstrip("_") for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


@pytest.mark.parametrize(
    ("command", "argv", "key", "top_level_applies"),
    [
        ("fuzz", [], "seconds", True),
        ("watch", [], "seconds", False),
        ("run", [], "timeout", True),
        ("bisect", ["a.py", "--good=1", "--bad=2"], "timeout", False),
    ],
)
def test_a_setting_belongs_to_its_command(tmp_path, monkeypatch, command, argv, key, top_level_applies):
    def value_with(table):
        (tmp_path / "pyproject.toml").write_text(f"[{table}]\n{key} = 7\n")
        return getattr(parse_with_settings(command, argv, parser_for, list(COMMANDS)), key)

    monkeypatch.chdir(tmp_path)
    assert (value_with("tool.shardcheck") == 7) == top_level_applies
    assert value_with(f"tool.shardcheck.{command}") == 7
