"""The owner's side of a diagnosis: narrows a failure down to one op, and says whose fault it is."""

import bisect
import contextlib
import hashlib
import math
import tempfile
import textwrap
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from shardcheck.meshes import MeshSpec

from ...errors import UsageError
from ...faults.known import ANYTHING, Fault
from ...faults.occurrences import where_it_shows
from ...faults.outcomes import Outcome, kind_of, outcome_in, symptom
from ...faults.results import Environment
from ...generators.scripts import mesh_source, script_opening
from ...hlo.propagation import read_dump
from ...jaxpr.reading import walk
from ...support.files import make_folder, write_bytes, write_text
from ...support.source_lines import with_code
from ...support.text import first_line
from ...workers.worker import OutOfTime, RemoteError, WorkerDied
from ..engine.session import Session, traced
from . import bisection, replay
from .suspects import Suspect, traits_in_any_layout

SCRIPTS_FOLDER = "shardcheck-findings"
MOST_FALSE_LEADS = 8
BUDGET_SECONDS = 180.0


@dataclass(frozen=True)
class Culprit:
    """`alone`: it also goes wrong with no other op around it. `fault` is the known one that it meets, if any.

    `further` are the later ops that meet other known faults.
    """

    suspect: Suspect
    outcome: Outcome
    mesh: MeshSpec
    fault: Fault | None
    alone: bool
    further: tuple["Culprit", ...] = ()

    @property
    def users_mistake(self) -> str:
        """Empty where the fault is jax's."""
        if self.fault:
            return ""
        if self.suspect.primitive == "custom_partitioning":
            return "the op's partition rule does not compute what its body does"
        words = frozenset().union(*self.suspect.traits)
        if "diverging" in words:
            return "a collective stands in a branch or loop that not all of its devices enter"
        if not self.suspect.replicas_disagree:
            return ""
        mistake = "replicas disagree. out_specs leaves out an axis over which the result differs: is a psum missing?"
        if "lost-varying" in words:
            mistake += " Or a pmax of the condition? jax's replication check misses what a branch or loop decides."
        return mistake

    def _blame(self, environment: Environment) -> list[str]:
        if self.users_mistake:
            return [f"whose fault: yours: {self.users_mistake}"]
        if not self.fault:
            return [f"whose fault: a new one in jax {environment.jax}. Please report it to jax."]
        lines = [f"whose fault: jax's, the known fault {self.fault.name}. {self.fault.reason}"]
        if self.fault.workaround:
            lines.append(f"workaround: {self.fault.workaround}")
        if self.fault.link:
            lines.append(f"report: {self.fault.link}")
        return lines

    def _script(self, environment: Environment) -> str:
        """Writes it, and says where."""
        if not self.suspect.script.body or not self.alone:
            return f"`shardcheck repro {self.fault.name}` prints one" if self.fault else ""
        versions = f"jax {environment.jax} with jaxlib {environment.jaxlib}"
        title = f"{self.suspect.primitive} goes wrong when sharded, on {versions}."
        # The message of a wrong value quotes the user's data.
        title += "\nIt gives wrong values." if self.outcome.is_wrong_value else f"\n{first_line(self.outcome.message)}"
        if self.fault:
            title += f"\n{where_it_shows(self.fault)}"
        opening = script_opening(title, self.mesh)
        if self.suspect.needs_x64:
            opening += 'jax.config.update("jax_enable_x64", True)\n'
        text = f"{opening}mesh = {mesh_source(self.suspect.source_mesh)}\n\n{self.suspect.script.body}"
        users_data = self.suspect.script.users_data
        digest = hashlib.sha256(text.encode() + users_data).hexdigest()[:8]
        path = Path(SCRIPTS_FOLDER, f"{self.suspect.primitive}-{digest}.py")
        try:
            make_folder(path.parent)
            write_text(path, text)
            if users_data:
                write_bytes(path.with_suffix(".npz"), users_data)
        except UsageError as error:
            return f"not written ({error})"
        if users_data:
            return f"{path}\ndata: made-up ones do not show it, so {path.with_suffix('.npz')} holds YOUR OWN operands"
        return str(path)

    def describe(self, environment: Environment) -> str:
        later = [f"A later op goes wrong too:\n{other._details(environment)}" for other in self.further]
        return "\n\n".join([f"The first op that goes wrong:\n{self._details(environment)}", *later])

    def _details(self, environment: Environment) -> str:
        suspect = self.suspect
        lines = [with_code(suspect.lines[0])]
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
        return textwrap.indent("\n".join(lines), "  ")


def may_trigger(layout: Any, faults: Sequence[Fault]) -> bool:
    """In a worker: whether some op would have the trigger of one of these faults, in some layout and on some data."""
    call = traced(layout)
    operations = [traits_in_any_layout(call, place) | {"clamped", "residual"} for place in walk(call.jaxpr)]
    return any(fault.is_triggered_by(operations) for fault in faults if ANYTHING not in fault.trigger)


