"""Carries the source lines of a jaxpr's equations to another process."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax

from ..compat.features import find
from ..support.source_lines import is_ours

Frame = tuple[str, str, int]  # A file, a function and a line.

Traceback = find("jax._src.lib.xla_client.Traceback")
_JAX = os.path.dirname(jax.__file__) + os.sep
_MOST_FRAMES = 200


def starts_a_trace(file: str, function: str) -> bool:
    """Return whether jax began to trace a function in this frame."""
    return "trace_to_jaxpr" in function and "partial_eval" in file and "nounits" not in function


def is_jaxs(file: str) -> bool:
    return file.startswith(_JAX)


@functools.lru_cache(maxsize=2**14)
def _frame(file: str, code: Any, instruction: int) -> Frame | None:
    """Describe one stack frame, or return None for one of jax's or shardcheck's that no report needs.

    Code objects of two files can be equal, so the file is part of the cache key.
    """
    if (is_jaxs(file) or is_ours(file)) and not starts_a_trace(file, code.co_name):
        return None
    return file, code.co_name, Traceback.code_addr2line(code, instruction)


def frames_of(traceback: Any) -> list[Frame]:
    """Return a traceback's frames, innermost first, without those of jax and shardcheck that no report needs."""
    frames = (_frame(code.co_filename, code, instruction) for code, instruction in zip(*traceback.raw_frames()))
    return [frame for frame in frames if frame is not None][:_MOST_FRAMES]


def traceback_here() -> Any:
    return Traceback.get_traceback()


@functools.cache
def _standing_at(file: str, function: str, line: int) -> Callable:
    """Return a function that appears to be at this line, and that calls the last function in the list it is given."""
    relay = lambda rest: rest.pop()(rest)
    names = {"co_filename": file, "co_name": function, "co_qualname": function}
    relay.__code__ = relay.__code__.replace(co_firstlineno=max(line, 1), **names)  # type: ignore[arg-type]
    return relay


def traceback_through(frames: Sequence[Frame]) -> Any:
    """Build a jax traceback with these frames.

    jax can only capture a live stack, so this calls a chain of stand-in functions, one for each frame.
    """
    # Readers stop where a trace began, and so never come to this process's own frames.
    beginning = (f"{_JAX}_src{os.sep}partial_eval.py", "trace_to_jaxpr", 1)
    calls = [lambda _: traceback_here(), *(_standing_at(*frame) for frame in (*frames, beginning))]
    return calls.pop()(calls)


def attributed_to(traceback: Any) -> Any:
    """Return a context manager in which new equations get this traceback."""
    return find("jax.extend.source_info_util.user_context")(traceback)
