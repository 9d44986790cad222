"""Keeps a copy of a user's process from changing anything outside itself."""

import builtins
import contextlib
import fcntl
import io
import os
import random
import signal
import stat
import sys
from collections.abc import Collection
from typing import Any

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_PROCESSES = ("os.exec", "os.kill", "os.killpg", "os.posix_spawn", "os.system", "subprocess.Popen")
_CONNECTIONS = ("socket.bind", "socket.connect", "socket.sendto", "sqlite3.connect")
_CHANGING_FILES = ("chmod", "chown", "link", "mkdir", "remove", "rename", "rmdir", "symlink", "truncate", "utime")
_REFUSED = {*_PROCESSES, *_CONNECTIONS, *(f"os.{name}" for name in _CHANGING_FILES)}


def _refuse_changes(event: str, arguments: tuple) -> None:
    is_writing = event == "open" and arguments[2] & _WRITING and isinstance(arguments[0], str | bytes | os.PathLike)
    if (is_writing and arguments[0] != os.devnull) or event in _REFUSED:
        raise PermissionError(f"a second trace may change nothing, and this one asks for {event}")


def _write_nowhere() -> None:
    """Silently discards file writes, so that a step that logs or saves while it is traced can go on."""
    real_open = io.open

    def open_elsewhere(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if set(mode) & set("wax+"):
            file, mode = os.devnull, mode.replace("x", "w")
        return real_open(file, mode, *args, **kwargs)

    sys.dont_write_bytecode = True
    builtins.open = io.open = open_elsewhere
    for name in (*_CHANGING_FILES, "replace", "unlink"):
        setattr(os, name, lambda *args, **kwargs: None)


def _detach(descriptor: int) -> None:
    """Gives a read-only file its own position, and points any other descriptor at /dev/null."""
    is_read_only = not fcntl.fcntl(descriptor, fcntl.F_GETFL) & _WRITING
    if is_read_only and stat.S_ISREG(os.fstat(descriptor).st_mode):
        own = os.open(f"/dev/fd/{descriptor}", os.O_RDONLY)
        os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
    else:
        own = os.open(os.devnull, os.O_RDWR)
    os.dup2(own, descriptor)
    os.close(own)


def detach_files(keeping: Collection[int]) -> None:
    """Detaches this process's open files from those of its parent, except for the descriptors in `keeping`."""
    for descriptor in set(map(int, os.listdir("/dev/fd"))) - set(keeping):
        with contextlib.suppress(OSError):  # The listing's own descriptor is already closed.
            _detach(descriptor)


def change_nothing(keeping: int) -> None:
    """Blocks side effects for the rest of this process's life. Only the descriptor `keeping` stays usable."""
    os.setpgid(0, 0)  # Signals from the terminal are meant for the original process.
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    detach_files([keeping])
    # Two traces must get the same random numbers, even from a generator that is seeded by the system.
    os.urandom = random._urandom = random.Random(0).randbytes  # type: ignore[attr-defined]
    _write_nowhere()
    sys.addaudithook(_refuse_changes)
