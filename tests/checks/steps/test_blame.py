"""A known fault of jax's excuses only itself, and is named where it shows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from shardcheck import assert_matches_unsharded, check
from shardcheck.generators.programs.source import source_of
from shardcheck.generators.runner import loaded
from shardcheck.meshes import parse_mesh
from shardcheck.suite.collect import find_variant

ROWS = np.arange(12, dtype="float32")
# Each is decided by a device's own block, and lacks the pmax that would make the devices agree.
FLAGS = {
    "cond": lambda block: lax.cond(block.max() > 9, lambda: 1.0, lambda: 0.0),
    "switch": lambda block: lax.switch((block.max() > 9).astype(int), [lambda: 0.0, lambda: 1.0]),
    "while_loop": lambda block: lax.while_loop(lambda count: count < (block.max() > 9), lambda count: count + 1, 0.0),
}


@pytest.fixture
def mesh(shardcheck_devices, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return parse_mesh("2").build()


def put(mesh, values, *spec):
    return jax.device_put(values, NamedSharding(mesh, P(*spec)))


def failure_of(step, *args):
    with pytest.raises(AssertionError) as caught:
        assert_matches_unsharded(step, *args)
    return caught.value


def assert_is_the_authors(failure):
    assert "whose fault: yours" in str(failure) and "known fault" not in str(failure), str(failure)


def one_strided(x):
    """Meets strided-slice-wrong-value where `x` is split."""
    return lax.slice(x, [1], [2], [3])


@pytest.mark.parametrize("name", FLAGS)
def test_check_fails_an_op_whose_pmax_is_missing(mesh, name):
    op = lambda x: jax.shard_map(FLAGS[name], in_specs=P("x"), out_specs=P())(x)
    with pytest.raises(AssertionError) as caught:
        check(op, ROWS, reference=lambda x: 1.0 * (x.max() > 9), meshes=["x=1", "x=2"], specs=[P("x")])
    assert_is_the_authors(caught.value)


@pytest.mark.parametrize("transform", [jax.jit, jax.grad, jax.value_and_grad])
def test_a_step_whose_pmax_is_missing_is_the_authors_also_under_a_gradient(mesh, transform):
    def loss(w, x):
        return (w * jax.shard_map(FLAGS["cond"], mesh=mesh, in_specs=P("x"), out_specs=P())(x)).sum()

    assert_is_the_authors(failure_of(transform(loss), put(mesh, ROWS), put(mesh, ROWS, "x")))


@pytest.mark.needs_fault("strided-slice-wrong-value")
def test_a_known_fault_hides_no_mistake_further_on(mesh):
    total = jax.shard_map(jnp.sum, mesh=mesh, in_specs=P("x"), out_specs=P(), check_vma=False)
    x = put(mesh, ROWS[:2], "x")
    assert failure_of(one_strided, x).fault == "strided-slice-wrong-value"
    assert_is_the_authors(failure_of(lambda x: one_strided(x) + total(x), x))


@pytest.mark.needs_fault("strided-slice-wrong-value")
def test_check_excuses_a_known_fault_only_in_an_op_that_is_right_as_written(mesh):
    def op(x, reverse):
        # Each device reverses just its own block, which is right where there is one device.
        return one_strided(x) + (jax.shard_map(jnp.flip, in_specs=P("x"), out_specs=P("x"))(x) if reverse else x[::-1])

    options = {"reference": lambda x: x[1:2] + x[::-1], "meshes": ["x=2"], "specs": [P("x"), P()]}
    with pytest.warns(RuntimeWarning, match="strided-slice-wrong-value"):
        assert check(lambda x: op(x, reverse=False), ROWS[1:3], **options).xla_faults == 1
    with pytest.raises(AssertionError, match="wrong value"):
        check(lambda x: op(x, reverse=True), ROWS[1:3], **options)


@pytest.mark.needs_fault("callback-answer-on-one-device")
@pytest.mark.parametrize("callback", [jax.pure_callback, io_callback])
def test_a_callbacks_answer_that_reaches_one_device_is_named(mesh, callback):
    step = jax.jit(lambda x: callback(np.negative, jax.ShapeDtypeStruct((3,), "float32"), x.sum(0)))
    failure = failure_of(step, put(mesh, ROWS.reshape(4, 3), "x"))
    assert failure.fault == "callback-answer-on-one-device" and "hint" not in str(failure), str(failure)


@pytest.mark.parametrize(
    ("case_id", "fault"),
    [
        pytest.param(case_id, fault, id=fault, marks=[pytest.mark.needs_fault(fault), pytest.mark.slow])
        for case_id, fault in [
            ("ops/rotations_from_pads[3p-jit-1]", "negative-pad-concatenate"),
            ("findings/program[2x3-jit-edge_pad]", "edge-pad-bad-hlo"),
            ("findings/program[2x3-jit-pad_then_subtract]", "pad-shard-shape"),
        ]
    ],
)
def test_a_fault_that_shows_only_at_a_later_op_is_named(mesh, case_id, fault):
    with loaded(source := source_of(find_variant(case_id).program())) as runner:
        step = runner.evaluate(f"jax.jit({source.sharded}, {source.jit_options})")
        assert failure_of(step, *jax.device_put(runner.args, runner.shardings)).fault == fault
