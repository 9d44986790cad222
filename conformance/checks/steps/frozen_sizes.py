"""Numbers that were read from a mesh before the step was called. They stay as they are when the mesh is moved."""

import ast
import functools
import itertools
import linecache
import re
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shardcheck.meshes import MeshSpec

MOST_GUESSES = 10
_READS_A_MESH = re.compile(r"(?i)mesh\w*\.(shape|size|devices|axis_sizes)|device_count\(|len\(.*devices")


@dataclass(frozen=True)
class Formula:
    """How a value follows from the size of one axis, or with no `axis` from the device count."""

    kind: str
    axis: str | None
    dim: int = 0

    def on(self, mesh: MeshSpec) -> Any:
        size = mesh.sizes[self.axis] if self.axis else mesh.size
        return {
            "size": size,
            "last": size - 1,
            "inverse": 1 / size,
            "block": self.dim // size,
            "forwards": [(at, (at + 1) % size) for at in range(size)],
            "backwards": [(at, (at - 1) % size) for at in range(size)],
            "up": [(at, at + 1) for at in range(size - 1)],
            "down": [(at + 1, at) for at in range(size - 1)],
            "sizes": mesh.sizes,
        }[self.kind]


Guess = tuple[tuple[str, Formula], ...]  # For some names, the formula that made each.


@dataclass(frozen=True)
class _Variable:
    name: str
    value: Any
    assign: Callable[[Any], None]
    file: str = ""


def _in_mapping(mapping: dict[Any, Any], file: str = "") -> Iterator[_Variable]:
    for name, value in mapping.items():
        if isinstance(name, str):
            yield _Variable(name, value, functools.partial(mapping.__setitem__, name), file)


def _in_function(function: types.FunctionType) -> Iterator[_Variable]:
    if function.__globals__ is getattr(sys.modules.get(function.__module__), "__dict__", None):
        return  # It was imported, and not copied.
    file = function.__code__.co_filename
    if "site-packages" in file:
        return
    yield from _in_mapping(function.__globals__, file)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        if cell != types.CellType():
            yield _Variable(name, cell.cell_contents, functools.partial(setattr, cell, "cell_contents"), file)


def _variables(objects: Sequence[Any]) -> Iterator[_Variable]:
    for thing in objects:
        if isinstance(thing, types.FunctionType):
            yield from _in_function(thing)
        elif isinstance(thing, functools.partial):
            yield from _in_mapping(thing.keywords)
        elif not isinstance(thing, type | types.ModuleType) and not type(thing).__module__.startswith("jax"):
            attributes = getattr(thing, "__dict__", None)
            if isinstance(attributes, dict):  # A hint such as `list[int]` gives those of its class, read-only.
                yield from _in_mapping(attributes)


@functools.cache
def _names_from_a_mesh(file: str) -> set[str]:
    """Those that the file assigns from a mesh's sizes, or from other such names."""
    nodes = ast.walk(ast.parse("".join(linecache.getlines(file)) if file.endswith(".py") else ""))
    assignments = [node for node in nodes if isinstance(node, ast.Assign)]
    names_in = lambda node: {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}
    found: set[str] = set()
    for assignment in [*assignments, *assignments]:
        if _READS_A_MESH.search(ast.unparse(assignment.value)) or names_in(assignment.value) & found:
            found |= names_in(assignment.targets[0])
    return found


def _is_plain_number(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(map(_is_plain_number, value))
    return type(value) in (int, float)


def _fits(value: Any, formula: Formula, mesh: MeshSpec) -> bool:
    due = formula.on(mesh)
    if isinstance(due, dict):
        return isinstance(value, Mapping) and list(value) == list(due) and list(value.values()) == list(due.values())
    if not _is_plain_number(value):
        return False
    if isinstance(due, list):
        return isinstance(value, list | tuple) and {tuple(p) for p in value if isinstance(p, list | tuple)} == set(due)
    return bool(value == due)


def _formulas(mesh: MeshSpec, dims: Mapping[str, set[int]], is_from_mesh: bool) -> Iterator[Formula]:
    """A fraction, or a size less one, is too often a coincidence, unless the source says where it is from."""
    yield Formula("sizes", None)
    for axis, size in (*mesh.sizes.items(), (None, mesh.size if len(mesh.names) > 1 else 1)):
        if size > 1:
            yield from (Formula(kind, axis) for kind in ("size", "forwards", "backwards", "up", "down"))
            yield from (Formula(kind, axis) for kind in ("last", "inverse") if is_from_mesh)
            yield from (Formula("block", axis, dim) for dim in dims.get(axis or "", ()) if is_from_mesh or dim > size)


@dataclass(frozen=True)
class FrozenSizes:
    """`read` names what the source takes from a mesh, and `unexplained` those of them that fit no formula."""

    guesses: list[Guess]
    read: list[str]
    unexplained: list[str]


def frozen_sizes(objects: Sequence[Any], mesh: MeshSpec, dims: Mapping[str, set[int]]) -> FrozenSizes:
    """`dims` has the sizes of the dims that each axis splits. Every guess covers the names in `read`."""
    certain: dict[str, list[Formula]] = {}
    possible: dict[tuple[str, Formula], None] = {}
    for variable in _variables(objects):
        is_from_mesh = variable.name in _names_from_a_mesh(variable.file)
        fitting = [formula for formula in _formulas(mesh, dims, is_from_mesh) if _fits(variable.value, formula, mesh)]
        if is_from_mesh and (fitting or _is_plain_number(variable.value)):
            certain[variable.name] = fitting
        else:
            possible |= dict.fromkeys((variable.name, formula) for formula in fitting)
    bases = list(itertools.product(*([(name, f) for f in fitting] for name, fitting in certain.items() if fitting)))
    further = (more for count in range(4) for more in itertools.combinations(possible, count))
    guesses = ((*base, *more) for more in further for base in bases if base or more)
    unexplained = [name for name, fitting in certain.items() if not fitting]
    return FrozenSizes(list(itertools.islice(guesses, MOST_GUESSES)), list(certain), unexplained)


def apply_guess(guess: Guess, objects: Sequence[Any], given: MeshSpec, other: MeshSpec) -> None:
    formulas = dict(guess)
    for variable in list(_variables(objects)):
        formula = formulas.get(variable.name)
        if formula and _fits(variable.value, formula, given):
            variable.assign(formula.on(other))
