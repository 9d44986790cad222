"""Finds the Python behind a call that jax is about to run: where its function was written, and how it was called."""

import inspect
import itertools
import re
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax._src import core, pjit

from ...jaxpr.reading import walk
from ...jaxpr.staging import Params, debug_info_of
from ...jaxpr.tracebacks import is_jaxs, starts_a_trace
from ...support.source_lines import is_ours, is_users

PythonCall = tuple[Callable, tuple, dict[str, Any]]
make_jit: Callable = getattr(pjit, "_make_jit_wrapper", pjit._cpp_pjit)
_SEARCHED_EQUATIONS = 1000
_TRANSFORMS = ("value_and_grad_f", "vmap_f", "jacfun")  # The closures that `jax.grad` and its like return.


def _stack() -> Iterator[types.FrameType]:
    """Yield the stack frames from jax's innermost one outwards, without those of interception.py."""
    frame: types.FrameType | None = sys._getframe()
    while frame is not None and not is_jaxs(frame.f_code.co_filename):
        frame = frame.f_back
    while frame is not None:
        if frame.f_globals.get("__name__") != f"{__package__}.interception":
            yield frame
        frame = frame.f_back


def is_called_by_us() -> bool:
    """Return whether shardcheck itself made the current call. Its assertions and cases check their own calls."""
    caller = next((frame for frame in _stack() if not is_jaxs(frame.f_code.co_filename)), None)
    return caller is not None and caller.f_globals.get("__name__", "").startswith(f"{__package__.partition('.')[0]}.")


def calling_line() -> tuple[str, int]:
    """Return the file and line that made the current call: the user's, or else a library's."""
    lines = [(frame.f_code.co_filename, frame.f_lineno) for frame in _stack()]
    others = [line for line in lines if not is_jaxs(line[0]) and not is_ours(line[0])]
    return next((line for line in others if is_users(line[0])), others[0] if others else ("unknown", 0))


def _parsed(source: str | None) -> tuple[str, tuple[str, int] | None]:
    """Split jax's description of a function, like `step at train.py:12`, into its name and its location or None."""
    found = re.fullmatch(r"(.*?) at (.*):(\d+)", source or "")
    return (found[1], (found[2], int(found[3]))) if found else (source or "", None)


def definition_in(source: str) -> tuple[str, tuple[str, int] | None]:
    """Return the name in jax's description of a function, with its file and line if the user wrote it."""
    name, stated = _parsed(source)
    return name, stated if stated and is_users(stated[0]) else None


def _traced_functions(params: Params) -> Iterator[list[types.CodeType]]:
    """For each equation, yield the functions outside jax and shardcheck that led to it, if any, outermost first."""
    for *_, equation in itertools.islice(walk(params["jaxpr"]), _SEARCHED_EQUATIONS):
        stack = equation.source_info.traceback.raw_frames()[0] if equation.source_info.traceback else []
        in_trace = itertools.takewhile(lambda code: not starts_a_trace(code.co_filename, code.co_name), stack)
        if codes := [code for code in in_trace if not is_jaxs(code.co_filename) and not is_ours(code.co_filename)]:
            yield codes[::-1]


def function_behind(params: Params) -> tuple[str, tuple[str, int] | None, bool]:
    """Return a jitted function's name, where the user wrote it if they did, and whether it is one of jax's own ops.

    jax's description is not enough. A library's wrapper may have taken the name of the user's function, a transform may
    have dropped the description, and pmap or `checkify` describe a function of jax's that calls the user's.
    """
    stated_name, stated = _parsed(getattr(debug_info_of(params), "func_src_info", None))
    name = stated_name if params["name"].startswith("<unnamed") and stated else params["name"]
    if stated and is_users(stated[0]):
        return name, stated, False
    stacks = list(_traced_functions(params))
    if not stacks:
        return name, None, stated is None or is_jaxs(stated[0])
    codes = list(itertools.chain(*stacks))
    if all(code.co_name != name for code in codes) and (stated is None or is_jaxs(stated[0])):
        name = next((code for code in stacks[0] if is_users(code.co_filename)), stacks[0][0]).co_name
    code = next((code for code in codes if code.co_name == name and is_users(code.co_filename)), None)
    return name, (code.co_filename, code.co_firstlineno) if code else None, False


def _rebuilt(frame: types.FrameType) -> Callable:
    """Rebuild the closure that is running in this frame."""
    cells = tuple(types.CellType(frame.f_locals[name]) for name in frame.f_code.co_freevars)
    return types.FunctionType(frame.f_code, frame.f_globals, closure=cells)


def _call_in(frame: types.FrameType) -> PythonCall | None:
    """Return the call if a jitted function, a `shard_map` or a transform is running in this frame, or else None."""
    file, function = frame.f_code.co_filename, frame.f_code.co_name
    if not is_jaxs(file):
        return None
    if function == "cache_miss" and file.endswith("pjit.py"):
        names = frame.f_locals
        jitted = make_jit(*(names[name] for name in inspect.signature(make_jit).parameters))
        return jitted, names["args"], names["kwargs"]
    if (function == "wrapped" and file.endswith("shard_map.py")) or function in _TRANSFORMS:
        return _rebuilt(frame), frame.f_locals["args"], frame.f_locals.get("kwargs", {})
    return None


def python_call() -> PythonCall | None:
    """Return the Python function and the arguments of the current call, so that it can be traced again, or None.

    Under an eager `grad` or `vmap`, the function is the transformed one.
    """
    calls = list(filter(None, map(_call_in, _stack())))
    if not calls or any(isinstance(leaf, core.Tracer) for leaf in jax.tree.leaves(calls[-1][1:])):
        return None
    return calls[-1]
