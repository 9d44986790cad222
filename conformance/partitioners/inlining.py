"""An op with its `custom_partitioning` calls replaced by their plain bodies: a reference for communication."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from ..errors import UsageError

_CALLS = ("custom_partitioning", "jit", "pjit", "custom_vmap_call", "custom_jvp_call", "custom_vjp_call")


def _evaluate(closed: Any, arguments: Sequence[Any]) -> list[Any]:
    jaxpr = closed.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *arguments], strict=True))
    read = lambda variable: variable.val if hasattr(variable, "val") else values[variable]
    for equation in jaxpr.eqns:
        name, operands = equation.primitive.name, list(map(read, equation.invars))
        if name.removesuffix("_jaxpr") in _CALLS:
            results = _evaluate(next(v for v in equation.params.values() if hasattr(v, "consts")), operands)
        elif "custom_partitioning" in str(equation.params) or name == "shard_map":
            raise UsageError(f"communication='like-reference' cannot see through {name}: pass a plain jax reference")
        else:
            results = equation.primitive.bind(*operands, **equation.params)
            results = results if equation.primitive.multiple_results else [results]
        values.update(zip(equation.outvars, results))
    return list(map(read, jaxpr.outvars))


def unpartitioned(function: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
    return lambda *arrays: _evaluate(jax.make_jaxpr(function)(*arrays), arrays)
