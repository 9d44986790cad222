"""Runs one Hypothesis example in a worker, while Hypothesis itself stays in this process.

So an abort or a hang is that example's failure, and shrinks like any other. `data.draw` in the worker sends its
strategy here, and gets the value back.
"""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import hypothesis
from hypothesis import strategies as st
from hypothesis.errors import UnsatisfiedAssumption
from msgspec.structs import replace

from ..faults.outcomes import Outcome, outcome_in
from ..workers.pickling import Parcel, pack
from ..workers.server import ask
from ..workers.worker import Worker
from .literals import as_source

_Values = tuple[bytes, ...]  # The digests of the values drawn so far.


class _Abandoned(BaseException):
    """Hypothesis wants no more of this example."""


@dataclass(frozen=True)
class _Question:
    strategy: Parcel
    label: Any


class _RemoteData:
    __slots__ = ()  # An object with an empty __dict__ makes the pickler search every module for its name.

    def draw(self, strategy: st.SearchStrategy, label: Any = None) -> Any:
        parcel = ask(_Question(pack(strategy, what="a strategy given to data.draw"), label))
        if parcel is None:
            raise _Abandoned
        return parcel.unpickle()


class _Draws:
    """What one example has drawn: its arguments, then a value for each question."""

    def __init__(self, drawn: Mapping[str, Any]):
        self._data = next((value for value in drawn.values() if isinstance(value, st.DataObject)), None)
        self.example = [
            (name, as_source(value)) for name, value in drawn.items() if not isinstance(value, st.DataObject)
        ]
        sent = {name: _RemoteData() if isinstance(value, st.DataObject) else value for name, value in drawn.items()}
        self.parcels = [pack(sent, what="a drawn value")]

    def so_far(self) -> _Values:
        return tuple(hashlib.sha256(parcel.data).digest() for parcel in self.parcels)

    def answer(self, question: _Question) -> Parcel:
        assert self._data is not None
        value = self._data.draw(question.strategy.unpickle(), label=question.label)
        self.example.append((f"draw {question.label}" if question.label else "draw", as_source(value)))
        self.parcels.append(pack(value, what="a drawn value"))
        return self.parcels[-1]


def _in_worker(function: Callable[[dict[str, Any]], Outcome], drawn: Parcel) -> Outcome:
    outcomes = []

    # A test of one example, so that assume, note and event find the context that they need.
    @hypothesis.settings(
        max_examples=1,
        phases=[hypothesis.Phase.generate],
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(st.none())
    def once(_: None) -> None:
        outcomes.append(function(drawn.open()))

    once()
    return outcomes[0]


class Examples:
    """Runs `function(drawn)` in a worker, once for each example.

    Most of what Hypothesis tries while it shrinks draws the same values in another way, and an abort costs a new
    process. So what the worker asked and answered is remembered, by the values that it had been sent.
    """

    def __init__(self, worker: Worker, function: Callable[[dict[str, Any]], Outcome], timeout: float):
        self.worker, self.function, self.timeout = worker, function, timeout
        self._next_after: dict[_Values, _Question | Outcome] = {}

    def outcome(self, drawn: Mapping[str, Any]) -> Outcome:
        """Run one example, or recall its outcome. The outcome's `example` lists every drawn value, in order."""
        draws = _Draws(drawn)
        while isinstance(step := self._next_after.get(draws.so_far()), _Question):
            draws.answer(step)
        outcome = step or self._run(draws)
        self._next_after[draws.so_far()] = outcome
        hypothesis.assume(outcome.error_type != UnsatisfiedAssumption.__name__)
        return replace(outcome, example=draws.example)

    def _run(self, draws: _Draws) -> Outcome:
        arguments, *drawn_already = draws.parcels
        stopped: list[BaseException] = []

        def answer(question: _Question) -> Parcel | None:
            if drawn_already:
                return drawn_already.pop(0)
            self._next_after[draws.so_far()] = question
            try:
                return draws.answer(question)
            except BaseException as error:  # Hypothesis steers by exceptions. They wait until the worker has answered.
                stopped.append(error)
                return None

        outcome = outcome_in(self.worker, _in_worker, self.function, arguments, timeout=self.timeout, answer=answer)
        if stopped:
            raise stopped[0]
        return outcome


def strategies_of(test: Any) -> dict[str, st.SearchStrategy]:
    """Return the strategies that were passed to `@given`, by argument name."""
    return test.hypothesis._given_kwargs


def draw_arguments(data: st.DataObject, strategies: Mapping[str, st.SearchStrategy]) -> dict[str, Any]:
    is_data = lambda strategy: repr(strategy) == repr(st.data())
    return {
        name: data if is_data(strategy) else data.draw(strategy, label=name) for name, strategy in strategies.items()
    }
