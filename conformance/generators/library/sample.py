"""A call written as text, over operands with fixed names. The worker runs the same text that a script holds."""

import functools
import re
from dataclasses import dataclass

# Every dimension has six elements, which the suite's three devices divide. No two values are equal, so nothing ties.
NUMBERS = 'numbers = lambda seed, *shape: np.random.RandomState(seed).uniform(0.1, 0.9, shape).astype("float32")\n'
_SHAPES = {
    **dict.fromkeys(("x", "y", "w"), "6, 6"),
    **dict.fromkeys(("u", "v"), "6"),
    **dict.fromkeys(("cube", "cube2"), "6, 6, 6"),
    "image": "6, 6, 6, 6",
    "volume": "6, 6, 6, 6, 6",
    "t": "",
}
# In each source, `{batch}` stands for a further leading dimension.
_FLOATS = {name: f"numbers({seed}, {{batch}}{shape})" for seed, (name, shape) in enumerate(_SHAPES.items())}
OPERANDS = {
    **_FLOATS,
    **{f"{name}_int": f'np.asarray(6.5 * {source}, "int32")' for name, source in _FLOATS.items()},
    **{f"{name}_complex": f'np.asarray({source} * (1 + 0.5j) - 0.3j, "complex64")' for name, source in _FLOATS.items()},
    "mask": "numbers(20, {batch}6, 6) < 0.6",
    "flag": "np.asarray(numbers(22, {batch}) < 0.5)",
    # Symmetric and positive definite, with distinct eigenvalues.
    "spd": '(lambda a: a + a.swapaxes(-1, -2) + np.diag(np.arange(5, 17, 2, "float32")))(numbers(21, {batch}6, 6))',
    "key": "jax.random.wrap_key_data((1e6 * numbers(23, {batch}2)).astype('uint32'))",
}
_OPERAND = re.compile(rf"(?<![\w.'\"])({'|'.join(OPERANDS)})(?![\w'\"]|=(?!=))")


@functools.cache
def operands_of(call: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(_OPERAND.findall(call)))


def with_dtype(call: str, suffix: str) -> str:
    """The same call on `int` or `complex` operands in place of the floats."""
    return _OPERAND.sub(lambda found: f"{found[0]}_{suffix}" if found[0] in _FLOATS else found[0], call)


@dataclass(frozen=True)
class Sample:
    """The calls with which one function or layer is tested.

    `call` is the usual call, and each of the `others` is tested if it works unsharded. `setup` defines what the calls
    need. For a layer it also defines `params`, and `library` is the module that it imports.
    """

    name: str
    call: str
    others: tuple[str, ...] = ()
    setup: str = ""
    library: str = ""
    channels_first: bool = False
