"""The body of a standalone script for one op in given layouts. It is for a public report, so its data are made up."""

import enum
import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive

from shardcheck.meshes.placement import Spec

from ...jaxpr.reading import CONSTRAINTS, Equation, name_of

_DATA = """\
def data(seed, shape, dtype):
    return ((11 * seed + 37 * np.arange(np.prod(shape, dtype=int))) % 97 + 1).reshape(shape).astype(dtype)
"""
_SAVED = """\
def data(number, shape, dtype):  # From the file beside this script.
    return np.load(os.path.splitext(__file__)[0] + ".npz")[f"arr_{number}"].view(dtype).reshape(shape)
"""
_BODY = """\
def op(*operands):
    return jax.tree.leaves({call})

def sharded(*operands):
    pin = lambda x, spec: x if spec is None else lax.with_sharding_constraint(x, NamedSharding(mesh, P(*spec)))
    return list(map(pin, op(*map(pin, operands, {operand_specs})), {result_specs}))

operands = [{operands}]
for got, want in zip(jax.jit(sharded, out_shardings=NamedSharding(mesh, P()))(*operands), jax.jit(op)(*operands)):
    for shard in got.addressable_shards:
        held, due = np.asarray(shard.data).astype(complex), np.asarray(want).astype(complex)
        if held.shape != due.shape or not np.allclose(held, due, 0, {share} * np.abs(due).max(), equal_nan=True):
            sys.exit(f"device {{shard.device.id}} holds\\n{{shard.data}}\\nbut should hold\\n{{want}}")
print("OK on jax", jax.__version__)
"""
# For each op that takes indices, the positions of those among its operands.
_INDICES = {"dynamic_slice": slice(1, None), "dynamic_update_slice": slice(2, None), "gather": slice(1, 2)}
_NEUTRAL = {0: "0", 1: "1", -1: "-1", np.inf: "np.inf", -np.inf: "-np.inf"}  # They say nothing about anyone's data.


@dataclass(frozen=True)
class OpScript:
    """`body` is empty for an op that cannot be written with public names.

    `users_data` is the content of an .npz file, for a fault that no made-up data show.
    """

    body: str = ""
    users_data: bytes = b""


class _NoSource(Exception):
    pass


def _public_name(primitive: Primitive) -> str:
    for prefix, module in (("lax", lax), ("lax.linalg", lax.linalg)):
        for name, value in vars(module).items():
            if value is primitive:
                return f"{prefix}.{name}"
    raise _NoSource


def _source(value: Any) -> str:
    if isinstance(value, Primitive):
        return _public_name(value)
    if isinstance(value, enum.Enum) and hasattr(lax, type(value).__name__):
        return f"lax.{type(value).__name__}.{value.name}"
    if isinstance(value, np.dtype):
        return f"jnp.dtype({value.name!r})"
    if isinstance(value, tuple | list):
        items = "".join(f"{_source(item)}, " for item in value)
        return f"lax.{type(value).__name__}({items})" if hasattr(value, "_fields") else f"({items})"
    if isinstance(value, int | float | str | np.generic | None):
        return repr(value.item() if isinstance(value, np.generic) else value)
    raise _NoSource


def _call(equation: Equation) -> str:
    name = name_of(equation)
    if name in CONSTRAINTS:
        return "operands[0] + 1"
    params = {key: None if key.endswith("sharding") else value for key, value in equation.params.items()}
    if name.startswith("scatter"):  # Its parameters hold a jaxpr, which its public function makes.
        options = ", ".join(f"{key}={_source(params[key])}" for key in ("indices_are_sorted", "unique_indices", "mode"))
        return f"lax.{name.replace('-', '_')}(*operands, {_source(params['dimension_numbers'])}, {options})"
    options = "".join(f", {key}={_source(value)}" for key, value in params.items())
    return f"{_public_name(equation.primitive)}.bind(*operands{options})"


def _plain_operands(equation: Equation) -> list[str]:
    avals = [variable.aval for variable in equation.invars]
    return [f"data({number}, {aval.shape}, jnp.dtype({str(aval.dtype)!r}))" for number, aval in enumerate(avals)]


def _made_up_operands(equation: Equation, operands: Sequence[Any]) -> Iterator[list[str]]:
    """Source for them, in several ways: with indices that are in range, past the end, and negative."""
    plain, name = _plain_operands(equation), name_of(equation)
    indices = range(len(plain))[slice(1, 2) if name.startswith("scatter") else _INDICES.get(name, slice(0))]
    for number, value in enumerate(operands):
        if number not in indices and not np.shape(value) and (word := _NEUTRAL.get(np.asarray(value).item())):
            plain[number] = f"np.array({word}, jnp.dtype({str(equation.invars[number].aval.dtype)!r}))"
    if not indices:
        yield plain
        return
    sizes = sorted({size for size in equation.invars[0].aval.shape if size > 1} or {1})
    endings = [*(f"% {size}" for size in sizes), f"% 2 + {sizes[-1]}", "% 2", "* 0", "* 0 - 1"]
    for ending in endings:
        yield [f"{source} {ending}" if number in indices else source for number, source in enumerate(plain)]


def _values_of(sources: Sequence[str]) -> list[np.ndarray]:
    """By running our own text, so that they are just those of the script."""
    names: dict[str, Any] = {"np": np, "jnp": jnp}
    exec(_DATA, names)
    return [np.asarray(eval(source, names)) for source in sources]


def op_script(
    equation: Equation,
    specs: tuple[Sequence[Spec | None], ...],
    operands: Sequence[Any],
    goes_wrong_on: Callable[[list[np.ndarray]], bool] | None = None,
) -> OpScript:
    """`operands` are the real ones, if known. Without `goes_wrong_on`, the fault is taken to show on any data."""
    avals = [variable.aval for variable in equation.invars]
    if not all(isinstance(getattr(aval, "dtype", None), np.dtype) for aval in avals):
        return OpScript()
    try:
        call = _call(equation)
    except _NoSource:
        return OpScript()

    def body(sources: Sequence[str]) -> str:
        share = 2.0**-5 if any(aval.dtype.itemsize < 4 for aval in avals) else 2.0**-16
        layouts = {"operand_specs": list(specs[0]), "result_specs": list(specs[1])}
        return _BODY.format(call=call, operands=", ".join(sources), share=share, **layouts)

    for sources in _made_up_operands(equation, operands):
        if goes_wrong_on is None or goes_wrong_on(_values_of(sources)):
            return OpScript(f"{_DATA}\n{body(sources)}")
    saved = io.BytesIO()
    np.savez(saved, *(np.ravel(np.asarray(value, aval.dtype)).view("uint8") for value, aval in zip(operands, avals)))
    return OpScript(f"{_SAVED}\n{body(_plain_operands(equation))}", saved.getvalue())
