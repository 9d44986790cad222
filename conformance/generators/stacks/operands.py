"""What crosses the boundary of a layer, beside plain arrays. In these texts, `wrap` is that layer."""

from functools import partial

from .context import Context
from .layer import Layer, by_name


def _has_plain_weights(context: Context) -> bool:
    """Whether another operand can be passed with `w`. It gets the same spec, so `w` must not be reduced."""
    return context.weights != "reduced"


def _beside_w(name: str, kind: str, operand: str, use: str) -> Layer:
    text = f"wrap(lambda x, w: f(x, w[0]) * {use})(x, (w, {operand}))"
    return Layer(name, kind, text, _has_plain_weights, takes="trees")


def _beside_x(name: str, kind: str, operand: str, result: str, use: str) -> Layer:
    """The operand goes in as `v`, and a result of its kind comes out as `v` again."""
    inner = f"wrap(lambda x, w: (lambda x, v: (f(x, w), {result}))(*x))((x, {operand}), w)"
    return Layer(name, kind, f"(lambda y, v: {use})(*{inner})", takes="trees")


_result = partial(Layer, takes="tuples")
OPERANDS = by_name(
    Layer("closure", "closure", "wrap(lambda x, _: f(x, w))(x, ())", _has_plain_weights, takes="trees"),
    Layer("pair", "pytree", "wrap(lambda x, w: f(x[0] - x[1], w))((x, x / 4), w)", takes="tuples"),
    Layer(
        "dict",
        "pytree",
        "wrap(lambda x, w: {'y': [f(x['a'], w[0])], 'z': None})({'a': x, 'b': None}, [w])['y'][0]",
        takes="trees",
    ),
    _beside_w("python_number", "python_value", "0.5", "w[1]"),
    _beside_w("numpy_array", "numpy_value", "np.arange(6, dtype='f') / 6", "w[1]"),
    _beside_w("scalar", "scalar", "w[0, 1]", "jnp.cos(w[1])"),
    _beside_w("key", "key", "jax.random.key(1)", "jax.random.key_data(w[1])[1]"),
    _beside_x(
        "keys", "key", "jax.random.wrap_key_data(jnp.ones_like(x[:, :2], 'uint32'))", "v", "y * key_bits(v)[:, :1]"
    ),
    _beside_x("integers", "integers", "jnp.ones_like(x, 'int32')", "v + 1", "y / v"),
    _beside_x("complex", "cast", "x + 1j", "v * v", "y + v.imag / 4"),
    _beside_x("no_columns", "size_0", "x[:, :0]", "jnp.sin(v)", "jnp.concatenate([y, v], 1)"),
    _beside_x("one_column", "size_1", "x[:, :1]", "jnp.cos(v)", "y * v"),
    Layer("unused_operand", "unused", "wrap(lambda x, w: f(x[1], w))((-x, x), w)", takes="tuples"),
    _result("unused_result", "unused", "wrap(lambda x, w: (jnp.exp(-x), f(x, w)))(x, w)[1]"),
    _result("unused_call", "unused", "wrap(lambda x, w: (f(-x, w), f(x, w)))(x, w)[1]"),
    _result(
        "constant_result",
        "constant",
        "sum(wrap(lambda x, w: (f(x, w), jnp.full(x.shape, 0.25)))(x, w))",
        lambda context: len(context.split) < 2,  # Else the two results may have types that cannot be added.
    ),
    _result("passed_through", "passed_through", "sum(wrap(lambda x, w: (x, f(x, w)))(x, w)) / 2"),
    Layer("ref", "ref_operand", "wrap(lambda x, w: f(x[...], w))(jax.new_ref(x), w)", since="0.7.2", takes="refs"),
)
