"""The main process's handle on one fork server, and on the child that the server is running."""

import contextlib
import fcntl
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection

import psutil

from ..errors import NothingTested
from ..support.processes import end_with_descendants
from .logs import last_words

# This text must be identical in every process, so the descriptor is passed as an argument. jax puts the line and column
# of its callers into each program, and processes whose programs differ even in those wait for each other for ever.
_LAUNCH = "import sys; sys.path[:] = {path!r}; from {package}.server import main; main(int(sys.argv.pop()), {preload})"


class Process:
    def __init__(self, preload: Sequence[str], variables: Mapping[str, str]):
        self.tasks: Connection | None = None  # To the child, while there is one.
        self._preload, self._variables = list(preload), variables
        self._child = 0
        self._has_served = False
        self._interrupted = False
        self._log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        fcntl.fcntl(self._log, fcntl.F_SETFL, os.O_APPEND)  # So that writes start over when it is truncated.
        self._launch()

    def _launch(self) -> None:
        self._control, theirs = socket.socketpair()
        with theirs:
            path = [*map(str, sys.path)]
            code = _LAUNCH.format(path=path, package=__package__, preload=self._preload)
            self._server = subprocess.Popen(
                [sys.executable, "-u", "-c", code, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                env=self._variables,
                process_group=0,  # Ctrl-C reaches the owner alone, which then closes its workers.
            )

    def _replace_server(self) -> None:
        """Replaces a server that was killed. If it never forked a child, the installation is broken, so this raises."""
        if self._interrupted or not self._has_served:
            raise NothingTested(f"the worker process ended; check the jax installation: {self.last_words()}")
        self._end_server()
        self._has_served = False
        self._launch()

    def fork(self) -> None:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            while (child := self._ask_server(b"f", theirs.fileno())) is None:
                self._replace_server()
            self.tasks = Connection(ours.detach())
        self._child, self._has_served = child, True

    def send(self, request: bytes) -> None:
        assert self.tasks is not None
        self._log.truncate(0)
        with contextlib.suppress(OSError):  # A child that has died is found out when its reply is read.
            self.tasks.send_bytes(request)

    def end_child(self) -> int:
        """Ends the child, and returns its exit status."""
        if self.tasks is None:
            return 0
        status = self._ask_server(b"r")
        if status is None:
            self._replace_server()
            status = -signal.SIGKILL
        self.tasks.close()
        self.tasks, self._child = None, 0
        return status

    def resident_bytes(self) -> int:
        try:
            return psutil.Process(self._child).memory_info().rss
        except psutil.Error:
            return 0

    def is_busy(self) -> bool:
        try:
            return psutil.Process(self._child).cpu_percent(interval=0.3) > 10
        except psutil.Error:
            return False

    def last_words(self) -> str:
        size = os.fstat(self._log.fileno()).st_size
        return last_words(os.pread(self._log.fileno(), 2**18, max(0, size - 2**18)).decode(errors="replace"))

    def interrupt(self) -> None:
        """Makes a call in another thread return at once."""
        self._interrupted = True
        with contextlib.suppress(OSError):
            self._control.shutdown(socket.SHUT_RDWR)

    def _end_server(self) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._server.wait(5 if self._child else 0)
        if self._child and self._server.returncode != 0:  # The server did not live to end it.
            end_with_descendants(self._child)
        self._server.kill()
        self._server.wait()
        self._control.close()

    def close(self) -> None:
        self.interrupt()
        self._end_server()
        for resource in (self.tasks, self._log):
            if resource is not None:
                resource.close()
        self.tasks, self._child = None, 0

    def _ask_server(self, request: bytes, *descriptors: int) -> int | None:
        """Sends a request to the server, and returns its reply, or None if the server is gone."""
        with contextlib.suppress(OSError):
            socket.send_fds(self._control, [request], descriptors)
            data = self._control.recv(8, socket.MSG_WAITALL)
            if len(data) == 8:
                return int.from_bytes(data, "big", signed=True)
        return None
