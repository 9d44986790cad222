"""`shardcheck.assert_matches_unsharded`."""

from collections.abc import Callable
from typing import Any

import jax

from ..calls.call import Call
from ..calls.comparison import Reason, Standing
from ..calls.session import Session
from ..diagnosis.search import Culprit, diagnose
from ..errors import CouldNotTell
from ..isolation.sending import Packed
from ..isolation.worker import Worker
from ..support.text import warn
from ..verdicts.outcomes import outcome_of
from .across import dependence_on_device_count
from .match import Match, compared, prepare, step_is_wrong, worker_for_steps
from .memory import require_room_for
from .trial import Step
from .wording import about_widening, how_unclear, listed


def match_in(worker: Worker, call: Call | Packed) -> tuple[Match, list[str]]:
    """Raises as `assert_matches_unsharded` does. Returns what that would warn of, too."""
    __tracebackhide__ = True
    session = Session(worker, call, Step, "the step")
    prepared = prepare(session, Step.prepare)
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
    if unclear:
        text += f" It cannot be told for:\n{listed(unclear, how_unclear)}"
    depends = False
    if prepared.has_manual_region:
        depends, words = dependence_on_device_count(worker, call)
        text = f"{text}\n{words}".strip()
    return Match(total, [leaf.path for leaf in unclear], text), [text] if unclear or depends else []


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
