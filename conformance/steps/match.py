"""What the comparisons of a whole step share: their worker, their patience, and how they end."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from ..calls.comparison import Standing
from ..calls.session import Comparison, Session, new_worker
from ..comparing.shards import ShardingError
from ..diagnosis.search import Culprit, NoCulprit, named_by_message
from ..errors import UsageError
from ..isolation.worker import Cause, Worker, WorkerDied
from ..support.text import first_line
from .memory import most_for_a_worker
from .trial import Step
from .wording import ENDINGS, how_wrong, listed

REFERENCE_SECONDS = 3600.0
LEAST_PATIENCE = 20.0
Value = TypeVar("Value")


class StepIsWrong(ShardingError):
    """The sharded step does not give what it gives on one device. `fault` names the known one behind it, if any."""

    fault = ""
    status = "fail"


@dataclass(frozen=True)
class Match:
    """`leaves` counts the results. `unclear` names those that could not be told."""

    leaves: int
    unclear: list[str]
    text: str

    def __str__(self) -> str:
        return self.text


def worker_for_steps(devices: int) -> Worker:
    return new_worker(devices, Step.__module__, most_for_a_worker())


def prepare(session: Session, method: Callable[..., Value], *arguments: Any) -> Value:
    """For the work on one device. The session's patience grows with the time that it takes."""
    try:
        value = session.prepare(method, *arguments, timeout=REFERENCE_SECONDS)
    except WorkerDied as death:
        raise UsageError(f"the step cannot be run on one device ({death}): use a smaller model or batch") from None
    devices = session.worker.target.devices
    session.patience = LEAST_PATIENCE + (5 + 2 * devices) * session.seconds_preparing
    return value


def compared(session: Session, layout: Any) -> Comparison:
    comparison = session.compare(layout)
    if comparison.outcome.cause is Cause.OUT_OF_MEMORY:
        raise UsageError(
            f"the step is too large to run here, and was {comparison.outcome.message}: use a smaller model"
        )
    return comparison


def _what_is_wrong(name: str, comparison: Comparison, with_hint: bool) -> str:
    outcome = comparison.outcome
    if outcome.status in ENDINGS:
        words = first_line(outcome.message, 600)
        return f"{name} {ENDINGS[outcome.status]} when sharded, and works on one device:\n  {words}"
    wrong = comparison.having(Standing.WRONG) or comparison.having(Standing.UNCLEAR)
    text = f"{name} is wrong when sharded, in {len(wrong)} of {len(comparison.leaves)} results:\n"
    text += listed(wrong, how_wrong)
    return f"{text}\n  hint: {comparison.hint}" if comparison.hint and with_hint else text


def step_is_wrong(name: str, session: Session, comparison: Comparison, culprit: Culprit | NoCulprit) -> StepIsWrong:
    if isinstance(culprit, Culprit):
        fault = culprit.fault
        blame = culprit.describe(session.environment)
    else:
        fault = named_by_message(session, comparison.outcome)
        blame = f"No single op could be blamed: {culprit.why}."
        if fault:
            blame += f"\nThe message is that of jax's known fault {fault.name}. {fault.reason}"
    # A hint guesses at the author's mistake, and would mislead where the fault is known to be jax's.
    error = StepIsWrong(f"{_what_is_wrong(name, comparison, with_hint=fault is None)}\n\n{blame}")
    error.fault = fault.name if fault else ""
    if comparison.outcome.failed:
        error.status = comparison.outcome.status
    return error
