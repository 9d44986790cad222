"""Looks for evidence that a variant fails for the same cause as a known fault.

The message of an error or an abort identifies its cause. All wrong values have the same message, so a wrong value is
attributed to a fault only if it goes away when that fault's cause is removed:

- A program must have the fault's trigger, and be correct once the triggering ops are not partitioned.
- A stack must have the trigger, and be correct without the levels that the trigger names.
- A call of a library function must have the trigger too, and be correct with `check_vma=False`.
- For a hand-written case, the fault's `control` must pass: a case that does the same, but avoids the cause.
"""

import importlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..faults.known import Fault, Traits
from ..faults.matching import first, fitting
from ..faults.outcomes import Outcome, outcome_in
from ..faults.results import family_of
from ..faults.stacks import fault_in_stack
from ..faults.traits import Describer
from ..faults.triggers import triggered
from ..generators.library.trial import Trial, from_example
from ..generators.runner import Runner, Source
from ..jaxpr.reading import jaxpr_of
from ..support.shipped import CASES
from ..workers.worker import RemoteError, Worker, WorkerDied
from .execution import execute, outcome_of_trial
from .variants import Variant, suites_in


def fault_shown(
    worker: Worker, variant: Variant, outcome: Outcome, live: Sequence[Fault], alike: list[Fault]
) -> Fault | None:
    """Return the first fault in `alike` for which there is evidence. All of them have the outcome's symptom."""
    if program := variant.program():
        return triggered(worker, program, outcome, live, alike)
    if stack := variant.stack():
        return fault_in_stack(worker, stack, outcome, alike)
    in_scope = fitting(alike, case_id=variant.id)
    if not outcome.is_wrong_value or not in_scope:
        return first(in_scope)
    if trial := variant.trial():
        return _fault_in_trial(worker, trial, outcome, in_scope)
    return first(fault for fault in in_scope if _control_passes(worker, variant, fault))


def _operations(source: Source) -> list[Traits]:
    return Describer(jaxpr_of(Runner(source).trace()), source.mesh, source.axis_kinds).operations()


def _fault_in_trial(worker: Worker, trial: Trial, outcome: Outcome, faults: list[Fault]) -> Fault | None:
    (attempt,) = from_example(outcome.example)
    try:
        fault = first(fitting(faults, operations=worker.call(_operations, trial.source(attempt))))
    except (RemoteError, WorkerDied):  # The failure is then reported as unexpected.
        return None
    if fault is None:
        return None
    unchecked = outcome_in(worker, outcome_of_trial, replace(trial, check_vma=False))
    return fault if unchecked.status == "pass" and set(outcome.example) <= set(unchecked.example) else None


def controls_of(fault: Fault, variant: Variant) -> Iterator[Variant]:
    """Yield the variants of the fault's control case that have this variant's mesh and mode."""
    if not fault.control or variant.mesh is None:
        return
    for suite in suites_in(importlib.import_module(f"{CASES}.test_{family_of(fault.control)}")):
        for other in suite._variants([variant.mesh], False):
            if (other.case, other.mesh) == (fault.control, variant.mesh):
                yield replace(other, mode=variant.mode)


def _control_passes(worker: Worker, variant: Variant, fault: Fault) -> bool:
    outcomes = [outcome_in(worker, execute, control) for control in controls_of(fault, variant)]
    return bool(outcomes) and all(outcome.status == "pass" for outcome in outcomes)
