"""Chooses other data for a step whose own data could hide a fault.

A factor of zero, such as a layer or a learning rate that starts at zero, hides whatever it is multiplied with. So
floats that are all zero get small values. If a result of the backward pass still does not change, the rate may come
from a schedule, and the step counters are advanced as well.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...compat.spellings import is_unreduced
from ...jaxpr.dataflow import from_gradients
from ...jaxpr.reading import is_key
from ...judging.measures import is_float
from ...support.text import first_few
from ..engine.rounding import NO_NOISE
from ..engine.traced import TracedCall

_STEPS_FORWARD = (10, 1, 100, 1000, 10_000)  # The first is past a short warm-up, and before the end of a short decay.


@dataclass(frozen=True)
class OtherData:
    """The changes to make to a step's real arguments.

    Attributes:
        zeros: The positions of the all-zero arguments that get small values.
        counters: The positions of the step counters, to which `steps` is added.
    """

    zeros: tuple[int, ...]
    counters: tuple[int, ...] = ()
    steps: int = 0

    def describe(self, paths: Sequence[str]) -> str:
        def named(positions: Sequence[int]) -> str:
            return first_few([paths[position] for position in positions], 2)

        parts = [f"small values for the zeros in {named(self.zeros)}"] if self.zeros else []
        if self.counters:
            parts.append(f"{self.steps} added to {named(self.counters)}")
        return "; ".join(parts)

    def arguments_for(self, call: TracedCall) -> list[Any]:
        arguments = list(call.arguments)
        for position in (*self.zeros, *self.counters):
            values, sharding = call.values[position], getattr(arguments[position], "sharding", None)
            if position in self.zeros:
                values = _small_values(position, values, sharding)
            else:
                values = np.asarray(values + self.steps, values.dtype)
            arguments[position] = call.placed_like(position, values)
        return arguments


def _small_values(seed: int, zeros: np.ndarray, sharding: Any) -> np.ndarray:
    """Return small random values to replace an array of zeros.

    They are positive, as a variance must be. Every shard is the same, as the state of a pmap must be.
    """
    shape = sharding.shard_shape(zeros.shape) if sharding else zeros.shape
    block = np.random.default_rng(seed).uniform(0.02, 0.1, shape)
    return np.asarray(np.tile(block, [whole // part for whole, part in zip(zeros.shape, shape)]), zeros.dtype)


def _can_be_replaced(argument: Any) -> bool:
    return bool(argument.size) and not is_key(argument) and not is_unreduced(argument)


def _is_counter(values: np.ndarray) -> bool:
    """Return whether this could be a step counter: one integer, or under pmap the same integer for each device."""
    is_wide_integer = values.dtype.kind in "iu" and values.itemsize >= 4
    return is_wide_integer and values.ndim <= 1 and bool((values == values.flat[0]).all())


def gradient_results(call: TracedCall) -> list[int]:
    """Return the positions of the float results that are computed from a backward pass."""
    from_gradient = from_gradients(call.jaxpr)
    avals = call.jaxpr.out_avals
    return [at for at, is_fed in enumerate(from_gradient.results) if is_fed and is_float(avals[at].dtype)]


def idle(positions: Sequence[int], results: Sequence[np.ndarray], arguments: Sequence[Any]) -> list[int]:
    """Return those of the `positions` at which the result is all zeros, or equal to one of the arguments."""
    floats = [value for value in arguments if is_float(value.dtype)]

    def is_idle(result: np.ndarray) -> bool:
        alike = (value for value in floats if (value.shape, value.dtype) == (result.shape, result.dtype))
        return not result.any() or any(value.flat[0] == result.flat[0] and (value == result).all() for value in alike)

    return [position for position in positions if results[position].size and is_idle(results[position])]


def choose_other_data(call: TracedCall, results: Sequence[np.ndarray]) -> OtherData | None:
    """Choose other data for a call, or return None if its own data, which gave `results`, hide nothing."""
    values = {at: call.values[at] for at, argument in enumerate(call.arguments) if _can_be_replaced(argument)}
    zeros = tuple(at for at, value in values.items() if is_float(value.dtype) and not value.any())
    counters = tuple(at for at, value in values.items() if _is_counter(value))
    gradients = gradient_results(call)
    best = OtherData(zeros) if zeros else None
    if not counters or not idle(gradients, results, call.values):
        return best

    def count_idle(data: OtherData) -> int:
        arguments = call.with_arguments(data.arguments_for(call)).values
        return len(idle(gradients, call.on_one_device(arguments, NO_NOISE), arguments))

    fewest = count_idle(OtherData(zeros))
    for steps in _STEPS_FORWARD:
        if fewest and (count := count_idle(OtherData(zeros, counters, steps))) < fewest:
            best, fewest = OtherData(zeros, counters, steps), count
    return best
