"""The Python behind a call that jax is about to run: where its function was written, and how it was called."""

import inspect
import itertools
import re
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax._src import core, pjit

from .jaxprs import walk
from .sources import is_users
from .staging import Params, debug_info_of
from .tracebacks import is_jaxs, is_ours

PythonCall = tuple[Callable, tuple, dict[str, Any]]
_SEARCHED_EQUATIONS = 3000
_PMAP_FILE = "/_src/pmap.py"


def _stack() -> Iterator[types.FrameType]:
    """From the innermost of jax's frames outwards, less those with which we have stepped into jax."""
    frame: types.FrameType | None = sys._getframe()
    while frame is not None and not is_jaxs(frame.f_code.co_filename):
        frame = frame.f_back
    while frame is not None:
        if frame.f_globals.get("__name__") != f"{__package__}.interception":
            yield frame
        frame = frame.f_back


def is_called_by_us() -> bool:
    """Our own assertions and cases judge their own calls."""
    caller = next((frame for frame in _stack() if not is_jaxs(frame.f_code.co_filename)), None)
    return caller is not None and caller.f_globals.get("__name__", "").startswith(f"{__package__.partition('.')[0]}.")


def calling_line() -> tuple[str, int]:
    """The user's, or failing that a library's."""
    lines = [(frame.f_code.co_filename, frame.f_lineno) for frame in _stack()]
    others = [line for line in lines if not is_jaxs(line[0]) and not is_ours(line[0])]
    return next((line for line in others if is_users(line[0])), others[0] if others else ("unknown", 0))


def _parsed(source: str | None) -> tuple[str, tuple[str, int] | None]:
    """jax describes a function like `step at train.py:12`, or by its name alone."""
    found = re.fullmatch(r"(.*?) at (.*):(\d+)", source or "")
    return (found[1], (found[2], int(found[3]))) if found else (source or "", None)


def definition_in(source: str) -> tuple[str, tuple[str, int] | None]:
    """A function's name, and its file and line if the user wrote it."""
    name, stated = _parsed(source)
    return name, stated if stated and is_users(stated[0]) else None


def _stated_definition(params: Params) -> tuple[str, int] | None:
    return _parsed(getattr(debug_info_of(params), "func_src_info", None))[1]


def _stacks_behind(params: Params) -> Iterator[list[types.CodeType]]:
    """Those at which its first equations were made, each from the innermost call outwards."""
    for *_, equation in itertools.islice(walk(params["jaxpr"]), _SEARCHED_EQUATIONS):
        if equation.source_info.traceback is not None:
            yield equation.source_info.traceback.raw_frames()[0]


def _codes_behind(params: Params) -> Iterator[types.CodeType]:
    return itertools.chain.from_iterable(_stacks_behind(params))


def _mapped_by_pmap(params: Params) -> types.CodeType | None:
    """pmap jits a function of its own. The one that this calls is the outermost that is not jax's."""
    for stack in _stacks_behind(params):
        inside = list(itertools.takewhile(lambda code: not code.co_filename.endswith(_PMAP_FILE), stack))
        others = [code for code in inside if not is_jaxs(code.co_filename)]
        if others and len(inside) < len(stack):
            return ([code for code in others if is_users(code.co_filename)] or others)[-1]
    return None


def function_behind(params: Params) -> tuple[str, tuple[str, int] | None]:
    """A jitted function's name, and where the user wrote it if they did. A library's wrapper may have taken that name."""
    name, stated = params["name"], _stated_definition(params)
    if name.startswith("<unnamed") and stated:  # Such as a `functools.partial`, on older releases.
        name = _parsed(debug_info_of(params).func_src_info)[0]
    if stated and is_users(stated[0]):
        return name, stated
    if stated and stated[0].endswith(_PMAP_FILE) and (code := _mapped_by_pmap(params)):
        name = code.co_name
    codes = () if is_one_of_jaxs_ops(params) else _codes_behind(params)
    code = next((code for code in codes if code.co_name == name and is_users(code.co_filename)), None)
    return name, (code.co_filename, code.co_firstlineno) if code else None


def is_one_of_jaxs_ops(params: Params) -> bool:
    """Such as an eager `jnp.sum`, for which jax has a jit of its own."""
    stated = _stated_definition(params)
    if stated:
        return is_jaxs(stated[0]) and not re.search(r"(pmap|shard_map|api)\.py$", stated[0])
    return not any(code.co_name == params["name"] and not is_jaxs(code.co_filename) for code in _codes_behind(params))


def _rebuilt(frame: types.FrameType) -> Callable:
    """The closure that is running in this frame."""
    cells = tuple(types.CellType(frame.f_locals[name]) for name in frame.f_code.co_freevars)
    return types.FunctionType(frame.f_code, frame.f_globals, closure=cells)


def _innermost_call() -> PythonCall | None:
    for frame in _stack():
        file, function, names = frame.f_code.co_filename, frame.f_code.co_name, frame.f_locals
        if not is_jaxs(file):
            break
        if function == "cache_miss" and file.endswith("pjit.py"):
            if _is_in_a_pmap():
                break
            make_jit = getattr(pjit, "_make_jit_wrapper", pjit._cpp_pjit)
            jitted = make_jit(*(names[name] for name in inspect.signature(make_jit).parameters))
            return jitted, names["args"], names["kwargs"]
        if function == "wrapped" and file.endswith("shard_map.py"):
            return _rebuilt(frame), names["args"], {}
    return None


def _is_in_a_pmap() -> bool:
    inside_jax = itertools.takewhile(lambda frame: is_jaxs(frame.f_code.co_filename), _stack())
    return any(frame.f_code.co_filename.endswith(_PMAP_FILE) for frame in inside_jax)


def python_call() -> PythonCall | None:
    """The function with its arguments, which another mesh needs. None for a pmap, an executable, or under a transform."""
    call = _innermost_call()
    if call is None or any(isinstance(leaf, core.Tracer) for leaf in jax.tree.leaves(call[1:])):
        return None
    # What `nnx.jit` hands to jax works only inside its own call, so that call is taken, with its objects.
    wrapper = getattr(getattr(call[0], "__wrapped__", None), "ctxtag", None)
    for frame in _stack() if wrapper is not None else ():
        if frame.f_globals.get("__name__", "").startswith("flax.") and frame.f_locals.get("self") is wrapper:
            return wrapper, frame.f_locals["args"], frame.f_locals["kwargs"]
    return call
