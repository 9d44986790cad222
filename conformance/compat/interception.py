"""Steps into the transforms with which a program runs sharded code, and keeps callbacks out of a second run.

It imports none of our modules that import jax: one of them may be only half imported when this is.
"""

import functools
import importlib
import pkgutil
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import jax

from ..errors import CouldNotTell

CONCRETE_ARRAY: Any = pkgutil.resolve_name("jax._src.array:ArrayImpl")  # Unlike `jax.Array`, it is quick to test.
_is_outside_traces = pkgutil.resolve_name("jax._src.core:trace_state_clean")
_PACKAGE = __name__.partition(".")[0]

# Takes a transformed function, the function that it was made of and the transform's keywords.
Wrap = Callable[[Callable, Callable, dict[str, Any]], Callable]


class _Replacement:
    def __init__(self, transform: Callable, wrap: Wrap):
        functools.update_wrapper(self, transform)
        self._transform, self._wrap = transform, wrap

    def __call__(self, /, *args: Any, **options: Any) -> Any:
        __tracebackhide__ = True
        function = args[0] if args else options.get("fun", options.get("f"))
        transformed = self._transform(*args, **options)
        if function is None:  # As a decorator with options.
            return functools.partial(self, **options)
        is_ours = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0] == _PACKAGE
        return transformed if is_ours else self._wrap(transformed, function, options)

    def __reduce__(self) -> tuple:
        return pkgutil.resolve_name, (f"{self._transform.__module__}:{self._transform.__name__}",)


def replace_transforms(wrap: Wrap) -> None:
    homes = {"jit": "jax", "pmap": "jax", "shard_map": "jax"}
    if not hasattr(jax, "shard_map"):
        homes |= {"shard_map": "jax.experimental.shard_map", "pjit": "jax.experimental.pjit"}
    for name, home in homes.items():
        module = importlib.import_module(home)
        setattr(module, name, _Replacement(getattr(module, name), wrap))


def is_tracing() -> bool:
    return not _is_outside_traces()


def outer_call(transformed: Callable, args: tuple, kwargs: dict[str, Any]) -> tuple[Callable, tuple, dict[str, Any]]:
    """What `nnx.jit` hands to jax works only inside its own call, so that call is taken, with its objects."""
    wrapper = getattr(getattr(transformed, "__wrapped__", None), "ctxtag", None)
    frame: Any = sys._getframe()
    while wrapper is not None and frame is not None:
        if frame.f_globals.get("__name__", "").startswith("flax.") and frame.f_locals.get("self") is wrapper:
            return wrapper, frame.f_locals["args"], frame.f_locals["kwargs"]
        frame = frame.f_back
    return transformed, args, kwargs


def silence_callbacks() -> None:
    """For good, in a worker: the program has made its own prints and writes."""

    def refuse() -> NoReturn:
        raise CouldNotTell("it takes a value from an io_callback, which must not run twice")

    pkgutil.resolve_name("jax._src.debugging:debug_callback_p").bind = lambda *_, **__: []
    io_callback = pkgutil.resolve_name("jax._src.callback:io_callback_p")
    io_callback.bind = lambda *_, result_avals, **__: refuse() if result_avals else []
