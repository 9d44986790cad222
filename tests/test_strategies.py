import jax
import numpy as np
import pytest
from hypothesis import Phase, find, given, settings
from hypothesis import strategies as st
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from shardcheck import assert_sharded, strategies
from shardcheck.fuzzing.coverage import features
from shardcheck.generators.programs.model import Program
from shardcheck.generators.programs.validity import is_valid
from shardcheck.meshes import parse_mesh
from shardcheck.meshes.placement import divides, spec_problem

MESH = parse_mesh("2x3")
CORNERS = {
    "one device": (strategies.meshes(), lambda mesh: mesh.size == 1),
    "twelve shuffled": (strategies.meshes(), lambda mesh: mesh.size == 12 and not mesh.in_order),
    "three axes, one of size 1": (strategies.meshes(), lambda mesh: sorted(mesh.shape) == [1, 2, 3]),
    "reversed tuple": (strategies.partition_specs(MESH), lambda spec: ("y", "x") in spec),
    "trailing None": (strategies.partition_specs(MESH), lambda spec: tuple(spec) == ("x", None, None)),
    "fewer rows than devices": (strategies.sharded_shapes(MESH, P("y"), even=False), lambda shape: shape[0] < 3),
    "proper prefix": (strategies.spec_trees(MESH), lambda t: isinstance(t.specs, dict) and "None]" in str(t.shapes)),
    **{
        error: (strategies.invalid_specs(MESH), lambda invalid, error=error: invalid.error == error)
        for error in ("rank", "undefined-axis", "duplicate-axis", "indivisible")
    },
    "grad and vmap": (strategies.programs(), lambda program: {"grad", "vmap"} <= set(program.kinds)),
    "value used twice": (strategies.programs(), lambda program: "value used twice" in features(program)),
}


@pytest.mark.parametrize("name", CORNERS)
def test_corner_is_reached(name):
    strategy, condition = CORNERS[name]
    assert condition(find(strategy, condition, settings=settings(max_examples=3000, phases=[Phase.generate])))


def test_each_shrinks_to_the_simplest():
    simplest = lambda strategy: find(strategy, lambda _: True)
    assert simplest(strategies.meshes()).name == "2"
    assert simplest(strategies.partition_specs(MESH)) == P()
    assert simplest(strategies.sharded_shapes(MESH, P("y", "x"))) == (3, 2)
    assert simplest(strategies.spec_trees(MESH)).specs == P()
    assert simplest(strategies.invalid_specs(MESH)) == ((), P(None), "rank")
    assert simplest(strategies.programs()).ops == ["constrain"]


@given(st.data())
def test_jax_places_valid_trees_where_the_model_says(shardcheck_devices, data):
    mesh = data.draw(strategies.meshes()).build()
    shapes, specs = data.draw(strategies.spec_trees(mesh))
    values = jax.tree.map(lambda leaf: np.arange(leaf.size, dtype="float32").reshape(leaf.shape), shapes)
    placed = jax.device_put(values, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))
    assert_sharded(placed, values, specs, mesh)


@given(st.data())
def test_jax_refuses_invalid_specs_for_the_labelled_reason(shardcheck_devices, data):
    mesh = data.draw(strategies.meshes())
    shape, spec, error = data.draw(strategies.invalid_specs(mesh))
    assert spec_problem(mesh, shape, spec) == error
    words = {"rank": "rank at least", "undefined-axis": "not found", "duplicate-axis": "duplicate"}.get(
        error, "divisible|evenly"
    )
    with pytest.raises(Exception, match=words):
        jax.lax.with_sharding_constraint(np.zeros(shape, "float32"), NamedSharding(mesh.build(), spec))


@given(strategies.sharded_shapes(MESH, P("x", None, "y"), even=False))
def test_uneven_shapes_never_divide(shape):
    assert min(shape) > 0 and not divides(MESH, shape, P("x", None, "y"))


@given(strategies.programs())
def test_programs_are_valid_and_survive_json(program):
    assert is_valid(program) and Program.from_json(program.to_json()).to_json() == program.to_json()


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: strategies.partition_specs(strategies.meshes()), "draw"),
        (lambda: strategies.invalid_specs([2]), "MeshSpec"),
        (lambda: strategies.partition_specs("x=two"), "x=two"),
        (lambda: strategies.sharded_shapes(MESH, P("ghost")), "ghost"),
    ],
)
def test_a_wrong_argument_says_what_to_pass(make, words):
    with pytest.raises((TypeError, ValueError), match=words):
        make()


def test_a_stack_shrinks_to_one_constraint_that_can_be_checked(shardcheck_devices):
    simplest = find(strategies.stacks(), lambda stack: True, settings=settings(phases=[Phase.generate, Phase.shrink]))
    assert str(simplest) == "3x2p-run-auto-forward-constraint-matmul"
    assert simplest.check() is None and "with_sharding_constraint" in simplest.script()


@given(strategies.stacks(max_levels=2))
def test_stacks_are_valid_and_have_their_values_checked(stack):
    assert stack.is_valid() and len(stack.levels) <= 2 and stack.stage != "lowered"
