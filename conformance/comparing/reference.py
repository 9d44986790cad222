"""A function's results on one device, and how far rounding alone moves each of them.

The function is run again with an error of about one rounding put into its inputs, into every sum, and wherever it
drops precision. A sharded result is right if it differs no more than those runs do.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..compat.jaxprs import Equation, name_of
from ..compat.unsharding import COLLECTIVES, Unsharded
from .shards import ShardingError, check_values, is_key
from .tolerances import is_float, largest, widen

_SUMMING = (
    *("dot_general", "ragged_dot_general", "conv_general_dilated", "reduce_sum", "reduce_prod", "reduce_window_sum"),
    *("cumsum", "scatter-add", "fft", *(name for name in COLLECTIVES if "psum" in name or "reduce" in name)),
)
# How many runs are made, and the error in roundings for 32 bits or more and for fewer. The first two levels say
# "right". The last is for a rare flip of a comparison, and says "doubtful".
_LEVELS = ((3, 4.0, 1.0), (8, 64.0, 1.0), (8, 1024.0, 4.0))
_MARGIN = 3.0  # A result may differ this many times as much as the noisy runs,
_OUTLIERS = 4  # and in this many times as many places.
_UNCLEAR_SHARE = 0.05


def _bits(values: Any) -> Any:
    return jax.random.key_data(values) if is_key(values) else values


class _Noisy(Unsharded):
    def __init__(self, fine: Any, coarse: Any, seed: Any):
        super().__init__()
        self.fine, self.coarse, self.seed = fine, coarse, seed

    def nudged(self, value: Any) -> Any:
        """The error is a function of the value, so ties stay ties. Zeros and small whole numbers stay as they are."""
        if not is_float(getattr(value, "dtype", int)):
            return value
        info, magnitude = jnp.finfo(value.dtype), jnp.abs(value).astype("float32")
        mixed = (lax.bitcast_convert_type(magnitude, "uint32") ^ self.seed) * np.uint32(0x9E3779B1)
        mixed = (mixed ^ (mixed >> 15)) * np.uint32(0x85EBCA77)
        error = (
            (mixed.astype("float32") / 2.0**31 - 1) * (self.fine if info.bits >= 32 else self.coarse) * float(info.eps)
        )
        error = jnp.where((magnitude == jnp.floor(magnitude)) & (magnitude < 2.0 ** (info.nmant - 2)), 0, error)
        wide = value if info.bits >= 32 else value.astype("float32")
        return (wide * (1 + error.astype(wide.dtype))).astype(value.dtype)

    def apply(self, equation: Equation, operands: list[Any]) -> list[Any]:
        name = name_of(equation)
        if name in _SUMMING:
            terms = -1 if name == "scatter-add" else 0
            operands[terms] = self.nudged(operands[terms])
            return list(map(self.nudged, super().apply(equation, operands)))
        results = super().apply(equation, operands)
        if name == "convert_element_type" and is_float(results[0].dtype) and results[0].dtype.itemsize < 4:
            return [self.nudged(results[0])]
        return results


@dataclass(frozen=True)
class Comparison:
    """`standing` is `right`, `unclear` (rounding alone moves it too far to tell), `doubtful` or `wrong`."""

    standing: str
    share: float = 0.0  # The difference, or for `unclear` what rounding allows, as a share of the values' norm.
    error: ShardingError | None = None


def _distance(got: np.ndarray, want: np.ndarray) -> np.ndarray:
    got, want = widen(got), widen(want)
    with np.errstate(invalid="ignore"):
        same = (got == want) | (np.isnan(got) & np.isnan(want))
        return np.where(same, 0, np.nan_to_num(np.abs(got - want), nan=np.inf, posinf=np.inf))


def _descending(values: np.ndarray) -> np.ndarray:
    return np.sort(values, axis=None)[::-1]


def _share(distances: np.ndarray, want: np.ndarray) -> float:
    norm = np.linalg.norm(np.nan_to_num(widen(want), posinf=0, neginf=0))
    return float(np.linalg.norm(distances) / norm) if norm else np.inf


class Reference:
    """`arguments` are on the host, or on one device."""

    def __init__(self, jaxpr: Any, arguments: Sequence[Any]):
        def noisy(fine: Any, coarse: Any, seed: Any, *values: Any) -> list[Any]:
            interpreter = _Noisy(fine, coarse, seed)
            return list(map(_bits, interpreter.run(jaxpr, list(map(interpreter.nudged, values)))))

        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            self._compiled = jax.jit(noisy).lower(np.float32(0), np.float32(0), np.uint32(0), *arguments).compile()
        self._arguments = arguments
        self.values = self._run(0, 0, 0)
        self._noise = functools.cache(self._measure_noise)

    def _run(self, fine: float, coarse: float, seed: int) -> list[np.ndarray]:
        settings = np.float32(fine), np.float32(coarse), np.uint32(seed * 2654435761 % 2**32)
        return [np.asarray(value) for value in self._compiled(*settings, *self._arguments)]

    def _measure_noise(self, level: int) -> list[np.ndarray]:
        """For each result, by rank: the largest k-th largest difference in any run so far."""
        runs, fine, coarse = _LEVELS[level]
        noise = self._noise(level - 1) if level else [np.zeros(want.size, "float32") for want in self.values]
        for seed in range(runs):
            moved = map(_distance, self._run(fine, coarse, 100 * level + seed + 1), self.values)
            noise = [np.maximum(old, _descending(new), dtype="float32") for old, new in zip(noise, moved)]
        return noise

    def compare(self, number: int, result: Any) -> Comparison:
        """Every replica of every shard counts."""
        result, want = _bits(result), self.values[number]
        worst = np.zeros(want.shape)
        for shard in result.addressable_shards:
            if shard.data.shape != want[shard.index].shape or shard.data.dtype != want.dtype:
                return Comparison("wrong", np.inf, _error(result, want, 0))
            worst[shard.index] = np.maximum(worst[shard.index], _distance(np.asarray(shard.data), want[shard.index]))
        floor = 0.0
        if is_float(want.dtype):
            floor = float(jnp.finfo(want.dtype).eps) * largest(want) * (16 if want.dtype.itemsize >= 4 else 1)
        if worst.max(initial=0) <= floor:
            defined = not want.size or np.isfinite(widen(want)).any()
            return Comparison("right") if defined else Comparison("unclear", np.inf)
        differences = _descending(worst)
        for level in range(len(_LEVELS)):
            noise = self._noise(level)[number]
            allowed = _MARGIN * noise[np.arange(want.size) // _OUTLIERS] + floor
            if (differences <= allowed).all() and level < 2:
                share = _share(_MARGIN * noise, want)
                return Comparison("unclear", share) if share > _UNCLEAR_SHARE else Comparison("right")
            if (differences <= allowed).all():
                break
        standing = "doubtful" if (differences <= allowed).all() else "wrong"
        return Comparison(standing, _share(worst, want), _error(result, want, min(float(differences[0]) / 2, 1e30)))


def _error(result: Any, want: np.ndarray, tolerance: float) -> ShardingError | None:
    try:
        check_values(result, want, tolerance, rounds=True)
    except ShardingError as error:
        return error
    return None
