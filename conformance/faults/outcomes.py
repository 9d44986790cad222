"""The outcome of one piece of work in a worker."""

import re
import traceback
from collections.abc import Callable
from typing import Any, Literal
from unittest import SkipTest

from msgspec import Struct

from ..compat.features import NotInstalled
from ..judging import shards
from ..judging.errors import Picture
from ..workers.logs import is_deadlock, is_runtime_error, raised_by_jax
from ..workers.worker import Cause, Worker, WorkerDied

WHILE_JUDGED = "while-judged"  # The fact of an error that came only when a result was read.
FAILURES = ("fail", "error", "crash", "timeout")
# The most harmful first.
KINDS = ("wrong-value", "wrong-shape", "misplaced", "crash", "timeout", "error", "failed-check", "communication")
_KINDS_OF_CHECKS = {
    "WrongValue": "wrong-value",
    "WrongShape": "wrong-shape",
    "Misplaced": "misplaced",
    "WrongCommunication": "communication",
}
_PARTICULARS = r"\w*\[[\d, ]*\](\{[\d,]*\})?|\{.*\}|\([-\d, ]*\)|\bP\(.*?\)+|%[\w.-]+|'\w+'"


class _Details(Struct, kw_only=True, omit_defaults=True):
    """The fields of an `Outcome` that may be missing. As a base class, they come last in a results file."""

    error_type: str = ""
    facts: list[str] = []
    picture: Picture | None = None
    traceback: str = ""
    site: str = ""
    library: str = ""
    refusals: list[str] = []
    answer: str = ""
    example: list[tuple[str, str]] = []
    faults_met: dict[str, int] = {}


class Outcome(_Details):
    """The outcome of one piece of work. A `Result` is an outcome with an id and a verdict.

    Attributes:
        facts: What happened, in a form that code can rely on, unlike `message`. These are the facts of a failed check
            (see judging/errors.py), the names of the error's classes, or the `Cause` of a worker's death.
        answer: `works` or `refused`, if the case allows both.
        site: The source line that caused an error.
        example: The labelled draws of a property, or the calls of a library check.
    """

    status: Literal["pass", "fail", "error", "crash", "timeout", "skip"]
    message: str = ""

    @property
    def failed(self) -> bool:
        return self.status in FAILURES

    @property
    def kind(self) -> str:
        """One of `KINDS` for a failure, and otherwise the status."""
        if self.status == "fail":
            return _KINDS_OF_CHECKS.get(self.error_type, "failed-check")
        return "timeout" if self.status == "crash" and is_deadlock(self.message) else self.status

    @property
    def is_wrong_value(self) -> bool:
        return self.kind == "wrong-value"


def describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip()}"[:4000]


def outcome_of(error: BaseException) -> Outcome:
    if isinstance(error, SkipTest) or type(error).__name__ == "Skipped":
        return Outcome("skip", str(error), facts=[NotInstalled.__name__] if isinstance(error, NotInstalled) else [])
    frames = traceback.extract_tb(error.__traceback__)
    classes = [kind.__qualname__ for kind in type(error).__mro__ if kind not in (BaseException, object)]
    outcome = Outcome("error", describe_error(error), error_type=type(error).__name__, facts=classes)
    outcome.traceback = "".join(traceback.format_list(frames[-6:]))
    # An assert that trips inside jax is an internal error, not a check that failed.
    if isinstance(error, AssertionError) and not raised_by_jax(error, frames):
        outcome.status, outcome.message = "fail", str(error)[:4000]
        outcome.facts += getattr(error, "facts", ["assertion"])
        outcome.picture = getattr(error, "picture", None)
    elif any(frame.filename == shards.__file__ for frame in frames):
        outcome.facts.append(WHILE_JUDGED)
    return outcome


def outcome_of_death(death: WorkerDied) -> Outcome:
    is_hang = death.cause in (Cause.STUCK, Cause.STILL_BUSY)
    return Outcome("timeout" if is_hang else "crash", str(death), facts=[death.cause.value])


def outcome_of_call(check: Callable[..., None], *arguments: Any) -> Outcome:
    try:
        check(*arguments)
    except Exception as error:
        return outcome_of(error)
    return Outcome("pass")


def outcome_in(worker: Worker, function: Callable[..., Outcome], *arguments: Any, **options: Any) -> Outcome:
    """Call the function in the worker, and return its outcome, which may be an abort or a hang.

    With several processes, the outcome is that of the first process that fails, or else of the first that skips.
    """
    gave_up = lambda outcome: outcome.status != "pass"
    try:
        outcomes = worker.call_each(function, *arguments, gave_up=gave_up, **options)
    except WorkerDied as death:
        return outcome_of_death(death)
    outcome = min(outcomes, key=lambda outcome: (not outcome.failed, not gave_up(outcome)))
    if is_runtime_error(outcome.error_type):
        worker.make_sure_it_works()
    return outcome


def symptom(outcome: Outcome) -> str:
    """Return the message without its shapes, numbers and names, or an empty string if it points at no cause."""
    if outcome.status in ("fail", "timeout") or outcome.message.startswith(("SIGSEGV", "SIGFPE", "SIGBUS", "SIGKILL")):
        return ""
    if is_deadlock(outcome.message):
        return "deadlock"
    line = outcome.message.partition("\n")[0]
    check = re.search(r"(\w+\.(?:cc|h):\d+)[\])] (?:Check failed: )?(.*)", line)
    if check and "ok()" not in check[2] and "is OK" not in check[2]:
        words = re.sub(r"\b(?:[SUFC]|BF)\d+\b", "_", re.split(r" [(][^(]* vs[.] |  ", check[2])[0])
        return f"{check[1]} {words}".split("%")[0][:60]
    line = re.sub(_PARTICULARS, "_", line)
    return re.sub(r"-?\d+", "N", line)[:140]
