"""The stock layers of Flax, Equinox and Keras, and optax's optimizers, each as a function of `params` and its inputs.

An entry is a layer's name with an optional form, its arguments, and what it is called on. `@` is the library.
"""

import functools
from collections.abc import Iterator

from .sample import Sample, operands_of

Table = dict[str, tuple[str, str]]

# No layer initializes its own weights: that would compile for longer than all the rest takes.
_FILLED = """\
is_weight = lambda a: hasattr(a, "dtype") and jnp.issubdtype(a.dtype, jnp.floating)
def filled(tree):
    fill = lambda n, a: numbers(30 + n, *a.shape) / max(1, a.size // 12) ** 0.5 if is_weight(a) else np.zeros(a.shape)
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, [fill(n, a).astype(a.dtype) for n, a in enumerate(leaves)])
"""
_NNX = """\
from flax import nnx
shapes = nnx.eval_shape(lambda: (lambda rngs: {layer})(nnx.Rngs(0)))
holds_weights = lambda _, variable: any(map(is_weight, jax.tree.leaves(variable)))
graph, params, streams, others = nnx.split(shapes, holds_weights, nnx.RngKey, ...)
params = filled(params)
def apply(params, *inputs, **options):
    state = jax.tree.map(lambda _: jax.random.key(1), streams), jax.tree.map(jnp.asarray, filled(others))
    return nnx.merge(graph, jax.tree.map(lambda a: a, params), *state)(*inputs, **options)
"""
_LINEN = """\
from flax import linen
layer, streams = {layer}, dict(params=jax.random.key(0), dropout=jax.random.key(1))
variables = filled(jax.eval_shape(lambda {names}: layer.init(streams, {inputs}), {names}))
params = variables.get("params", dict())
def apply(params, *inputs, **options):
    return layer.apply(dict(variables, params=params), *inputs, **options, rngs=streams, mutable=["batch_stats"])
"""
_EQUINOX = """\
import equinox
from equinox import nn
shapes = equinox.filter_eval_shape(lambda key: {layer}, jax.random.key(0))
params, static = equinox.partition(shapes, is_weight)
params = filled(params)
def apply(params, *inputs, **options):
    equinox.clear_caches()  # They hold arrays, which may be on another mesh.
    return jax.vmap(lambda *one: equinox.combine(params, static)(*one, **options))(*inputs)
"""
_KERAS = """\
import os
os.environ["KERAS_BACKEND"] = "jax"
import keras
from keras import layers
keras.utils.set_random_seed(0)
symbol = lambda a: keras.KerasTensor(a.shape, str(a.dtype)) if hasattr(a, "shape") else a
with keras.StatelessScope(initialize_variables=False):
    layer = {layer}
    (lambda *inputs, **options: layer(*jax.tree.map(symbol, inputs), **jax.tree.map(symbol, options)))({inputs})
blanks = lambda variables: [np.zeros(a.shape, a.dtype) for a in variables]
params, others = filled(blanks(layer.trainable_variables)), filled(blanks(layer.non_trainable_variables))
def apply(params, *inputs, **options):
    return layer.stateless_call(params, others, *inputs, **options, training=True)
"""
_OPTAX = """\
import optax
optimizer, params = optax.with_extra_args_support({layer}), filled([x, x[0]])
def apply(params, batch):
    loss = lambda weights: jnp.mean(jnp.sin(batch * weights[0] + weights[1]))
    state = optimizer.init(params)
    for _ in range(2):
        value, grads = jax.value_and_grad(loss)(params)
        updates, state = optimizer.update(grads, state, params, value=value, grad=grads, value_fn=loss)
        params = optax.apply_updates(params, updates)
    return updates
"""


def _all(names: str, arguments: str, inputs: str) -> Table:
    return dict.fromkeys(names.split(), (arguments, inputs))


def _by_rank(names: str, arguments: str, ranks: tuple[int, ...] = (1, 2, 3)) -> Table:
    """`#` in a name is the number of spatial dimensions."""
    inputs = {1: "cube", 2: "image", 3: "volume"}
    return {name.replace("#", str(rank)): (arguments, inputs[rank]) for name in names.split() for rank in ranks}


