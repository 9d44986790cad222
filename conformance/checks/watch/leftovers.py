"""Ensures that no process of a watched program and no copy of its data outlives shardcheck, even if that is killed.

A janitor process in its own session waits on a pipe that only shardcheck holds open. If the pipe closes without a
message, the janitor removes the folder and runs this file, which must therefore import nothing from shardcheck.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

import psutil

GRACE_SECONDS = 10
_JANITOR = 'exec 3<&0; (read _ <&3 || { rm -rf -- "$2"; exec "$0" -P "$1" "$2"; }) &'


def processes_of(folder: str) -> list[psutil.Process]:
    """Return the processes that were started with the orders for this folder, whoever their parent is by now."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):  # Another user's, or one that has just ended.
            if json.dumps(folder) in process.environ().get("SHARDCHECK_WATCH", ""):
                found.append(process)
    return found


def end_processes(folder: str, grace: float, sparing_daemons: bool = False) -> None:
    """Terminate the watched processes of this folder, and kill those that are left after `grace` seconds.

    With `sparing_daemons`, a process that has left this session is kept, since it is meant to outlive the program.
    """
    processes = []
    for process in processes_of(folder):
        with contextlib.suppress(psutil.Error, OSError):
            if not (sparing_daemons and os.getsid(process.pid) != os.getsid(0)):
                process.terminate()
                processes.append(process)
    deadline = time.monotonic() + grace
    while time.monotonic() < deadline and set(processes) & set(processes_of(folder)):
        time.sleep(0.05)
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()


@contextlib.contextmanager
def guarded_folder() -> Iterator[str]:
    """Yield a temporary folder that only this user can read, and that is removed even if this process is killed."""
    folder = tempfile.mkdtemp(prefix="shardcheck-")
    janitor = subprocess.Popen(
        ["/bin/sh", "-c", _JANITOR, sys.executable, __file__, folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
        env={**os.environ, "SHARDCHECK_WATCH": ""},
    )
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        janitor.communicate(b"" if sys.exception() else b"done\n")


if __name__ == "__main__":
    end_processes(sys.argv[1], grace=0)
    shutil.rmtree(sys.argv[1], ignore_errors=True)
