import dataclasses
import os
import sys
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import transformer
from helpers import run
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from shardcheck import assert_state_follows, audit
from shardcheck.checks.audit import compiling
from shardcheck.checks.audit.compiling import compile_step
from shardcheck.checks.engine.call import Call
from shardcheck.checks.engine.trace import trace_of

CONFIG = transformer.Config(layers=1)


@pytest.fixture(scope="module")
def mesh(shardcheck_devices):
    return transformer.make_mesh(2, 4)


def abstract(mesh, shape, *spec):
    return jax.ShapeDtypeStruct(shape, "float32", sharding=NamedSharding(mesh, P(*spec)))


def audited(mesh, config=CONFIG, arguments=None, **changes):
    step = transformer.make_step(mesh, **changes)
    return audit(step, *(arguments or transformer.abstract_arguments(mesh, config)), large=2**14)


def found(report):
    return {(finding.kind, finding.where) for finding in report.findings}


def test_the_example_is_clean_and_its_report_says_what_it_saw(mesh):
    report = audited(mesh)
    report.assert_clean()
    assert all("transformer.py:" in constraint.source for constraint in report.constraints)
    assert {collective.axes for collective, _ in report.collectives} >= {("data",), ("model",)}
    weights = 4 * (512 * 128 + 12 * 128 * 128)
    assert report.device_bytes[7] == (3 * weights // 8 + 4 + 4 * 17 * 4, 3 * weights // 8 + 8)
    assert "compiled for CPU" in str(report)


def test_jitted_init_loses_the_sharding(mesh):
    model, _, tokens = transformer.abstract_arguments(mesh, CONFIG)
    fill = lambda leaf: (
        jax.device_put(np.zeros(leaf.shape, "f"), leaf.sharding) if transformer.is_weight(leaf) else leaf
    )
    params = eqx.filter(model := jax.tree.map(fill, model), eqx.is_array)
    audited(mesh, arguments=(model, transformer.OPTIMIZER.init(params), tokens)).assert_clean()
    state = jax.jit(transformer.OPTIMIZER.init)(params)
    assert ("one-device", "args[1][0].mu.embedding") in found(audited(mesh, arguments=(model, state, tokens)))
    with pytest.raises(AssertionError, match=r"14 state leaves(.|\n)*nu.blocks\[0\].down"):
        assert_state_follows(model, state)


def test_a_vocabulary_that_does_not_divide(mesh):
    report = audited(mesh, dataclasses.replace(CONFIG, vocabulary=509))
    assert ("unused-axis", "args[0].embedding") in found(report)
    with pytest.raises(AssertionError, match=r"uneven .*transformer.py:\d+ .*size 509"):
        report.assert_clean(allow=["*.embedding"])
    report.assert_clean(allow={"*.embedding": "unused-axis", "transformer.py": ["uneven"]})


def test_a_removed_constraint(mesh, tmp_path, monkeypatch):
    monkeypatch.delenv("CI", raising=False)
    for _ in range(2):
        audited(mesh).assert_snapshot(tmp_path / "step.json")
    with pytest.raises(AssertionError, match=r"- \[8, 16, 512\] P\('data', None, 'model'\)"):
        audited(mesh, layouts=transformer.Layouts(wide=None)).assert_snapshot(tmp_path / "step.json")


def test_a_transposed_spec(mesh):
    def transposed(mesh, path, shape):
        spec = transformer.weight_spec(mesh, path, shape)
        return P(*tuple(spec)[::-1]) if path[-1].name == "up" else spec

    moved = {where for kind, where in found(audited(mesh, spec_after_step=transposed)) if kind == "state-moved"}
    assert moved == {f"{tree}.blocks[0].up" for tree in ("args[0]", "args[1][0].mu", "args[1][0].nu")}


def test_rematerialization_is_seen_every_time_and_loops_are_marked(shardcheck_devices):
    mesh = transformer.make_mesh(3, 4)
    swap = lambda x: jax.lax.with_sharding_constraint(x + 1, NamedSharding(mesh, P("model", "data")))
    step, x = (
        jax.jit(lambda x, n: jax.lax.fori_loop(0, n, lambda _, y: swap(y) @ y, x)),
        abstract(mesh, (12, 12), "data", "model"),
    )
    for _ in range(2):
        report = audit(step, x, 3)
        assert "rematerialization" in {finding.kind for finding in report.findings}
        assert any(collective.in_loop and "test_audit.py" in line for collective, line in report.collectives)


def test_layouts_are_compared_by_placement_and_jits_own_options_count(shardcheck_devices):
    mesh = transformer.make_mesh(1, 4)
    pinned = lambda *spec: jax.jit(lambda x, mode: x + 1, out_shardings=NamedSharding(mesh, P(*spec)), static_argnums=1)
    x = abstract(mesh, (1024, 1024), "model")
    audit(pinned(("data", "model"), None), x, "train").assert_clean()
    assert found(audit(pinned(), x, "train")) == {("replicated", "out"), ("state-moved", "args[0]")}


def test_nothing_sharded_is_wrong_usage(shardcheck_devices):
    with pytest.raises(ValueError, match="nothing to audit"):
        audit(jnp.sin, jnp.ones(4))


def test_factored_state_follows_the_dims_it_keeps(mesh):
    params = {"w": abstract(mesh, (8, 8), "data", "model")}
    state = optax.adafactor(0.1, min_dim_size_to_factor=2).init({"w": jnp.ones((8, 8))})[0]
    laid_out = lambda row, column: state._replace(
        v_row={"w": abstract(mesh, (8,), row)}, v_col={"w": abstract(mesh, (8,), column)}
    )
    assert_state_follows(params, laid_out("data", "model"))
    with pytest.raises(AssertionError, match="2 state leaves"):
        assert_state_follows(params, laid_out("model", "data"))
    with pytest.raises(ValueError, match="no state leaf could be matched"):
        assert_state_follows({"other": params["w"]}, state)


def test_keras_variables(mesh):
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    devices = keras.distribution.DeviceMesh((2, 4), ["data", "model"], mesh.devices)
    variable = keras.Variable(
        np.ones((8, 4), "f"), name="w", layout=keras.distribution.TensorLayout((None, "model"), devices)
    )
    adam, adafactor = keras.optimizers.Adam(), keras.optimizers.Adafactor()
    for optimizer in (adam, adafactor):
        optimizer.build([variable])
    assert_state_follows([variable], adam)
    with pytest.raises(AssertionError, match="adafactor/w"):
        assert_state_follows([variable], adafactor.variables)


def pin(mesh, value, *spec):
    return lax.with_sharding_constraint(value, NamedSharding(mesh, P(*spec)))


def findings_of(kind, report):
    return [finding for finding in report.findings if finding.kind == kind]


def test_an_intermediate_held_whole(mesh):
    loss = lambda w, x, *spec: jax.nn.logsumexp(pin(mesh, x @ w, *spec), -1).mean()
    w, x = abstract(mesh, (256, 4096), "data", "model"), abstract(mesh, (2048, 256), "data", "model")
    (finding,) = findings_of("whole-intermediate", audit(loss, w, x))
    assert "test_audit.py:" in finding.where and "32.0 MiB of a [2048, 4096]" in finding.detail
    audit(lambda w, x: loss(w, x, "data", "model"), w, x).assert_clean()


def test_a_gather_far_larger_than_it_need_be(mesh):
    logits = abstract(mesh, (512, 4096), "data", "model")
    (finding,) = findings_of("large-gather", audit(lambda x: lax.top_k(jnp.tanh(x), 2)[0], logits))
    assert "test_audit.py:" in finding.where and "[512, 4096] as P('data', 'model')" in finding.detail
    audit(lambda x: jnp.tanh(x).max(1), logits).assert_clean()


def test_a_stack_of_layers_that_is_split_along_the_stack(mesh):
    layers = lambda stack, x: lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, stack)[0]
    both, x = ("data", "model"), abstract(mesh, (64, 512), ("data", "model"))
    assert findings_of("large-gather", audit(layers, abstract(mesh, (16, 512, 512), both), x))
    audit(layers, abstract(mesh, (16, 512, 512), None, both), x).assert_clean()


