"""Each step has several layers, and one line marked `# guilty` where jax or the user goes wrong."""

import inspect
import re
import sys
import threading
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from custom_ops import partitioned
from helpers import run
from jax import lax
from jax.experimental.layout import Format, Layout
from jax.scipy.special import hyp1f1
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from language_model import transformer_step

from shardcheck import assert_matches_unsharded, audit
from shardcheck.cases.test_workarounds import FAULTY
from shardcheck.checks.diagnosis.op_script import op_source
from shardcheck.compat import configured
from shardcheck.faults.known import names_of
from shardcheck.generators.programs.source import source_of
from shardcheck.generators.runner import loaded
from shardcheck.generators.script import ScriptWriter
from shardcheck.meshes import parse_mesh


@pytest.fixture(autouse=True)
def in_a_fresh_folder(shardcheck_devices, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype("float32")


def put(mesh, values, *spec):
    return jax.device_put(values, NamedSharding(mesh, P(*spec)))


def pin(mesh, value, *spec):
    return lax.with_sharding_constraint(value, NamedSharding(mesh, P(*spec)))


def report_on(step, *args, **kwargs):
    with pytest.raises(AssertionError) as caught:
        assert_matches_unsharded(step, *args, **kwargs)
    return str(caught.value)


def assert_blames(report, test, *words):
    lines, first = inspect.getsourcelines(test)
    (number,) = [first + at for at, line in enumerate(lines) if line.rstrip().endswith("# guilty")]
    assert re.search(rf"goes wrong:\n  \S*test_matching.py:{number}: ", report), report
    for word in words:
        assert word in report, report


def cnn_arguments(mesh):
    params = {"first": normal(3, 3, 2, 4) / 4, "second": normal(3, 3, 4, 4, seed=1) / 6}
    return put(mesh, params), put(mesh, normal(2, 12, 12, 2), None, "x")


def convolve(x, kernel):
    return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))


@pytest.mark.needs_fault("max-pool-gradient")
def test_a_cnn_that_meets_the_max_pool_fault():
    def loss(params, x):
        x = jnp.tanh(convolve(x, params["first"]))
        x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 1, 1, 1), "VALID")  # guilty
        return (convolve(x, params["second"]) ** 2).mean()

    report = report_on(jax.jit(jax.value_and_grad(loss)), *cnn_arguments(parse_mesh("2").build()))
    words = "in 1 of 3 results", "out[1]['first']", "backward pass", "max-pool-gradient", "workaround:", "P(None, 'x'"
    assert_blames(report, test_a_cnn_that_meets_the_max_pool_fault, *words)
    script = run([sys.executable, re.search(r"script: (.*)", report)[1]])
    assert script.returncode == 1 and "but should hold" in script.stderr, script.output


def test_the_same_cnn_with_the_workaround_matches():
    mesh = parse_mesh("2").build()

    def loss(params, x):
        x = pin(mesh, jnp.tanh(convolve(x, params["first"])))
        x = pin(mesh, lax.reduce_window(x, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 1, 1, 1), "VALID"))
        return (convolve(x, params["second"]) ** 2).mean()

    match = assert_matches_unsharded(jax.value_and_grad(loss), *cnn_arguments(mesh))
    assert (match.leaves, match.unclear) == (3, [])


# The program of gather-scatter-wrong meets the fault that was split off it.
SHOWS_AS = {name: name for name in FAULTY} | {"gather-scatter-wrong": "scatter-invalid-hlo"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "fault", [pytest.param(name, marks=pytest.mark.needs_fault(SHOWS_AS[name])) for name in FAULTY]
)
def test_each_known_wrong_value_between_other_layers(fault):
    with loaded(source := source_of(FAULTY[fault])) as runner:
        faulty, out = runner.names["program"], runner.evaluate(f"dict({source.jit_options})").get("out_shardings")
        shardings = runner.shardings
        arguments = jax.device_put(runner.args, shardings)

    def model(*inputs):
        hidden = lax.with_sharding_constraint([jnp.abs(x + 1) for x in inputs], shardings)
        return {"features": faulty(*hidden), "untouched": inputs[0] * 2}

    report = report_on(jax.jit(model, out_shardings={"features": out, "untouched": None}), *arguments)
    named = re.search(r"the known fault ([\w-]+)", report)[1]
    assert fault in names_of(named) and "goes wrong:\n  <program>:" in report, report
    assert "untouched" not in report


