"""Searches for the first op that goes wrong when sharded, and determines whose fault that is.

This module runs in the process that owns the worker. Looking at an intermediate changes what the compiler chooses, and
can hide the fault, so the search never does that:

1. The function is compiled once more with a name on each op, and the compiler's dump gives each op's layouts.
2. The function is run on one device, an op at a time. Each op is also run alone in those layouts, on correct operands
   (replay.py). The first that fails as the whole function did is the culprit. One that fails in another way is a false
   lead, and is skipped in a further round.
3. If every op is correct alone, the fault needs several. The function is then run with only its first N ops sharded,
   and N is bisected (bisection.py). That assumes that sharding more ops does not hide the fault again, so both ends are
   tried first.

A known fault must not hide a later problem, so step 2 continues past it.
"""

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

import msgspec

from shardcheck.meshes import MeshSpec

from ...errors import UsageError
from ...faults.known import Fault
from ...faults.matching import fitting, of_particular_ops
from ...faults.outcomes import Outcome, outcome_in, outcome_of_death, symptom
from ...faults.results import Environment
from ...faults.scripts import writer_for
from ...hlo.propagation import read_dump
from ...jaxpr.sources import with_callers
from ...support.files import make_folder, write_bytes, write_text
from ...support.text import first_line
from ...workers.worker import OutOfTime, RemoteError, WorkerDied
from ..engine.session import Session, traced
from . import bisection, replay
from .suspects import Suspect, describer_of

SCRIPTS_FOLDER = "shardcheck-findings"
MOST_FALSE_LEADS = 8
BUDGET_SECONDS = 180.0


@dataclass(frozen=True)
class Culprit:
    """The op that is blamed for a failure.

    Attributes:
        fault: The known fault that the op triggers, if any.
        alone: The op also goes wrong with no other op around it.
        further: The later ops that trigger other known faults.
    """

    suspect: Suspect
    outcome: Outcome
    mesh: MeshSpec
    fault: Fault | None
    alone: bool
    further: tuple["Culprit", ...] = ()

    @property
    def users_mistake(self) -> str:
        """A description of the user's mistake, or an empty string if the fault is jax's."""
        if self.fault:
            return ""
        if self.suspect.primitive == "custom_partitioning":
            return "the op's partition rule does not compute what its body does"
        words = frozenset().union(*self.suspect.traits)
        if "diverging" in words:
            return "a collective is inside a branch or loop that only some of its devices enter"
        if not self.suspect.replicas_disagree:
            return ""
        mistake = "replicas disagree. out_specs leaves out an axis over which the result differs."
        if "lost-varying" in words:
            mistake += (
                " Is a pmax of the condition missing? check_vma does not notice a per-device branch or loop condition."
            )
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

    def script(self, environment: Environment) -> str:
        """Return a standalone script that runs just this op, or an empty string if that shows no fault of jax."""
        if self.suspect.source is None or not self.alone or self.users_mistake:
            return ""
        # The message of a wrong value quotes the user's data.
        words = "it gives wrong values" if self.outcome.status == "fail" else self.outcome.message
        writer = writer_for(
            msgspec.structs.replace(self.outcome, message=words), environment, [*filter(None, [self.fault])]
        )
        writer = replace(writer, title=f"{self.suspect.primitive} goes wrong when sharded.\n{writer.title}")
        return writer.write(self.suspect.source)

    def _save_script(self, environment: Environment) -> str:
        """Write the script to a file, and return what the report says about it."""
        text, users_data = self.script(environment), self.suspect.users_data
        if not text:
            return f"`shardcheck repro {self.fault.name}` prints one" if self.fault else ""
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
            return f"{path}\ndata: random data do not trigger it, so {path.with_suffix('.npz')} holds YOUR OWN operands"
        return str(path)

    def describe(self, environment: Environment) -> str:
        """Return the report on this op and the `further` ones, and write their scripts to files."""
        later = [f"A later op goes wrong too:\n{other._details(environment)}" for other in self.further]
        return "\n\n".join([f"The first op that goes wrong:\n{self._details(environment)}", *later])

    def _details(self, environment: Environment) -> str:
        suspect = self.suspect
        lines = [
            *with_callers(suspect.lines),
            ", ".join([f"op: {suspect.primitive}", *suspect.circumstances, f"on mesh {self.mesh.sizes}"]),
            f"operands: {', '.join(suspect.operands[:8])}",
            f"results: {', '.join(suspect.results[:8])}",
            f"run alone: {first_line(self.outcome.message, 200)}"
            if self.alone
            else "run alone: correct. It only goes wrong together with the ops before it.",
            *self._blame(environment),
        ]
        if script := self._save_script(environment):
            lines.append(f"script: {script}")
        return textwrap.indent("\n".join(lines), "  ")