def _is_like(outcome: Outcome, failure: Outcome) -> bool:
    """An op alone can meet another fault than the function did, such as an abort in a reshard at its edges."""
    if kind_of(outcome.status, "", outcome.message) == "timeout" or outcome.status == "fail":
        return failure.status != "crash" or kind_of(failure.status, "", failure.message) == "timeout"
    return (outcome.status, symptom(outcome)) == (failure.status, symptom(failure))


@dataclass(frozen=True)
class NoCulprit:
    """Why no op could be named."""

    why: str


def diagnose(session: Session, layout: Any, failure: Outcome, thorough: bool = True) -> Culprit | NoCulprit:
    """Tries each op alone. If all are right, a `thorough` search bisects the whole function."""
    with tempfile.TemporaryDirectory() as folder:
        search = _Search(session, layout, failure, folder)
        session.worker.deadline = time.monotonic() + BUDGET_SECONDS
        try:
            return search.culprit(thorough)
        except OutOfTime:
            return NoCulprit(f"the search for it was ended after {BUDGET_SECONDS:g} s. A smaller model is quicker")
        except (RemoteError, WorkerDied) as error:
            return NoCulprit(f"the search for it failed ({first_line(str(error), 200)})")
        finally:
            session.worker.deadline = math.inf


def named_by_message(session: Session, failure: Outcome) -> Fault | None:
    faults = (fault for fault in session.known_faults if ANYTHING in fault.trigger and fault.has_symptom(failure))
    return next(faults, None)


@dataclass
class _Search:
    session: Session
    layout: Any
    failure: Outcome
    folder: str  # For the compiler's dump.

    def _call(self, function: Callable, *arguments: Any, **options: Any) -> Any:
        timeout = self.session.patience
        return self.session.worker.call(function, self.layout, self.folder, *arguments, timeout=timeout, **options)

    def _outcome(self, function: Callable, *arguments: Any) -> Outcome:
        timeout = self.session.patience
        return outcome_in(self.session.worker, function, self.layout, self.folder, *arguments, timeout=timeout)

    def culprit(self, thorough: bool) -> Culprit | NoCulprit:
        self._outcome(replay.observe_layouts)
        if not read_dump(self.folder):
            return NoCulprit("the compiler wrote no dump of its layouts")
        if found := self._alone():
            return self._with_what_it_hides(self._blamed(*found, alone=True))
        for pinned in (True, False) if thorough else ():
            if suspect := self._after_others(pinned):
                culprit = self._blamed(suspect, self.failure, alone=False)
                if culprit.fault or culprit.users_mistake:
                    return culprit
                return replace(culprit, fault=self._fault_of_another_op())
        return NoCulprit("each is right alone")

    def _with_what_it_hides(self, first: Culprit) -> Culprit:
        """A known fault must not hide a mistake, a new fault or another known one further on."""
        known = [first]
        while first.fault and self.failure.status == "fail":
            found = self._alone([culprit.fault for culprit in known if culprit.fault])
            if found is None:
                break
            known.append(self._blamed(*found, alone=True))
            if not known[-1].fault:
                return known[-1]
        return replace(first, further=tuple(known[1:]))

    def _blamed(self, suspect: Suspect, outcome: Outcome, *, alone: bool) -> Culprit:
        fault = suspect.known_fault(outcome, self.session.known_faults)
        return Culprit(suspect, outcome, self.session.mesh_of(self.layout), fault, alone)

    def _fault_of_another_op(self) -> Fault | None:
        """A fault that needs several ops can show at a later one than that which has its trigger."""
        for fault in self.session.known_faults:
            if fault.has_symptom(self.failure) and ANYTHING not in fault.trigger:
                with contextlib.suppress(WorkerDied):  # Then replicating has not fixed it.
                    if self._call(bisection.is_fixed_by_replicating, fault):
                        return fault
                self.session.worker.make_sure_it_works()
        return None

    def _alone(self, passing_over: Sequence[Fault] = ()) -> tuple[Suspect, Outcome] | None:
        cleared: list[int] = []
        for _ in range(MOST_FALSE_LEADS):
            tried: list[Suspect] = []
            try:
                found = self._call(replay.first_wrong_op, cleared, passing_over, answer=tried.append)
            except WorkerDied as death:
                found = (tried[-1], Outcome(death.status, str(death))) if tried else None
            if found is None:
                return None
            if _is_like(found[1], self.failure) and not found[0].known_fault(found[1], passing_over):
                return found
            self.session.worker.make_sure_it_works()
            cleared.append(found[0].number)
        return None

    def _after_others(self, pinned: bool) -> Suspect | None:
        numbers = self._call(bisection.compiled_ops)

        def fails_with(number: int) -> bool:
            outcome = self._outcome(bisection.try_sharded_up_to, number + 1, pinned)
            return outcome.failed and _is_like(outcome, self.failure)

        if not numbers or not fails_with(numbers[-1]) or fails_with(-1):
            return None
        first = numbers[bisect.bisect_left(numbers, True, hi=len(numbers) - 1, key=fails_with)]
        return self._call(bisection.describe_op, first)
