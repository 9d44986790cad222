"""What the families `library` and `layers` reach, and what they leave out."""

import importlib
import inspect

import jax
import pytest

from shardcheck.generators.library import functions
from shardcheck.generators.library.functions import function_samples, public_functions
from shardcheck.generators.library.layers import LIBRARIES, layer_samples
from shardcheck.generators.library.table import NOT_TRIED
from shardcheck.generators.library.trial import Attempt, Setting, Trial
from shardcheck.generators.runner import names_after
from shardcheck.generators.script import ScriptWriter
from shardcheck.jaxpr.reading import is_key
from shardcheck.meshes import parse_mesh

LAYERS_LEFT_OUT = {
    "A base class or a container, which computes nothing.": (
        "Module Dict List RNNCellBase Layer InputLayer Wrapper StatefulLayer StateIndex Shared StackedRNNCells Pipeline"
    ),
    "Its subclasses for each rank are tried.": "equinox.Conv equinox.ConvTranspose Pool AdaptivePool",
    "It is another layer's code, on a further spatial dim.": (
        "AdaptiveAveragePooling3D AdaptiveMaxPooling3D ConvLSTM2D ConvLSTM3D"
    ),
    "It takes its state as an argument of its own.": "equinox.BatchNorm equinox.SpectralNorm",
    "It is for quantized weights.": (
        "Fp8DirectDotGeneralOp Fp8DotGeneral Fp8DotGeneralOp Fp8Einsum NANOOFp8DotGeneralOp TernaryDense"
    ),
    "It wraps another framework's model.": "TFSMLayer FlaxLayer JaxLayer TorchModuleWrapper",
}


def why_it_does_not_trace(sample):
    trial = Trial(sample, parse_mesh("3"), Setting.DIRECT, values=True)
    try:
        names = names_after((source := trial.source(Attempt(sample.call))).text)
        results = jax.eval_shape(names["unsharded"], *names["args"])
    except Exception as error:
        return f"{type(error).__name__}: {error}"[:200]
    if any(map(is_key, results)) and "bits_of" not in ScriptWriter("").write(source):
        return "it returns a key, which its script cannot read"
    return ""


def test_the_functions_that_are_not_tried_are_few_and_have_reasons():
    left_out = {name: NOT_TRIED[name] for name in public_functions() if name in NOT_TRIED}
    assert len(left_out) <= 0.05 * len(public_functions()) and all(left_out.values())
    assert {sample.name for sample in function_samples()} >= set(public_functions()) - set(left_out)


@pytest.mark.slow
@pytest.mark.parametrize("of_nnx", [False, pytest.param(True, marks=pytest.mark.needs_nnx)])
def test_every_other_function_and_layer_is_reached(of_nnx):
    samples = [sample for sample in (*function_samples(), *layer_samples()) if (sample.library == "flax.nnx") == of_nnx]
    assert samples and {sample.name: why for sample in samples if (why := why_it_does_not_trace(sample))} == {}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prefix", "module", "base"),
    [
        pytest.param("nnx", "flax.nnx", "Module", marks=pytest.mark.needs_nnx),
        ("linen", "flax.linen", "Module"),
        ("equinox", "equinox.nn", "Linear"),
        ("keras", "keras.layers", "Layer"),
    ],
)
def test_every_stock_layer_is_tried_or_has_a_reason(monkeypatch, prefix, module, base):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    members = vars(importlib.import_module(module))
    base = importlib.import_module("equinox").Module if prefix == "equinox" else members[base]
    layers = {name: value for name, value in members.items() if inspect.isclass(value) and issubclass(value, base)}
    tried = {layers[name.partition("-")[0]] for name in LIBRARIES[prefix][-1]}
    listed = " ".join(LAYERS_LEFT_OUT.values()).split()
    missing = {
        name
        for name, layer in layers.items()
        if layer not in tried and name not in listed and f"{prefix}.{name}" not in listed
        if ".preprocessing." not in layer.__module__  # Most run in the input pipeline, before anything is sharded.
    }
    assert not missing


def test_a_new_function_is_tried_unasked(monkeypatch):
    def blend(a, b, axis, *, sharpen=False):
        return a + b

    monkeypatch.setattr(jax.nn, "blend", blend, raising=False)
    found = functions.public_functions.__wrapped__()
    (sample,) = functions.samples_of("nn.blend", found["nn.blend"])
    assert sample.call == "jax.nn.blend(x, y, 0)" and not why_it_does_not_trace(sample)
    assert sample.others == (
        "jax.nn.blend(x_int, y_int, 0)",
        "jax.nn.blend(x_complex, y_complex, 0)",
        "jax.nn.blend(x, y, 0, sharpen=True)",
    )
