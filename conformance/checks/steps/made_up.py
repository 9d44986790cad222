"""Generates data for the arguments of a step that were given as shapes."""

import math
import re
from typing import Any

import jax
import numpy as np

from ...compat.spellings import key_like
from ...jaxpr.reading import is_key
from ...jaxpr.staging import as_compiled
from ...judging.measures import is_float
from ..engine.paths import Keys
from ..engine.trace import Trace

_NEVER_NEGATIVE = re.compile(r"\b(nu|v|v_row|v_col|var|variance|sum_of_squares)\b")


def _made_up(keys: Keys, leaf: Any, rng: np.random.Generator, bound: int) -> Any:
    """Return random values for a shape.

    Floats are scaled as weights are. Integers stay below `bound`, the smallest dimension, so they are valid indices.
    """
    if is_key(leaf):
        return key_like(leaf)
    if not is_float(leaf.dtype):
        return (rng.integers(0, bound, leaf.shape) if leaf.shape else np.array(1)).astype(leaf.dtype)
    values = np.asarray(rng.standard_normal(leaf.shape) / math.sqrt(leaf.shape[-2] if len(leaf.shape) > 1 else 1))
    return (np.abs(values) if _NEVER_NEGATIVE.search("".join(keys)) else values).astype(leaf.dtype)


def arguments_of(trace: Trace) -> list[Any]:
    """Return all arguments of a trace as arrays. Shapes are filled with random data, which are the same each time."""
    rng = np.random.default_rng(0)
    avals = trace.params["jaxpr"].in_avals
    bound = min((size for aval in avals for size in aval.shape if size > 1), default=2)
    arguments = []
    for keys, leaf, aval in zip(trace.in_keys, trace.arguments, avals, strict=True):
        leaf = as_compiled(leaf, aval)
        if isinstance(leaf, jax.ShapeDtypeStruct):
            values = _made_up(keys, leaf, rng, bound)
            leaf = values if leaf.sharding is None else jax.device_put(values, leaf.sharding)
        elif not isinstance(leaf, jax.Array):
            leaf = np.asarray(leaf).astype(aval.dtype, copy=False)
        arguments.append(leaf)
    return arguments
