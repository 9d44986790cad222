"""The tolerances: how far a correct result may be from its reference. Each has a name, a formula and a reason.

An `Allowance` is a function that takes the reference, `want`, and returns a bound on `|got - want|`. The bound is one
number, or one for each element. In the formulas below, `|x|` is an element's own magnitude, `eps` is one ULP of 1 in
its dtype, and `largest` is the largest finite `|x|`.

Integers and booleans have no tolerance. Neither have replicas, because replicas that differ go on drifting apart.
"""

import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .measures import is_float, is_narrow, is_whole, largest, magnitudes, typical

Allowance = Callable[[np.ndarray], Any]

# For a user's step, see checks/engine/comparison.py.
NOISE_MARGIN = 3.0  # An element may differ this many times as much as it does in the reference's noisy runs.
UNSEEN_SHARE = 0.01  # A result that differs by more, in norm, is checked again in higher precision.


def exactly(want: np.ndarray) -> float:
    """Allow no error. This is for programs on small integers, whose ops do not round."""
    return 0.0


def _ulps(dtype: Any) -> float:
    """Return the relative error to allow: 128 ULPs, which cover a reordered sum, or just 2 in a 16-bit float."""
    return (2 if is_narrow(dtype) else 128) * float(jnp.finfo(dtype).eps)


def ordinary_rounding(want: np.ndarray) -> Any:
    """Return the tolerance for `assert_sharded` and hand-written cases: `128 eps * max(|x|, ordinary)`.

    In 16-bit floats the factor is 2 instead of 128. Integer-valued results must also be correct to within 0.5.

    The error of a sum that cancels is proportional to its terms, and not to the sum itself. Those terms are assumed to
    be as large as `ordinary`: the largest value that is at most 100 times the tenth percentile of the distinct values.
    Where many sums have cancelled, that is too small, so `ordinary` is at least `min(1, unmasked)`, where `unmasked` is
    the largest value below 9e3. Thus a mask of -1e9 hides no error beside it. A mask that was added to logits gives
    many values close together, which count as one.
    """
    dtype = jax.dtypes.canonicalize_dtype(want.dtype)
    if not is_float(dtype) or not want.size:
        return 0.0
    sizes, top = magnitudes(want), largest(want)
    distinct = np.unique(np.where(sizes > max(9e3, 0.99 * top), top, sizes))
    unmasked = distinct[distinct < 9e3].max(initial=0) or distinct[-1]
    ordinary = max(distinct[distinct <= 100 * distinct[distinct.size // 10]][-1], min(1, unmasked))
    allowed = _ulps(dtype) * np.maximum(sizes, ordinary)
    return np.minimum(allowed, 0.5) if is_whole(want, dtype) else allowed


def share_of_largest(want: np.ndarray, share: float) -> float:
    """Return the tolerance for a user's own `tolerance=`: `share * largest`."""
    return share * largest(want) if is_float(want.dtype) else 0.0


def inexact_op_rounding(want: np.ndarray) -> float:
    """Return the tolerance for a program that ends in an op such as an FFT: `2**-16 * max(1024, largest)`.

    The program's data are integers up to 97, so a result that cancels to zero still had terms of about 1024.
    """
    return 2.0**-16 * abs(want[np.isfinite(want)].astype(complex)).max(initial=1024)


def derivative_rounding(want: np.ndarray) -> float:
    """Return the tolerance for a program's derivative: that of `inexact_op_rounding`.

    Most derivatives are integer-valued, and those must also be correct to within 0.5.
    """
    size = abs(want[np.isfinite(want)]).max(initial=1024)
    return min(2.0**-16 * size, 0.5 if (want == want.round()).all() and np.spacing(size) < 1 else np.inf)


def library_rounding(want: np.ndarray) -> Any:
    """Return the tolerance for jax's functions and library layers: `max(1e-3, 4 eps) * |x| + 2e-5 * max(1, largest)`.

    Such functions iterate, factorise and approximate, and a batched form may use another algorithm than a single one.
    """
    size = np.nan_to_num(abs(want.astype(complex)), posinf=0)
    eps = float(jnp.finfo(want.dtype).eps) if jnp.issubdtype(want.dtype, jnp.inexact) else 0
    return max(1e-3, 4 * eps) * size + 2e-5 * size.max(initial=1) if eps else 0.0


def bfloat16_rounding(want: np.ndarray) -> float:
    """Return the tolerance for a stack that rounds to bfloat16 in up to four passes: `2**-4 * max(1, largest)`.

    Each device rounds its own part of a gradient, and the compiler may drop a rounding in one program only.
    """
    return 2.0**-4 * float(abs(want).max(initial=1))


def one_op_rounding(want: np.ndarray) -> Any:
    """Return the tolerance for one op of a diagnosis, and for its script: `128 eps * (|x| + typical)`.

    In 16-bit floats the factor is 2 instead of 128.
    """
    return _ulps(want.dtype) * (magnitudes(want) + typical(want)) if is_float(want.dtype) else 0.0


def last_bits(want: np.ndarray) -> Any:
    """Return the tolerance that a user's step gets on top of its measured noise: `64 eps * (|x| + typical) + tiny`.

    In 16-bit floats the factor is 1 instead of 64. The noisy runs leave some elements unchanged, but an elementwise op
    may still round those differently when it is fused.
    """
    if not is_float(want.dtype):
        return 0.0
    info, ulps = jnp.finfo(want.dtype), 1 if is_narrow(want.dtype) else 64
    return ulps * float(info.eps) * (magnitudes(want) + typical(want)) + float(info.tiny)


def unwidened_op(want: np.ndarray) -> Any:
    """Return the tolerance for a higher-precision run in which an op kept its dtype: `1e-6 * (|x| + typical)`.

    A callback is one such op.
    """
    return 1e-6 * (magnitudes(want) + typical(want))


def is_loop_vote(instruction: str, compiled_text: str) -> bool:
    """Return whether an HLO instruction looks like the all-reduce that keeps a loop going until every device is done.

    That is the only collective that a mapped function is allowed.
    """
    return " while(" in compiled_text and bool(re.search(r"= \(?\w+\[\].* all-reduce", instruction))
