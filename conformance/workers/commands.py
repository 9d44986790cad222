"""Runs other programs so that none of them outlives us."""

import contextlib
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from ..support.processes import end_with_descendants
from ..support.text import first_line
from .logs import last_words

# A watcher reads a pipe that only we hold open, and ends the group when it closes: that covers SIGKILL too.
_WATCHED = 'exec 3<&0; (read _ <&3; kill -s KILL 0) >/dev/null 2>&1 & exec "$@" </dev/null 3<&-'
TIDYING_SECONDS = 60


@contextlib.contextmanager
def started(
    command: Sequence[str | Path], output: IO[Any], variables: Mapping[str, str] | None = None, **options: Any
) -> Iterator[subprocess.Popen]:
    """Starts a command, and on leaving the context ends it and all its descendants.

    On Ctrl-C the command is first given time to save its results.
    """
    options = {"stdout": output, "stderr": output, "env": variables, **options}
    watched = ["/bin/sh", "-c", _WATCHED, "sh", *map(str, command)]
    with subprocess.Popen(watched, stdin=subprocess.PIPE, process_group=0, **options) as process:
        try:
            yield process
        except KeyboardInterrupt:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(TIDYING_SECONDS)
            raise
        finally:
            end_with_descendants(process.pid)


@dataclass(frozen=True)
class Finished:
    """How a command ended. `status` is negative for a signal, and None for a timeout."""

    status: int | None
    output: str

    def summary(self) -> str:
        ending = "hangs" if self.status is None else f"exit {self.status}"
        words = last_words(self.output).rpartition("\n")[2]
        return f"{ending}, {first_line(words, 160)}" if words else ending


def run_command(
    command: Sequence[str | Path], timeout: float | None = None, variables: Mapping[str, str] | None = None
) -> Finished:
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        with started(command, log, variables) as process:
            try:
                status = process.wait(timeout)
            except subprocess.TimeoutExpired:
                status = None
        log.seek(0)
        return Finished(status, log.read())
