"""Breaks jax's constraint in one way at a time, and watches the suite catch it."""

import pytest
from helpers import cli, load, planting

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


def run_with(tmp_path, constraint, keyword):
    variables = planting(tmp_path, f"{HELPERS}\njax.lax.with_sharding_constraint = {constraint}\n")
    done = cli("run", "--mesh", "3x2p", "-k", keyword, "--jobs", "1", "--json", tmp_path / "r.json", **variables)
    return done.returncode, {result["status"] for result in load(tmp_path / "r.json")["results"]}


@pytest.mark.parametrize("name", PLANTS)
def test_plant_is_caught_by_a_check(tmp_path, name):
    status, seen = run_with(tmp_path, *PLANTS[name])
    assert status == 1 and "fail" in seen


def test_the_same_cases_pass_with_a_harmless_wrapper(tmp_path):
    keyword = " or ".join(keyword for _, keyword in PLANTS.values())
    assert run_with(tmp_path, "respec(lambda spec, mesh: spec)", keyword) == (0, {"pass"})