def _flax_forms(features: str, end: str = "") -> Table:
    """NNX is told the number of input features, and takes `rngs`."""
    convolutions = {
        "Conv": "(3,)",
        "Conv-strided": "(3,), strides=2, padding='VALID'",
        "Conv-dilated": "(2,), kernel_dilation=2",
        "Conv-grouped": "(3,), feature_group_count=3",
        "Conv-circular": "(3,), padding='CIRCULAR'",
        "Conv-causal": "(3,), padding='CAUSAL'",
        "Conv-masked": "(3,), mask=np.tril(np.ones((3, 6, 6), 'float32'))",
        "ConvTranspose": "(3,)",
        "ConvTranspose-strided": "(3,), strides=(2,)",
        "ConvTranspose-circular": "(3,), strides=(2,), padding='CIRCULAR'",
    }
    return {
        **{name: (f"{features}, {options}{end}", "cube") for name, options in convolutions.items()},
        "Conv-2d": (f"{features}, (3, 3){end}", "image"),
        "Embed": (f"6, 6{end}", "x_int"),
    }


_MASK = "mask=mask[:, None, None]"
_NNX_LAYERS: Table = {
    **_flax_forms("6, 6", ", rngs=rngs"),
    "Linear": ("6, 6, rngs=rngs", "cube"),
    "LinearGeneral": ("6, (2, 6), rngs=rngs", "cube"),
    "Einsum": ("'btc,cd->btd', (6, 6), (6,), rngs=rngs", "cube"),
    "LoRA": ("6, 3, 6, rngs=rngs", "cube"),
    "LoRALinear": ("6, 6, lora_rank=3, rngs=rngs", "cube"),
    "PReLU": ("", "cube - 0.5"),
    "RoPE": ("", "cube"),
    **_all("BatchNorm LayerNorm RMSNorm InstanceNorm", "6, rngs=rngs", "cube"),
    **_all("BatchNorm-masked LayerNorm-masked", "6, rngs=rngs", "cube, mask=cube2 < 0.9"),
    "GroupNorm": ("6, 3, rngs=rngs", "cube"),
    **_all("SpectralNorm WeightNorm", "@.Linear(6, 6, rngs=rngs), rngs=rngs", "cube"),
    "Dropout": ("0.25, rngs=rngs", "cube"),
    "Dropout-broadcast": ("0.25, broadcast_dims=(0, 1), rngs=rngs", "cube"),
    "MultiHeadAttention": ("3, 6, decode=False, rngs=rngs", "cube"),
    "MultiHeadAttention-masked": ("3, 6, decode=False, rngs=rngs", f"cube, cube2, {_MASK}"),
    "MultiHeadAttention-dropout": ("3, 6, dropout_rate=0.25, deterministic=False, decode=False, rngs=rngs", "cube"),
    **_all("GRUCell SimpleCell", "6, 6, rngs=rngs", "x, y"),
    **_all("LSTMCell OptimizedLSTMCell", "6, 6, rngs=rngs", "(x, y), w"),
    "RNN": ("@.GRUCell(6, 6, rngs=rngs)", "cube"),
    "RNN-lengths": ("@.SimpleCell(6, 6, rngs=rngs), reverse=True", "cube, seq_lengths=1 + u_int"),
    "Bidirectional": ("*(@.RNN(@.SimpleCell(6, 6, rngs=rngs)) for _ in range(2))", "cube"),
    "Sequential": ("@.Linear(6, 6, rngs=rngs), @.gelu", "cube"),
}
_LINEN_LAYERS: Table = {
    **_flax_forms("6"),
    "ConvLocal": ("6, (3,)", "cube"),
    "Dense": ("6", "cube"),
    "DenseGeneral": ("(2, 6)", "cube"),
    "Einsum": ("(6, 6), 'btc,cd->btd'", "cube"),
    "PReLU": ("", "cube - 0.5"),
    **_all("LayerNorm RMSNorm InstanceNorm", "", "cube"),
    "LayerNorm-masked": ("", "cube, mask=cube2 < 0.9"),
    "BatchNorm": ("False", "cube"),
    "GroupNorm": ("3", "cube"),
    "SpectralNorm": ("@.Dense(6)", "cube, update_stats=True"),
    "WeightNorm": ("@.Dense(6)", "cube"),
    "Dropout": ("0.25, deterministic=False", "cube"),
    "Dropout-broadcast": ("0.25, (0, 1), deterministic=False", "cube"),
    **_all("MultiHeadAttention MultiHeadDotProductAttention SelfAttention", "3", "cube"),
    "MultiHeadAttention-masked": ("3", f"cube, cube2, {_MASK}"),
    "MultiHeadAttention-dropout": ("3, dropout_rate=0.25, deterministic=False", "cube"),
    **_all("GRUCell SimpleCell MGUCell", "6", "x, y"),
    **_all("LSTMCell OptimizedLSTMCell", "6", "(x, y), w"),
    "ConvLSTMCell": ("6, (3,)", "(cube, cube), cube2"),
    "RNN": ("@.GRUCell(6)", "cube"),
    "RNN-lengths": ("@.SimpleCell(6), reverse=True", "cube, seq_lengths=1 + u_int"),
    "Bidirectional": ("@.RNN(@.SimpleCell(6)), @.RNN(@.SimpleCell(6))", "cube"),
    "Sequential": ("[@.Dense(6), @.gelu]", "cube"),
}
_EQUINOX_LAYERS: Table = {
    **_by_rank("Conv#d ConvTranspose#d", "6, 6, 3, padding=1, key=key"),
    "Conv1d-strided": ("6, 6, 3, stride=2, key=key", "cube"),
    "Conv1d-grouped": ("6, 6, 3, groups=3, key=key", "cube"),
    "Conv1d-circular": ("6, 6, 3, padding='SAME', padding_mode='CIRCULAR', key=key", "cube"),
    "ConvTranspose1d-strided": ("6, 6, 3, stride=2, key=key", "cube"),
    **_by_rank("AvgPool#d MaxPool#d", "2, 2"),
    **_by_rank("AdaptiveAvgPool#d AdaptiveMaxPool#d", "4"),
    "MaxPool1d-padded": ("3, 2, 1", "cube"),
    "Linear": ("6, 6, key=key", "x"),
    "MLP": ("6, 6, 6, 2, key=key", "x"),
    "Embedding": ("6, 6, key=key", "u_int"),
    "RotaryPositionalEmbedding": ("6", "cube"),
    "Identity": ("", "x"),
    "PReLU": ("", "x - 0.5"),
    "Lambda": ("jnp.sin", "x"),
    "Sequential": ("[@.Linear(6, 6, key=key), @.Lambda(jnp.sin)]", "x"),
    **_all("LayerNorm RMSNorm", "6", "x"),
    "GroupNorm": ("3, 6", "cube"),
    "WeightNorm": ("@.Linear(6, 6, key=key)", "x"),
    "Dropout": ("0.25", "cube, key=key"),
    "MultiheadAttention": ("3, 6, key=key", "cube, cube2, cube2"),
    "MultiheadAttention-masked": ("3, 6, key=key", "cube, cube, cube, cube2 < 0.9"),
    "GRUCell": ("6, 6, key=key", "x, y"),
    "LSTMCell": ("6, 6, key=key", "x, (y, w)"),
}
_KERAS_LAYERS: Table = {
    **_by_rank("Conv#D Conv#DTranspose", "6, 3, padding='same'"),
    **_by_rank("SeparableConv#D", "6, 3", (1, 2)),
    **_by_rank("DepthwiseConv#D", "3", (1, 2)),
    "Conv1D-strided": ("6, 3, strides=2", "cube"),
    "Conv1D-causal": ("6, 2, padding='causal', dilation_rate=2", "cube"),
    "Conv1D-grouped": ("6, 3, groups=3", "cube"),
    "Conv1DTranspose-strided": ("6, 3, strides=2", "cube"),
    **_by_rank("AveragePooling#D MaxPooling#D UpSampling#D ZeroPadding#D", "2"),
    **_by_rank("AdaptiveAveragePooling#D AdaptiveMaxPooling#D", "4", (1, 2)),
    **_by_rank("GlobalAveragePooling#D GlobalMaxPooling#D", ""),
    **_by_rank("Cropping#D", "1"),
    **_by_rank("SpatialDropout#D", "0.25"),
    "ConvLSTM1D": ("2, 3", "image"),
    "AveragePooling1D-padded": ("3, 2, 'same'", "cube"),
    "UpSampling2D-bilinear": ("2, interpolation='bilinear'", "image"),
    **_all("ELU LeakyReLU PReLU ReLU Softmax Identity Masking Flatten UnitNormalization", "", "cube - 0.5"),
    **_all("BatchNormalization LayerNormalization RMSNormalization", "", "cube"),
    "GroupNormalization": ("3", "cube"),
    "Normalization": ("mean=0.5, variance=2.0", "cube"),
    "Activation": ("'gelu'", "cube"),
    "ActivityRegularization": ("0.1", "cube"),
    "Lambda": ("keras.ops.sin", "cube"),
    "Dense": ("6", "cube"),
    "EinsumDense": ("'btc,cd->btd', (6, 6), bias_axes='d'", "cube"),
    **_all("Embedding ReversibleEmbedding", "6, 6", "x_int"),
    **_all(
        "Add Average Concatenate Maximum Minimum Multiply Subtract Attention AdditiveAttention", "", "[cube, cube2]"
    ),
    "Dot": ("-1", "[cube, cube2]"),
    "MultiHeadAttention": ("3, 2", "cube, cube2"),
    "MultiHeadAttention-masked": ("3, 2", "cube, cube, attention_mask=cube2 < 0.9, use_causal_mask=True"),
    "MultiHeadAttention-dropout": ("3, 2, dropout=0.25", "cube, cube2"),
    "GroupQueryAttention": ("2, 6, 3", "cube, cube2"),
    **_all("Dropout AlphaDropout GaussianDropout GaussianNoise", "0.25", "cube"),
    "Dropout-broadcast": ("0.25, noise_shape=(1, 1, None)", "cube"),
    "Permute": ("(2, 1)", "cube"),
    "RepeatVector": ("2", "x"),
    "Reshape": ("(3, 12)", "cube"),
    **_all("GRU LSTM SimpleRNN", "6", "cube"),
    "GRU-masked": ("6, return_sequences=True", "cube, mask=mask"),
    **_all("GRUCell SimpleRNNCell", "6", "x, [y]"),
    "LSTMCell": ("6", "x, [y, w]"),
    "RNN": ("[@.SimpleRNNCell(6), @.SimpleRNNCell(6)]", "cube"),
    "Bidirectional": ("@.SimpleRNN(6)", "cube"),
    **_all("TimeDistributed SpectralNormalization", "@.Dense(6)", "cube"),
    "Rescaling": ("2.0", "image"),
    **_all("Resizing CenterCrop", "3, 3", "image"),
    "RandomFlip": ("", "image"),
    **_all("RandomRotation RandomZoom RandomBrightness RandomContrast", "0.2", "image"),
    "RandomTranslation": ("0.2, 0.2", "image"),
    "CategoryEncoding": ("6", "x_int"),
    "Discretization": ("[0.3, 0.6]", "x"),
}
_OPTIMIZERS: Table = {
    **_all(
        "adabelief adadelta adafactor adagrad adam adamax adamaxw adamw adan amsgrad fromage lamb lars lbfgs lion "
        "nadam nadamw novograd optimistic_adam_v2 optimistic_gradient_descent polyak_sgd radam rmsprop rprop sgd "
        "sign_sgd signum sm3 yogi",
        "0.1",
        "x",
    ),
    "noisy_sgd": ("0.1, key=jax.random.key(0)", "x"),
    "sgd-nesterov": ("0.1, 0.9, nesterov=True", "x"),
    "adafactor-factored": ("0.1, min_dim_size_to_factor=2", "x"),
    "contrib.muon": ("0.1", "x"),
    "clip_by_global_norm": ("0.01", "x"),
    "adaptive_grad_clip": ("0.01", "x"),
    "apply_if_finite": ("@.adam(0.1), 3", "x"),
    "MultiSteps": ("@.adam(0.1), 2", "x"),
}
# By the first part of a sample's name: what it imports, the module that has the layers, and how one is called.
LIBRARIES = {
    "nnx": ("flax.nnx", "nnx", _NNX, _NNX_LAYERS),
    "linen": ("flax.linen", "linen", _LINEN, _LINEN_LAYERS),
    "equinox": ("equinox", "nn", _EQUINOX, _EQUINOX_LAYERS),
    "keras": ("keras", "layers", _KERAS, _KERAS_LAYERS),
    "optax": ("optax", "optax", _OPTAX, _OPTIMIZERS),
}


def _samples_of(prefix: str) -> Iterator[Sample]:
    library, module, template, table = LIBRARIES[prefix]
    for name, (arguments, inputs) in table.items():
        layer = f"@.{name.partition('-')[0]}({arguments})".replace("@", module)
        setup = _FILLED + template.format(layer=layer, inputs=inputs, names=", ".join(operands_of(inputs)))
        call = f"apply(params, {inputs})"
        yield Sample(f"{prefix}.{name}", call, setup=setup, library=library, channels_first=prefix == "equinox")


@functools.cache
def layer_samples() -> list[Sample]:
    return [sample for prefix in LIBRARIES for sample in _samples_of(prefix)]
