"""Runs one Hypothesis example in a worker, while Hypothesis itself stays in this process.

So an abort or a hang is that example's failure, and shrinks like any other. `data.draw` in the worker sends its
strategy here, and gets the value back.
"""

from collections.abc import Callable, Mapping
from typing import Any

import hypothesis
from hypothesis import strategies as st
from hypothesis.errors import UnsatisfiedAssumption

from ..compat.pickling import Parcel, pack
from ..isolation.server import ask
from ..isolation.worker import Worker
from ..verdicts.outcomes import Outcome, outcome_in
from .literals import as_source


class _Abandoned(BaseException):
    """Hypothesis wants no more of this example."""


class _RemoteData:
    def draw(self, strategy: st.SearchStrategy, label: Any = None) -> Any:
        parcel = ask((pack(strategy, what="a strategy given to data.draw"), label))
        if parcel is None:
            raise _Abandoned
        return parcel.unpickle()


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


def try_example(
    worker: Worker, function: Callable[[dict[str, Any]], Outcome], drawn: Mapping[str, Any], timeout: float
) -> Outcome:
    """Calls `function(drawn)` in the worker. The outcome's `example` lists all that was drawn, in order."""
    data = next((value for value in drawn.values() if isinstance(value, st.DataObject)), None)
    example = [(name, as_source(value)) for name, value in drawn.items() if not isinstance(value, st.DataObject)]
    stopped: list[BaseException] = []

    def answer(question: tuple[Parcel, Any]) -> Parcel | None:
        assert data is not None
        strategy, label = question
        try:
            value = data.draw(strategy.unpickle(), label)
            example.append((f"draw {label}" if label else "draw", as_source(value)))
            return pack(value, what="a drawn value")
        except BaseException as error:  # Hypothesis steers by exceptions. They wait until the worker has answered.
            stopped.append(error)
            return None

    sent = {name: _RemoteData() if isinstance(value, st.DataObject) else value for name, value in drawn.items()}
    outcome = outcome_in(worker, _in_worker, function, pack(sent, what="a drawn value"), timeout=timeout, answer=answer)
    if stopped:
        raise stopped[0]
    hypothesis.assume(outcome.error_type != UnsatisfiedAssumption.__name__)
    outcome.example = example
    return outcome


def strategies_of(test: Any) -> dict[str, st.SearchStrategy]:
    """What `@given` was given, by argument."""
    return test.hypothesis._given_kwargs


def draw_arguments(data: st.DataObject, strategies: Mapping[str, st.SearchStrategy]) -> dict[str, Any]:
    is_data = lambda strategy: repr(strategy) == repr(st.data())
    return {name: data if is_data(strategy) else data.draw(strategy, name) for name, strategy in strategies.items()}
