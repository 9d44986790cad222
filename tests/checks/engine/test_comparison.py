"""The one comparison, in this process: what must not pass, and what must not raise an alarm."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from custom_ops import on, partitioned
from jax import lax
from jax.extend import core
from jax.interpreters import mlir
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from shardcheck.checks.engine.call import Call
from shardcheck.checks.engine.comparison import Reason, Verdict
from shardcheck.checks.engine.trace import trace_of
from shardcheck.checks.steps.trial import TracedStep
from shardcheck.meshes import parse_mesh

BOTH = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])


@pytest.fixture
def mesh(shardcheck_devices):
    return parse_mesh("4").build()


@pytest.fixture
def put(mesh):
    rng = np.random.default_rng(0)

    def put(values, dtype, *spec):
        values = rng.normal(size=values) if isinstance(values, tuple) else values
        return jax.device_put(jnp.asarray(values, dtype), NamedSharding(mesh, P(*spec)))

    return put


def compared(step, *args):
    comparison = TracedStep(trace_of(Call(step, args, {}))).compare()
    assert comparison.leaves, comparison.outcome
    return comparison


def verdicts(step, *args):
    return {leaf.verdict for leaf in compared(step, *args).leaves}


def scaled_when_sharded(factor):
    """The identity on one device. Its replicas agree, so only its values can give it away."""
    partition = lambda mesh, args, result: (mesh, lambda x: x * factor, on(mesh), (on(mesh),))
    return partitioned(lambda x: x, partition, "... -> ...")


@BOTH
@pytest.mark.parametrize("masking", [lambda s, keep: jnp.where(keep, s, -1e9), lambda s, keep: s - 1e9 * ~keep])
def test_a_mask_excuses_nothing_beside_it(put, dtype, masking):
    step = lambda factor: lambda q: masking(scaled_when_sharded(factor)(q @ q.T), np.tri(16, k=-8, dtype=bool))
    q = put((16, 32), dtype, None, "x")
    assert verdicts(step(1), q) == {Verdict.RIGHT}
    assert verdicts(step(1.25), q) == {Verdict.WRONG}


@pytest.mark.parametrize(
    ("dtype", "rate"), [("float32", 1e-5), ("float32", 1e-6), ("bfloat16", 1e-2), ("float16", 1e-4)]
)
def test_weights_do_not_hide_their_gradient(put, dtype, rate):
    gradient = jax.grad(lambda w, x: (jnp.tanh(x @ w / 8) ** 2).mean())
    step = lambda factor: lambda w, x: w - rate * scaled_when_sharded(factor)(gradient(w, x))
    arguments = put((64, 64), dtype), put((32, 64), dtype, "x")
    assert verdicts(step(1), *arguments) == {Verdict.RIGHT}
    assert verdicts(step(1.1), *arguments) == {Verdict.WRONG}


def test_replicas_must_agree_to_the_last_bit(mesh, put):
    body = lambda x: jnp.where(lax.axis_index("x") == 3, jnp.nextafter(x, np.inf), x)
    step = jax.shard_map(body, mesh=mesh, in_specs=P(), out_specs=P(), check_vma=False)
    (leaf,) = compared(step, put((8,), "float32")).leaves
    assert (leaf.verdict, leaf.reason) == (Verdict.WRONG, Reason.REPLICAS)


def test_what_cancellation_hides_is_judged_with_widened_floats(put):
    variance = lambda factor: lambda x: (x * x).mean(0) - scaled_when_sharded(factor)(x.mean(0) ** 2)
    x = put(300 + np.random.default_rng(0).normal(size=(32, 16)) / 8, "float32", "x")
    (leaf,) = compared(lambda x: (x * x).mean(0) - x.mean(0) ** 2, x).leaves
    assert (leaf.verdict, leaf.widened) == (Verdict.RIGHT, "float64")
    assert verdicts(variance(1 + 2e-6), x) != {Verdict.RIGHT}


@pytest.mark.parametrize(("dtype", "count"), [("float32", 65536), ("bfloat16", 4096)])
def test_a_long_sum_may_be_nearer_the_truth_than_the_reference(put, dtype, count):
    ids = put(np.random.default_rng(0).integers(0, 4, count), "int32", "x")
    step = lambda values, ids: jax.ops.segment_sum(values, ids, 4)
    assert verdicts(step, put(np.full(count, 0.1), dtype, "x"), ids) == {Verdict.RIGHT}


@BOTH
def test_flipped_comparisons_raise_no_alarm(put, dtype):
    def loss(weights, x):
        router, experts = weights
        hidden = jax.nn.relu(x @ experts[0] / 8)
        choice = jax.nn.one_hot((hidden @ router).argmax(1), 4, dtype=x.dtype)
        return (jnp.einsum("be,bd,edf->bf", choice, hidden, experts) ** 2).mean()

    weights = put((64, 4), dtype, "x"), put((4, 64, 64), dtype, None, "x")
    assert verdicts(jax.value_and_grad(loss), weights, put((2048, 64), dtype, None, "x")) == {Verdict.RIGHT}


@pytest.mark.parametrize("impl", ["rbg", "unsafe_rbg"])
def test_other_generators_in_a_manual_region(mesh, put, impl):
    def body(key, x):
        return x + jax.random.normal(jax.random.split(jax.random.fold_in(key, lax.axis_index("x")))[1], x.shape)

    step = jax.shard_map(body, mesh=mesh, in_specs=(P(), P("x")), out_specs=P("x"))
    assert verdicts(step, jax.random.key(0, impl=impl), put((8, 4), "float32", "x")) == {Verdict.RIGHT}


@BOTH
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_the_gradient_of_a_manual_region_with_its_mesh_in_context(shardcheck_devices, kind, dtype):
    mesh = parse_mesh("4").build(axis_types=(kind,))

    @jax.shard_map(in_specs=(P(), P("x")), out_specs=P())
    def loss(w, x):
        x = lax.scan(lambda x, _: (jnp.tanh(x @ w), None), x, length=2)[0]
        return lax.pmean(jnp.mean(x[np.array([0, 0, 1])] ** 2), "x")

    values = [jnp.asarray(np.random.default_rng(0).normal(size=shape), dtype) for shape in ((3, 3), (8, 3))]
    w, x = jax.device_put(values, [NamedSharding(mesh, P()), NamedSharding(mesh, P("x"))])
    with jax.set_mesh(mesh):
        step = TracedStep(trace_of(Call(lambda w, x: w - 1e-9 * jax.grad(loss)(w, x) * 1e4, (w, x), {})))
    (leaf,) = step.compare().leaves
    assert leaf.verdict is Verdict.RIGHT and leaf.widened


def test_a_call_is_unsharded_inside_if_it_is_known_and_unclear_if_not(mesh, put):
    def update(a):
        a = lax.with_sharding_constraint(a, NamedSharding(mesh, P("x")))
        return lax.with_sharding_constraint(scaled_when_sharded(2)(a), NamedSharding(mesh, P("x")))

    unknown = core.Primitive("unknown_call")
    unknown.multiple_results = True
    unknown.def_abstract_eval(lambda x, body: body.out_avals)
    mlir.register_lowering(unknown, mlir.lower_fun(lambda x, body: core.jaxpr_as_fun(body)(x)))
    x = put((8, 4), "float32", "x")
    assert verdicts(lax.composite(update, name="my.op"), x) == {Verdict.WRONG}
    leaves = compared(lambda x: (unknown.bind(x, body=jax.make_jaxpr(update)(x)), x + 1), x).leaves
    assert [leaf.reason for leaf in leaves] == [Reason.UNKNOWN_CALL, Reason.NONE]


def test_blocks_that_repeat_are_not_called_permuted(mesh, put):
    def partition(mesh, args, result):
        return mesh, lambda x: x + jnp.arange(len(x)), on(mesh, ("x",)), (on(mesh, ("x",)),)

    step = partitioned(lambda x: x + jnp.arange(len(x)), partition, "i -> i")
    assert "every block repeats the first" in compared(step, put(np.zeros(8), "float32", "x")).hint


def test_the_parts_of_an_unreduced_sum_are_no_replicas(shardcheck_devices):
    mesh = parse_mesh("4").build(axis_types=(AxisType.Explicit,))
    parts = P(unreduced={"x"})

    def step(x):
        product = jnp.einsum("ij,ik->jk", x, x, out_sharding=parts)
        return product, jax.shard_map(lambda part: lax.psum(part, "x"), in_specs=parts, out_specs=P())(product)

    with jax.set_mesh(mesh):
        trace = trace_of(Call(step, (jax.device_put(np.arange(24.0).reshape(8, 3), P("x")),), {}), summed=True)
    assert [leaf.verdict for leaf in TracedStep(trace).compare().leaves] == [Verdict.RIGHT] * 2
