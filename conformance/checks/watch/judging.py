"""Checks each call that was caught, and keeps a row of results for each function and check."""

import contextlib
import functools
import os
import pickle
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self
from unittest import mock

from shardcheck.meshes import MeshSpec

from ...errors import Inconclusive, NothingTested, NotSharded
from ...faults.excusing import Excuses
from ...faults.matching import fault_while_tracing
from ...faults.outcomes import Outcome
from ...faults.results import Environment
from ...faults.sites import about_known_fault
from ...support.text import first_line
from ...workers.logs import is_runtime_error
from ...workers.sending import Packed
from ...workers.worker import RemoteError, Worker, WorkerDied
from ..audit.audit import audit_in
from ..engine.allowing import ARGUMENTS, MESH, NOTHING, Allowed
from ..steps.against import Against
from ..steps.arguments import ArgumentReport
from ..steps.baseline import Partners
from ..steps.choosing import MOST_DEVICES
from ..steps.match import DependsOnMesh, Match, StepIsWrong, with_retries, worker_for_steps
from ..steps.matching import Matching
from ..steps.meshes import same_in
from .baseline_run import Baseline
from .rows import Row
from .spool import Caught, Function, StoredTrace

RECYCLE_AFTER = 100  # Calls. A worker keeps all that it has compiled.
_BLIND = (
    "its gradients change no result on any data that could be tried, so a wrong gradient would go unnoticed. "
    "Use a learning rate above 0, or check later calls with --first N"
)
_WORKS_UNSHARDED = {
    True: "It works unsharded.",
    False: "It fails unsharded too.",
    None: "It is not known whether it works unsharded.",
}


def _trace_of(caught: Caught) -> Packed:
    return Packed(caught.function.name, StoredTrace(caught), pickle.loads(caught.options))


@dataclass
class _Learnt:
    """What the earlier checks of one call have found out for its later checks.

    Attributes:
        partner: The same call in the baseline, or why there is none.
        is_run_wrongly: The call has failed its first check, so the comparison with the baseline simulates it.
        takes_other_data: Other data can be tried on the call.
    """

    partner: Caught | str = ""
    is_users_mistake: bool = False  # Other meshes would only say the same again.
    is_run_wrongly: bool = False
    takes_other_data: bool = False
    needs_a_partner: bool = False  # The comparison of results has asked for one, and reported if none fits.
    is_settled: bool = False  # A verdict from the baseline makes the comparison with one device unnecessary.


