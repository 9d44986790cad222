"""Finds the Python variables that a step can read: in closures, globals, defaults, attributes and dicts."""

import functools
import types
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ...support.source_lines import is_users

MOST_OBJECTS = 50_000


@dataclass(frozen=True)
class Variable:
    """A named Python value that a step can read, with a function that assigns a new value to it.

    `reader` is the code that reads it by its bare name. It is None for an attribute or an item.
    """

    name: str
    value: Any
    assign: Callable[[Any], None]
    reader: types.CodeType | None = None


def _items(mapping: Any, names: Iterable[Any], reader: types.CodeType | None = None) -> list[Variable]:
    return [
        Variable(name, mapping[name], functools.partial(mapping.__setitem__, name), reader)
        for name in list(names)
        if isinstance(name, str) and name in mapping
    ]


def _attributes(owner: Any, names: Iterable[str]) -> list[Variable]:
    members = vars(owner)
    return [Variable(name, members[name], functools.partial(setattr, owner, name)) for name in names if name in members]


def _names_in(code: types.CodeType) -> list[str]:
    inner = [
        name for constant in code.co_consts if isinstance(constant, types.CodeType) for name in _names_in(constant)
    ]
    return list(dict.fromkeys([*code.co_names, *inner]))


def positional(names: Iterable[str], read: Callable[[], tuple], write: Callable[[tuple], None]) -> list[Variable]:
    """Return a variable for each entry of a tuple, which `read` returns and `write` replaces as a whole."""

    def assign(position: int, value: Any) -> None:
        write((*read()[:position], value, *read()[position + 1 :]))

    pairs = enumerate(zip(names, read()))
    return [Variable(name, value, functools.partial(assign, position)) for position, (name, value) in pairs]


def parameters_of(function: Any) -> tuple[str, ...]:
    """Return the names of a function's positional parameters, looking through its wrappers."""
    while hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    code = getattr(function, "__code__", None)
    return code.co_varnames[: code.co_argcount] if code else ()


def _with_constant(constant: Any, old: int, new: int, in_tuples_only: bool) -> Any:
    """Return a code object or one of its constants, with the integer `old` replaced by `new` at any depth."""
    if isinstance(constant, types.CodeType):
        return constant.replace(
            co_consts=tuple(_with_constant(each, old, new, in_tuples_only) for each in constant.co_consts)
        )
    if type(constant) is tuple:
        return tuple(_with_constant(each, old, new, False) for each in constant)
    return new if type(constant) is int and constant == old and not in_tuples_only else constant


def written_out(value: int, functions: Sequence[types.FunctionType], in_tuples_only: bool) -> Variable | None:
    """Return one variable for every hard-coded occurrence of an integer in these functions, or None if it has none."""
    having = [
        each for each in functions if _with_constant(each.__code__, value, -value, in_tuples_only) != each.__code__
    ]

    def assign(new: int) -> None:
        for function in having:
            function.__code__ = _with_constant(function.__code__, value, new, in_tuples_only)

    return Variable("a hard-coded number", value, assign) if having else None


class Reach:
    """Collects the `variables` that can be reached from `roots`, and the `functions` and source `files` on the way.

    The search goes through a library's wrappers, but takes variables only from the user's files and from those in
    `also`.
    """

    def __init__(self, roots: Iterable[Any], also: Collection[str]):
        self._also = also
        self.variables: list[Variable] = []
        self.files: set[str] = set()
        self.functions: list[types.FunctionType] = []
        pending, seen = deque(roots), dict[int, Any]()
        while pending and len(seen) < MOST_OBJECTS:
            thing = pending.popleft()
            if id(thing) not in seen and type(thing) not in (int, float, str, bytes):
                seen[id(thing)] = thing
                pending.extend(self._held_by(thing))

    def _is_own(self, file: Any) -> bool:
        return isinstance(file, str) and (is_users(file) or file in self._also)

    def _taken(self, variables: list[Variable]) -> list[Any]:
        self.variables += variables
        return [variable.value for variable in variables]

    def _held_by_function(self, function: types.FunctionType) -> Iterator[Any]:
        """Yield what a function refers to. If it is the user's, record its defaults, closure and globals too."""
        code = function.__code__
        cells = [
            Variable(name, cell.cell_contents, functools.partial(setattr, cell, "cell_contents"), code)
            for name, cell in zip(code.co_freevars, function.__closure__ or ())
            if not repr(cell).endswith("empty>")
        ]
        yield from vars(function).values()
        if not self._is_own(code.co_filename):
            yield from (cell.value for cell in cells)
            return
        self.files.add(code.co_filename)
        self.functions.append(function)
        names, defaults = _names_in(code), function.__defaults__ or ()
        with_defaults = code.co_varnames[code.co_argcount - len(defaults) : code.co_argcount]
        write = functools.partial(setattr, function, "__defaults__")
        yield from self._taken(positional(with_defaults, lambda: function.__defaults__ or (), write))
        yield from self._taken(_items(function.__kwdefaults__, function.__kwdefaults__ or ()))
        for value in self._taken([*cells, *_items(function.__globals__, names, code)]):
            if type(value) is not types.ModuleType:
                yield value
            elif self._is_own(file := vars(value).get("__file__")):
                self.files.add(str(file))
                yield from self._taken(_attributes(value, names))

    def _held_by_partial(self, partial: Any) -> list[Any]:
        def write(arguments: tuple) -> None:
            partial.__setstate__((partial.func, arguments, partial.keywords, vars(partial)))

        given = positional(parameters_of(partial.func), lambda: partial.args, write)
        return [partial.func, partial.keywords, *partial.args, *self._taken(given)]

    def _held_by(self, thing: Any) -> Iterable[Any]:
        """Return the objects to search next from this one, and record the variables that it holds."""
        kind = type(thing)  # `isinstance` would run the code of a proxy.
        if kind is types.FunctionType:
            return self._held_by_function(thing)
        if kind is types.MethodType:
            return thing.__func__, thing.__self__
        if issubclass(kind, functools.partial):
            return self._held_by_partial(thing)
        if issubclass(kind, list | tuple):
            return thing
        if issubclass(kind, dict):
            return self._taken(_items(thing, thing))
        if issubclass(kind, type):
            functions = [member for member in vars(thing).values() if type(member) is types.FunctionType]
            if not any(self._is_own(function.__code__.co_filename) for function in functions):
                return functions
            return [*thing.__bases__, *self._taken(_attributes(thing, list(vars(thing))))]
        if kind is types.ModuleType or not any("__dict__" in vars(base) for base in kind.__mro__):
            return ()
        attributes = object.__getattribute__(thing, "__dict__")
        if kind.__module__.startswith("jax"):
            return [value for value in attributes.values() if callable(value)]
        return kind, attributes
