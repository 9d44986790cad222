"""Measures the size of values and of their differences. allowances.py builds its tolerances from these."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def is_float(dtype: Any) -> bool:
    return bool(jax.dtypes.issubdtype(dtype, jnp.inexact))


def is_narrow(dtype: Any) -> bool:
    """Return whether this is a float of fewer than 32 bits."""
    return is_float(dtype) and jnp.finfo(dtype).bits < 32


def widen(values: Any) -> np.ndarray:
    """Convert to a NumPy array of float64, or of complex128."""
    return np.asarray(values).astype(np.complex128 if np.iscomplexobj(values) else np.float64)


def magnitudes(values: Any) -> np.ndarray:
    """Return each element's absolute value, with 0 for a NaN or an infinity."""
    return np.nan_to_num(abs(np.asarray(values).astype(complex if np.iscomplexobj(values) else float)), posinf=0)


def largest(values: Any) -> float:
    """Return the largest finite magnitude."""
    return float(magnitudes(values).max(initial=0))


def typical(values: Any) -> float:
    """Estimate the usual magnitude of the values from the small ones, so that masks and outliers do not count."""
    distinct = np.unique(magnitudes(np.ravel(values)[:: 1 + np.size(values) // 4096]))
    distinct = distinct[distinct > 0]
    return float(min(8 * distinct[distinct.size // 10], distinct[-1])) if distinct.size else 0.0


def norm(values: Any) -> float:
    """Return the Euclidean norm of the finite values, leaving out masks, which are constants far above the rest."""
    sizes = magnitudes(values)
    others = sizes[sizes < 0.99 * sizes.max(initial=0)]
    has_masks = sizes.size > others.size + 1 and 0 < 1e3 * others.max(initial=0) < sizes.max()
    return float(np.linalg.norm(others if has_masks else sizes))


def distance(got: Any, want: Any) -> np.ndarray:
    """Return `|got - want|` for each element. It is zero between two NaNs, and infinite between a NaN and a number."""
    if not is_float(np.asarray(want).dtype) and not is_float(np.asarray(got).dtype):
        return np.where(got == want, 0.0, np.maximum(1.0, np.abs(widen(got) - widen(want))))
    got, want = widen(got), widen(want)
    with np.errstate(invalid="ignore", over="ignore"):
        same = (got == want) | (np.isnan(got) & np.isnan(want))
        return np.where(same, 0, np.nan_to_num(np.abs(got - want), nan=np.inf, posinf=np.inf))


def roughly_equal(got: Any, want: Any, dtype: Any) -> bool:
    """Compare two arrays with a loose tolerance. This is for recognising how a value is wrong, not whether it is."""
    if np.shape(got) != np.shape(want):
        return False
    share = (0.06 if is_narrow(dtype) else 1e-3) if is_float(dtype) else 1e-9
    return bool((distance(got, want) <= share * (np.nan_to_num(np.abs(widen(want))) + typical(want))).all())


def is_whole(values: np.ndarray, dtype: Any) -> bool:
    """Return whether all values are integers, and so small that rounding in `dtype` would have left a fraction."""
    wide = values.astype(complex)
    return largest(values) < 2.0 ** jnp.finfo(dtype).nmant and np.array_equal(wide, wide.round(), equal_nan=True)