def test_fsdp_and_plain_data_parallelism_stay_clean(mesh):
    def step(weights, x):
        def loss(weights):
            h = x
            for w in weights:
                h = pin(mesh, jnp.tanh(h @ pin(mesh, w)), ("data", "model"))
            return (h**2).mean()

        return jax.tree.map(lambda w, g: w - 0.1 * g, weights, jax.grad(loss)(weights))

    x = abstract(mesh, (512, 1024), ("data", "model"))
    split = [abstract(mesh, (1024, 1024), ("data", "model"))] * 2
    audit(jax.jit(step, out_shardings=split[0].sharding), split, x).assert_clean()
    audit(step, [abstract(mesh, (1024, 1024))] * 2, x).assert_clean(
        allow={"args[0]": "replicated", "out": "replicated"}
    )


def test_state_that_leaves_the_host(mesh):
    device = NamedSharding(mesh, P(("data", "model")))
    state = jax.ShapeDtypeStruct((64,), "float32", sharding=device.with_memory_kind("pinned_host"))
    (finding,) = audit(lambda state: jax.device_put(state, device) + 1, state).findings
    assert finding.kind == "memory-kind" and "pinned_host" in finding.detail and "test_audit.py:" in finding.detail


def test_donation_is_a_note_and_counts_in_the_budget(mesh):
    state, step = {"w": abstract(mesh, (2048, 1024), "data", "model")}, lambda state: {"w": state["w"] * 2}
    kept, donated = audit(step, state), audit(jax.jit(step, donate_argnums=0), state)
    kept.assert_clean()
    assert "8.0 MiB of state in args[0] is not donated" in str(kept) and "not donated" not in str(donated)
    donated.assert_fits(1.5 * 2**20)
    with pytest.raises(AssertionError, match=r"needs 2.0 MiB .*at most 1.5 MiB"):
        kept.assert_fits(1.5 * 2**20)