def test_an_op_is_blamed_even_where_rounding_hides_it():
    partition = lambda mesh, args, result: (mesh, lambda x: x + 1, args[0].sharding, (args[0].sharding,))
    off_when_sharded = partitioned(lambda x: x, partition, "... -> ...")

    def step(x, noise):
        x = off_when_sharded(x)  # guilty
        return x + ((noise @ noise).sum() - (noise.T @ noise.T).sum()) * 1e7

    mesh = parse_mesh("2").build()
    report = report_on(step, put(mesh, np.arange(12.0, dtype="float32"), "x"), put(mesh, normal(64, 64), "x"))
    assert_blames(report, test_an_op_is_blamed_even_where_rounding_hides_it, "the op's partition rule")


@pytest.mark.needs_fault("clamped-update-dropped")
def test_a_clamped_update_inside_a_scan():
    mesh = parse_mesh("3").build()

    def decode(cache, rows):
        def one_token(carry, row):
            cache, position = carry
            cache = lax.dynamic_update_slice(cache, jnp.tanh(row)[None], (position, 0))  # guilty
            return (pin(mesh, cache, "x"), position + 2), cache.sum()

        return lax.scan(one_token, (cache, 1), rows)

    report = report_on(decode, put(mesh, normal(6, 4), "x"), normal(5, 4, seed=1))
    assert_blames(report, test_a_clamped_update_inside_a_scan, "clamped-update-dropped", "inside scan")


@pytest.mark.needs_fault("pad-abort")
def test_an_abort_is_narrowed_down():
    mesh = parse_mesh("2").build()

    def step(x, w):
        x = pin(mesh, jnp.tanh(x @ w), "x")
        x = lax.pad(x, 0.0, [(-1, 1, 2), (0, 0, 0)])  # guilty
        return x @ w

    report = report_on(step, put(mesh, normal(2, 4), "x"), normal(4, 4))
    assert_blames(report, test_an_abort_is_narrowed_down, "aborts when sharded", "pad-abort")


def test_replicas_that_disagree_are_the_users_fault():
    mesh = parse_mesh("2x2").build()

    def step(x, w):
        options = {"mesh": mesh, "in_specs": (P(None, "y"), P("y")), "out_specs": P(), "check_vma": False}
        hidden = jax.shard_map(jnp.matmul, **options)(jnp.tanh(x), w)  # guilty
        return jnp.tanh(hidden)

    report = report_on(step, put(mesh, normal(4, 8), None, "y"), put(mesh, normal(8, 4), "y"))
    assert_blames(report, test_replicas_that_disagree_are_the_users_fault, "yours: replicas disagree")


@pytest.mark.needs_fault("cond-varying-gradient")
def test_a_gradient_through_a_branch_that_devices_take_differently():
    mesh = parse_mesh("3").build()

    def body(w):
        return lax.cond(lax.axis_index("x") < 1, lambda v: 10 * v, lambda v: -v, w)  # guilty

    loss = lambda w: jnp.sin(jax.shard_map(body, mesh=mesh, in_specs=P(), out_specs=P("x"))(w * 2)).sum()
    report = report_on(jax.grad(loss), put(mesh, normal(2)))
    assert_blames(report, test_a_gradient_through_a_branch_that_devices_take_differently, "cond-varying-gradient")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_right_transformer_with_adam_passes_and_its_audit_is_clean(dtype):
    step, arguments = transformer_step(parse_mesh("data=2,model=2").build(), layers=1, dtype=dtype)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        match = assert_matches_unsharded(step, *arguments)
    assert "out[2]" not in match.unclear
    # A key's bias has no effect on attention, so its gradient is nothing but rounding.
    assert all("['key']['bias']" in path for path in match.unclear)
    assert dtype == "float32" or (len(match.unclear) <= match.leaves / 20 and "checked again in float32" in match.text)
    assert not jax.tree.leaves(arguments)[0].is_deleted()
    kinds = {finding.kind for finding in audit(step, *arguments, large=2**14).findings}
    assert not kinds & {"whole-intermediate", "large-gather", "state-moved"}


