"""Tells jax's faults from the op's: a reshard can fail with no op involved, and plain jax can hit a known fault."""

import math
from collections.abc import Iterator

from shardcheck.meshes.placement import Spec, all_specs, show_spec, used_axes, ways

from ...faults.matching import fitting
from ...faults.outcomes import Outcome, outcome_in, outcome_of_call, symptom
from ...generators.programs.execute import check_program
from ...generators.programs.model import Input, Program, Step
from ...jaxpr.unsharding import HAND_PARTITIONED
from ...support.text import first_line
from ...workers.logs import is_runtime_error
from ...workers.worker import RemoteError, Worker, WorkerDied
from ..diagnosis.search import NoCulprit, diagnose, may_trigger
from ..engine.layouts import Layout
from ..engine.session import Session
from .attempts import Check, Task, TaskResult

MOST_RESHARDS = 250


def _reshards(layout: Layout, thorough: bool) -> Iterator[tuple[Spec, Spec]]:
    """Yield the pairs of specs that jax may reshard between on this layout.

    Those from an argument to a result or another argument come first. The op may ask for any layout inside, so with
    `thorough` those from the arguments to any spec, and from any spec to the results, follow.
    """
    sources = [spec for spec in layout.specs if used_axes(spec)]
    targets = [spec for spec in layout.out_specs or () if used_axes(spec)]
    yield from ((a, b) for a in sources for b in (*targets, *sources) if len(a) == len(b) and a != b)
    if thorough and len(layout.mesh.names) <= 3:
        for spec in (*sources, *targets):
            for other in all_specs(layout.mesh.names, len(spec)):
                yield (spec, other) if spec in sources else (other, spec)


def _failing_reshard(worker: Worker, layout: Layout, failure: Outcome) -> str:
    """Describe a reshard that fails in the same way without the op, or return an empty string."""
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
    """Decides whether jax or the op is responsible for each failure of one `check`."""

    def __init__(self, session: Session):
        self.session = session
        self._by_symptom: dict[str, str] = {}
        self._authors_aspects: set[str] = set()  # Where the author's own partitioning was found wrong.

    def evidence_against_jax(self, layout: Layout, aspect: str, attempt: TaskResult) -> str:
        """Return the evidence that jax caused a failure, or an empty string if the op is responsible."""
        signature = symptom(attempt.outcome)
        if signature in self._by_symptom:
            return self._by_symptom[signature]
        task, outcome = Task(layout, aspect, attempt.data), attempt.outcome
        evidence = self._known_fault(task, outcome)
        if not evidence and (reshard := _failing_reshard(self.session.worker, layout, outcome)):
            if self._is_wrong_as_written(task, outcome):
                return ""
            evidence = f"{reshard}: {first_line(outcome.message, 200)}"
        if evidence and signature:
            self._by_symptom[signature] = evidence
        return evidence

    def first_wrong_op(self, layout: Layout, aspect: str, attempt: TaskResult) -> str:
        """Return the report on the first wrong op after a wrong value or a crash, or else an empty string."""
        if attempt.outcome.status != "crash" and not attempt.data:
            return ""
        culprit = diagnose(self.session, Task(layout, aspect, attempt.data), attempt.outcome, thorough=False)
        if isinstance(culprit, NoCulprit):
            return f"No single op could be blamed: {culprit.why}."
        return culprit.describe(self.session.environment)

    def _is_wrong_as_written(self, task: Task, outcome: Outcome) -> bool:
        """Return whether a value is still wrong when no compiler partitions the op, so the compiler is not to blame."""
        if outcome.status != "fail":
            return False
        try:
            return not self.session.ask(Check.is_right_unpartitioned, task)
        except (RemoteError, WorkerDied):  # The failure is then reported as the op's.
            return True

    def _known_fault(self, task: Task, outcome: Outcome) -> str:
        """Describe the known fault that explains a failure, or return an empty string."""
        faults = fitting(self.session.known_faults, outcome)
        raised_in_python = outcome.status == "error" and not is_runtime_error(outcome.error_type)
        if not faults or raised_in_python or task.aspect in self._authors_aspects or task.layout.mesh.size == 1:
            return ""
        try:
            if not self.session.worker.call(may_trigger, task, faults, timeout=self.session.patience):
                return ""
        except (RemoteError, WorkerDied):  # The failure is then reported as the op's.
            return ""
        culprit = diagnose(self.session, task, outcome, thorough=False)
        if isinstance(culprit, NoCulprit):
            return ""
        if culprit.fault is None:
            if culprit.suspect.primitive in HAND_PARTITIONED:
                self._authors_aspects.add(task.aspect)
            return ""
        # jax writes a wrong gradient of a shard_map into the trace, so one device repeats it.
        is_in_trace = any({"backward", "residual"} & each and "in:shard_map" in each for each in culprit.suspect.traits)
        if not is_in_trace and self._is_wrong_as_written(task, outcome):
            return ""
        fault, line = culprit.fault, culprit.suspect.lines[0] or "an unknown line"
        workaround = f" Workaround: {fault.workaround}" if fault.workaround else ""
        return (
            f"{culprit.suspect.primitive} at {line} triggers the known fault {fault.name}. {fault.reason}{workaround}"
        )
