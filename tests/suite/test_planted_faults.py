"""Breaks jax's constraint in one way at a time, and watches the suite catch it."""

import functools

import pytest
from helpers import PLANTING

from shardcheck.faults.excusing import Excuses
from shardcheck.faults.results import Environment
from shardcheck.meshes import parse_mesh
from shardcheck.suite.collect import collect
from shardcheck.suite.dispatch import Dispatcher
from shardcheck.suite.properties import Effort
from shardcheck.workers.worker import Worker

HELPERS = """
def respec(change):
    def one(s):
        return NamedSharding(s.mesh, P(*change(tuple(s.spec), s.mesh))) if isinstance(s, NamedSharding) else s
    return lambda x, s: real(x, jax.tree.map(one, s, is_leaf=lambda n: isinstance(n, P)))

def forgiving(words):
    def constrain(x, s):
        try:
            return real(x, s)
        except ValueError as error:
            if words not in str(error):
                raise
            return x
    return constrain

def with_backward(backward):
    def constrain(x, s):
        op = jax.custom_vjp(lambda a: real(a, s))
        op.defvjp(lambda a: (real(a, s), None), lambda _, g: (backward(g, s),))
        return op(x)
    return constrain

def with_batching(rule):
    def constrain(x, s):
        op = jax.custom_batching.custom_vmap(lambda a: real(a, s))
        op.def_vmap(lambda size, batched, a: (rule(a, s), True))
        return op(x)
    return constrain

def reordered_on_size_3(x, s):
    mesh = jax.sharding.Mesh(s.mesh.devices[[0, 2, 1]], s.mesh.axis_names) if len(s.mesh.devices) == 3 else s.mesh
    return real(x, NamedSharding(mesh, s.spec))
"""
PLANTS = {
    "does_nothing": ("lambda x, s: x", "placement/add_constrain"),
    "does_nothing_between_pins": ("lambda x, s: x", "placement/intermediate["),
    "not_transposed": ("with_backward(lambda g, s: g)", "cotangent_is_constrained"),
    "transposed_twice_as_large": ("with_backward(lambda g, s: real(2 * g, s))", "grad_of_sin"),
    "axes_swapped": ("respec(lambda spec, mesh: spec[::-1])", "placement/add_constrain"),
    "tuple_sorted": (
        "respec(lambda spec, m: [tuple(sorted(e)) if isinstance(e, tuple) else e for e in spec])",
        "axis_tuple",
    ),
    "none_left_open": ("respec(lambda spec, m: [P.UNCONSTRAINED if e is None else e for e in spec])", "against_none"),
    "size_3_axis_permuted": ("reordered_on_size_3", "add_constrain_double[3x2p-jit]"),
    "rank_check_removed": ("forgiving('rank at least')", "rank/trailing_none"),
    "prefix_check_removed": ("forgiving('prefix')", "trees/mismatch"),
    "batch_dim_closed": (
        "with_batching(lambda a, s: real(a, NamedSharding(s.mesh, P(None, *s.spec))))",
        "keeps_its_layout[3x2p-jit]",
    ),
    "rounds_to_bfloat16": ("lambda x, s: real(x.astype('bfloat16').astype(x.dtype), s)", "placement/dtype"),
}


@pytest.fixture(scope="module")
def worker():
    with Worker(preload=["shardcheck.suite"]) as worker:
        yield worker


@functools.cache
def variants(*meshes):
    return collect(list(map(parse_mesh, meshes))).variants


def failures(worker, constraint, chosen):
    """Yields the unexpected outcomes."""
    worker.prepare = exec, (f"{PLANTING}{HELPERS}\njax.lax.with_sharding_constraint = {constraint}\n", {})
    worker.restart()
    dispatcher = Dispatcher(Excuses(Environment.of(worker)), effort=Effort())
    assert chosen
    return (result for variant in chosen if not (result := dispatcher.result_of(worker, variant)).expected)


@pytest.mark.parametrize("name", PLANTS)
def test_plant_is_caught_by_a_check(worker, name):
    constraint, keyword = PLANTS[name]
    chosen = [variant for variant in variants("3x2p") if keyword in variant.id]
    assert any(outcome.status == "fail" for outcome in failures(worker, constraint, chosen))


def test_the_same_cases_pass_with_a_harmless_wrapper(worker):
    chosen = [variant for variant in variants("3x2p") if any(keyword in variant.id for _, keyword in PLANTS.values())]
    assert not list(failures(worker, "respec(lambda spec, mesh: spec)", chosen))


PROPERTY_THAT_CATCHES = {
    "does_nothing": "any_spec_to_any_other",
    "not_transposed": "gradient",
    "transposed_twice_as_large": "gradient",
    "axes_swapped": "any_spec_to_any_other",
    "tuple_sorted": "any_spec_to_any_other",
    "none_left_open": "any_spec_to_any_other",
    "rank_check_removed": "spec_longer_than_rank",
    "prefix_check_removed": "tree_of_specs",
    "batch_dim_closed": "vmap",
    "rounds_to_bfloat16": "uneven_inside_jit",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PROPERTY_THAT_CATCHES)
def test_the_properties_alone_catch_it(worker, name):
    chosen = [variant for variant in variants() if variant.case == f"properties/{PROPERTY_THAT_CATCHES[name]}"]
    outcome = next(failures(worker, PLANTS[name][0], chosen))
    assert outcome.status == "fail" and "smallest failing example" in outcome.message
