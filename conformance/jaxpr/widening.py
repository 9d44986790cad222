"""Replays a jaxpr with the same sharding in higher precision, so that rounding no longer hides a mistake."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .interpreter import Interpreter, bind, context_of
from .manual import with_other_body
from .reading import Equation, inner_jaxprs, name_of

_DTYPE_PARAMS = ("dtype", "new_dtype", "out_dtype", "preferred_element_type")
_SCATTERS = ("scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max")
# They read a float's bits, or run code that was written for its dtype.
_KEEPING_DTYPES = ("bitcast_convert_type", "nextafter", "select_and_gather_add", "ffi_call")


def wider(dtype: Any, least: str) -> Any:
    """Return `least`, which is float32 or float64, in place of a narrower float, and any other dtype unchanged.

    A complex dtype gets parts of at least that size.
    """
    if jax.dtypes.issubdtype(dtype, jax.dtypes.extended) or not jnp.issubdtype(dtype, jnp.inexact):
        return dtype
    if jnp.finfo(dtype).bits >= jnp.finfo(least).bits:
        return dtype
    return np.dtype("complex128" if jnp.issubdtype(dtype, jnp.complexfloating) else least)


def _cast(value: Any, dtype: Any) -> Any:
    return value if value.dtype == dtype else value.astype(dtype)


class IntoManualRegions(Interpreter):
    """An interpreter whose `apply` also gets the ops inside each `shard_map`. The `shard_map` itself is kept."""

    def evaluate(self, equation: Equation, operands: list[Any]) -> list[Any]:
        if name_of(equation) != "shard_map":
            return super().evaluate(equation, operands)
        return with_other_body(equation, lambda *blocks: self.run(equation.params["jaxpr"], blocks), operands)


class Widening(IntoManualRegions):
    """Replays a jaxpr with floats that are at least as wide as `least`.

    An op that cannot run in higher precision, such as a callback or a `custom_partitioning`, keeps its dtypes.
    """

    def __init__(self, least: str):
        super().__init__()
        self.least = least

    def _widened(self, value: Any) -> Any:
        return _cast(value, wider(value.dtype, self.least)) if hasattr(value, "dtype") else value

    def literal(self, variable: Any) -> Any:
        return self._widened(np.asarray(variable.val, variable.aval.dtype))

    def constant(self, value: Any) -> Any:
        return self._widened(value)

    def apply(self, equation: Equation, operands: list[Any]) -> list[Any]:
        name, params = name_of(equation), equation.params
        if name == "reduce_precision":
            return operands
        if name in _SCATTERS:
            return [self._scatter(equation, operands)]
        if name in _KEEPING_DTYPES or "callback" in params or (inner_jaxprs(equation) and name != "scatter"):
            as_traced = [_cast(value, variable.aval.dtype) for value, variable in zip(operands, equation.invars)]
            return list(map(self._widened, bind(equation, as_traced)))
        dtypes = {key: wider(params[key], self.least) for key in _DTYPE_PARAMS if params.get(key) is not None}
        return list(map(self._widened, bind(equation.replace(params={**params, **dtypes}), operands)))

    @staticmethod
    def _scatter(equation: Equation, operands: Sequence[Any]) -> Any:
        """Apply a scatter through its public function, because its parameters hold a jaxpr for the old dtype."""
        options = {key: equation.params[key] for key in ("indices_are_sorted", "unique_indices", "mode")}
        scatter = getattr(lax, name_of(equation).replace("-", "_"))
        with context_of(equation):
            return scatter(*operands, equation.params["dimension_numbers"], **options)