def test_a_helpers_constraint_names_its_caller(mesh):
    line = sys._getframe().f_lineno + 1
    (finding,) = audit(lambda x: pin(mesh, x, None, "model").sum(), abstract(mesh, (2, 5))).findings
    assert finding.kind == "uneven" and f"test_audit.py:{line}" in finding.detail


@pytest.mark.needs_nnx
def test_nnx_refs_and_keyword_arguments(mesh):
    from flax import nnx

    def step(model, optimizer, seen, *, x, spec):
        optimizer.update(model, nnx.grad(lambda m: (m(x) ** 2).mean())(model))
        model.kernel[...] = lax.with_sharding_constraint(model.kernel[...], P(*spec))
        seen[...] += x

    with jax.set_mesh(mesh):
        init = nnx.with_partitioning(nnx.initializers.ones, ("data", "model"))
        model = nnx.Linear(16, 16, use_bias=False, kernel_init=init, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)
        x = jax.device_put(np.ones((8, 16), "float32"), P("data"))
        arguments = model, optimizer, jax.new_ref(x)
        report = audit(step, *arguments, x=x, spec=("data", "model"))
        report.assert_clean()
        assert "args[2] (updated)" in [value.path for value in report.values]
        assert found(audit(step, *arguments, x=x, spec=())) >= {("state-moved", "args[0].kernel.value")}
        assert_state_follows(model, optimizer)
        model.kernel.set_value(jax.device_put(model.kernel[...], P("model")))
        with pytest.raises(AssertionError, match="2 state leaves"):
            assert_state_follows(model, optimizer)


