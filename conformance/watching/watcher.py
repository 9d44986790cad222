"""Stands in for `jax.jit` and its kin, and copies the first sharded calls of each function before they run.

It is imported as soon as jax is, which may be in the middle of importing one of our own modules. So what needs those
is imported at the first call.
"""

import functools
import inspect
import operator
import os
import threading
import types
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

from ..compat.interception import CONCRETE_ARRAY, is_tracing, replace_transforms
from .spool import MOST_FUNCTIONS, Caught, Function, Spool

MOST_FORMS = 16  # Signatures, and closures of one definition, that are checked for one function.


def _listed(value: Any) -> tuple:
    if value is None:
        return ()
    return (value,) if isinstance(value, int | str) else tuple(value)


def _static_arguments(function: Callable, options: dict[str, Any]) -> set[int | str]:
    """Their positions and their names."""
    keys = ("static_argnums", "static_argnames", "static_broadcasted_argnums")
    static = {entry for key in keys for entry in _listed(options.get(key))}
    try:
        names = list(inspect.signature(function).parameters) if static else []
    except ValueError:  # A builtin has no signature.
        names = []
    return static | {key for at, name in enumerate(names) if {at, at - len(names), name} & static for key in (at, name)}


class _Watched:
    """Behaves as the transformed function does. After the first calls it only works out a signature, and counts."""

    def __init__(self, watcher: "Watcher", transformed: Callable, function: Callable, options: dict[str, Any]):
        functools.update_wrapper(self, transformed, updated=())
        self.__wrapped__ = getattr(transformed, "__wrapped__", function)
        for name in ("lower", "trace"):  # jax.stages.Wrapped looks for these without getattr.
            if hasattr(transformed, name):
                setattr(self, name, getattr(transformed, name))
        self._shardcheck = _Calls(watcher, transformed, function, _static_arguments(function, options))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        calls = self._shardcheck
        copy = calls.note(args, kwargs)
        try:
            return calls.transformed(*args, **kwargs)
        except Exception:
            if copy:  # The error is the program's to deal with, and it has no result to check.
                copy.unlink()
            raise

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_shardcheck"].transformed, name)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> tuple:
        return operator.itemgetter(0), ((self._shardcheck.transformed,),)

    def __repr__(self) -> str:
        return repr(self._shardcheck.transformed)


@dataclass
class _Form:
    """One signature of one function. Without a `function`, it is not sharded."""

    function: Function | None
    copies_left: int


class _Calls:
    def __init__(self, watcher: "Watcher", transformed: Callable, function: Callable, static: set[int | str]):
        self.watcher, self.transformed = watcher, transformed
        self._function, self._static = function, static
        self._forms: dict[Any, _Form] = {}
        self._round = watcher.round

    def _signature(self, args: tuple, kwargs: dict[str, Any]) -> tuple:
        fixed: tuple = ()
        if self._static:
            given: dict[Any, Any] = dict(enumerate(args)) | kwargs
            fixed = tuple((key, value) for key, value in given.items() if key in self._static)
            args, kwargs = tuple(value for key, value in given.items() if key not in self._static), {}
        leaves, structure = jax.tree_util.tree_flatten((args, kwargs))
        forms = [
            leaf.aval if isinstance(leaf, CONCRETE_ARRAY) else getattr(leaf, "shape", type(leaf)) for leaf in leaves
        ]
        shardings = [leaf.sharding for leaf in leaves if isinstance(leaf, CONCRETE_ARRAY)]
        return fixed, structure, *forms, *shardings

    def note(self, args: tuple, kwargs: dict[str, Any]) -> Path | None:
        """Returns the file of the copy, if one is made."""
        __tracebackhide__ = True
        if is_tracing():
            return None
        if self._round != self.watcher.round:
            self._forms, self._round = {}, self.watcher.round
        try:
            signature = self._signature(args, kwargs)
            form = self._forms.get(signature)
        except TypeError:  # A static argument that cannot be hashed. jax says so next.
            return None
        if form is None:
            form = self._forms[signature] = self._new_form(args, kwargs)
        if form.function is None:
            return None
        self.watcher.spool.counts[form.function.number] += 1
        if not form.copies_left:
            return None
        form.copies_left -= 1
        return self.watcher.copy(form.function, self.transformed, args, kwargs)

    def _new_form(self, args: tuple, kwargs: dict[str, Any]) -> _Form:
        __tracebackhide__ = True
        from ..compat.sources import definition_of
        from .copying import is_sharded

        if not is_sharded(self.transformed, args, kwargs):
            return _Form(None, 0)
        function = self.watcher.function_at(*definition_of(self._function, (args, kwargs)))
        return _Form(function, self.watcher.copies_for(function))


class Watcher:
    """`first` calls of each function and signature go to the `spool`, unless they hold more than `most_bytes`."""

    def __init__(self, spool: Spool, first: int, most_bytes: int):
        self.spool, self._first, self._most_bytes = spool, first, most_bytes
        self.round = 0
        self._functions: dict[tuple[str, str, int], Function] = {}
        self._forms: Counter[Function] = Counter()
        self._lock = threading.RLock()

    def install(self) -> None:
        replace_transforms(functools.partial(_Watched, self))

    def forget(self) -> None:
        """From here on, every call is a first call again."""
        self.round += 1
        self._forms.clear()

    def function_at(self, name: str, file: str, line: int) -> Function:
        with self._lock:
            number = min(len(self._functions), MOST_FUNCTIONS - 1)
            return self._functions.setdefault((name, file, line), Function(name, os.path.abspath(file), line, number))

    def copies_for(self, function: Function) -> int:
        self._forms[function] += 1
        if self._forms[function] == MOST_FORMS + 1:
            self.spool.put(Caught(function, None, why_not=f"only its first {MOST_FORMS} signatures are checked"))
        return self._first if self._forms[function] <= MOST_FORMS else 0

    def copy(self, function: Function, transformed: Callable, args: tuple, kwargs: dict[str, Any]) -> Path:
        from .copying import copied

        with self._lock:
            return self.spool.put(copied(function, transformed, args, kwargs, self._most_bytes))
