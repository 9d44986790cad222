"""How far two floats may differ and still be the same result."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def is_float(dtype: Any) -> bool:
    return bool(jax.dtypes.issubdtype(dtype, jnp.inexact))


def is_narrow(dtype: Any) -> bool:
    """A float of fewer than 32 bits."""
    return is_float(dtype) and jnp.finfo(dtype).bits < 32


def widen(values: Any) -> np.ndarray:
    return np.asarray(values).astype(np.complex128 if np.iscomplexobj(values) else np.float64)


def largest(values: Any) -> float:
    """The largest finite magnitude."""
    magnitudes = np.abs(widen(values))
    return float(magnitudes[np.isfinite(magnitudes)].max(initial=0))


def typical(values: Any) -> float:
    """About the usual magnitude. It goes by the small values, so that masks and outliers do not count."""
    sample = np.ravel(values)[:: 1 + np.size(values) // 4096]
    magnitudes = np.unique(np.abs(widen(sample)))
    magnitudes = magnitudes[np.isfinite(magnitudes) & (magnitudes > 0)]
    if not magnitudes.size:
        return 0.0
    return float(min(8 * magnitudes[magnitudes.size // 10], magnitudes[-1]))


def norm(values: Any) -> float:
    """Of the finite values that are no masks: a constant far above the others must not dwarf them."""
    magnitudes = np.nan_to_num(np.abs(widen(values)), posinf=0)
    others = magnitudes[magnitudes < 0.99 * magnitudes.max(initial=0)]
    has_masks = magnitudes.size > others.size + 1 and 0 < 1e3 * others.max(initial=0) < magnitudes.max()
    return float(np.linalg.norm(others if has_masks else magnitudes))


def distance(got: Any, want: Any) -> np.ndarray:
    """For each element. It is zero between NaNs, and infinite between a NaN and a number."""
    if not is_float(np.asarray(want).dtype) and not is_float(np.asarray(got).dtype):
        return np.where(got == want, 0.0, np.maximum(1.0, np.abs(widen(got) - widen(want))))
    got, want = widen(got), widen(want)
    with np.errstate(invalid="ignore", over="ignore"):
        same = (got == want) | (np.isnan(got) & np.isnan(want))
        return np.where(same, 0, np.nan_to_num(np.abs(got - want), nan=np.inf, posinf=np.inf))


def roughly_equal(got: Any, want: Any, dtype: Any) -> bool:
    """For telling how a wrong value is wrong, and never for a verdict."""
    if np.shape(got) != np.shape(want):
        return False
    share = (0.06 if is_narrow(dtype) else 1e-3) if is_float(dtype) else 1e-9
    return bool((distance(got, want) <= share * (np.nan_to_num(np.abs(widen(want))) + typical(want))).all())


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
    return np.asarray(distance(got, want) > tolerance)
