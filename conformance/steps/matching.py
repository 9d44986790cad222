"""`shardcheck.assert_matches_unsharded`."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import psutil

from ..comparing.shards import ShardingError
from ..isolation.target import Target
from ..isolation.worker import Worker, WorkerDied
from ..support.text import first_line, warn
from ..verdicts.diagnosis.search import Culprit, Diagnosis
from ..verdicts.faults import ANYTHING, Fault
from ..verdicts.judging import Judge
from ..verdicts.outcomes import Outcome, outcome_in
from ..verdicts.results import Environment
from . import trial
from .calls import Call, send
from .trial import Leaf

REFERENCE_SECONDS = 3600.0
LEAST_PATIENCE = 20.0
SHOWN_LEAVES = 12
_ENDINGS = {"crash": "aborts", "timeout": "hangs", "error": "fails"}


class StepIsWrong(ShardingError):
    """The sharded step does not give what it gives on one device."""


@dataclass(frozen=True)
class Match:
    """`leaves` counts the results. `unclear` names those that rounding alone moves too far to tell."""

    leaves: int
    unclear: list[str]
    text: str

    def __str__(self) -> str:
        return self.text


def _listed(leaves: list[Leaf], describe: Callable[[Leaf], str]) -> str:
    lines = [f"  {leaf.path}: {describe(leaf)}" for leaf in leaves[:SHOWN_LEAVES]]
    if len(leaves) > SHOWN_LEAVES:
        lines.append(f"  and {', '.join(leaf.path for leaf in leaves[SHOWN_LEAVES:])}")
    return "\n".join(lines)


def _how_wrong(leaf: Leaf) -> str:
    detail = leaf.detail.partition(" (wrong values")[0]
    return f"off by {leaf.share:.1%}; {detail}" if 0.001 <= leaf.share < math.inf else detail


def _how_unclear(leaf: Leaf) -> str:
    if leaf.share == math.inf:
        return "it is zero or not finite on one device"
    return f"rounding alone can move it by {leaf.share:.0%}"


def _failure_text(name: str, outcome: Outcome, wrong: list[Leaf], total: int) -> str:
    if outcome.status != "fail":
        words = first_line(outcome.message, 600)
        return f"{name} {_ENDINGS[outcome.status]} when sharded, and works on one device:\n  {words}"
    return f"{name} is wrong when sharded, in {len(wrong)} of {total} results:\n{_listed(wrong, _how_wrong)}"


def _require_room(call: Call) -> None:
    held = 0
    for _, leaf in call.inputs:
        sharding = getattr(leaf, "sharding", None)
        on_devices = math.prod(sharding.shard_shape(leaf.shape)) * len(sharding.device_set) if sharding else 0
        held += (on_devices + 4 * math.prod(leaf.shape)) * leaf.dtype.itemsize  # Copies, results and their noise.
    trial.require_room(held, "its arguments and results")


def _culprit(diagnosis: Diagnosis, outcome: Outcome, leaves: list[Leaf]) -> Culprit | None:
    """Where the results cannot decide, an op that is wrong alone still can."""
    standings = {leaf.standing for leaf in leaves}
    if outcome.failed:
        return diagnosis.culprit(outcome, thorough=not leaves or "wrong" in standings)
    return diagnosis.hidden_culprit() if "unclear" in standings else None


def _without_culprit(outcome: Outcome, known: list[Fault]) -> str:
    text = "No single op could be blamed: each is right alone."
    for fault in known:
        if ANYTHING in fault.trigger and fault.has_symptom(outcome):
            return f"{text}\nThe message is that of jax's known fault {fault.name}. {fault.reason}"
    return text


def assert_matches_unsharded(step: Callable, /, *args: Any, **kwargs: Any) -> Match:
    """Asserts that `step(*args, **kwargs)` gives on every shard what it gives with no sharding at all.

    Both runs are made under jit in a worker process, so your arguments are neither donated nor changed. If the step is
    wrong, aborts or hangs, the error names the first op that goes wrong, its source line, and whose fault it is.

    Args:
        step: Any function that works under `jax.jit`, jitted or not. Its mesh may be closed over, or in context.
        *args, **kwargs: As you have them: pytrees of placed arrays, or of `jax.ShapeDtypeStruct`s with shardings,
            for which data are made up. What the step changes in place (refs, NNX objects) is compared too.

    Returns:
        A summary. Its `unclear` names the results that rounding alone moves too far to tell; these also warn.

    Raises:
        AssertionError: The sharded step is wrong, aborts or hangs.
        TypeError, ValueError: The step cannot be sent or traced, has no sharding, or is too large to run.

    Example:
        >>> with jax.set_mesh(mesh):
        ...     shardcheck.assert_matches_unsharded(train_step, params, optimizer_state, batch)
    """
    __tracebackhide__ = True
    call, name = Call(step, args, kwargs), getattr(step, "__name__", "the step")
    _require_room(call)
    limits = {"recycle_bytes": math.inf, "runaway_bytes": 0.9 * psutil.virtual_memory().available}
    with Worker(Target(devices=jax.device_count()), preload=[trial.__name__], **limits) as worker:
        send(worker, call)
        started = time.monotonic()
        try:
            mesh = worker.call(trial.run_on_one_device, timeout=REFERENCE_SECONDS)
        except WorkerDied as death:
            raise ValueError(f"the step cannot be run on one device ({death}): use a smaller model or batch") from None
        patience = LEAST_PATIENCE + (5 + 2 * mesh.size) * (time.monotonic() - started)  # A slow step is no hang.
        outcome = outcome_in(worker, trial.run_sharded, timeout=patience)
        leaves: list[Leaf] = getattr(outcome, "leaves", [])
        if outcome.message.startswith("ended for using"):
            raise ValueError(f"the step is too large to run here, and was {outcome.message}: use a smaller model")
        environment = Environment.of(worker)
        known = Judge(environment).live_faults
        culprit = _culprit(Diagnosis(worker, trial.subject, mesh, known, patience), outcome, leaves)

    having = lambda *standings: [leaf for leaf in leaves if leaf.standing in standings]
    if culprit or having("wrong") or (outcome.failed and not leaves):
        if outcome.failed:
            opening = _failure_text(name, outcome, having("wrong", "doubtful"), len(leaves))
        else:
            hidden = _listed(having("unclear"), _how_unclear)
            opening = f"{name} has an op that is wrong when sharded. Rounding hides it in:\n{hidden}"
        ending = culprit.describe(environment) if culprit else _without_culprit(outcome, known)
        raise StepIsWrong(f"{opening}\n\n{ending}")
    unclear = having("unclear", "doubtful")
    text = f"{name} matches its unsharded run in {len(leaves) - len(unclear)} of {len(leaves)} results."
    if unclear:
        text += f" It cannot be told for:\n{_listed(unclear, _how_unclear)}"
        warn(text)
    return Match(len(leaves), [leaf.path for leaf in unclear], text)
