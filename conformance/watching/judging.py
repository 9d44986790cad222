"""Has the engine judge each call that was caught, and keeps a result for each function."""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Self

from shardcheck.meshes import MeshSpec

from ..compat.interception import silence_callbacks
from ..errors import NothingTested, NotSharded
from ..isolation.sending import Packed
from ..isolation.worker import RemoteError, Worker, WorkerDied
from ..steps.across import MOST_DEVICES, same_in
from ..steps.audit import audit_in
from ..steps.match import Match, worker_for_steps
from ..steps.matching import match_in
from ..verdicts.faults import known_faults
from ..verdicts.results import Environment, Result
from .spool import Caught, Function

FAMILY = "watch"


@dataclass
class Row:
    """One check of one function, over all its calls that were caught. `check` is empty for the plain comparison."""

    function: Function
    check: str
    right: int = 0
    wrong: list[AssertionError] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    seconds: float = 0.0

    @property
    def file(self) -> str:
        path = self.function.file
        return path.rpartition(f"-packages{os.sep}")[2].removeprefix(os.getcwd() + os.sep)

    @property
    def place(self) -> str:
        return f"{self.file}:{self.function.line}"

    def result(self, case_id: str, command: str) -> Result:
        result = Result(case_id, "pass", True, "\n".join(self.warnings), round(self.seconds, 3))
        if self.wrong:
            error = self.wrong[0]
            result.status, result.expected = getattr(error, "status", "fail"), False
            result.message, result.command = str(error), command
            result.error_type = type(error).__name__ if self.check == "audit" else "WrongValue"
            if fault := known_faults().get(getattr(error, "fault", "")):
                result.fault, result.reason, result.workaround = fault.name, fault.reason, fault.workaround
        elif not self.right:
            result.status, result.message = "skip", f"not checked: {self.not_checked[0]}"
        return result


def _audited(worker: Worker, packed: Packed) -> tuple[None, list[str]]:
    audit_in(worker, packed).assert_clean()
    return None, []


class CallJudge:
    """`meshes` is None for no comparison on other meshes, and empty for meshes of our choice."""

    def __init__(self, audit: bool = False, meshes: Sequence[MeshSpec] | None = None):
        self.rows: dict[tuple[Function, str], Row] = {}
        self._meshes = meshes
        self._checks: dict[str, Callable[[Worker, Packed], tuple[Match | None, list[str]]]] = {"": match_in}
        if meshes is not None:
            self._checks["meshes"] = lambda worker, packed: same_in(worker, packed, meshes or None, ())
        if audit:
            self._checks["audit"] = _audited
        self._workers = contextlib.ExitStack()
        self._worker_with = functools.cache(self._new_worker)
        self._latest: Worker | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._workers.close()

    def _new_worker(self, devices: int) -> Worker:
        if self._meshes is not None:
            devices = max(devices, MOST_DEVICES, *(mesh.size for mesh in self._meshes))
        worker = self._workers.enter_context(worker_for_steps(devices))
        worker.set_up = silence_callbacks
        return worker

    def environment(self, devices: int) -> Environment:
        """`devices` counts only if no call was caught."""
        return Environment.of(self._latest or self._worker_with(devices))

    def _row(self, function: Function, check: str) -> Row:
        return self.rows.setdefault((function, check), Row(function, check))

    def leave_unchecked(self, caught: Caught, why: str) -> None:
        self._row(caught.function, "").not_checked.append(why)

    def judge(self, caught: Caught) -> None:
        if caught.packed is None:
            self.leave_unchecked(caught, caught.why_not)
            return
        for name, check in self._checks.items():
            row, started = self._row(caught.function, name), time.monotonic()
            worker = self._latest = self._worker_with(caught.devices)
            try:
                _, warnings = check(worker, caught.packed)
            except AssertionError as error:
                if getattr(error, "status", "") == "error":  # In the program it did not raise.
                    row.not_checked.append(f"it raises when it is run again: {error}")
                else:
                    row.wrong.append(error)
            except NotSharded:  # A pmap or a shard_map on one device.
                if not (row.right or row.wrong or row.not_checked):
                    del self.rows[caught.function, name]
                return
            except (TypeError, ValueError, RemoteError, WorkerDied, NothingTested) as error:
                row.not_checked.append(str(error))
            else:
                row.right += 1
                row.warnings += warnings
            finally:  # A copy of one call must not meet the caches, options or classes of another.
                worker.prepare = None
                worker.restart()
            row.seconds += time.monotonic() - started
