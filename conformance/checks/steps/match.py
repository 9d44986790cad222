"""What the comparisons of a whole step share: their worker, their time limits, their results and their errors."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from ...errors import Inconclusive, UsageError
from ...faults.matching import NO_OPS, first, fitting
from ...faults.sites import about_known_fault
from ...judging.errors import ShardingError
from ...support.source_lines import with_code
from ...support.text import first_line
from ...workers.worker import Cause, Worker, WorkerDied, WorkerKilled
from ..diagnosis.search import Culprit, NoCulprit
from ..engine.comparison import Verdict
from ..engine.session import Comparison, Session, new_worker
from .memory import most_for_a_worker
from .moved import StepOnMeshes
from .other_data import OtherData
from .trial import TracedStep
from .wording import ENDINGS, how_wrong, listed

REFERENCE_SECONDS = 3600.0
LEAST_PATIENCE = 20.0
TRIES_WHEN_KILLED = 3
Value = TypeVar("Value")


@dataclass(frozen=True)
class GuiltyLine:
    """The source line behind a failure, with its code, and a standalone script that shows a fault of jax there."""

    text: str = ""
    script: str = ""


class StepIsWrong(ShardingError):
    """The sharded step does not give the results that it gives on one device.

    Attributes:
        causes: Each cause that was found, the main one first. The key is the name of a known fault, or empty for a
            mistake of the user's or a new fault.
        left_unchecked: What would go unchecked if the known fault were accepted.
    """

    names_an_op = False
    replicas_disagree = False
    left_unchecked = ""
    status = "fail"

    def __init__(self, message: str, causes: dict[str, GuiltyLine] | None = None):
        super().__init__(message)
        self.causes = causes or {"": GuiltyLine()}

    @property
    def fault(self) -> str:
        """The name of the known fault that is the main cause, if there is one."""
        return next(iter(self.causes))

    def add_known_faults_of(self, other: "StepIsWrong") -> None:
        """Record the known faults behind another failure of the same call, so that accepting one hides no other."""
        for fault, line in other.causes.items():
            if fault:
                self.causes.setdefault(fault, line)


class DependsOnMesh(StepIsWrong):
    """jax runs the step as it is written, but the results differ between meshes.

    `explanation` is the part of the message that names the guilty `line`.
    """

    def __init__(self, message: str, line: str = "", explanation: str = ""):
        super().__init__(message, {"": GuiltyLine(line and with_code(line))})
        self.line, self.explanation = line, explanation


@dataclass(frozen=True)
class Match:
    """The result of `assert_matches_unsharded` or `assert_same_on_meshes`. Print it to see the details.

    Attributes:
        leaves: The number of result arrays that were compared.
        unclear: The paths of the results whose comparison was inconclusive.
        is_partial: Whether too much was inconclusive for a verdict on the whole step.
        other_data: A description of the data that the verdict rests on, if the step's own data could not have revealed
            a wrong gradient. Otherwise it is empty.
        shows_nothing: Whether none of the data that were tried could have revealed a wrong gradient.
        lacks_other_data: Whether other data were needed, but could not be tried.
        has_notes: Whether the printed text says more than that the step matches, such as which numbers were assumed to
            be sizes of the mesh.
        is_guessed: Whether some number was assumed to be a size of the mesh although the source does not say so.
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
    """Run a check, and run it again if its worker is killed from outside, as by the out-of-memory killer.

    Such a kill says nothing about the step, so the check is inconclusive after `TRIES_WHEN_KILLED` of them.
    """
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
    """Call a method that works on one device, and raise the session's time limit according to how long it took."""
    try:
        value = session.prepare(method, *arguments, timeout=REFERENCE_SECONDS)
    except WorkerDied as death:
        raise UsageError(f"the step cannot be run on one device ({death}): use a smaller model or batch") from None
    devices = session.worker.target.devices
    session.patience = LEAST_PATIENCE + (5 + 2 * devices) * session.seconds_preparing
    return value


def prepare_reference(session: Session, with_other_data: bool = True) -> OtherData | None:
    """Run the unsharded reference. If asked to, also choose other data where the step's own could hide a mistake."""
    prepare(session, TracedStep.is_defined)
    return session.ask(TracedStep.other_data)[0] if with_other_data else None


def compared(session: Session, layout: Any) -> Comparison:
    """Compare the step on one layout, and raise a usage error if it runs out of memory."""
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


def _guilty_line(culprit: Culprit, session: Session) -> GuiltyLine:
    needs_users_data = bool(culprit.suspect.users_data)  # Its script does not run without the file beside it.
    return GuiltyLine(
        with_code(culprit.suspect.lines[0]), "" if needs_users_data else culprit.script(session.environment)
    )


def step_is_wrong(name: str, session: Session, comparison: Comparison, culprit: Culprit | NoCulprit) -> StepIsWrong:
    """Build the error for a failed comparison, with the report on its culprit."""
    if isinstance(culprit, Culprit):
        fault, details = culprit.fault, culprit.describe(session.environment)
        culprits = (culprit, *culprit.further)
        causes = {each.fault.name if each.fault else "": _guilty_line(each, session) for each in culprits}
    else:
        fault = first(fitting(session.known_faults, comparison.outcome, operations=NO_OPS))
        details = f"No single op could be blamed: {culprit.why}.\n{about_known_fault(fault)}".strip()
        causes = {fault.name if fault else "": GuiltyLine()}
    # A hint guesses at the author's mistake, and would mislead where the fault is known to be jax's.
    error = StepIsWrong(f"{_what_is_wrong(name, comparison, with_hint=fault is None)}\n\n{details}", causes)
    if isinstance(culprit, Culprit):
        error.names_an_op, error.replicas_disagree = True, culprit.suspect.replicas_disagree
    if comparison.outcome.failed:
        error.status = comparison.outcome.status
    return error
