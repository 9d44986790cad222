"""The owner's side of a diagnosis: narrows a failure down to one op, and says whose fault it is."""

import bisect
import hashlib
import tempfile
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from shardcheck.meshes import MeshSpec

from ...compat.jaxprs import walk
from ...errors import UsageError
from ...isolation.scripts import mesh_source, script_opening
from ...isolation.worker import RemoteError, Worker, WorkerDied
from ...support.files import make_folder, write_text
from ...support.text import first_line
from ..faults import ANYTHING, Fault
from ..outcomes import Outcome, kind_of, outcome_in, symptom
from ..results import Environment
from ..traits import traits_of
from . import company, replay
from .subject import SubjectMaker
from .suspects import Suspect

SCRIPTS_FOLDER = "shardcheck-findings"
MOST_FALSE_LEADS = 8


@dataclass(frozen=True)
class Culprit:
    """`alone`: it also goes wrong with no other op around it. `fault` is the known one that it meets, if any."""

    suspect: Suspect
    outcome: Outcome
    mesh: MeshSpec
    fault: Fault | None
    alone: bool

    @property
    def users_mistake(self) -> str:
        """Empty where the fault is jax's."""
        if self.fault:
            return ""
        if self.suspect.primitive == "custom_partitioning":
            return "the op's partition rule does not compute what its body does"
        if any("diverging" in traits for traits in self.suspect.traits):
            return "a collective stands in a branch or loop that not all of its devices enter"
        if self.outcome.error_type == replay.REPLICAS_DISAGREE:
            return "replicas disagree. out_specs leaves out an axis over which the result differs: is a psum missing?"
        return ""

    def _blame(self, environment: Environment) -> list[str]:
        if self.users_mistake:
            return [f"whose fault: yours: {self.users_mistake}"]
        if not self.fault:
            return [f"whose fault: a new one in jax {environment.jax}. Please report it to jax."]
        lines = [f"whose fault: jax's, the known fault {self.fault.name}. {self.fault.reason}"]
        if self.fault.workaround:
            lines.append(f"workaround: {self.fault.workaround}")
        return [*lines, f"report: {self.fault.link}"] if self.fault.link else lines

    def _script(self, environment: Environment) -> str:
        """Writes it, and says where."""
        if not self.suspect.source or not self.alone:
            return f"`shardcheck repro {self.fault.name}` prints one" if self.fault else ""
        versions = f"jax {environment.jax} with jaxlib {environment.jaxlib}"
        title = f"{self.suspect.primitive} goes wrong when sharded, on {versions}."
        opening = script_opening(f"{title}\n{first_line(self.outcome.message)}", self.mesh)
        text = f"{opening}mesh = {mesh_source(self.suspect.source_mesh)}\n\n{self.suspect.source}"
        path = Path(SCRIPTS_FOLDER, f"{self.suspect.primitive}-{hashlib.sha256(text.encode()).hexdigest()[:8]}.py")
        try:
            make_folder(path.parent)
            write_text(path, text)
        except UsageError as error:
            return f"not written ({error})"
        return str(path)

    def describe(self, environment: Environment) -> str:
        suspect = self.suspect
        lines = [f"{suspect.lines[0] or 'unknown line'}: {suspect.code}".removesuffix(": ")]
        lines += [f"called from {line}" for line in suspect.lines[1:3]]
        lines += [
            ", ".join([f"op: {suspect.primitive}", *suspect.circumstances, f"on mesh {self.mesh.sizes}"]),
            f"operands: {', '.join(suspect.operands[:8])}",
            f"results: {', '.join(suspect.results[:8])}",
            f"alone: {first_line(self.outcome.message, 200)}"
            if self.alone
            else "alone: right. It needs the ops before it.",
            *self._blame(environment),
        ]
        if not self.users_mistake and (script := self._script(environment)):
            lines.append(f"script: {script}")
        return "The first op that goes wrong:\n" + textwrap.indent("\n".join(lines), "  ")


