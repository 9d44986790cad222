"""Tells the user's source lines from those of libraries, and shows them."""

import linecache
import os
import re
import traceback
from collections.abc import Iterable

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep


def is_ours(file: str) -> bool:
    return file.startswith(_OURS)


_NOT_THE_USERS = re.compile(r"[/\\](site-packages|dist-packages|jax[/\\]_src)[/\\]|[/\\]lib[/\\]python3|^<frozen")


def is_users(file: str) -> bool:
    return not _NOT_THE_USERS.search(file) and not is_ours(file)


def short_line(file: str, line: int) -> str:
    return f"{file.removeprefix(os.getcwd() + os.sep)}:{line}"


def users_line(frames: Iterable[tuple[str, int]]) -> str:
    """Returns the innermost line of the user's code, or else of a library. `frames` starts with the innermost call."""
    fallback = ""
    for file, line in frames:
        if is_users(file):
            return short_line(file, line)
        if not fallback and "_src" not in file and not is_ours(file):
            fallback = f"{file.rpartition('-packages' + os.sep)[2]}:{line}"
    return fallback


def line_that_raised(error: BaseException) -> str:
    """Returns the user's line that raised an error, with its code.

    While an error is still propagating, its traceback lacks the callers, so the current stack is searched too.
    """
    frames = traceback.extract_tb(error.__traceback__)
    if error.__traceback__ and not any(is_users(frame.filename) for frame in frames):
        frames[:0] = traceback.extract_stack(error.__traceback__.tb_frame)
    return with_code(users_line((frame.filename, frame.lineno or 0) for frame in reversed(frames)))


def with_code(line: str) -> str:
    file, _, number = line.rpartition(":")
    code = linecache.getline(file, int(number)).strip() if number.isdigit() else ""
    return f"{line}: {code}" if code else line or "unknown line"