def may_trigger(layout: Any, faults: Sequence[Fault]) -> bool:
    """In a worker, return whether some op could trigger one of these faults, in some layout and on some data."""
    call = traced(layout)
    operations = [traits | {"clamped", "residual"} for traits in describer_of(call).operations()]
    return bool(fitting(faults, operations=operations))


def _is_like(outcome: Outcome, failure: Outcome) -> bool:
    """Return whether a partial run has failed in the same way as the whole function.

    An op alone can hit another fault than the function did, such as an abort in a reshard of its operands or results.
    """
    if outcome.kind == "timeout" or outcome.status == "fail":
        return failure.kind != "crash"
    return (outcome.status, symptom(outcome)) == (failure.status, symptom(failure))


@dataclass(frozen=True)
class NoCulprit:
    """The result of a search that could not name an op, with the reason."""

    why: str


def diagnose(session: Session, layout: Any, failure: Outcome, thorough: bool = True) -> Culprit | NoCulprit:
    """Find the op behind a `failure` of the session's call on this layout, within `BUDGET_SECONDS`.

    Each op is tried alone. If all are correct, a `thorough` search then bisects the whole function.
    """
    with tempfile.TemporaryDirectory() as folder:
        search = _CulpritSearch(session, layout, failure, folder)
        session.worker.deadline = time.monotonic() + BUDGET_SECONDS
        try:
            return search.culprit(thorough)
        except OutOfTime:
            return NoCulprit(f"the search was stopped after {BUDGET_SECONDS:g} s. Try a smaller model")
        except (RemoteError, WorkerDied) as error:
            return NoCulprit(f"the search failed ({first_line(str(error), 200)})")
        finally:
            session.worker.deadline = math.inf


@dataclass
class _CulpritSearch:
    """One run of the search that this module's docstring describes, for one `failure` on one layout."""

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
        return NoCulprit("each op is correct when it is run alone")

    def _with_what_it_hides(self, first: Culprit) -> Culprit:
        """Search on past a known fault, so that it does not hide a later problem.

        Return a later mistake or new fault if there is one. Otherwise return `first`, with any further known faults.
        """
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
        """Return a known fault if replicating the ops with its trigger fixes the function, or else None.

        A fault that needs several ops can appear at a later op than the one that has its trigger.
        """
        worker = self.session.worker
        for fault in of_particular_ops(fitting(self.session.known_faults, self.failure)):
            with contextlib.suppress(WorkerDied):  # Then replicating has not fixed it.
                if worker.call(bisection.is_fixed_by_replicating, self.layout, fault, timeout=self.session.patience):
                    return fault
            worker.make_sure_it_works()
        return None

    def _alone(self, passing_over: Sequence[Fault] = ()) -> tuple[Suspect, Outcome] | None:
        """Find the first op that fails alone as the whole function did (step 2), ignoring the given faults."""
        cleared: list[int] = []
        for _ in range(MOST_FALSE_LEADS):
            tried: list[Suspect] = []
            try:
                found = self._call(replay.first_wrong_op, cleared, passing_over, answer=tried.append)
            except WorkerDied as death:
                found = (tried[-1], outcome_of_death(death)) if tried else None
            if found is None:
                return None
            if _is_like(found[1], self.failure) and not found[0].known_fault(found[1], passing_over):
                return found
            self.session.worker.make_sure_it_works()
            cleared.append(found[0].number)
        return None

    def _after_others(self, pinned: bool) -> Suspect | None:
        """Bisect for the first op that makes the function fail when it and all earlier ops are sharded (step 3)."""
        numbers = self._call(bisection.compiled_ops)

        def fails_with(number: int) -> bool:
            outcome = self._outcome(bisection.try_sharded_up_to, number + 1, pinned)
            return outcome.failed and _is_like(outcome, self.failure)

        if not numbers or not fails_with(numbers[-1]) or fails_with(-1):
            return None
        first = numbers[bisect.bisect_left(numbers, True, hi=len(numbers) - 1, key=fails_with)]
        return self._call(bisection.describe_op, first)
