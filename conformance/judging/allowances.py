"""How far a right result may be from its reference. Each allowance has a name, a formula and a reason.

An allowance takes the reference, `want`, and gives a bound on `|got - want|`: one number, or one for each element.
Below, `|x|` is an element's own size, `eps` is one ULP of 1 in its dtype, and `largest` the largest finite `|x|`.
Integers and booleans have no allowance, and neither have replicas: those that differ go on drifting apart.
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
    """0. For a program on small whole numbers, whose ops do not round."""
    return 0.0


def _ulps(dtype: Any) -> float:
    """128 ULPs cover a sum in another order. In a 16-bit float, 2 are as much as can be spared."""
    return (2 if is_narrow(dtype) else 128) * float(jnp.finfo(dtype).eps)


def ordinary_rounding(want: np.ndarray) -> Any:
    """`128 eps * max(|x|, ordinary)`, with 2 for 128 in 16-bit floats. For `assert_sharded` and hand-written cases.

    A sum that cancels is off by a share of its terms, and not of itself. Those terms are taken to be as large as
    `ordinary`: the largest value that is at most 100 times the tenth percentile of the distinct values. Where many
    sums have cancelled that is too small, so it is at least `min(1, unmasked)`, the largest value below 9e3. Thus a
    mask of -1e9 excuses nothing beside it. A mask that was added to logits gives many values close together, which
    count as one. Whole numbers must be right to within 0.5.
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
    """`share * largest`. For a user's own `tolerance=`."""
    return share * largest(want) if is_float(want.dtype) else 0.0


def inexact_op_rounding(want: np.ndarray) -> float:
    """`2**-16 * max(1024, largest)`. For a program that ends in an op such as an FFT.

    Its data are whole numbers up to 97, so a result that cancels to nothing still had terms of about 1024.
    """
    return 2.0**-16 * abs(want[np.isfinite(want)].astype(complex)).max(initial=1024)


def derivative_rounding(want: np.ndarray) -> float:
    """As `inexact_op_rounding`, for a program's derivative. Most are whole numbers, which must be right to 0.5."""
    size = abs(want[np.isfinite(want)]).max(initial=1024)
    return min(2.0**-16 * size, 0.5 if (want == want.round()).all() and np.spacing(size) < 1 else np.inf)


def library_rounding(want: np.ndarray) -> Any:
    """`max(1e-3, 4 eps) * |x| + 2e-5 * max(1, largest)`. For jax's own functions and the libraries' layers.

    They iterate, factorise and approximate, and a batched form may take another algorithm than a single one.
    """
    size = np.nan_to_num(abs(want.astype(complex)), posinf=0)
    eps = float(jnp.finfo(want.dtype).eps) if jnp.issubdtype(want.dtype, jnp.inexact) else 0
    return max(1e-3, 4 * eps) * size + 2e-5 * size.max(initial=1) if eps else 0.0


def bfloat16_rounding(want: np.ndarray) -> float:
    """`2**-4 * max(1, largest)`. For a stack that rounds to bfloat16 on its way, in up to four passes.

    Each device rounds its own part of a gradient, and the compiler may drop a rounding in one program only.
    """
    return 2.0**-4 * float(abs(want).max(initial=1))


def one_op_rounding(want: np.ndarray) -> Any:
    """`128 eps * (|x| + typical)`, with 2 for 128 in 16-bit floats. For one op of a diagnosis, and for its script."""
    return _ulps(want.dtype) * (magnitudes(want) + typical(want)) if is_float(want.dtype) else 0.0


def last_bits(want: np.ndarray) -> Any:
    """`64 eps * (|x| + typical) + tiny`, with 1 for 64 in 16-bit floats. For a user's step, on top of its noise.

    Noisy runs leave some elements as they are, and an elementwise op may still round them otherwise when it is fused.
    """
    if not is_float(want.dtype):
        return 0.0
    info, ulps = jnp.finfo(want.dtype), 1 if is_narrow(want.dtype) else 64
    return ulps * float(info.eps) * (magnitudes(want) + typical(want)) + float(info.tiny)


def unwidened_op(want: np.ndarray) -> Any:
    """`1e-6 * (|x| + typical)`. For a run in higher precision, in which a callback or the like has kept its dtype."""
    return 1e-6 * (magnitudes(want) + typical(want))


def is_loop_vote(instruction: str, compiled_text: str) -> bool:
    """The one collective that a mapped function is allowed: a mapped loop goes on until every device is done."""
    return " while(" in compiled_text and bool(re.search(r"= \(?\w+\[\].* all-reduce", instruction))
