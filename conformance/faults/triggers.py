"""Tells whether a failing program really has what triggers a known fault.

Beside the words of traits.py, each op of a program carries the words of the whole: `op:NAME`, `mode:MODE`, `local`,
`under:TRANSFORM`, the dtype, and whatever its ops' `marks` give.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from shardcheck.meshes.placement import Spec

from ..compat.spellings import axis_kinds, reshard
from ..generators.programs.execute import Loaded, loaded
from ..generators.programs.model import Program
from ..generators.programs.ops import OPS
from ..generators.programs.reference import evaluate, plain_params
from ..jaxpr.interpreter import Interpreter
from ..jaxpr.reading import CONSTRAINTS, Equation, constraint_sharding, jaxpr_of, name_of, walk
from ..jaxpr.unsharding import Unsharded
from ..workers.worker import RemoteError, Worker, WorkerDied
from .known import ANYTHING, Fault, Traits
from .outcomes import Outcome, outcome_in, outcome_of_call, symptom
from .traits import traits_of, words_of_jaxpr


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
    whole = frozenset(_words_of_whole(program)) | (words_of_jaxpr(jaxpr) if jaxpr else frozenset())
    layout_of = lambda variable: layouts.get(id(variable))
    return {0: whole, **{id(place[-1]): whole | traits_of(jaxpr, place, program.mesh, layout_of) for place in places}}


def program_traits(program: Program) -> list[Traits]:
    """Of a program that cannot be traced, the ops are those of its form on one device."""
    with loaded(program) as ready:
        for trace in (ready.trace, lambda: ready.unsharded.trace(*ready.names["args"])):
            with contextlib.suppress(Exception):
                return list(traits_in(program, jaxpr_of(trace())).values())
    return list(traits_in(program, None).values())


def _with_start_in_range(equation: Equation, operands: list[Any]) -> list[Any]:
    """The compiler merges even a replicated slice with the cut of its result into shards, and then clamps wrongly."""
    if name_of(equation) != "dynamic_slice":
        return operands
    array, *starts = operands
    lasts = [whole - size for whole, size in zip(array.shape, equation.params["slice_sizes"])]
    return [array, *(jnp.clip(start, 0, last) for start, last in zip(starts, lasts))]


class _Replicating(Interpreter):
    """Computes the chosen ops whole on every device. A chosen `shard_map` is simulated there."""

    def __init__(self, chosen: set[int], mesh: Any):
        super().__init__()
        self.chosen, self.whole, self.kinds = chosen, NamedSharding(mesh, PartitionSpec()), axis_kinds(mesh)

    def _replicated(self, value: Any) -> Any:
        if "Explicit" in self.kinds:
            value = reshard(value, self.whole)
        return lax.with_sharding_constraint(value, self.whole) if "Auto" in self.kinds else value

    def apply(self, equation: Equation, operands: list[Any]) -> list[Any]:
        if id(equation) not in self.chosen:
            return super().apply(equation, operands)
        operands = list(map(self._replicated, _with_start_in_range(equation, operands)))
        results = list(map(self._replicated, Unsharded().apply(equation, operands)))
        if "Explicit" not in self.kinds:
            return results
        return [reshard(result, typed.aval.sharding.spec) for result, typed in zip(results, equation.outvars)]


def _check_replicated(ready: Loaded, faults: Sequence[Fault]) -> None:
    jaxpr = jaxpr_of(ready.trace())
    traits, chosen = traits_in(ready.program, jaxpr), set()
    for place in walk(jaxpr):
        if name_of(place[-1]) not in CONSTRAINTS and any(f.is_triggered_by([traits[id(place[-1])]]) for f in faults):
            chosen.add(id(next((outer for outer in place if name_of(outer) == "shard_map"), place[-1])))

    def cured(*arguments: Any) -> Any:
        return _Replicating(chosen, ready.mesh).run(jaxpr, arguments)[0]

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
    if outcome.is_wrong_value:
        return fault if _is_right_when_replicated(worker, program, outcome, live, operations) else None
    curable = [other for other in live if other.kind != "communication" and ANYTHING not in other.trigger]
    cured = outcome_in(worker, try_replicated, program, curable)
    signature = lambda ending: (ending.status, ending.error_type, symptom(ending))
    return None if signature(cured) == signature(outcome) else fault


def _is_right_when_replicated(
    worker: Worker, program: Program, wrong: Outcome, live: Sequence[Fault], operations: list[Traits]
) -> bool:
    cured = outcome_in(worker, try_replicated, program, [fault for fault in live if fault.has_symptom(wrong)])
    if cured.status in ("error", "crash"):  # The new layouts can meet another known fault, which speaks for neither.
        return any(fault.has_symptom(cured) and fault.is_triggered_by(operations) for fault in live)
    # Placement and communication are checked only once the values are right.
    return cured.status == "pass" or cured.error_type in ("Misplaced", "WrongCommunication")


def _can_be_cured(program: Program, outcome: Outcome) -> bool:
    """Replicating fixes only what the partitioner does to an op, and in a manual program it does nothing."""
    if outcome.is_wrong_value:
        return program.mode != "manual"
    by_partitioner = outcome.error_type == "WrongShape" or "RuntimeError" in outcome.error_type
    return by_partitioner and program.mode == "auto" and "shard_map" not in program.kinds
