"""Turns failures into findings. Each cause gets one finding, which is shrunk and confirmed."""

import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..faults.excusing import Excuses
from ..faults.results import Dismissal
from ..generators.programs.shrink import GiveUp
from ..support.files import make_folder
from ..support.processes import cpu_seconds
from ..support.text import first_line
from ..workers.backends import IMPATIENT_FLAGS
from ..workers.commands import Finished, run_command
from ..workers.variables import neutral_variables
from ..workers.worker import Worker
from .findings import PROGRAM_SECONDS, Finding

# Shrinking is limited by tries and not by time, so that it ends at the same program on every machine.
MOST_TRIES = {"timeout": 10, "crash": 60}
USUAL_TRIES = 90
KNOWN_TRIES = 10  # `shardcheck repro` has the smallest script of a known fault already.
SAVED_DISMISSALS = 100


class Triage:
    """Collects the findings of a fuzzing run, whose threads share it. Shrinking stops once `out_of_time` is true."""

    def __init__(self, excuses: Excuses, folder: Path, out_of_time: Callable[[], bool] = lambda: False):
        self.known, self.environment = excuses.live_faults, excuses.environment
        self.folder, self.out_of_time = folder, out_of_time
        self.findings: list[Finding] = []
        self.dismissals: list[Dismissal] = []
        self._lock = threading.RLock()

    def examine(self, worker: Worker, failure: Finding) -> Finding | None:
        """Shrinks, confirms and saves a failure. Returns its finding if this run has not seen its cause before."""
        failure.known = failure.fault_among(worker, self.known)
        if failure.replayed:
            return self._admit(worker, [failure])
        is_told_apart = failure.known or failure.signature[1]
        if is_told_apart and self._counted_as_hit(failure):
            return None
        started, candidates = time.monotonic(), [failure]
        candidates.insert(0, self._shrunk(worker, failure, in_detail=False))
        if self._counted_as_hit(candidates[0]):
            return None
        if not candidates[0].known:
            candidates.insert(0, self._shrunk(worker, candidates[0], in_detail=True))
        for candidate in candidates:
            candidate.shrink_seconds = time.monotonic() - started
        return self._admit(worker, candidates)

    def _counted_as_hit(self, failure: Finding) -> bool:
        with self._lock:
            for finding in self.findings:
                if finding.has_cause_of(failure):
                    finding.hits += 1
                    return True
        return False

    def _try(self, worker: Worker, like: Finding, program: Any) -> Finding | None:
        """Runs `program`, and returns its failure if that has the same signature as `like`."""
        again = replace(like, program=program, outcome=like.outcome_of(worker, program))
        return again if again.signature == like.signature else None

    def _shrunk(self, worker: Worker, failure: Finding, in_detail: bool) -> Finding:
        best = failure
        tries = iter(range(KNOWN_TRIES if failure.known else MOST_TRIES.get(failure.kind, USUAL_TRIES)))

        def still_fails(program: Any) -> bool:
            nonlocal best
            if next(tries, None) is None or self.out_of_time():
                raise GiveUp
            again = self._try(worker, failure, program)
            if again is None:
                return False
            again.known = again.fault_among(worker, self.known)
            if again.known != best.known:  # Shrinking must not turn one fault, new or known, into another.
                return False
            best = again
            return True

        failure.shrink(still_fails, in_detail)
        return best

    def _admit(self, worker: Worker, candidates: list[Finding]) -> Finding | None:
        """Saves and returns the first candidate that can be confirmed. The candidates come smallest first."""
        doubt = ""
        for candidate in {id(candidate): candidate for candidate in candidates}.values():
            if self._counted_as_hit(candidate):
                return None
            doubt = self._doubt(worker, candidate)
            if not doubt:
                with self._lock:
                    if self._counted_as_hit(candidate):
                        return None
                    candidate.found_after_cpu_seconds = cpu_seconds(os.getpid())
                    candidate.save(self.folder, self.environment)
                    self.findings.append(candidate)
                return candidate
        self._dismiss(candidates[0], doubt)
        return None

    def _dismiss(self, failure: Finding, reason: str) -> None:
        with self._lock:
            self.dismissals.append(Dismissal(reason, first_line(failure.outcome.message), failure.as_json()))
            if len(self.dismissals) <= SAVED_DISMISSALS and not failure.replayed:
                failure.save(make_folder(self.folder / "dismissed"), self.environment)

    def _doubt(self, worker: Worker, finding: Finding) -> str:
        if doubt := finding.doubt(worker):
            return doubt
        return "" if self._fails_alone(worker, finding) else "does not fail alone at default flags"

    def _fails_alone(self, worker: Worker, finding: Finding) -> bool:
        """Whether the failure repeats in a fresh process, at XLA's default flags.

        For a new finding its script is run, because the script is what gets reported. For a known one, restarting the
        worker is enough.
        """
        if finding.known:
            worker.restart(flags=IMPATIENT_FLAGS)
            again = self._try(worker, finding, finding.program)
            worker.restart()
            return again is not None
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "reproducer.py")
            path.write_text(finding.script(self.environment), encoding="utf-8")
            return _shows(finding, run_command([sys.executable, path], PROGRAM_SECONDS, neutral_variables()))


def _shows(finding: Finding, run: Finished) -> bool:
    """Whether the run of a script failed in the same way as the finding."""
    if run.status is None:
        return finding.kind == "timeout"
    if run.status not in (0, 1, 77):
        return finding.kind in ("crash", "timeout")
    raised = {"fail": "AssertionError", "error": finding.outcome.error_type}.get(finding.outcome.status)
    return run.status == 1 and raised is not None and raised in run.output