@pytest.mark.slow
def test_a_bfloat16_gradient_that_is_a_tenth_off_fails(monkeypatch):
    partition = lambda mesh, args, result: (mesh, lambda x: 1.1 * x, args[0].sharding, (args[0].sharding,))
    off_when_sharded = partitioned(lambda x: x, partition, "... -> ...")

    spoil = lambda gradient: off_when_sharded(gradient) if gradient.shape == (256, 64) else gradient

    def adam_with_a_fault(rate, adam=optax.adam):
        return optax.chain(optax.stateless(lambda gradients, _: jax.tree.map(spoil, gradients)), adam(rate))

    monkeypatch.setattr(optax, "adam", adam_with_a_fault)
    step, arguments = transformer_step(parse_mesh("data=2,model=2").build(), layers=1, dtype="bfloat16")
    assert re.search(r"mu\['params'\]\['Dense_1'\]\['kernel'\]: .*off by (9\.9|10\.\d)%", report_on(step, *arguments))


def test_shapes_keys_keywords_remat_and_an_explicit_mesh_in_context():
    mesh = parse_mesh("2x2").build(axis_types=(AxisType.Explicit,) * 2)
    shape = lambda size, *spec: jax.ShapeDtypeStruct(size, "float32", sharding=NamedSharding(mesh, P(*spec)))

    def loss(w, x, key, *, rate):
        keep = jax.random.bernoulli(key, rate, x.shape)
        layer = jax.checkpoint(lambda x, w: (jnp.tanh(x @ w), None))
        return lax.scan(layer, x * keep, w)[0].sum()

    with jax.set_mesh(mesh):
        arguments = shape((3, 8, 8)), shape((4, 8), "x"), jax.random.key(0)
        assert assert_matches_unsharded(jax.value_and_grad(loss), *arguments, rate=0.5).unclear == []


@pytest.mark.needs_nnx
def test_what_nnx_changes_in_place_is_compared():
    from flax import nnx

    mesh = parse_mesh("2x2").build()

    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda m: (m(x) ** 2).mean())(model))

    with jax.set_mesh(mesh):
        init = nnx.with_partitioning(nnx.initializers.lecun_normal(), ("x", "y"))
        model = nnx.Linear(8, 8, kernel_init=init, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, optax.sgd(0.1, momentum=0.9), wrt=nnx.Param)
        before = np.asarray(model.kernel[...])
        assert assert_matches_unsharded(step, model, optimizer, put(mesh, normal(4, 8), "x")).leaves == 5
    assert np.array_equal(model.kernel[...], before)


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (lambda x: x if x.sum() > 0 else -x, "cannot be traced"),
        (lambda x: None, "returns no array"),
        (lambda x: x * jnp.nan, "only NaN"),
        (lambda x: (x[0] * jnp.ones((2**20, 2**20, 1))).sum(), "too large"),
    ],
)
def test_bad_input(step, words):
    with pytest.raises((TypeError, ValueError), match=words):
        assert_matches_unsharded(step, put(parse_mesh("2").build(), normal(2, 2), "x"))


def noted(text):
    with open("asked", "a") as file:
        return file.write(text)


def test_the_steps_python_runs_once_and_here():
    lock, log = threading.Lock(), []

    def step(x):
        with lock:
            log.append("traced")
        return x + jax.pure_callback(lambda total: noted("x") * total, x[0], x.sum())

    assert assert_matches_unsharded(step, put(parse_mesh("2").build(), normal(4), "x")).unclear == []
    assert (log, Path("asked").read_text()) == (["traced"], "x")


def test_formats_compiler_options_and_jax_options_travel():
    mesh = parse_mesh("2").build()
    columns = Format(Layout((1, 0)), NamedSharding(mesh, P("x")))
    step = jax.jit(lambda x: x * 2, in_shardings=columns, compiler_options={"xla_embed_ir_in_executable": True})
    assert assert_matches_unsharded(step, jax.device_put(normal(4, 8), columns)).unclear == []
    body = lambda block: 1e9 + block.astype("float64").sum()  # In float32 the replicas would agree.
    with configured(jax_explicit_x64_dtypes="allow"):
        step = jax.jit(jax.shard_map(body, mesh=mesh, in_specs=P("x"), out_specs=P(), check_vma=False))
        assert "replicas disagree" in report_on(step, put(mesh, np.float32([1, 2]), "x"))


def test_an_argument_whose_replicas_differ_is_not_fixed_by_the_copy():
    mesh = parse_mesh("2").build()
    parts = [jax.device_put(normal(3, seed=seed), device) for seed, device in enumerate(mesh.devices)]
    batch = jax.make_array_from_single_device_arrays((3,), NamedSharding(mesh, P()), parts)
    assert re.search(r"replicas disagree:\n  kwargs\['x'\]: device 1", report_on(lambda x: x * 0 + 1, x=batch))


