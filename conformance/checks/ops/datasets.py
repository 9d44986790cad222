"""Generates data for the arguments that were given as shapes."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from ...judging.measures import is_float
from .op import Argument

KINDS = ("ordinary", "positive", "tied", "large", "large negative")
INTEGER_KINDS = ("edge index", "all equal")
# At a tie a function has many valid gradients, and in saturation a gradient is all rounding.
SMOOTH_KINDS = ("ordinary", "positive")
UNBOUNDED = 2**20


def kinds_for(arguments: Sequence[Argument]) -> tuple[str, ...]:
    """Return the kinds of data to try. If the user gave every argument's values, there is only one."""
    made_up = [argument for argument in arguments if argument.values is None]
    if not made_up:
        return KINDS[:1]
    return KINDS + INTEGER_KINDS if any(jnp.issubdtype(a.dtype, jnp.integer) for a in made_up) else KINDS


def _shard_edges(size: int) -> list[int]:
    """Return the first and last index of each shard, for every even split of `size` into at most 12 shards."""
    starts = {start for ways in range(1, 13) if size % ways == 0 for start in range(0, size, size // ways)}
    return sorted({*starts, *((start - 1) % size for start in starts)})


def random_floats(rng: np.random.Generator, shape: Sequence[int], dtype: Any, kind: str = "ordinary") -> np.ndarray:
    def real() -> np.ndarray:
        normal = np.asarray(rng.standard_normal(shape))
        return {
            "ordinary": normal,
            "positive": rng.uniform(0.1, 0.9, shape),
            "tied": rng.integers(1, 4, shape),
            "large": 100 * normal,
            "large negative": -100 * (1.5 + np.abs(normal)),
        }[kind]

    return np.asarray(real() + 1j * real() if jnp.issubdtype(dtype, jnp.complexfloating) else real()).astype(dtype)


def _values(argument: Argument, kind: str, bound: int, rng: np.random.Generator) -> np.ndarray:
    """Return an argument's own values, or generate data of this kind. Integers stay below `bound`."""
    shape, dtype = argument.shape, argument.dtype
    if argument.values is not None:
        return argument.values
    if is_float(dtype):
        return random_floats(rng, shape, dtype, kind if kind in KINDS else "ordinary")
    if dtype == np.bool_:
        return np.asarray(rng.random(shape) < {"tied": 0.15, "positive": 0.85}.get(kind, 0.5))
    high = min(bound, 3) if kind == "tied" else bound
    if bound == UNBOUNDED:  # Numbers rather than indices: as large as they can be without a sum overflowing.
        largest = max(100, min(np.iinfo(dtype).max, 2**31 - 1) // max(1, int(np.prod(shape))))
        high = {"tied": 3, "large": largest, "large negative": largest}.get(kind, 100)
    if kind == "edge index":
        return np.asarray(rng.choice(_shard_edges(high), shape)).astype(dtype)
    if kind == "all equal":
        return np.full(shape, high - 1).astype(dtype)
    return np.asarray(rng.integers(0, high, shape)).astype(dtype)


def make_dataset(arguments: Sequence[Argument], kind: str, bounds: Sequence[int], seed: int) -> list[np.ndarray]:
    rng = np.random.default_rng([abs(seed), (KINDS + INTEGER_KINDS).index(kind)])
    return [_values(argument, kind, bound, rng) for argument, bound in zip(arguments, bounds)]


def integer_bounds(
    arguments: Sequence[Argument], evaluate: Callable[[list[np.ndarray]], list[np.ndarray]]
) -> list[int]:
    """Return an exclusive upper bound for each integer argument, below which the reference accepts its values.

    An index out of range is clamped, dropped or filled with NaN, and a correct op may behave differently there. So the
    bound grows for as long as the reference gives different results for the largest value and the one before it.
    """
    bounds = [2] * len(arguments)
    sizes = {size for argument in arguments for size in argument.shape}
    for number, argument in enumerate(arguments):
        if argument.values is not None or not jnp.issubdtype(argument.dtype, jnp.integer):
            continue
        data = make_dataset(arguments, "positive", [2] * len(arguments), 0)
        chosen = np.asarray(np.random.default_rng(0).random(argument.shape) < 0.5) | (data[number].size < 4)
        for bound in sorted({*range(3, 17), *sizes, *(size + 1 for size in sizes), 100, 1000, UNBOUNDED} - {0, 1, 2}):
            top = min(bound - 1, np.iinfo(argument.dtype).max)
            probes = [np.where(chosen, value, top - 1).astype(argument.dtype) for value in (top - 1, top)]
            try:
                lower, upper = (evaluate([*data[:number], probe, *data[number + 1 :]]) for probe in probes)
            except (IndexError, ValueError):
                break
            if all(map(np.array_equal, lower, upper)) or any(np.isnan(result).any() for result in upper):
                break
            bounds[number] = UNBOUNDED if bound == UNBOUNDED else top + 1
    return bounds
