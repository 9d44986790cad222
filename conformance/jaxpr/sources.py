"""Finds the user's source lines behind a jaxpr equation."""

from collections.abc import Sequence

from ..support.source_lines import is_users, short_line, users_line, with_code
from .reading import Place, walk_inside
from .tracebacks import starts_a_trace


def _frames(place: Place) -> list[tuple[str, int]]:
    """Return the file and line of each stack frame that led to an equation, innermost first.

    jax traces a jitted function once for all its callers, so each level's frames end where its trace began.
    """
    frames = []
    for equation in reversed(place):
        for frame in getattr(equation.source_info.traceback, "frames", ()):
            if starts_a_trace(frame.file_name, frame.function_name):
                break
            frames.append((frame.file_name, frame.line_num))
    return frames


def lines_of(place: Place) -> list[str]:
    """Return the user's line that makes an equation, and then the lines that call it. The list is never empty."""
    frames = _frames(place)
    own = list(dict.fromkeys(short_line(*frame) for frame in frames if is_users(frame[0])))
    if own:
        return own
    # A step that is itself a `shard_map` was never called by a line of the user's, but its body has some.
    lines = [
        short_line(*frame) for inner in reversed(walk_inside(place)) for frame in _frames(inner) if is_users(frame[0])
    ]
    return lines[:1] or [users_line(frames)]


def with_callers(lines: Sequence[str]) -> list[str]:
    """Format the result of `lines_of` for a report: the first line with its code, and then up to two callers."""
    return [with_code(lines[0]), *(f"called from {line}" for line in lines[1:3])]
