"""Computes what a call should return, and how far rounding alone can move each element of that.

The reference is the call's own jaxpr on one device (jaxpr/unsharding.py). Sharding reorders sums, so a correct result
differs from the reference, by an amount that depends on the whole computation. That amount is measured, not guessed:
the same jaxpr is run again with random errors in its arguments and in every sum (rounding.py), and each element's
tolerance is a few times the most that it has moved. A tolerance only grows from run to run, so the runs stop once a
result fits.
"""

import enum
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from ...judging.allowances import NOISE_MARGIN, last_bits, share_of_largest
from ...judging.measures import distance, is_float, is_narrow, widen
from .rounding import NO_NOISE, Noise, nudged
from .traced import TracedCall, widened_value

RUNS = 8


class Level(enum.Enum):
    """The size of the injected errors, in ULPs: first for floats of 32 bits or more, and then for narrower ones."""

    USUAL = (32.0, 1.0)
    EXTREME = (1024.0, 4.0)  # Enough to flip a comparison that the usual runs happened not to.


@dataclass(frozen=True)
class Untraced:
    """A reference that jax cannot trace, such as one in NumPy. Errors can be injected only into its arguments."""

    function: Callable[[Sequence[Any]], list[np.ndarray]]

    def on_one_device(self, values: Sequence[Any], noise: Noise) -> list[np.ndarray]:
        return self.function(values)


class OtherProgram(Protocol):
    """Another program that should give the same results for the same arguments."""

    def results(self, values: Sequence[Any]) -> list[np.ndarray]: ...

    def widened(self, least: str) -> "OtherProgram": ...


class Reference:
    """The expected results of a call, in `values`, and the tolerance for each of their elements.

    Args:
        calls: The programs whose rounding errors are measured. By default, the first also gives the expected results.
        arguments: The values to run them on.
        values: The expected results, if they are known already.
        tolerance: A fraction of each result's largest value, to use in place of the measured errors.
        source: Another program that gives the expected results.
    """

    def __init__(
        self,
        calls: Sequence[TracedCall | Untraced],
        arguments: Sequence[Any],
        values: Sequence[np.ndarray] | None = None,
        tolerance: float | None = None,
        source: OtherProgram | None = None,
    ):
        self.calls, self.arguments, self.tolerance, self._source = list(calls), arguments, tolerance, source
        values = source.results(arguments) if source else values
        self._quiet: dict[int, list[np.ndarray]] = {}
        self.values = list(values) if values is not None else self._without_noise(0)
        self._noise: dict[Level, list[Any]] = {level: [0.0] * len(self.values) for level in Level}
        self._runs = dict.fromkeys(Level, 0)
        self._wider: dict[str, Reference] = {}

    @classmethod
    def of(cls, call: TracedCall) -> "Reference":
        return cls([call], call.values)

    @functools.cached_property
    def floats(self) -> set[Any]:
        """The dtypes of all floats that go in, come out or are computed."""
        inside = [call.floats for call in self.calls if isinstance(call, TracedCall)]
        return set().union(*inside, (value.dtype for value in (*self.arguments, *self.values) if is_float(value.dtype)))

    @functools.cached_property
    def has_whole_arguments(self) -> bool:
        """Whether all arguments are integer-valued, so that integer-valued results must match exactly.

        It is False if the user gave a tolerance, or if the call has floats of fewer than 32 bits.
        """
        if self.tolerance is not None or any(map(is_narrow, self.floats)):
            return False
        floats = [widen(value) for value in self.arguments if is_float(value.dtype)]
        return all(np.array_equal(values, values.round()) for values in floats)

    def widened(self, least: str) -> "Reference":
        """Return the same reference, computed with floats that are at least as wide as `least`."""
        if isinstance(self.calls[0], Untraced):
            raise TypeError("the reference cannot be traced")
        if least not in self._wider:
            calls = [call.widened(least) for call in self.calls if isinstance(call, TracedCall)]
            arguments = [widened_value(value, least) for value in self.arguments]
            self._wider[least] = Reference(calls, arguments, source=self._source and self._source.widened(least))
        return self._wider[least]

    def _without_noise(self, number: int) -> list[np.ndarray]:
        if number not in self._quiet:
            self._quiet[number] = self.calls[number].on_one_device(self.arguments, NO_NOISE)
        return self._quiet[number]

    def _nudged_arguments(self, noise: Noise) -> list[Any]:
        """Return the arguments with errors injected into their floats.

        Floats of fewer than 32 bits are taken to be exact, unless there is no trace to show where they are rounded.
        """
        is_traced = any(isinstance(call, TracedCall) for call in self.calls)
        errs = lambda value: is_float(value.dtype) and not (is_traced and is_narrow(value.dtype))
        with np.errstate(all="ignore"):
            return [nudged(np.asarray(value), noise) if errs(value) else value for value in self.arguments]

    def _run_again(self, level: Level) -> None:
        """Make one more noisy run, and record the most that each element has moved so far."""
        self._runs[level] += 1
        noise = Noise.of(*level.value, run=sum(self._runs.values()))
        arguments, so_far = self._nudged_arguments(noise), self._noise[level]
        for number, call in enumerate(self.calls):
            quiet, noisy = self._without_noise(number), call.on_one_device(arguments, noise)
            for at, value in enumerate(self.values):
                if noisy[at].shape == value.shape:  # A user's reference may follow the layout, and the op not.
                    moved = distance(noisy[at], quiet[at])
                    so_far[at] = np.maximum(so_far[at], moved, dtype="float32" if value.itemsize <= 4 else "float64")

    def allowances(self, number: int, level: Level) -> Iterator[Any]:
        """Yield growing tolerances for the elements of one result. Each one after the first costs a noisy run."""
        want = self.values[number]
        if self.tolerance is not None:
            yield share_of_largest(want, self.tolerance)
            return
        floor = last_bits(want)
        while True:
            yield floor + NOISE_MARGIN * np.maximum(self._noise[level][number], self._noise[Level.USUAL][number])
            if self._runs[level] == RUNS:
                return
            self._run_again(level)

    def allowance(self, number: int, level: Level) -> Any:
        """Return the final tolerance for the elements of one result, after all noisy runs."""
        *_, largest_one = self.allowances(number, level)
        return largest_one
