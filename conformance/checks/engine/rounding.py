"""Runs a jaxpr on one device with errors of a few ULPs injected, to see how far rounding moves each result."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...jaxpr.reading import Equation, name_of
from ...jaxpr.unsharding import COLLECTIVES, Unsharded
from ...judging.measures import is_float, is_narrow

_SUMMING = (
    *("dot_general", "ragged_dot_general", "conv_general_dilated", "reduce_sum", "reduce_prod", "reduce_window_sum"),
    *("cumsum", "scatter-add", "fft", "triangular_solve", "cholesky", "lu", "qr", "eigh", "svd"),
    *(name for name in COLLECTIVES if "psum" in name or "reduce" in name),
)
_ADDING = ("add", "add_any", "sub")


class Noise(NamedTuple):
    """The size of the errors to inject, in ULPs: `fine` for floats of 32 bits or more, `coarse` for narrower ones."""

    fine: Any
    coarse: Any
    seed: Any

    @classmethod
    def of(cls, fine: float, coarse: float, run: int) -> "Noise":
        return cls(np.float32(fine), np.float32(coarse), np.uint32(run * 2654435761 % 2**32))


NO_NOISE = Noise.of(0, 0, 0)


def nudged(value: Any, noise: Noise, numpy: Any = np) -> Any:
    """Return `value` with a pseudo-random relative error in each element. `numpy` is NumPy or `jax.numpy`.

    The error is a function of the value, so ties stay ties. Zeros and small integers stay as they are.
    """
    info = jnp.finfo(value.dtype)
    magnitude = numpy.asarray(abs(value)).astype("float32")
    mixed = (magnitude.view("uint32") ^ noise.seed) * np.uint32(0x9E3779B1)
    mixed = (mixed ^ (mixed >> 15)) * np.uint32(0x85EBCA77)
    size = float(info.eps) * (noise.coarse if is_narrow(value.dtype) else noise.fine)
    error = (mixed.astype("float32") / 2.0**31 - 1) * size
    is_whole = (magnitude == numpy.floor(magnitude)) & (magnitude < 2.0 ** (info.nmant - 2))
    wide = value.astype("float32") if is_narrow(value.dtype) else value
    return numpy.asarray(wide * (1 + numpy.where(is_whole, 0, error).astype(wide.real.dtype))).astype(value.dtype)


# Under jit it is traced once for each shape, and not for each of its many uses.
_nudged_in_a_trace = jax.jit(lambda value, noise: nudged(value, noise, jnp))


class _Noisy(Unsharded):
    """Replays a jaxpr on one device with an error in every sum, and wherever precision is dropped."""

    def __init__(self, noise: Noise):
        super().__init__()
        self.noise = noise

    def _nudged(self, value: Any) -> Any:
        return _nudged_in_a_trace(value, self.noise) if is_float(getattr(value, "dtype", int)) else value

    def apply(self, equation: Equation, operands: list[Any]) -> list[Any]:
        name = name_of(equation)
        dtypes = [getattr(variable.aval, "dtype", int) for variable in (*equation.invars, *equation.outvars)]
        if name in _SUMMING:
            terms = -1 if name == "scatter-add" else 0
            operands[terms] = self._nudged(operands[terms])
            return list(map(self._nudged, super().apply(equation, operands)))
        if name in _ADDING and is_narrow(dtypes[0]):  # XLA may keep a narrow term in float32, or round it.
            operands[0] = self._nudged(operands[0])
        results = super().apply(equation, operands)
        if name == "convert_element_type" and _drops_precision(*dtypes):
            return [self._nudged(results[0])]
        return results


def _drops_precision(before: Any, after: Any) -> bool:
    return is_float(before) and is_float(after) and jnp.finfo(after).eps > jnp.finfo(before).eps


def run_noisily(jaxpr: Any, noise: Noise, arguments: Sequence[Any]) -> list[Any]:
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        return _Noisy(noise).run(jaxpr, arguments)
