"""Looks for evidence that a variant fails for the same cause as a known fault.

An error or an abort brings a message that tells its cause. All wrong values read alike, so one is put down to a fault
only if it goes away when that fault's cause is taken out:

- A program must have the fault's trigger, and be right once the triggering ops are not partitioned.
- A trial of a library function must have the trigger too, and be right without shard_map's replication check.
- For a hand-written case, the fault's `control` must pass: a case that does the same, but avoids the cause.
"""

import importlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..faults.expectations import matches
from ..faults.known import Fault, Traits
from ..faults.outcomes import Outcome, outcome_in
from ..faults.results import family_of
from ..faults.traits import traits_of, words_of_jaxpr
from ..faults.triggers import triggered
from ..generators.library.check import traced_attempt
from ..generators.library.trial import Attempt, Trial, from_example
from ..jaxpr.reading import walk
from ..support.shipped import CASES
from ..workers.worker import RemoteError, Worker, WorkerDied
from .execution import execute, outcome_of_trial
from .variants import Variant


def fault_shown(
    worker: Worker, variant: Variant, outcome: Outcome, live: Sequence[Fault], alike: list[Fault]
) -> Fault | None:
    """The first of the faults `alike`, which have the outcome's symptom, for which there is evidence."""
    if program := variant.program():
        return triggered(worker, program, outcome, live, alike)
    in_scope = [fault for fault in alike if matches(fault.scope, variant.id)]
    if not outcome.is_wrong_value:
        return next(iter(in_scope), None)
    if trial := variant.trial():
        return _fault_in_trial(worker, trial, outcome, in_scope)
    return next((fault for fault in in_scope if _control_passes(worker, variant, fault)), None)


def _attempt_traits(trial: Trial, attempt: Attempt) -> list[Traits]:
    jaxpr = traced_attempt(trial, attempt)
    whole = words_of_jaxpr(jaxpr, trial.axis_kinds)
    return [whole | traits_of(jaxpr, place, trial.mesh, lambda variable: None) for place in walk(jaxpr)]


def _fault_in_trial(worker: Worker, trial: Trial, outcome: Outcome, faults: list[Fault]) -> Fault | None:
    if not faults:
        return None
    (attempt,) = from_example(outcome.example)
    try:
        operations = worker.call(_attempt_traits, trial, attempt)
    except (RemoteError, WorkerDied):  # The failure is then reported as unexpected.
        return None
    fault = next((fault for fault in faults if fault.is_triggered_by(operations)), None)
    if fault is None:
        return None
    unchecked = outcome_in(worker, outcome_of_trial, replace(trial, check_vma=False))
    return fault if unchecked.status == "pass" and set(outcome.example) <= set(unchecked.example) else None


def controls_of(fault: Fault, variant: Variant) -> Iterator[Variant]:
    """The variants of the fault's control case that have this variant's mesh and mode."""
    if not fault.control or variant.mesh is None:
        return
    module = importlib.import_module(f"{CASES}.test_{family_of(fault.control)}")
    for suite in vars(module).values():
        if hasattr(suite, "_variants") and suite.__module__ == module.__name__:
            for other in suite._variants([variant.mesh], False):
                if (other.case, other.mesh) == (fault.control, variant.mesh):
                    yield replace(other, mode=variant.mode)


def _control_passes(worker: Worker, variant: Variant, fault: Fault) -> bool:
    outcomes = [outcome_in(worker, execute, control) for control in controls_of(fault, variant)]
    return bool(outcomes) and all(outcome.status == "pass" for outcome in outcomes)