def test_state_with_no_array_is_no_pass(mesh):
    params = {"w": abstract(mesh, (8, 8), "data")}
    for state in (None, (), {}, optax.adam(1e-3), types.SimpleNamespace(mu=params)):
        with pytest.raises(ValueError, match="holds no array"):
            assert_state_follows(params, state)
    assert_state_follows(params, optax.sgd(0.1).init(params))


def test_silenced_warnings_hide_no_rematerialization():
    code = """
import jax, numpy as np, shardcheck
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
on = lambda *spec: NamedSharding(Mesh(np.array(jax.devices()).reshape(3, 4), ("a", "b")), P(*spec))
x = jax.ShapeDtypeStruct((12, 12), "float32", sharding=on("a", "b"))
print(shardcheck.audit(lambda x: (jax.lax.with_sharding_constraint(x + 1, on("b", "a")) @ x).sum(), x).findings)
"""
    done = run([sys.executable, "-c", code], TF_CPP_MIN_LOG_LEVEL=3, JAX_NUM_CPU_DEVICES=12)
    assert "whole [12, 12] to go from P('a', 'b') to P('b', 'a')" in done.stdout, done.output


def test_a_layers_activations_are_no_state(mesh):
    columns = NamedSharding(mesh, P("data", "model"))
    x, w = abstract(mesh, (16, 16), "data"), abstract(mesh, (16, 16), "model")
    for layer in (lambda w, x: x @ w, lambda w, x: x + jax.nn.relu(x @ w), lambda w, x: jax.nn.gelu(x) + 1 / w.size):
        assert found(audit(lambda w, x, layer=layer: lax.with_sharding_constraint(layer(w, x), columns), w, x)) == set()
    update = lambda w, x: lax.with_sharding_constraint(w - jax.grad(lambda w: (x @ w).var())(w), columns)
    assert found(audit(update, w, x)) == {("state-moved", "args[0]")}


@pytest.mark.needs_fault("abstract-mesh-dropped")
def test_a_small_constraint_that_is_not_honoured(mesh):
    rows = NamedSharding(mesh.abstract_mesh, P("data"))
    report = audit(jax.jit(lambda x: 3 * lax.with_sharding_constraint(jnp.ones(8), rows)), abstract(mesh, (8,), "data"))
    assert [finding.kind for finding in report.findings] == ["constraint-ignored"]
    report.assert_clean(allow=["test_audit.py=constraint-ignored"])


def test_a_constraint_that_the_compiler_loses_and_one_that_is_unused(mesh, monkeypatch):
    rows, columns = (NamedSharding(mesh, spec) for spec in (P("data"), P("data", "model")))

    def step(x):
        lax.with_sharding_constraint(x[:8], columns)
        return lax.with_sharding_constraint(jnp.sin(x), columns).sum(1)

    assert found(audit(step, abstract(mesh, (16, 16), "data"))) == set()
    read = compiling.read_dump
    other = compile_step(trace_of(Call(lambda x: jnp.sin(x).sum(1), (abstract(mesh, (16, 16), *rows.spec),), {}))).dump
    monkeypatch.setattr(compiling, "read_dump", lambda folder: read(folder) and other)
    (finding,) = audit(step, abstract(mesh, (16, 16), "data")).findings
    assert finding.kind == "constraint-ignored" and "[16, 16] is constrained to P('data', 'model')" in finding.detail


def test_reduced_and_unreduced_values(shardcheck_devices):
    with jax.set_mesh(jax.make_mesh((4,), ("x",), axis_types=(jax.sharding.AxisType.Explicit,))):
        w, x = (jax.device_put(np.ones((8, 8), "float32"), spec) for spec in (P(reduced={"x"}), P("x")))
        gradient = jax.jit(jax.grad(lambda w, x: (x @ w).sum()))
        audit(gradient, w, x, large=16).assert_clean()
        report = audit(lambda parts: jax.reshard(parts + parts, P(reduced={"x"})), gradient(w, x), large=16)
        assert report.findings == [] and "reduced over x" in str(report)
