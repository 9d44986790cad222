"""Tells whether a failing program really has what triggers a known fault.

Beside the words of traits.py, each op of a program carries the words of the whole: `op:NAME`, `mode:MODE`, `local`,
`under:TRANSFORM`, the dtype, `has:PRIMITIVE`, and whatever its ops' `marks` give.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from shardcheck.meshes.placement import Spec

from ..compat.jaxprs import CONSTRAINTS, Equation, Interpreter, constraint_sharding, jaxpr_of, name_of, walk
from ..isolation.worker import RemoteError, Worker, WorkerDied
from ..programs.execute import Loaded, loaded
from ..programs.model import Program
from ..programs.ops import OPS
from ..programs.reference import evaluate, plain_params
from .faults import ANYTHING, Fault, Traits
from .outcomes import Outcome, outcome_in, outcome_of_call, symptom
from .traits import traits_of


def _words_of_whole(program: Program) -> set[str]:
    words = {ANYTHING, f"mode:{program.mode}", program.dtype, *(f"under:{kind}" for kind in program.kinds)}
    words.update(f"op:{name}" for name in program.ops)
    if program.local:
        words.add("local")
    for step in program.steps:
        if marks := OPS[step.op].marks:
            words |= marks(*(evaluate(program)[number][0] for number in step.args), **plain_params(step))
    return words


def _constrained_layouts(jaxpr: Any) -> dict[int, Spec]:
    """By the id of a value, the spec of the constraint that gives it or takes it."""
    layouts = {}
    for *_, equation in walk(jaxpr):
        if name_of(equation) in CONSTRAINTS and hasattr(sharding := constraint_sharding(equation), "spec"):
            spec = tuple(sharding.spec)
            if PartitionSpec.UNCONSTRAINED not in spec:
                layouts[id(equation.outvars[0])] = spec
                layouts.setdefault(id(equation.invars[0]), spec)
    return layouts


def traits_in(program: Program, jaxpr: Any) -> dict[int, Traits]:
    """By the id of each equation. The words of the whole stand alone too, in case there is no equation."""
    places, layouts = list(walk(jaxpr)) if jaxpr else [], _constrained_layouts(jaxpr) if jaxpr else {}
    whole = frozenset(_words_of_whole(program) | {f"has:{name_of(place[-1])}" for place in places})
    layout_of = lambda variable: layouts.get(id(variable))
    return {0: whole, **{id(place[-1]): whole | traits_of(place, program.mesh, layout_of) for place in places}}


def program_traits(program: Program) -> list[Traits]:
    """Of a program that cannot be traced, the ops are those of its form on one device."""
    with loaded(program) as ready:
        for trace in (ready.trace, lambda: ready.unsharded.trace(*ready.names["args"])):
            with contextlib.suppress(Exception):
                return list(traits_in(program, jaxpr_of(trace())).values())
    return list(traits_in(program, None).values())


class _Replicating(Interpreter):
    def __init__(self, chosen: set[int], mesh: Any):
        super().__init__()
        self.chosen, self.whole = chosen, NamedSharding(mesh, PartitionSpec())

    def apply(self, equation: Equation, operands: list[Any]) -> list[Any]:
        if id(equation) not in self.chosen:
            return super().apply(equation, operands)
        results = super().apply(equation, lax.with_sharding_constraint(operands, self.whole))
        return lax.with_sharding_constraint(results, self.whole)


def _check_replicated(ready: Loaded, faults: Sequence[Fault]) -> None:
    jaxpr = jaxpr_of(ready.trace())
    traits = traits_in(ready.program, jaxpr)
    chosen = {key for key, words in traits.items() if any(fault.is_triggered_by([words]) for fault in faults)}
    chosen -= {id(place[-1]) for place in walk(jaxpr) if name_of(place[-1]) in CONSTRAINTS}
    cured = lambda *arguments: _Replicating(chosen, ready.mesh).run(jaxpr, arguments)[0]
    ready.verify(ready.compile(ready.trace(cured)), ready.program)


def try_replicated(program: Program, faults: Sequence[Fault]) -> Outcome:
    """Runs the program with the operands and results of every op that triggers one of these faults replicated."""
    with loaded(program) as ready:
        return outcome_of_call(_check_replicated, ready, faults)


def triggered(
    worker: Worker, program: Program, outcome: Outcome, live: Sequence[Fault], alike: list[Fault]
) -> Fault | None:
    """The first of the faults with this outcome's symptom that the program triggers, if that explains the outcome."""
    if not any(fault.trigger for fault in alike):
        return None
    try:
        operations = worker.call(program_traits, program)
    except (WorkerDied, RemoteError):
        operations = [frozenset(_words_of_whole(program))]
    fault = next((fault for fault in alike if fault.is_triggered_by(operations)), None)
    if fault is None or ANYTHING in fault.trigger or not _can_be_cured(program, outcome):
        return fault
    # What goes wrong even where the triggering ops are not partitioned has another cause.
    curable = [other for other in live if other.kind != "communication" and ANYTHING not in other.trigger]
    cured = outcome_in(worker, try_replicated, program, curable)
    signature = lambda ending: (ending.status, ending.error_type, symptom(ending))
    return None if signature(cured) == signature(outcome) else fault


def _can_be_cured(program: Program, outcome: Outcome) -> bool:
    """Replicating needs Auto axes, and mends only what the partitioner does to an op."""
    by_partitioner = outcome.error_type in ("WrongValue", "WrongShape") or "RuntimeError" in outcome.error_type
    return by_partitioner and program.mode == "auto" and "shard_map" not in program.kinds
