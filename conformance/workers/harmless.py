"""Keeps a user's Python from changing anything outside a worker when it has to be run a second time."""

import builtins
import contextlib
import io
import os
import sys
from collections.abc import Iterator
from typing import Any

from .worker import Worker

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_CHANGING = {
    *("os.chmod", "os.chown", "os.link", "os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.symlink", "os.truncate"),
    *("os.utime", "os.exec", "os.fork", "os.kill", "os.killpg", "os.posix_spawn", "os.system", "subprocess.Popen"),
    *("socket.bind", "socket.connect", "socket.sendto", "sqlite3.connect"),
}


def _refuse_changes(event: str, arguments: tuple) -> None:
    is_writing = event == "open" and arguments[2] & _WRITING and arguments[0] != os.devnull
    if event == "os.mkdir" and os.path.isdir(arguments[0]):
        return
    if is_writing or event in _CHANGING:
        raise PermissionError(f"a second trace may change nothing, and this one asks for {event}")


def _change_nothing() -> None:
    """For the rest of this process's life. What is written with `open` goes nowhere, and other changes are refused."""
    real_open = io.open

    def open_elsewhere(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if set(mode) & set("wax+"):
            file, mode = os.devnull, mode.replace("x", "w")
        return real_open(file, mode, *args, **kwargs)

    sys.dont_write_bytecode = True
    builtins.open = io.open = open_elsewhere
    sys.addaudithook(_refuse_changes)


@contextlib.contextmanager
def harmless(worker: Worker) -> Iterator[None]:
    """Gives the worker fresh children that can change nothing, and ends them afterwards."""
    worker.set_up, worker.prepare = _change_nothing, None
    worker.restart()
    try:
        yield
    finally:
        worker.set_up = worker.prepare = None
        worker.restart()
