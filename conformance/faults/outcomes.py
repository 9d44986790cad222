"""What became of one piece of isolated work."""

import re
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from unittest import SkipTest

from ..workers.logs import is_deadlock, is_runtime_error, raised_by_jax
from ..workers.worker import Cause, Worker, WorkerDied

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


@dataclass
class Outcome:
    """`answer` is `works` or `refused` where either is right. `site` is the line inside jax behind an error.

    `example` lists the labelled draws of a property, or the calls of a trial.
    """

    status: str
    message: str = ""
    error_type: str = ""
    picture: dict[str, Any] | None = None
    traceback: str = ""
    refusals: list[str] = field(default_factory=list)
    answer: str = ""
    example: list[tuple[str, str]] = field(default_factory=list)
    faults_met: dict[str, int] = field(default_factory=dict)
    error_classes: list[str] = field(default_factory=list)
    cause: Cause | None = None
    site: str = ""

    @property
    def failed(self) -> bool:
        return self.status in FAILURES

    @property
    def is_wrong_value(self) -> bool:
        return _KINDS_OF_CHECKS.get(self.error_type) == "wrong-value"


def describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip()}"[:4000]


def outcome_of(error: BaseException) -> Outcome:
    if isinstance(error, SkipTest) or type(error).__name__ == "Skipped":
        return Outcome("skip", str(error))
    frames = traceback.extract_tb(error.__traceback__)
    # An assert that trips inside jax is an internal error, not a check that failed.
    ours = isinstance(error, AssertionError) and not raised_by_jax(error, frames)
    return Outcome(
        "fail" if ours else "error",
        str(error)[:4000] if ours else describe_error(error),
        type(error).__name__,
        getattr(error, "picture", None),
        "".join(traceback.format_list(frames[-6:])),
        error_classes=[kind.__qualname__ for kind in type(error).__mro__],
    )


def outcome_of_call(check: Callable[..., None], *arguments: Any) -> Outcome:
    try:
        check(*arguments)
    except Exception as error:
        return outcome_of(error)
    return Outcome("pass")


def outcome_in(worker: Worker, function: Callable[..., Outcome], *arguments: Any, **options: Any) -> Outcome:
    """An abort or a hang is an outcome too. Of several processes, the first that does not pass speaks for all."""
    gave_up = lambda outcome: outcome.status != "pass"
    try:
        outcomes = worker.call_each(function, *arguments, gave_up=gave_up, **options)
    except WorkerDied as death:
        return Outcome(death.status, str(death), cause=death.cause)
    outcome = min(outcomes, key=lambda outcome: (not outcome.failed, not gave_up(outcome)))
    if is_runtime_error(outcome.error_type):
        worker.make_sure_it_works()
    return outcome


def kind_of(status: str, error_type: str, message: str = "") -> str:
    """One of `KINDS`, for a failure."""
    if status == "fail":
        return _KINDS_OF_CHECKS.get(error_type, "failed-check")
    return "timeout" if status == "crash" and is_deadlock(message) else status


def symptom(outcome: Outcome) -> str:
    """The message less its shapes, numbers and names. Empty where the message does not point at a cause."""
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
