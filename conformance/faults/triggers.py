"""Tells whether a failing program really has what triggers a known fault.

Beside the words of traits.py, each op of a program carries the words of the whole: `op:NAME`, `mode:MODE`, `local`,
`under:TRANSFORM`, the dtype, and whatever its ops' `marks` give.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

from jax.sharding import PartitionSpec

from ..generators.programs.model import Program
from ..generators.programs.ops import OPS
from ..generators.programs.reference import evaluate, plain_params
from ..generators.programs.source import source_of
from ..generators.runner import loaded
from ..jaxpr.reading import CONSTRAINTS, constraint_sharding, jaxpr_of, name_of, walk
from ..jaxpr.replicating import Replicating
from ..workers.worker import RemoteError, Worker, WorkerDied
from .known import Fault, Traits
from .matching import ANYTHING, first, fitting, of_particular_ops
from .outcomes import Outcome, outcome_in, outcome_of_call, symptom
from .traits import Describer, Layouts


def _words_of_whole(program: Program) -> set[str]:
    words = {ANYTHING, f"mode:{program.mode}", program.dtype, *(f"under:{kind}" for kind in program.kinds)}
    words.update(f"op:{name}" for name in program.ops)
    if program.local:
        words.add("local")
    for step in program.steps:
        if marks := OPS[step.op].marks:
            words |= marks(*(evaluate(program)[number][0] for number in step.args), **plain_params(step))
    return words


def _constrained_layouts(jaxpr: Any) -> Layouts:
    """By the id of a value, the spec of the constraint that gives it or takes it."""
    layouts = {}
    for *_, equation in walk(jaxpr):
        if name_of(equation) in CONSTRAINTS and hasattr(sharding := constraint_sharding(equation), "spec"):
            spec = tuple(sharding.spec)
            if PartitionSpec.UNCONSTRAINED not in spec:
                layouts[id(equation.outvars[0])] = spec
                layouts.setdefault(id(equation.invars[0]), spec)
    return layouts


def traits_in(program: Program, jaxpr: Any) -> list[Traits]:
    """Return the traits of each op that `walk` yields, and last those of the whole program."""
    return Describer(jaxpr, program.mesh, more=_words_of_whole(program)).operations(_constrained_layouts(jaxpr))


def program_traits(program: Program) -> list[Traits]:
    """Return the traits of the program's ops. If it cannot be traced sharded, use its single-device form."""
    with loaded(source_of(program)) as runner:
        for trace in (runner.trace, lambda: runner.unsharded.trace(*runner.args)):
            with contextlib.suppress(Exception):
                return traits_in(program, jaxpr_of(trace()))
    return [frozenset(_words_of_whole(program))]


def _check_replicated(program: Program, faults: Sequence[Fault]) -> None:
    """Runs the program with the operands and results of every op that triggers one of these faults replicated."""
    with loaded(source_of(program)) as runner:
        jaxpr, chosen = jaxpr_of(runner.trace()), set()
        for place, traits in zip(walk(jaxpr), traits_in(program, jaxpr)):
            if name_of(place[-1]) not in CONSTRAINTS and fitting(faults, operations=[traits]):
                chosen.add(id(next((outer for outer in place if name_of(outer) == "shard_map"), place[-1])))
        replicating = Replicating(lambda place: id(place[-1]) in chosen, runner.mesh)
        runner.check(lambda *arguments: replicating.run(jaxpr, arguments)[0])


def triggered(
    worker: Worker, program: Program, outcome: Outcome, live: Sequence[Fault], alike: list[Fault]
) -> Fault | None:
    """Return the first fault in `alike` that the program triggers, if that fault explains the outcome.

    A failure that remains when the triggering ops are not partitioned has another cause.
    """
    if not any(fault.trigger for fault in alike):
        return None
    try:
        operations = worker.call(program_traits, program)
    except (WorkerDied, RemoteError):
        operations = [frozenset(_words_of_whole(program))]
    fault = first(fitting(alike, operations=operations))
    if fault is None or ANYTHING in fault.trigger or not _can_be_cured(program, outcome):
        return fault
    if not outcome.is_wrong_value:
        curable = [other for other in of_particular_ops(live) if other.kind != "communication"]
        cured = outcome_in(worker, outcome_of_call, _check_replicated, program, curable)
        signature = lambda ending: (ending.status, ending.error_type, symptom(ending))
        return None if signature(cured) == signature(outcome) else fault
    cured = outcome_in(worker, outcome_of_call, _check_replicated, program, fitting(live, outcome))
    if cured.status in ("error", "crash"):  # The new layouts can hit another known fault, which is inconclusive.
        return fault if fitting(live, cured, operations=operations) else None
    # Placement and communication are checked only once the values are correct.
    return fault if cured.kind in ("pass", "misplaced", "communication") else None


def _can_be_cured(program: Program, outcome: Outcome) -> bool:
    """Replicating fixes only what the partitioner does to an op, and in a manual program it does nothing."""
    if outcome.is_wrong_value:
        return program.mode != "manual"
    by_partitioner = outcome.kind == "wrong-shape" or "RuntimeError" in outcome.error_type
    return by_partitioner and program.mode == "auto" and "shard_map" not in program.kinds
