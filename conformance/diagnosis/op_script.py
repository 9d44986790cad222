"""The body of a standalone script for one op in given layouts."""

import enum
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax
from jax.extend.core import Primitive

from shardcheck.meshes.placement import Spec

from ..compat.jaxprs import CONSTRAINTS, Equation, name_of

_BODY = """\
def data(seed, shape, dtype):
    return ((11 * seed + 37 * np.arange(np.prod(shape, dtype=int))) % 97 + 1).reshape(shape).astype(dtype)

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
MOST_LISTED = 2048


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


def _operand(number: int, aval: Any, value: Any) -> str:
    """Indices and scalars are written out. Other data are made up."""
    dtype = f"jnp.dtype({str(aval.dtype)!r})"
    is_index = np.issubdtype(aval.dtype, np.integer)
    if value is not None and aval.size <= (MOST_LISTED if is_index else 1) and aval.dtype.kind != "c":
        listed = np.asarray(value).astype(int if is_index else float).tolist()
        return f"np.array({str(listed).replace('inf', 'np.inf').replace('nan', 'np.nan')}, {dtype})"
    return f"data({number}, {aval.shape}, {dtype})"


def op_source(equation: Equation, specs: tuple[Sequence[Spec | None], ...], operands: Sequence[Any]) -> str:
    """Empty for an op that cannot be written with public names."""
    avals = [variable.aval for variable in equation.invars]
    if not all(isinstance(getattr(aval, "dtype", None), np.dtype) for aval in avals):
        return ""
    try:
        call = _call(equation)
    except _NoSource:
        return ""
    listed = ", ".join(map(_operand, range(len(avals)), avals, operands or [None] * len(avals)))
    share = 2.0**-5 if any(aval.dtype.itemsize < 4 for aval in avals) else 2.0**-16
    return _BODY.format(
        call=call, operand_specs=list(specs[0]), result_specs=list(specs[1]), operands=listed, share=share
    )
