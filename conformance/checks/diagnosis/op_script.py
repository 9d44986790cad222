"""Writes the source of a script that runs one op in given layouts.

The script is meant for a public bug report, so it uses synthetic data if those reveal the fault.
"""

import enum
import io
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from jax import lax
from jax.extend.core import Primitive

from shardcheck.meshes import MeshSpec
from shardcheck.meshes.placement import Spec

from ...generators.programs.source import DATA
from ...generators.runner import Source, names_after
from ...jaxpr.reading import CONSTRAINTS, X64_TYPES, Equation, name_of
from ...judging.allowances import one_op_rounding

_TEXT = """\
op = lambda *operands: jax.tree.leaves({call})
pin = lambda x, spec: x if spec is None else lax.with_sharding_constraint(x, NamedSharding(mesh, P(*spec)))
sharded = lambda *operands: list(map(pin, op(*map(pin, operands, {operand_specs})), {result_specs}))
{data}args = [{operands}]
specs = [P()] * len(args)
"""
_SAVED = 'saved = np.load(os.path.splitext(__file__)[0] + ".npz")  # The file beside this script.\n'
# For each op that takes indices, the positions of those among its operands.
_INDICES = {"dynamic_slice": slice(1, None), "dynamic_update_slice": slice(2, None), "gather": slice(1, 2)}
_NEUTRAL = {0: "0", 1: "1", -1: "-1", np.inf: "np.inf", -np.inf: "-np.inf"}  # They say nothing about anyone's data.


class _NoSource(Exception):
    """The op cannot be written with jax's public names."""

    pass


def _public_name(primitive: Primitive) -> str:
    for prefix, module in (("lax", lax), ("lax.linalg", lax.linalg)):
        for name, value in vars(module).items():
            if value is primitive:
                return f"{prefix}.{name}"
    raise _NoSource


def _source(value: Any) -> str:
    """Return a Python expression for one parameter of a primitive."""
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
    """Return a Python expression that applies the op to `operands`."""
    name = name_of(equation)
    if name in CONSTRAINTS:
        return "operands[0] + 1"
    params = {key: None if key.endswith("sharding") else value for key, value in equation.params.items()}
    if name.startswith("scatter"):  # Its parameters hold a jaxpr, which its public function makes.
        options = ", ".join(f"{key}={_source(params[key])}" for key in ("indices_are_sorted", "unique_indices", "mode"))
        return f"lax.{name.replace('-', '_')}(*operands, {_source(params['dimension_numbers'])}, {options})"
    options = "".join(f", {key}={_source(value)}" for key, value in params.items())
    return f"{_public_name(equation.primitive)}.bind(*operands{options})"


def _dtype(variable: Any) -> str:
    return f"jnp.dtype({str(variable.aval.dtype)!r})"


def _made_up_operands(equation: Equation, operands: Sequence[Any]) -> Iterator[list[str]]:
    """Yield alternative lists of expressions for synthetic operands.

    For an op that takes indices, the alternatives have indices that are in range, past the end, and negative.
    """
    name = name_of(equation)
    plain = [f"data({seed}, {each.aval.shape}).astype({_dtype(each)})" for seed, each in enumerate(equation.invars)]
    indices = range(len(plain))[slice(1, 2) if name.startswith("scatter") else _INDICES.get(name, slice(0))]
    for number, value in enumerate(operands):
        if number not in indices and not np.shape(value) and (word := _NEUTRAL.get(np.asarray(value).item())):
            plain[number] = f"np.array({word}, {_dtype(equation.invars[number])})"
    if not indices:
        yield plain
        return
    sizes = sorted({size for size in equation.invars[0].aval.shape if size > 1} or {1})
    endings = [*(f"% {size}" for size in sizes), f"% 2 + {sizes[-1]}", "% 2", "* 0", "* 0 - 1"]
    for ending in endings:
        yield [f"{source} {ending}" if number in indices else source for number, source in enumerate(plain)]


def op_source(
    equation: Equation,
    mesh: MeshSpec,
    specs: tuple[Sequence[Spec | None], ...],
    operands: Sequence[Any],
    goes_wrong_on: Callable[[list[np.ndarray]], bool] | None = None,
) -> tuple[Source | None, bytes]:
    """Return the source of a script that runs one op, and the content of the .npz file that it reads, if any.

    The source is None if the op cannot be written with public names. `operands` are the real ones, if they are known.

    `goes_wrong_on` tests whether some operands reveal the fault. Without it, any data are assumed to. If no synthetic
    data do, the script reads the user's own operands from the .npz file.
    """
    if not all(isinstance(getattr(variable.aval, "dtype", None), np.dtype) for variable in equation.invars):
        return None, b""
    try:
        parts = {"call": _call(equation), "operand_specs": list(specs[0]), "result_specs": list(specs[1])}
    except _NoSource:
        return None, b""

    def source(data: str, expressions: Sequence[str]) -> Source:
        needs_x64 = any(str(each.aval.dtype) in X64_TYPES for each in (*equation.invars, *equation.outvars))
        return Source(
            mesh,
            _TEXT.format(data=data, operands=", ".join(expressions), **parts),
            unsharded="op",
            returns_list=True,
            jit_options="out_shardings=NamedSharding(mesh, P())",
            jax_options={"jax_enable_x64": True} if needs_x64 else {},
            allowance=one_op_rounding,
        )

    for made_up in _made_up_operands(equation, operands):
        if goes_wrong_on is None or goes_wrong_on([np.asarray(eval(each, names_after(DATA))) for each in made_up]):
            return source(DATA, made_up), b""
    saved, variables = io.BytesIO(), list(enumerate(equation.invars))
    np.savez(saved, *(np.ravel(np.asarray(operands[n], each.aval.dtype)).view("uint8") for n, each in variables))
    reads = [f'saved["arr_{n}"].view({_dtype(each)}).reshape({each.aval.shape})' for n, each in variables]
    return source(_SAVED, reads), saved.getvalue()
