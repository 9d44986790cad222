"""Finds the user's source line behind a jaxpr equation or an HLO instruction."""

import linecache
import os
import re
import traceback
from collections.abc import Iterable

from .jaxprs import Place, inner_jaxprs, walk
from .tracebacks import is_ours, starts_a_trace

_NOT_THE_USERS = re.compile(r"[/\\](site-packages|dist-packages|jax[/\\]_src)[/\\]|[/\\]lib[/\\]python3|^<frozen")


def is_users(file: str) -> bool:
    return not _NOT_THE_USERS.search(file) and not is_ours(file)


def _shown(file: str, line: int) -> str:
    return f"{file.removeprefix(os.getcwd() + os.sep)}:{line}"


def users_line(frames: Iterable[tuple[str, int]]) -> str:
    """`frames` runs from the innermost call outwards. Failing a frame of the user's, a library's will do."""
    fallback = ""
    for file, line in frames:
        if is_users(file):
            return _shown(file, line)
        if not fallback and "_src" not in file and not is_ours(file):
            fallback = f"{file.rpartition('-packages' + os.sep)[2]}:{line}"
    return fallback


def _frames(place: Place) -> list[tuple[str, int]]:
    """jax traces a jitted function once for all its callers, so each level's frames end where its trace began."""
    frames = []
    for equation in reversed(place):
        for frame in getattr(equation.source_info.traceback, "frames", ()):
            if starts_a_trace(frame.file_name, frame.function_name):
                break
            frames.append((frame.file_name, frame.line_num))
    return frames


def lines_of(place: Place) -> list[str]:
    """The user's line that makes an equation, then the lines that call it."""
    frames = _frames(place)
    own = list(dict.fromkeys(_shown(*frame) for frame in frames if is_users(frame[0])))
    if own:
        return own
    # A step that is itself a `shard_map` was never called by a line of the user's, but its body has some.
    inside = [inner for jaxpr in inner_jaxprs(place[-1]) for inner in walk(jaxpr, place)]
    lines = [_shown(*frame) for inner in reversed(inside) for frame in _frames(inner) if is_users(frame[0])]
    return lines[:1] or [users_line(frames)]


def line_that_raised(error: BaseException) -> str:
    """The user's, with its code. An error that is still on its way out has yet to pass the callers' lines."""
    frames = traceback.extract_tb(error.__traceback__)
    if error.__traceback__ and not any(is_users(frame.filename) for frame in frames):
        frames[:0] = traceback.extract_stack(error.__traceback__.tb_frame)
    return with_code(users_line((frame.filename, frame.lineno or 0) for frame in reversed(frames)))


def with_code(line: str) -> str:
    file, _, number = line.rpartition(":")
    code = linecache.getline(file, int(number)).strip() if number.isdigit() else ""
    return f"{line}: {code}" if code else line or "unknown line"


class HloSources:
    """Older releases put the line in each instruction; newer ones refer to tables at the top of the module."""

    def __init__(self, text: str):
        head = re.split(r"\n(?:ENTRY )?%", text, maxsplit=1)[0]
        files = dict(re.findall(r'^(\d+) "(.*)"$', head.partition("FunctionNames")[0], re.MULTILINE))
        places = re.findall(r"^(\d+) \{file_name_id=(\d+) function_name_id=\d+ line=(\d+)", head, re.MULTILINE)
        located = {number: (files[file], int(line)) for number, file, line in places}
        frames = re.findall(r"^(\d+) \{file_location_id=(\d+) parent_frame_id=(\d+)", head, re.MULTILINE)
        offset = int(frames[0][2]) if frames else 0  # The first frame has no parent; some releases print that as 1.
        self._frames = {int(number): (located[place], int(parent) - offset) for number, place, parent in frames}

    def origin(self, metadata: str) -> tuple[str, str]:
        """The same for an instruction before the partitioner, and for those that are made of it."""
        name = re.search(r'op_name="([^"]*)"', metadata)
        return name[1] if name else "", self.line(metadata)

    def line(self, metadata: str) -> str:
        if inline := re.search(r'source_file="([^"]*)" source_line=(\d+)', metadata):
            return users_line([(inline[1], int(inline[2]))])
        frame = int(match[1]) if (match := re.search(r"stack_frame_id=(\d+)", metadata)) else 0
        stack: list[tuple[str, int]] = []
        while frame in self._frames and len(stack) < 200:
            place, frame = self._frames[frame]
            stack.append(place)
        return users_line(stack)
