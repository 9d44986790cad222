"""What the comparisons of a whole step share: their worker, their patience, and how they end."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from ...errors import Inconclusive, UsageError
from ...faults.matching import NO_OPS, first, fitting
from ...faults.sites import about_known_fault
from ...judging.errors import ShardingError
from ...support.text import first_line
from ...workers.worker import Cause, Worker, WorkerDied, WorkerKilled
from ..diagnosis.search import Culprit, NoCulprit
from ..engine.comparison import Verdict
from ..engine.session import Comparison, Session, new_worker
from .memory import most_for_a_worker
from .moved import StepOnMeshes
from .wording import ENDINGS, how_wrong, listed

REFERENCE_SECONDS = 3600.0
LEAST_PATIENCE = 20.0
TRIES_WHEN_KILLED = 3
Value = TypeVar("Value")


class StepIsWrong(ShardingError):
    """The sharded step does not give what it gives on one device.

    `fault` names the known one behind it, if any. `further_faults` are other known ones that the same call meets.
    """

    fault = ""
    further_faults: tuple[str, ...] = ()
    names_an_op = False
    replicas_disagree = False
    left_unchecked = ""  # What accepting its known fault would pass over.
    status = "fail"


class DependsOnMesh(StepIsWrong):
    """jax runs the step as it is written, and that differs between meshes. `blame` is the part that names `lines`."""

    def __init__(self, message: str, lines: tuple[str, ...] = (), blame: str = ""):
        super().__init__(message)
        self.lines, self.blame = lines, blame


@dataclass(frozen=True)
class Match:
    """What `assert_matches_unsharded` and `assert_same_on_meshes` return. Print it for the details.

    Attributes:
        leaves: The number of results.
        unclear: The paths of those that were inconclusive.
        is_partial: Too many were, for a verdict on the whole.
        other_data: Describes the data on which it was judged, where its own would have hidden a wrong gradient.
        shows_nothing: No data that were tried would have shown one.
        lacks_other_data: Some were called for, and could not be tried.
        has_notes: The text says more than that it matches, such as which numbers were taken for sizes of the mesh.
        is_guessed: The source does not say of one of those that it is such a size.
    """

    leaves: int
    unclear: list[str]
    text: str
    is_partial: bool = False
    other_data: str = ""
    shows_nothing: bool = False
    lacks_other_data: bool = False
    has_notes: bool = False
    is_guessed: bool = False

    def __str__(self) -> str:
        return self.text


def worker_for_steps(devices: int) -> Worker:
    worker = new_worker(devices, StepOnMeshes.__module__, most_for_a_worker())
    worker.tells_kills_apart = True
    return worker


def with_retries(check: Callable[[], Value]) -> Value:
    """A worker that is killed from outside, as for want of memory, says nothing about the step."""
    __tracebackhide__ = True
    for _ in range(TRIES_WHEN_KILLED - 1):
        with contextlib.suppress(WorkerKilled):
            return check()
    try:
        return check()
    except WorkerKilled as kill:
        raise Inconclusive(
            f"its worker was killed from outside {TRIES_WHEN_KILLED} times ({kill}): free some memory, or use a "
            "smaller model or batch"
        ) from None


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
    if Cause.OUT_OF_MEMORY in comparison.outcome.facts:
        words = comparison.outcome.message
        raise UsageError(f"the step is too large to run here, and was {words}: use a smaller model")
    return comparison


def _what_is_wrong(name: str, comparison: Comparison, with_hint: bool) -> str:
    outcome = comparison.outcome
    if outcome.status in ENDINGS:
        words = first_line(outcome.message, 600)
        return f"{name} {ENDINGS[outcome.status]} when sharded, and works on one device:\n  {words}"
    wrong = comparison.having(Verdict.WRONG) or comparison.having(Verdict.UNCLEAR)
    text = f"{name} is wrong when sharded, in {len(wrong)} of {len(comparison.leaves)} results:\n"
    text += listed(wrong, how_wrong)
    return f"{text}\n  hint: {comparison.hint}" if comparison.hint and with_hint else text


def step_is_wrong(name: str, session: Session, comparison: Comparison, culprit: Culprit | NoCulprit) -> StepIsWrong:
    if isinstance(culprit, Culprit):
        fault = culprit.fault
        blame = culprit.describe(session.environment)
    else:
        fault = first(fitting(session.known_faults, comparison.outcome, operations=NO_OPS))
        blame = f"No single op could be blamed: {culprit.why}.\n{about_known_fault(fault)}".strip()
    # A hint guesses at the author's mistake, and would mislead where the fault is known to be jax's.
    error = StepIsWrong(f"{_what_is_wrong(name, comparison, with_hint=fault is None)}\n\n{blame}")
    error.fault = fault.name if fault else ""
    if isinstance(culprit, Culprit):
        error.names_an_op, error.replicas_disagree = True, culprit.suspect.replicas_disagree
        error.further_faults = tuple(other.fault.name for other in culprit.further if other.fault)
    if comparison.outcome.failed:
        error.status = comparison.outcome.status
    return error