class CallJudge:
    """Runs the checks on the calls that were caught, and collects their results in `rows`.

    Args:
        folder: The folder for temporary files, which are removed with it.
        audit: Whether to audit each call too.
        meshes: The other meshes to compare on. With None there are none, and if it is empty, shardcheck chooses some.
        allowed: The findings that are intended.
        tell: Prints the progress of a long check.
    """

    def __init__(
        self,
        folder: str,
        audit: bool = False,
        meshes: Sequence[MeshSpec] | None = None,
        allowed: Allowed = NOTHING,
        tell: Callable[[str], None] = lambda text: None,
    ):
        self._allowed = allowed
        self._baseline: Baseline | None = None
        self._earlier_calls = ArgumentReport()
        self.layouts_differ = False  # Between the two runs, in some call.
        self.rows: dict[tuple[Function, str], Row] = {}
        self._folder, self._tell = folder, tell
        self._least_devices = 1 if meshes is None else max([MOST_DEVICES, *(mesh.size for mesh in meshes)])
        self._further_checks: dict[str, Callable[[Worker, Caught, Row], None]] = {}
        if meshes is not None:
            self._further_checks["meshes"] = self._compare_on_meshes
        if audit:
            self._further_checks["audit"] = self._audit
        self._workers = contextlib.ExitStack()
        self._worker_with = functools.cache(self._new_worker)
        self._latest: Worker | None = None
        self._calls = 0
        self._learnt = _Learnt()

    def compare_with(self, baseline: Baseline) -> None:
        """Also compare each call with the baseline.

        Call this before `judge`, which must then get the calls in the order in which they were made.
        """
        self._baseline, self._least_devices = baseline, max(self._least_devices, baseline.devices)
        self._further_checks |= {"against": self._compare_with_partner, "arguments": self._compare_arguments}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._workers.close()

    def _new_worker(self, devices: int) -> Worker:
        return self._workers.enter_context(worker_for_steps(max(devices, self._least_devices)))

    def environment(self, devices: int) -> Environment:
        """Return the environment of the latest worker. If there is none, start one with this many `devices`."""
        return with_retries(lambda: Environment.of(self._latest or self._worker_with(devices)))

    def row(self, function: Function, check: str = "") -> Row:
        return self.rows.setdefault((function, check), Row(function, check))

    def _compare(self, worker: Worker, caught: Caught, row: Row) -> None:
        """Compare a call with its unsharded run, and with a mesh of one device if it has a manual region."""

        def keep_for_now(error: AssertionError) -> None:  # It stands if the diagnosis is interrupted.
            row.wrong = [error]
            self._tell(f"  {row.name}: WRONG; looking for the op")

        matching = Matching(worker, _trace_of(caught), keep_for_now, has_run=True)
        on_one_device: Match | Inconclusive
        try:
            if caught.function.is_op:
                match, on_one_device = matching.match_op(), Match(0, [], "")
            else:
                match, on_one_device = matching.match_and_depend(self._allowed)
        except StepIsWrong as error:
            row.mesh_doubts += filter(None, [error.left_unchecked])
            self._learnt.is_users_mistake = isinstance(error, DependsOnMesh) or (
                error.replicas_disagree and not error.fault
            )
            self._learnt.is_run_wrongly = True
            raise
        self._learnt.takes_other_data = not match.lacks_other_data
        if match.is_partial:
            row.not_checked.append(f"too many of its results are inconclusive. {match.text}")
        elif match.shows_nothing:
            row.blind.append(_BLIND)
        else:
            row.right += 1
            row.on_other_data = bool(match.other_data)
            if match.unclear or match.lacks_other_data:
                row.warnings.append(match.text)
        if isinstance(on_one_device, Inconclusive):
            row.mesh_doubts.append(str(on_one_device))
        else:
            self._add_notes(row, on_one_device)

    def _add_notes(self, row: Row, on_meshes: Match) -> None:
        if on_meshes.is_partial:
            row.mesh_doubts.append(f"too many of its results could not be compared. {on_meshes.text}")
        elif on_meshes.has_notes:
            row.warnings[:] = ["\n".join([*row.warnings, on_meshes.text])]
        elif on_meshes.text and not on_meshes.leaves:
            self._tell(f"  {on_meshes.text}")

    def _compare_on_meshes(self, worker: Worker, caught: Caught, row: Row) -> None:
        if self._learnt.is_users_mistake:
            return
        match = same_in(worker, _trace_of(caught), self._allowed)
        if match.leaves:
            row.right += 1
            self._add_notes(row, match)

    def _against(self, worker: Worker, caught: Caught) -> Against:
        if isinstance(partner := self._learnt.partner, str):
            raise Inconclusive(partner)
        own = _trace_of(caught)
        against = Against(worker, replace(own, parcel=Partners(own.parcel, StoredTrace(partner))), self._allowed)
        self.layouts_differ |= against.difference.is_any
        return against

    def _compare_with_partner(self, worker: Worker, caught: Caught, row: Row) -> None:
        learnt = self._learnt
        if learnt.is_users_mistake or self._allowed.in_function(caught.function.name).covers(MESH, "out"):
            return
        learnt.needs_a_partner = True
        against = self._against(worker, caught)
        if not against.difference.is_any:
            return
        learnt.is_settled = against.difference.resizes_each_manual_axis
        match = against.match(learnt.takes_other_data, is_simulated=learnt.is_run_wrongly)
        if match.leaves:
            row.right += 1
            self._add_notes(row, match)
        elif match.text:
            row.not_checked.append(match.text)

    def _compare_arguments(self, worker: Worker, caught: Caught, row: Row) -> None:
        try:
            against = self._against(worker, caught)
        except Inconclusive:
            is_waived = self._allowed.in_function(caught.function.name).covers(ARGUMENTS, "*")
            if self._learnt.needs_a_partner or is_waived:
                return
            raise
        self._earlier_calls = against.arguments(self._earlier_calls)
        if note := against.note_on(self._earlier_calls):
            row.right += 1
            row.warnings.append(note)

    def _settle(self, rows: Mapping[str, Row]) -> None:
        """Drop the doubts about whether a call depends on the mesh, if the baseline has given a verdict on that."""
        own, against = rows[""], rows.get("against")
        if against and against.checked and not against.gaps and self._learnt.is_settled:
            for doubt in own.mesh_doubts:
                self.row(own.function).mesh_doubts.remove(doubt)
            own.mesh_doubts.clear()

    def _audit(self, worker: Worker, caught: Caught, row: Row) -> None:
        audit_in(worker, _trace_of(caught)).assert_clean(self._allowed.in_function(caught.function.name))
        row.right += 1

    def _explain_error(self, worker: Worker, caught: Caught, row: Row) -> None:
        """Describe a call that raised an error, and say whether it works unsharded.

        An error is the program's to deal with. Only an error of XLA's, in a call that works unsharded, is a finding.
        """
        raised: Outcome = pickle.loads(caught.file("raised").read_bytes())
        works, doubt = None, ""
        try:
            if caught.file("trace").exists():
                matching = Matching(worker, _trace_of(caught))
                works = matching.works_unsharded()
                if works and is_runtime_error(raised.error_type):
                    matching.match_op()
            elif caught.file("unsharded").exists():
                works = pickle.loads(caught.file("unsharded").read_bytes())
        except (TypeError, ValueError, RemoteError, WorkerDied) as error:
            doubt = f" ({first_line(str(error))})"
        words = [
            f"{row.name} raised {first_line(raised.message, 600)}",
            f"  {raised.site}",
            _WORKS_UNSHARDED[works] + doubt,
            about_known_fault(fault_while_tracing(Excuses(Environment.of(worker)).live_faults, raised)),
        ]
        row.raised.append("\n".join(filter(None, words)))

    @contextlib.contextmanager
    def _turn_of(self, worker: Worker, row: Row, is_quick: bool) -> Iterator[None]:
        """Record in `row` whatever goes wrong in one check, and leave the worker ready for the next check."""
        started = time.monotonic()
        try:
            with mock.patch.dict(os.environ, TMPDIR=self._folder), mock.patch.object(tempfile, "tempdir", self._folder):
                yield
        except AssertionError as error:
            row.wrong = [error]
        except NotSharded:  # It names an abstract mesh, and ran on one device.
            pass
        except (TypeError, ValueError, WorkerDied, NothingTested) as error:
            row.not_checked.append(str(error))
        except Exception as error:
            words = str(error) if isinstance(error, RemoteError) else f"{type(error).__name__}: {error}"
            row.not_checked.append(f"an internal error of shardcheck, {first_line(words, 600)}. Please report it")
            if os.environ.get("SHARDCHECK_TRACEBACK"):
                raise
        finally:
            row.seconds = time.monotonic() - started
            self.row(row.function, row.check).add(row)
        worker.prepare = None
        self._calls += 1
        # One call must not meet the caches, flags or classes of another. jax's own ops are many, and bring none.
        if not is_quick or row.wrong or row.not_checked or self._calls % RECYCLE_AFTER == 0:
            worker.restart()

    def judge(self, caught: Caught) -> list[Row]:
        """Run every check on one call. Return a row for each check of just this call, and add those to `rows`."""
        function = caught.function
        if caught.why_not:
            self.row(function).not_checked.append(caught.why_not)
            return [Row(function, not_checked=[caught.why_not])]
        if caught.file("raised").exists():
            checks = {"": self._explain_error}
        elif caught.file("trace").exists():
            checks = {"": self._compare, **({} if function.is_op else self._further_checks)}
        else:  # It was given up, and a later line of the journal says why.
            return []
        self._learnt = _Learnt()
        if self._baseline and "against" in checks:
            self._learnt.partner = self._baseline.take_partner(caught)
        rows = {}
        for name, check in checks.items():
            rows[name] = row = Row(function, name)
            with self._turn_of(worker := self._worker_with(caught.devices), row, is_quick=function.is_op):
                self._latest = worker
                with_retries(functools.partial(check, worker, caught, row))
        self._settle(rows)
        caught.remove_files()
        return list(rows.values())
