"""`shardcheck.assert_matches_unsharded`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax

from ..calls.call import Call
from ..calls.comparison import Reason, Standing
from ..calls.session import Comparison, Session, new_worker
from ..comparing.shards import ShardingError
from ..compat.pickling import callers_options
from ..diagnosis.search import Culprit, NoCulprit, diagnose, named_by_message
from ..errors import CouldNotTell, UsageError
from ..isolation.worker import Cause, Worker, WorkerDied
from ..support.text import first_line, warn
from ..verdicts.outcomes import outcome_of
from .memory import most_for_a_worker, require_room_for
from .trial import Prepared, Step
from .wording import ENDINGS, about_widening, how_unclear, how_wrong, listed

REFERENCE_SECONDS = 3600.0
LEAST_PATIENCE = 20.0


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


def prepare(session: Session, method: Callable[..., Prepared]) -> Prepared:
    """Has the reference made, and sets the session's patience by the time that took."""
    try:
        prepared = session.prepare(method, REFERENCE_SECONDS)
    except WorkerDied as death:
        raise UsageError(f"the step cannot be run on one device ({death}): use a smaller model or batch") from None
    session.patience = LEAST_PATIENCE + (5 + 2 * prepared.mesh.size) * session.seconds_preparing
    return prepared


def compared(session: Session, layout: Any) -> Comparison:
    comparison = session.compare(layout)
    if comparison.outcome.cause is Cause.OUT_OF_MEMORY:
        raise UsageError(
            f"the step is too large to run here, and was {comparison.outcome.message}: use a smaller model"
        )
    return comparison


def _what_is_wrong(name: str, comparison: Comparison) -> str:
    outcome = comparison.outcome
    if outcome.status in ENDINGS:
        words = first_line(outcome.message, 600)
        return f"{name} {ENDINGS[outcome.status]} when sharded, and works on one device:\n  {words}"
    wrong = comparison.having(Standing.WRONG) or comparison.having(Standing.UNCLEAR)
    text = f"{name} is wrong when sharded, in {len(wrong)} of {len(comparison.leaves)} results:\n"
    text += listed(wrong, how_wrong)
    return f"{text}\n  hint: {comparison.hint}" if comparison.hint else text


def step_is_wrong(name: str, session: Session, comparison: Comparison, culprit: Culprit | NoCulprit) -> StepIsWrong:
    if isinstance(culprit, Culprit):
        fault = culprit.fault
        blame = culprit.describe(session.environment)
    else:
        fault = named_by_message(session, comparison.outcome)
        blame = f"No single op could be blamed: {culprit.why}."
        if fault:
            blame += f"\nThe message is that of jax's known fault {fault.name}. {fault.reason}"
    error = StepIsWrong(f"{_what_is_wrong(name, comparison)}\n\n{blame}")
    error.fault = fault.name if fault else ""
    if comparison.outcome.failed:
        error.status = comparison.outcome.status
    return error


def match_in(worker: Worker, call: Call) -> tuple[Match, list[str]]:
    """Raises as `assert_matches_unsharded` does. Returns what that would warn of, too."""
    __tracebackhide__ = True
    session = Session(worker, Step(call), callers_options(), "the step")
    prepare(session, Step.prepare)
    comparison = compared(session, None)
    if comparison.outcome.failed:
        raise step_is_wrong(call.name, session, comparison, diagnose(session, None, comparison.outcome))
    unclear = comparison.having(Standing.UNCLEAR)
    for leaf in unclear:
        if leaf.reason in (Reason.RARE_ROUNDING, Reason.DEPENDS_ON_DTYPE) and leaf.error:  # An op alone can decide.
            culprit = diagnose(session, None, outcome_of(leaf.error), thorough=False)
            if isinstance(culprit, Culprit):
                raise step_is_wrong(call.name, session, comparison, culprit)
            break
    total = len(comparison.leaves)
    if len(unclear) == total:
        raise CouldNotTell(f"no result of {call.name} could be confirmed:\n{listed(unclear, how_unclear)}")
    text = f"{call.name} matches its unsharded run in {total - len(unclear)} of {total} results."
    text += about_widening(comparison.leaves)
    warnings = []
    if unclear:
        text += f" It cannot be told for:\n{listed(unclear, how_unclear)}"
        warnings.append(text)
    return Match(total, [leaf.path for leaf in unclear], text), warnings


def assert_matches_unsharded(step: Callable, /, *args: Any, **kwargs: Any) -> Match:
    """Asserts that `step(*args, **kwargs)` gives on every shard what it gives with no sharding at all.

    Both runs are made under jit in a worker process, so your arguments are neither donated nor changed. If the step is
    wrong, aborts or hangs, the error names the first op that goes wrong, its source line, and whose fault it is.

    Args:
        step: Any function that works under `jax.jit`, jitted or not. Its mesh may be closed over, or in context.
        *args, **kwargs: As you have them: pytrees of placed arrays, or of `jax.ShapeDtypeStruct`s with shardings,
            for which data are made up. What the step changes in place (refs, NNX objects) is compared too.

    Returns:
        A summary. Its `unclear` names the results that could not be told; these also warn.

    Raises:
        AssertionError: The sharded step is wrong, aborts or hangs.
        TypeError, ValueError: The step cannot be sent or traced, has no sharding or is too large to run, or none
            of its results could be told.

    Example:
        >>> with jax.set_mesh(mesh):
        ...     shardcheck.assert_matches_unsharded(train_step, params, optimizer_state, batch)
    """
    __tracebackhide__ = True
    call = Call(step, args, kwargs)
    require_room_for(call)
    with worker_for_steps(jax.device_count()) as worker:
        match, warnings = match_in(worker, call)
    for text in warnings:
        warn(text)
    return match
