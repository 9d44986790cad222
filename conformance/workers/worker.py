"""Calls a function in other processes, and survives whatever it does."""

import enum
import math
import pickle
import signal
import socket
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import wait
from typing import Any, NoReturn, Self

from ..errors import Inconclusive, NothingTested, NotSharded, UsageError
from ..support.signals import how_it_ended
from . import boot
from .backends import FAST_FLAGS, TPU_VARIABLES, describe_release
from .process import Process
from .target import Target
from .variables import neutral_variables

FAST_VARIABLES = {"OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "2"}
RECYCLE_BYTES = 700 * 2**20  # Each live executable keeps about a MiB and 31 memory maps.
RUNAWAY_BYTES = 4 * 2**30
START_SECONDS = 180.0
GRACE_SECONDS = 3.0  # For the other processes, once one has given up.


class Cause(enum.StrEnum):
    """Why a call gave no answer."""

    ABORT = enum.auto()
    OUT_OF_MEMORY = enum.auto()
    STUCK = enum.auto()
    STILL_BUSY = enum.auto()


class WorkerDied(Exception):
    """A call aborted, hung or ran out of memory. The worker is ready for the next call."""

    def __init__(self, cause: Cause, message: str):
        super().__init__(message)
        self.cause = cause


class WorkerKilled(Exception):
    """Another process killed the worker's child with a signal. The worker is ready for the next call."""


class OutOfTime(Exception):
    """The worker's `deadline` has passed. It is ready for the next call."""


class RemoteError(RuntimeError):
    """The function that was called in the worker raised an exception."""


class Worker:
    """Runs functions in child processes that have their own fake devices, and survives their aborts and hangs.

    There is one child for each of the target's processes, and a call goes to all of them. `flags` are XLA flags, each
    used if the release has it. `prepare` runs in every fresh child, after its backend starts. A child is replaced after
    an abort or a hang, and once it has used `recycle_bytes`.
    """

    def __init__(
        self,
        target: Target | None = None,
        *,
        partitioner: str | None = None,
        flags: Sequence[str] = FAST_FLAGS,
        preload: Sequence[str] = (),
        recycle_bytes: float = RECYCLE_BYTES,
        runaway_bytes: float = RUNAWAY_BYTES,
    ):
        self.target, self.partitioner = target or Target(), partitioner
        self.recycle_bytes, self.runaway_bytes = recycle_bytes, runaway_bytes
        self.tells_kills_apart = False  # Whether a kill from outside raises `WorkerKilled`, or counts as an abort.
        self.deadline = math.inf  # By `time.monotonic`, for all calls together.
        self.prepare: tuple[Callable, tuple] | None = None
        self.peak_bytes = 0
        self._flags = list(flags)
        self._accepted: list[str] | None = None  # Those of `flags` that this release has, once that is known.
        self._release: dict[str, Any] = {}
        self.target.require_installed()
        variables = {**FAST_VARIABLES, **neutral_variables(), **TPU_VARIABLES}
        self._processes = [Process([boot.__name__, *preload], variables) for _ in range(self.target.processes)]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def release(self) -> dict[str, Any]:
        """Returns the versions, device count and partitioner that the children have."""
        if not self._release:
            self._start()
        return self._release

    def call(self, function: Callable, *arguments: Any, timeout: float = 60, answer: Callable | None = None) -> Any:
        """Calls a function in the worker. `answer` replies to each `server.ask`, which also restarts the `timeout`."""
        return self.call_each(function, *arguments, timeout=timeout, answer=answer)[0]

    def call_each(
        self,
        function: Callable,
        *arguments: Any,
        timeout: float = 60,
        answer: Callable | None = None,
        gave_up: Callable[[Any], bool] = lambda value: False,
    ) -> list[Any]:
        """Calls a function in every process, and returns their values.

        Once `gave_up` is true of one value, the other processes may wait for ever, so late ones are left out.
        """
        if self._processes[0].tasks is None:
            self._start()
        request = pickle.dumps((function, arguments))
        values, peak = self._exchange([request] * len(self._processes), timeout, answer, gave_up)
        if peak > self.recycle_bytes:
            self.restart()
        return values

    def make_sure_it_works(self) -> None:
        """Restarts a worker that can no longer compute. On some releases, one failed run breaks all later ones."""
        try:
            self.call(boot.use_every_device, timeout=10)
        except (WorkerDied, RemoteError):
            self.restart()

    def restart(self, flags: Sequence[str] | None = None) -> None:
        """Ends the children. The next call gets fresh ones, with these of the worker's flags if any are given."""
        for process in self._processes:
            process.end_child()
        if flags is not None:
            self._start(flags)

    def interrupt(self) -> None:
        for process in self._processes:
            process.interrupt()

    def close(self) -> None:
        for process in self._processes:
            process.close()

    def _boot(self, flags: Sequence[str], target: Target) -> None:
        self.restart()
        port = 0
        if target.processes > 1:
            with socket.create_server(("127.0.0.1", 0)) as probe:
                port = probe.getsockname()[1]
        for process in self._processes:
            process.fork()
        calls = [(boot.boot, (target, flags, self.partitioner, port, index)) for index in range(len(self._processes))]
        self._exchange([pickle.dumps(call) for call in calls], START_SECONDS)

    def _accepts(self, flag: str) -> bool:
        try:
            self._boot([flag], Target(devices=1))
        except (WorkerDied, RemoteError):
            return False
        return True

    def _start(self, only: Sequence[str] | None = None) -> None:
        if self._accepted is None:
            self._accepted = [flag for flag in self._flags if self._accepts(flag)]
        everywhere = lambda *call: self._exchange([pickle.dumps(call)] * len(self._processes), START_SECONDS)[0][0]
        try:
            self._boot([flag for flag in self._accepted if only is None or flag in only], self.target)
            self._release = self._release or everywhere(describe_release, ())
        except (WorkerDied, RemoteError) as error:
            raise NothingTested(f"jax does not start for {self.target.platform}: {error}") from None
        used = self._release["partitioner"]
        if self.partitioner not in (None, used):
            raise UsageError(
                f"jax {self._release['jax']} has no {self.partitioner} partitioner: it always lowers for {used}. "
                "Drop --partitioner, or use another release."
            )
        if self.prepare:
            everywhere(*self.prepare)

    def _exchange(
        self,
        requests: Sequence[bytes],
        timeout: float,
        answer: Callable | None = None,
        gave_up: Callable[[Any], bool] = lambda value: False,
    ) -> tuple[list[Any], int]:
        """Returns the values, and the most memory that a child has used."""
        for process, request in zip(self._processes, requests):
            process.send(request)
        try:
            replies = self._replies(timeout, answer, gave_up)
        except BaseException:
            self.restart()  # Otherwise a late reply would answer the next call.
            raise
        peak = max(peak for _, _, peak in replies)
        self.peak_bytes = max(self.peak_bytes, peak)
        endings = {kind == "error" or gave_up(value) for kind, value, _ in replies}
        if len(replies) < len(requests) or len(endings) > 1:  # The processes are no longer in step.
            self.restart()
        for kind, value, _ in replies:
            if kind == "error":
                _raise_here(*value)
        return [value for _, value, _ in replies], peak

    def _replies(self, timeout: float, answer: Callable | None, gave_up: Callable[[Any], bool]) -> list[tuple]:
        waiting: dict[Any, Process] = {process.tasks: process for process in self._processes}
        replies: dict[Process, tuple] = {}
        # Every process asks the same questions, so each is answered once.
        answers: list[Any] = []
        asked = dict.fromkeys(waiting, 0)
        deadline, end_of_grace = time.monotonic() + timeout, math.inf
        while waiting and time.monotonic() < end_of_grace:
            if time.monotonic() > self.deadline:
                raise OutOfTime
            ready: list[Any] = wait(list(waiting), min(0.25, timeout))
            if not ready:
                self._check_limits(list(waiting.values()), deadline, timeout)
            for connection in ready:
                kind, value, _ = reply = _receive(waiting[connection], self.tells_kills_apart)
                if kind == "question":
                    if asked[connection] == len(answers):
                        answers.append(answer(value) if answer else None)
                    waiting[connection].send(pickle.dumps(answers[asked[connection]]))
                    asked[connection] += 1
                    deadline = time.monotonic() + timeout
                    continue
                replies[waiting.pop(connection)] = reply
                if kind == "error" or gave_up(value):
                    end_of_grace = min(end_of_grace, time.monotonic() + GRACE_SECONDS)
        return [replies[process] for process in self._processes if process in replies]

    def _check_limits(self, processes: list[Process], deadline: float, timeout: float) -> None:
        if time.monotonic() > deadline:
            cause = Cause.STILL_BUSY if processes[0].is_busy() else Cause.STUCK
            raise WorkerDied(cause, f"no result after {timeout:g} s\n{processes[0].last_words()}".strip())
        if any(process.resident_bytes() > self.runaway_bytes for process in processes):
            raise WorkerDied(
                Cause.OUT_OF_MEMORY, f"ended for using over {self.runaway_bytes / 2**30:.3g} GiB of memory"
            )


def _receive(process: Process, tells_kills_apart: bool) -> tuple:
    assert process.tasks is not None
    try:
        return process.tasks.recv()
    except (EOFError, OSError):
        status = process.end_child()
        ending = how_it_ended(status)
        if tells_kills_apart and -status in (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP):
            raise WorkerKilled(ending) from None
        raise WorkerDied(Cause.ABORT, f"{ending}: {process.last_words() or 'no last words'}") from None


def _raise_here(error_type: str, message: str, traceback: str) -> NoReturn:
    for kind in (UsageError, Inconclusive, NotSharded):
        if error_type == kind.__name__:
            raise kind(message)
    error = RemoteError(f"{error_type}: {message}")
    error.add_note(traceback)
    raise error