def may_trigger(make: SubjectMaker, faults: Sequence[Fault]) -> bool:
    """In a worker: whether some op would have the trigger of one of these faults, in some layout and on some data."""
    subject = make()
    operations = [traits_of(place, subject.mesh_spec, lambda _: None) | {"clamped"} for place in walk(subject.jaxpr)]
    return any(fault.is_triggered_by(operations) for fault in faults if ANYTHING not in fault.trigger)


def _is_like(outcome: Outcome, failure: Outcome) -> bool:
    """An op alone can meet another fault than the function did, such as an abort in a reshard at its edges."""
    if kind_of(outcome.status, "", outcome.message) == "timeout" or outcome.status == "fail":
        return failure.status != "crash" or kind_of(failure.status, "", failure.message) == "timeout"
    return (outcome.status, symptom(outcome)) == (failure.status, symptom(failure))


@dataclass
class Diagnosis:
    """`known` lists the faults of the worker's release."""

    worker: Worker
    make: SubjectMaker
    mesh: MeshSpec
    known: Sequence[Fault]
    timeout: float

    def culprit(self, failure: Outcome, thorough: bool = True) -> Culprit | None:
        """Tries each op alone. If all are right, a `thorough` search bisects the whole function."""

        def search(folder: str) -> Culprit | None:
            if found := self._alone(folder, failure):
                return self._blamed(*found, alone=True)
            for pinned in (True, False) if thorough else ():
                if found := self._in_company(folder, failure, pinned):
                    return self._blamed(*found, alone=False)
            return None

        return self._with_layouts(search)

    def hidden_culprit(self) -> Culprit | None:
        """For results that rounding moves too far to tell: an op that triggers a known fault, and is wrong alone."""
        silent = [fault for fault in self.known if fault.kind == "wrong-value"]
        if not self.worker.call(may_trigger, self.make, silent, timeout=self.timeout):
            return None

        def search(folder: str) -> Culprit | None:
            found = self.worker.call(replay.wrong_op_with_trigger, self.make, folder, silent, timeout=self.timeout)
            return self._blamed(*found, alone=True) if found else None

        return self._with_layouts(search)

    def _with_layouts(self, search: Callable[[str], Culprit | None]) -> Culprit | None:
        with tempfile.TemporaryDirectory() as folder:
            try:
                outcome_in(self.worker, replay.observe_layouts, self.make, folder, timeout=self.timeout)
                return search(folder)
            except (RemoteError, WorkerDied):  # The failure itself is still reported.
                return None

    def _blamed(self, suspect: Suspect, outcome: Outcome, *, alone: bool) -> Culprit:
        fits = lambda fault: fault.has_symptom(outcome) and fault.is_triggered_by(suspect.traits)
        return Culprit(suspect, outcome, self.mesh, next(filter(fits, self.known), None), alone)

    def _alone(self, folder: str, failure: Outcome) -> tuple[Suspect, Outcome] | None:
        cleared: list[int] = []
        for _ in range(MOST_FALSE_LEADS):
            tried: list[Suspect] = []
            try:
                found = self.worker.call(
                    replay.first_wrong_op, self.make, folder, cleared, timeout=self.timeout, answer=tried.append
                )
            except WorkerDied as death:
                found = (tried[-1], Outcome(death.status, str(death))) if tried else None
            if found is None or _is_like(found[1], failure):
                return found
            self.worker.make_sure_it_works()
            cleared.append(found[0].number)
        return None

    def _in_company(self, folder: str, failure: Outcome, pinned: bool) -> tuple[Suspect, Outcome] | None:
        numbers = self.worker.call(company.compiled_ops, self.make, folder, timeout=self.timeout)

        def fails_with(number: int) -> bool:
            outcome = outcome_in(
                self.worker, company.try_sharded_up_to, self.make, folder, number + 1, pinned, timeout=self.timeout
            )
            return outcome.failed and _is_like(outcome, failure)

        if not numbers or not fails_with(numbers[-1]) or fails_with(-1):
            return None
        first = numbers[bisect.bisect_left(numbers, True, hi=len(numbers) - 1, key=fails_with)]
        return self.worker.call(company.describe_op, self.make, folder, first, timeout=self.timeout), failure
