"""Simulates a step on one device, and records every intermediate value with the values that it was computed from."""

import functools
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...jaxpr.manual import manual_axes
from ...jaxpr.noise import Site, held_still, is_held
from ...jaxpr.reading import Equation, Place, inner_jaxprs, is_backward, is_call, name_of, scan_parts, uses_refs
from ...jaxpr.sources import lines_of
from ...jaxpr.unsharding import Unsharded
from ...judging.judge import bits_of
from ..engine.traced import TracedCall

MOST_EQUATIONS = 2000  # In a loop, over all iterations. Only the first iteration of a longer one is recorded.


@dataclass(eq=False)
class Intermediate:
    """One recorded value: result number `position` of the op at `place`.

    Attributes:
        operands: The recorded values that it was computed from.
        held: The value. Inside a `shard_map`, it is the stacked blocks of all devices.
        axes: The number of manual axes. `held` has one leading dimension for each.
    """

    place: Place
    position: int
    operands: list["Intermediate"]
    held: Any
    axes: int = 0

    @functools.cached_property
    def lines(self) -> list[str]:
        return lines_of(self.place)

    @property
    def primitive(self) -> str:
        return name_of(self.place[-1])


def _unrolled_size(equation: Equation) -> int:
    inside = sum(_unrolled_size(inner) for jaxpr in inner_jaxprs(equation) for inner in jaxpr.eqns)
    return 1 + inside * (equation.params["length"] if name_of(equation) == "scan" else 1)


class _Recording(Unsharded):
    """Replays a jaxpr on one device, and collects each intermediate value in `values`."""

    def __init__(self, held_draws: Collection[Site]):
        super().__init__()
        self._held_draws = held_draws
        self.values: list[Intermediate] = []
        self._makers: dict[int, tuple[Any, Intermediate]] = {}  # By the id of a tracer, which is kept alive here.
        self._in_one_op = False
        self._body_results: list[Intermediate | None] = []

    def maker_of(self, tracer: Any) -> Intermediate | None:
        return self._makers.get(id(tracer), (None, None))[1]

    def _record(self, place: Place, position: int, tracer: Any, operands: Sequence[Intermediate | None]) -> None:
        if id(tracer) not in self._makers:
            self.values.append(Intermediate(place, position, list(filter(None, operands)), bits_of(tracer)))
            self._makers[id(tracer)] = tracer, self.values[-1]

    def apply(self, equation: Equation, operands: list[Any]) -> list[Any]:
        is_held_draw = is_held(self.place, self._held_draws)
        results = super().apply(equation, operands)
        return [held_still(results[0], 0.5)] if is_held_draw else results

    def evaluate(self, equation: Equation, operands: list[Any]) -> list[Any]:
        """Replay one equation, and record its results.

        Calls, short scans and an outermost `shard_map` are recorded op by op, as is the first iteration of a long scan.
        Any other equation counts as one op.
        """
        name, place = name_of(equation), self.place
        if self._in_one_op or is_call(equation):
            return super().evaluate(equation, operands)
        first_trip: list[Intermediate | None] = []
        if name == "scan" and equation.params["length"]:
            if _unrolled_size(equation) <= MOST_EQUATIONS:
                return self._trip_by_trip(equation, operands)
            constants, carry, scanned = scan_parts(equation, operands)
            rows = self._rows(scanned, -1 if equation.params["reverse"] else 0)
            first_trip = list(map(self.maker_of, self.run(equation.params["jaxpr"], [*constants, *carry, *rows])))
        if name == "shard_map" and not self._manual:
            results = super().evaluate(equation, operands)
            for position, result in enumerate(results):
                self._record(place, position, result, [self._body_results[position]])
            return results
        self._in_one_op = True
        results = super().evaluate(equation, operands)
        self._in_one_op = False
        for position, result in enumerate(results):
            if not uses_refs(equation) and not any(result is operand for operand in operands):
                self._record(
                    place, position, result, [*map(self.maker_of, operands), *first_trip[position : position + 1]]
                )
        return results

    def _trip_by_trip(self, equation: Equation, operands: list[Any]) -> list[Any]:
        """Unroll a scan, so that the values of every iteration are recorded."""
        place, params = self.place, equation.params
        constants, carry, scanned = scan_parts(equation, operands)
        trips = {}
        for trip in sorted(range(params["length"]), reverse=params["reverse"]):
            results = self.run(params["jaxpr"], [*constants, *carry, *self._rows(scanned, trip)])
            carry, trips[trip] = results[: len(carry)], results[len(carry) :]
        stacks = []
        for position, rows in enumerate(map(list, zip(*(trips[trip] for trip in sorted(trips))))):
            stacks.append(jnp.stack(rows))
            self._record(place, position, stacks[-1], list(map(self.maker_of, rows)))
        return [*carry, *stacks]

    def _rows(self, scanned: Sequence[Any], trip: int) -> list[Any]:
        return [self._part_of(array, jnp.asarray(array)[trip]) for array in scanned]

    def _part_of(self, whole: Any, part: Any) -> Any:
        """Return `part`, after noting that it comes from the same recorded value as `whole`."""
        if maker := self.maker_of(whole):
            self._makers[id(part)] = part, maker
        return part

    def block(self, value: Any, cuts: Any) -> Any:
        return self._part_of(value, super().block(value, cuts))

    def body(self, equation: Equation, blocks: list[Any]) -> list[Any]:
        """Run the body, and return its intermediates as extra results, so that they are stacked for all devices."""
        if self._in_one_op:
            return super().body(equation, blocks)
        start = len(self.values)
        results = super().body(equation, blocks)
        self._body_results = list(map(self.maker_of, results))
        return [*results, *(value.held for value in self.values[start:])]

    def on_every_device(self, equation: Equation, operands: list[Any]) -> list[Any]:
        start = len(self.values)
        stacked = super().on_every_device(equation, operands)
        for value, held in zip(self.values[start:], stacked[len(equation.outvars) :]):
            value.held, value.axes = held, len(manual_axes(equation))
        return stacked[: len(equation.outvars)]


@dataclass
class Simulation:
    """A step's intermediates in program order, and the one behind each result, or None if no op computes it."""

    values: list[Intermediate] = field(default_factory=list)
    results: list[Intermediate | None] = field(default_factory=list)

    def by_site(self) -> dict[tuple, list[Intermediate]]:
        """Group the values by source lines, primitive, forward or backward pass, and result position.

        Two meshes give different equations, but those within one group come in the same order.
        """
        sites = defaultdict(list)
        for value in self.values:
            sites[tuple(value.lines), value.primitive, is_backward(value.place), value.position].append(value)
        return sites


def simulated(call: TracedCall, held_draws: Collection[Site]) -> Simulation:
    """Simulate a call on one device with the draws at `held_draws` held constant, and return all its intermediates."""
    run = Simulation()

    def record(*arguments: Any) -> list[Any]:
        recording = _Recording(held_draws)
        run.results = list(map(recording.maker_of, recording.run(call.jaxpr, arguments)))
        run.values = recording.values
        return [value.held for value in run.values]

    with call.options():
        held = jax.jit(record)(*call.values)
    for value, array in zip(run.values, held):
        value.held = np.asarray(array)
    return run
