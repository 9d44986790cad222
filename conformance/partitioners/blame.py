"""Tells jax's faults from the op's: a reshard can fail with no op involved, and plain jax can meet a known fault."""

import functools
import math
from collections.abc import Iterator

from shardcheck.meshes.placement import Spec, all_specs, show_spec, used_axes, ways

from ..compat.logs import is_runtime_error
from ..compat.unsharding import HAND_PARTITIONED
from ..isolation.worker import RemoteError, Worker, WorkerDied
from ..programs.execute import check_program
from ..programs.model import Input, Program, Step
from ..support.text import first_line
from ..verdicts.diagnosis.search import Culprit, Diagnosis, may_trigger
from ..verdicts.faults import ANYTHING, Fault
from ..verdicts.judging import Judge
from ..verdicts.outcomes import Outcome, outcome_in, outcome_of_call, symptom
from ..verdicts.results import Environment
from . import session
from .layouts import Layout
from .session import Attempt

MOST_RESHARDS = 250


def _reshards(layout: Layout, thorough: bool) -> Iterator[tuple[Spec, Spec]]:
    """From the arguments to the results; then, as the op may ask for any layout, to and from all others."""
    sources = [spec for spec in layout.specs if used_axes(spec)]
    targets = [spec for spec in layout.out_specs or () if used_axes(spec)]
    yield from ((a, b) for a in sources for b in (*targets, *sources) if len(a) == len(b) and a != b)
    if thorough and len(layout.mesh.names) <= 3:
        for spec in (*sources, *targets):
            for other in all_specs(layout.mesh.names, len(spec)):
                yield (spec, other) if spec in sources else (other, spec)


def _failing_reshard(worker: Worker, layout: Layout, failure: Outcome) -> str:
    """Describes a bare reshard that fails in the same way, if there is one."""
    inside_xla = bool(symptom(failure)) and ".cc" in failure.message
    if not inside_xla and failure.status != "fail":
        return ""
    for source, target in list(dict.fromkeys(_reshards(layout, inside_xla)))[:MOST_RESHARDS]:
        shape = tuple(2 * math.lcm(ways(layout.mesh, a), ways(layout.mesh, b)) for a, b in zip(source, target))
        if math.prod(shape) > 20_000:
            continue
        steps = (Step("increment", spec=source), Step("constrain", (1,), spec=target))
        program = Program(layout.mesh, (Input(shape),), steps, out=None)
        outcome = outcome_in(worker, outcome_of_call, check_program, program)
        same_check = failure.status != "fail" or outcome.error_type == failure.error_type
        if same_check and (outcome.status, symptom(outcome)) == (failure.status, symptom(failure)):
            move = f"going from {show_spec(source)} to {show_spec(target)}"
            return f"on mesh {layout.mesh.sizes}, {move} fails without the op"
    return ""


class Blame:
    def __init__(self, worker: Worker, timeout: float):
        self.worker, self.timeout = worker, timeout
        self._by_symptom: dict[str, str] = {}
        self._authors_aspects: set[str] = set()  # Where the author's own partitioning was found wrong.

    @functools.cached_property
    def _environment(self) -> Environment:
        return Environment.of(self.worker)

    @functools.cached_property
    def _known(self) -> list[Fault]:
        return Judge(self._environment).live_faults

    def evidence_against_jax(self, layout: Layout, aspect: str, attempt: Attempt) -> str:
        """Empty where the op has to answer for the failure."""
        signature = symptom(attempt.outcome)
        if signature in self._by_symptom:
            return self._by_symptom[signature]
        evidence = self._known_fault(layout, aspect, attempt)
        if not evidence and (reshard := _failing_reshard(self.worker, layout, attempt.outcome)):
            evidence = f"{reshard}: {first_line(attempt.outcome.message, 200)}"
        if evidence and signature:
            self._by_symptom[signature] = evidence
        return evidence

    def first_wrong_op(self, layout: Layout, aspect: str, attempt: Attempt) -> str:
        """The words for a report, or nothing."""
        outcome = attempt.outcome
        if outcome.status == "timeout" or not (outcome.status == "crash" or attempt.data):
            return ""
        culprit = self._culprit(layout, aspect, attempt)
        return culprit.describe(self._environment) if culprit else ""

    def _culprit(self, layout: Layout, aspect: str, attempt: Attempt) -> Culprit | None:
        make = functools.partial(session.subject_of, layout, aspect, attempt.data)
        return Diagnosis(self.worker, make, layout.mesh, self._known, self.timeout).culprit(attempt.outcome, False)

    def _known_fault(self, layout: Layout, aspect: str, attempt: Attempt) -> str:
        outcome = attempt.outcome
        faults = [fault for fault in self._known if fault.has_symptom(outcome) and fault.trigger]
        raised_in_python = outcome.status == "error" and not is_runtime_error(outcome.error_type)
        if not faults or raised_in_python or aspect in self._authors_aspects or layout.mesh.size == 1:
            return ""
        if not any(ANYTHING in fault.trigger for fault in faults):
            make = functools.partial(session.subject_of, layout, aspect, attempt.data)
            try:
                if not self.worker.call(may_trigger, make, faults, timeout=self.timeout):
                    return ""
            except (RemoteError, WorkerDied):
                return ""
        culprit = self._culprit(layout, aspect, attempt)
        if culprit is None or culprit.fault is None:
            if culprit and culprit.suspect.primitive in HAND_PARTITIONED:
                self._authors_aspects.add(aspect)
            return ""
        fault, line = culprit.fault, culprit.suspect.lines[0] or "an unknown line"
        workaround = f" Workaround: {fault.workaround}" if fault.workaround else ""
        return f"{culprit.suspect.primitive} at {line} meets the known fault {fault.name}. {fault.reason}{workaround}"