def unsynced_update(mesh, rate_of):
    """The gradient's pmean is missing."""
    body = lambda w, head, x, rate: w - rate * jax.grad(lambda w: ((x * w * head - 1) ** 2).mean())(w)
    update = jax.shard_map(body, mesh=mesh, in_specs=(P(), P(), P("x"), P()), out_specs=P(), check_vma=False)
    return lambda w, head, x, given: update(w, head, x, rate_of(given))


@pytest.mark.parametrize(
    ("head", "rate_of", "given", "words"),
    [
        (0, lambda rate: rate, 0.1, "small values for the zeros in args[1]"),
        (1, lambda rate: rate, 0.0, "small values for the zeros in args[3]"),
        (1, lambda count: jnp.where(count < 50, 0, 0.1), 0, "100 added to args[3]"),
    ],
)
def test_zeros_hide_no_wrong_gradient(head, rate_of, given, words):
    mesh = parse_mesh("2").build()
    arguments = put(mesh, normal(3)), put(mesh, np.full(3, head, "float32")), put(mesh, normal(4, 3), "x")
    assert f"on other data ({words})" in report_on(unsynced_update(mesh, rate_of), *arguments, np.array(given))


@pytest.mark.needs_fault("clamped-update-dropped")
def test_a_known_fault_hides_no_mistake_that_zeros_hide():
    mesh = parse_mesh("2").build()
    update = unsynced_update(mesh, lambda rate: rate)
    step = lambda w, x, rate: (lax.dynamic_update_slice(x, x[:1] * 2, (9, 0)), update(w, w, x, rate))
    report = report_on(step, normal(3), put(mesh, normal(4, 3), "x"), np.zeros((), "float32"))
    assert "whose fault: yours" in report and "known fault" not in report


def test_a_callback_gets_no_made_up_data_and_what_stays_hidden_is_said():
    mesh, scalar = parse_mesh("2").build(), jax.ShapeDtypeStruct((), "float32")
    ask = lambda rate: np.float32(noted(f"{rate};") * rate)
    step = unsynced_update(mesh, lambda rate: jax.pure_callback(ask, scalar, rate))
    with pytest.warns(RuntimeWarning, match="could not be tried(.|\n)*a wrong gradient would go unnoticed"):
        assert_matches_unsharded(step, normal(3), normal(3), put(mesh, normal(4, 3), "x"), np.zeros((), "float32"))
    assert Path("asked").read_text() == "0.0;"


def test_ragged_dot_in_a_shard_map():
    mesh = parse_mesh("2").build()
    specs = {"in_specs": (P(), P(None, None, "x"), P()), "out_specs": P(None, "x")}
    experts = jax.shard_map(lax.ragged_dot, mesh=mesh, check_vma=False, **specs)
    assert assert_matches_unsharded(experts, normal(6, 4), normal(2, 4, 8), np.int32([2, 4])).unclear == []


@pytest.mark.needs_fault("clamped-update-dropped")
def test_a_script_holds_none_of_the_users_data():
    tokens = put(parse_mesh("2").build(), np.arange(8, dtype="int32") + 7654300, "x")
    report = report_on(lambda tokens, new: lax.dynamic_update_slice(tokens, new, (1234,)), tokens, np.int32([7654399]))
    script = Path(re.search(r"script: (.*)", report)[1])
    assert list(script.parent.iterdir()) == [script] and not re.search("76543|1234", script.read_text())
    assert "but should hold" in run([sys.executable, script]).stderr


def test_data_that_a_fault_needs_go_into_a_file_of_their_own(tmp_path):
    secret = np.float32([76543.25, 2]).astype(jnp.bfloat16), np.float32([1, 1]).astype(jnp.bfloat16)
    (equation,) = jax.make_jaxpr(lax.add)(*secret).eqns
    source, data = op_source(equation, parse_mesh("2"), ([None, None], [None]), secret, lambda operands: False)
    (tmp_path / "it.npz").write_bytes(data)
    (tmp_path / "it.py").write_text(f"{ScriptWriter('').write(source)}print(args[0].tolist())")
    assert "765" not in source.text and str(secret[0].tolist()) in run([sys.executable, "it.py"]).stdout


