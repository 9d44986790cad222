"""On a release that is not recorded, a known fault explains its own wrong value and no other."""

import jax
import msgspec
import pytest
from helpers import PLANTING

from shardcheck.faults.excusing import Excuses
from shardcheck.faults.expectations import matches
from shardcheck.faults.known import known_faults
from shardcheck.faults.results import Environment
from shardcheck.suite.collect import collect, find_variant
from shardcheck.suite.dispatch import Dispatcher
from shardcheck.suite.evidence import controls_of
from shardcheck.workers.target import Target
from shardcheck.workers.worker import Worker

DOUBLING = """
import functools
from jax.experimental import sparse
def double(module, name, when=lambda: True):
    function = getattr(module, name)
    twice = lambda result: jax.tree.map(lambda leaf: leaf * 2, result) if when() else result
    setattr(module, name, functools.wraps(function)(lambda *args, **options: twice(function(*args, **options))))
in_a_body = lambda: bool(jax.sharding.get_abstract_mesh().manual_axes)
"""
# A variant that triggers the fault, and a new fault in what it calls.
CASES = {
    "cond-varying-gradient": ("varying/gradient_through_branches[3p-jit-switch]", "double(jax.lax, 'switch')"),
    "callback-answer-on-one-device": ("callbacks/returned_as_it_is[3x2p-jit-pure]", "double(jax, 'pure_callback')"),
    "device-put-aliases-numpy": ("transfers/no_alias_of_numpy[3p-eager-sharded]", "double(jax, 'device_put')"),
    "strided-slice-wrong-value": ("ops/strided_slice[2-jit-1-1-3]", "double(jax.lax, 'slice')"),
    "sparse-gradient-summed": (
        "library/in_body[3p-jit-sparse_grad-values]",
        "double(sparse, 'todense', in_a_body)",
    ),
}
EACH_FAULT = [pytest.param(name, marks=pytest.mark.needs_fault(name)) for name in CASES]


@pytest.fixture(scope="module")
def worker():
    with Worker(preload=["shardcheck.suite"]) as worker:
        yield worker


def result_on(worker, case_id, plant=""):
    worker.prepare = exec, (PLANTING + DOUBLING + plant, {})
    worker.restart()
    unrecorded = msgspec.structs.replace(Environment.of(worker), jax=f"{jax.__version__}.post1")
    return Dispatcher(Excuses(unrecorded)).result_of(worker, find_variant(case_id))


@pytest.mark.parametrize("fault", EACH_FAULT)
def test_the_fault_itself_is_known(worker, fault):
    result = result_on(worker, CASES[fault][0])
    assert result.is_wrong_value and result.fault == fault


@pytest.mark.needs_fault("sparse-gradient-summed")
def test_it_is_known_in_a_variant_that_was_never_recorded(worker):
    result = result_on(worker, "library/in_body[3p-jit-sparse_linalg_spsolve-values]")
    assert result.is_wrong_value and result.fault == "sparse-gradient-summed"


@pytest.mark.parametrize("fault", CASES)
def test_another_wrong_value_in_the_same_variant_is_not(worker, fault):
    result = result_on(worker, *CASES[fault])
    assert result.is_wrong_value and not result.expected


@pytest.mark.parametrize(
    ("case_id", "plant"),
    [
        ("library/in_body[3p-jit-sparse_eye-values]", "double(sparse, 'eye', in_a_body)"),
        ("varying/gradient_through_branches[5-jit-where]", "double(jnp, 'where')"),
        ("modes/batch_only_explicit[5-jit-pad_interior-plain]", "double(jax.lax, 'pad')"),
    ],
)
def test_nor_is_one_in_the_scope_of_a_fault_or_with_its_trigger(worker, case_id, plant):
    result = result_on(worker, case_id, plant)
    assert result.is_wrong_value and not result.expected


@pytest.mark.slow
def test_nor_is_one_that_a_flaky_fault_could_have_given_over_two_processes():
    with Worker(Target(processes=2), preload=["shardcheck.suite"]) as worker:
        result = result_on(worker, "multiprocess/large_blocks[6x2-jit-psum_scatter]", "double(jax.lax, 'psum_scatter')")
    assert result.is_wrong_value and not result.expected


def test_each_hand_written_case_that_may_be_excused_a_wrong_value_has_a_control():
    variants = [v for v in collect().variants if not v.trial() and not hasattr(v.function(), "returns_program")]
    faults = [f for f in known_faults().values() if ("fail", "values") in f.symptoms]
    in_scope = [(fault, variant) for fault in faults for variant in variants if matches(fault.scope, variant.id)]
    assert in_scope and [variant.id for fault, variant in in_scope if not any(controls_of(fault, variant))] == []
