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
    """Whether jax began to trace a function in this frame."""
    return "trace_to_jaxpr" in function and "partial_eval" in file and "nounits" not in function


def is_jaxs(file: str) -> bool:
    return file.startswith(_JAX)


@functools.lru_cache(maxsize=2**14)
def _frame(file: str, code: Any, instruction: int) -> Frame | None:
    """Code objects of two files can be equal, so the cache needs the file too."""
    if (is_jaxs(file) or is_ours(file)) and not starts_a_trace(file, code.co_name):
        return None
    return file, code.co_name, Traceback.code_addr2line(code, instruction)


def frames_of(traceback: Any) -> list[Frame]:
    """From the innermost outwards, less jax's and ours that no report needs."""
    frames = (_frame(code.co_filename, code, instruction) for code, instruction in zip(*traceback.raw_frames()))
    return [frame for frame in frames if frame is not None][:_MOST_FRAMES]


def traceback_here() -> Any:
    return Traceback.get_traceback()


@functools.cache
def _standing_at(file: str, function: str, line: int) -> Callable:
    """A function that claims to be at this line, and calls the next of those that it is given."""
    relay = lambda rest: rest.pop()(rest)
    names = {"co_filename": file, "co_name": function, "co_qualname": function}
    relay.__code__ = relay.__code__.replace(co_firstlineno=max(line, 1), **names)  # type: ignore[arg-type]
    return relay


def traceback_through(frames: Sequence[Frame]) -> Any:
    """jax makes a traceback only of a live stack. So a stack is built of stand-ins, one for each frame."""
    # Readers stop where a trace began, and so never come to this process's own frames.
    beginning = (f"{_JAX}_src{os.sep}partial_eval.py", "trace_to_jaxpr", 1)
    calls = [lambda _: traceback_here(), *(_standing_at(*frame) for frame in (*frames, beginning))]
    return calls.pop()(calls)


def attributed_to(traceback: Any) -> Any:
    """The context in which new equations get this traceback."""
    return find("jax.extend.source_info_util.user_context")(traceback)