def test_the_verdict_stands_when_the_diagnosis_is_out_of_time(monkeypatch):
    monkeypatch.setattr("shardcheck.checks.diagnosis.search.BUDGET_SECONDS", 0)
    mesh = parse_mesh("2").build()
    step = jax.shard_map(jnp.sum, mesh=mesh, in_specs=P("x"), out_specs=P(), check_vma=False)
    assert re.search(r"replicas disagree(.|\n)*stopped after 0 s", report_on(step, put(mesh, normal(4), "x")))


@pytest.mark.needs_fault("hyp1f1-in-shard-map")
def test_a_known_fault_that_raises_while_tracing_is_named_and_a_mistake_with_its_message_is_not():
    mesh = parse_mesh("2").build()
    own_scan = lambda x: lax.scan(lambda total, value: (total + value, total), 0.0, x)[1]
    for body, is_jaxs in ((lambda x: hyp1f1(1.0, 2.0, x), True), (own_scan, False)):
        with pytest.raises(ValueError, match="carry input and carry output") as caught:
            assert_matches_unsharded(jax.shard_map(body, mesh=mesh, in_specs=P("x"), out_specs=P("x")), normal(4))
        assert ("known fault" in str(caught.value)) == ("hyp1f1-in-shard-map" in str(caught.value)) == is_jaxs


def test_a_step_with_no_sharding_is_refused():
    with pytest.raises(ValueError, match="nothing to compare"):
        assert_matches_unsharded(jnp.sin, normal(4))


def test_a_step_of_which_nothing_can_be_confirmed_does_not_pass():
    def step(x):  # It is nothing but rounding, in any dtype.
        x = x / 3
        return jnp.sign((x @ x).sum(1) - x @ x.sum(1))

    with pytest.raises(ValueError, match="no result of step could be confirmed"):
        assert_matches_unsharded(step, put(parse_mesh("2").build(), normal(64, 64), None, "x"))


def test_a_pmap_and_a_step_that_is_itself_a_shard_map():
    gradient = jax.grad(lambda w, x: jnp.mean((x @ w) ** 2))
    step = jax.pmap(lambda w, x: w - lax.pmean(gradient(w, x), "b"), "b")
    assert assert_matches_unsharded(step, np.ones((4, 3), "float32"), normal(4, 2, 3)).leaves == 1
    mesh = parse_mesh("2").build()

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(P(), P("x")), out_specs=P(), check_vma=False)
    def forgetful(w, x):
        return w - gradient(w, x)  # guilty

    report = report_on(forgetful, put(mesh, normal(3)), put(mesh, normal(4, 3), "x"))
    assert_blames(report, test_a_pmap_and_a_step_that_is_itself_a_shard_map, "replicas disagree")


def test_a_refusal_of_the_sharding_gets_its_line_and_no_other_advice():
    mesh = parse_mesh("2").build(axis_types=(AxisType.Explicit,))
    step = lambda x: x.T @ x
    with (
        jax.set_mesh(mesh),
        pytest.raises(ValueError, match="raises an error for the step when it is sharded") as caught,
    ):
        assert_matches_unsharded(step, put(mesh, normal(4, 4), "x"))
    assert "step = lambda x: x.T @ x" in str(caught.value) and "printing" not in str(caught.value)


@pytest.mark.slow
def test_code_that_our_flags_make_slow_is_no_hang():
    assert assert_matches_unsharded(jnp.cumsum, put(parse_mesh("4").build(), normal(131072), "x")).leaves == 1


def test_a_dump_that_was_not_written_is_said(monkeypatch):
    monkeypatch.setattr("shardcheck.checks.audit.compiling.read_dump", lambda folder: "")
    with pytest.raises(AssertionError, match="no dump was written"):
        audit(jnp.sin, put(parse_mesh("2").build(), normal(4), "x")).assert_clean()


@pytest.mark.needs_fault("strided-slice-wrong-value")
def test_the_script_of_a_float64_fault_turns_x64_on():
    with jax.enable_x64(True):
        x = put(parse_mesh("2").build(), np.arange(2.0), "x")
        report = report_on(lambda x: lax.slice(x, [1], [2], [3]), x)
    script = run([sys.executable, re.search(r"script: (.*)", report)[1]])
    assert script.returncode == 1 and "but should hold" in script.stderr and "truncated" not in script.stderr
