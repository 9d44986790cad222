"""How far two floats may differ and still be the same result."""

from typing import Any

import jax.numpy as jnp
import numpy as np


def is_float(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.inexact))


def widen(values: Any) -> np.ndarray:
    return np.asarray(values).astype(np.complex128 if np.iscomplexobj(values) else np.float64)


def largest(values: Any) -> float:
    """The largest finite magnitude."""
    magnitudes = np.abs(widen(values))
    return float(magnitudes[np.isfinite(magnitudes)].max(initial=0))


def rounding_share(dtype: Any) -> float:
    """What a right computation may be off by, as a share of its largest value."""
    if not is_float(dtype):
        return 0.0
    info = jnp.finfo(dtype)
    return (128 if info.bits >= 32 else 2) * float(info.eps)


def tolerance_for(want: np.ndarray, dtype: Any) -> float:
    """Relative to the largest value: an elementwise `rtol` fails correct code near zero."""
    return rounding_share(dtype) * largest(want)


def _is_whole(values: np.ndarray, dtype: Any) -> bool:
    wide = widen(values)
    return largest(wide) < 2.0 ** jnp.finfo(dtype).nmant and np.array_equal(wide, wide.round(), equal_nan=True)


def nothing_rounded(shards: list[np.ndarray], want: np.ndarray) -> bool:
    """Whether both sides are all whole numbers, small enough that rounding would have left a fraction."""
    dtype = shards[0].dtype
    return is_float(dtype) and all(_is_whole(values, dtype) for values in (want, *shards))


def differs(got: np.ndarray, want: np.ndarray, tolerance: Any) -> np.ndarray:
    unequal = np.asarray(got != want)
    if not unequal.any() or not is_float(got.dtype):
        return unequal
    return ~np.isclose(widen(got), widen(want), rtol=0, atol=tolerance, equal_nan=True)
