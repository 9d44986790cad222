"""Finds the numbers that were read from a mesh before the step was called, and so do not change when it is resized.

A *guess* says which variables are such numbers, and by which formula each follows the mesh. The evidence is a
variable's value, its name, and how the source computes it (support/origins.py):

- A size, a fraction or a ring permutation that the source computes from the mesh is in every guess. So is a block's
  length that is named as one. Leaving such a number out would hide a mistake such as dividing by the size twice.
- A learning rate that was multiplied by the size is in no guess, so that it cannot make up for a wrong gradient.
- Any other number that fits a formula may be a coincidence, so guesses with and without it are tried.
"""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shardcheck.meshes import MeshSpec

from ...support.origins import origins_in
from .variables import Reach, Variable, written_out

MOST_GUESSES = 12
A_RATE = re.compile(r"(?i)(\b|_)(lr|rate|eta|schedule|step_?size)(\b|_)")
_A_SIZE = re.compile(r"(?i)dev|shard|world|rank|replica|mesh|axis|parallel|perm|ring|shift|^(count|size|..?)$")
_A_BLOCK = re.compile(r"(?i)per_|local|block|chunk|shard")
_FOR_EACH_DEVICE = re.compile(r"(?i)per_?(device|replica|shard|gpu|core)|local")
_OF_THE_MODEL = re.compile(r"(?i)expert|stage|head|layer|^e$")
_RINGS = ("forwards", "backwards", "up", "down")

Dims = Mapping[str, set[int]]  # For each axis, the sizes of the dimensions that it splits.


@dataclass(frozen=True)
class Formula:
    """How a value follows from the size of one axis, or with no `axis` from the device count."""

    kind: str
    axis: str | None
    unit: float = 1

    def on(self, mesh: MeshSpec) -> Any:
        size = mesh.sizes[self.axis] if self.axis else mesh.size
        return {
            "multiple": self.unit * size,
            "share": self.unit // size if isinstance(self.unit, int) else self.unit / size,
            "last": size - 1,
            "forwards": [(at, (at + 1) % size) for at in range(size)],
            "backwards": [(at, (at - 1) % size) for at in range(size)],
            "up": [(at, at + 1) for at in range(size - 1)],
            "down": [(at + 1, at) for at in range(size - 1)],
            "sizes": mesh.sizes,
        }[self.kind]


@dataclass(frozen=True)
class Number:
    """A value that may come from the mesh: the `variables` of one name and value, and the formulas that fit it.

    Attributes:
        is_certain: The source or the name leaves no doubt, so the number is in every guess.
        is_likely: More than its value suggests that the number comes from the mesh.
    """

    variables: list[Variable]
    formulas: list[Formula]
    is_certain: bool
    is_likely: bool

    def __str__(self) -> str:
        value = self.variables[0].value
        return f"{self.variables[0].name} = {value}" if isinstance(value, int | float) else self.variables[0].name


Choice = tuple[Number, Formula]


def _is_numeric(value: Any) -> bool:
    if type(value) in (list, tuple):
        return 0 < len(value) <= 256 and all(map(_is_numeric, value))
    return type(value) in (int, float)


def _axes(mesh: MeshSpec) -> Iterator[tuple[str | None, int]]:
    split = {axis: size for axis, size in mesh.sizes.items() if size > 1}
    yield from split.items()
    if len(mesh.names) > 1:
        yield None, mesh.size


def _fitting(value: Any, power: float, mesh: MeshSpec, dims: Dims) -> list[Formula]:
    """Return the formulas that give this value on this mesh.

    `power` is the power of the mesh size that the source computes the value with, or 0. A fraction, a multiple, or a
    size minus one is too often a coincidence to count without that evidence.
    """
    if isinstance(value, Mapping):
        return [Formula("sizes", None)]
    if isinstance(value, list | tuple):
        pairs = {tuple(pair) for pair in value if isinstance(pair, list | tuple) and len(pair) == 2}
        rings = [Formula(kind, axis) for axis, _ in _axes(mesh) for kind in _RINGS]
        return [ring for ring in rings if pairs == set(ring.on(mesh))]
    if power < 0:
        return [Formula("share", axis, value * size) for axis, size in _axes(mesh)]
    if sizes := [Formula("multiple", axis, type(value)(1)) for axis, size in _axes(mesh) if value == size]:
        return sizes
    if not power:
        blocks = [(axis, value * size) for axis, size in _axes(mesh) if value > 1]
        return [Formula("share", axis, int(dim)) for axis, dim in blocks if dim in dims.get(axis or "", ())]
    lasts = [Formula("last", axis) for axis, size in _axes(mesh) if value == size - 1]
    return lasts or [Formula("multiple", axis, value // size) for axis, size in _axes(mesh) if value % size == 0]


def _power_of(variable: Variable, files: Sequence[str]) -> float:
    """Return the power of the mesh size with which the source computes a variable, or 0 if it does not say."""
    if code := variable.reader:
        return origins_in(code.co_filename).of_name(variable.name, code.co_firstlineno)
    return next(filter(None, (origins_in(file).of_member(variable.name) for file in files)), 0)


def _number(variables: list[Variable], power: float, mesh: MeshSpec, dims: Dims) -> Number:
    name, value = variables[0].name, variables[0].value
    formulas = _fitting(value, power, mesh, dims)
    is_multiple = any(formula.kind == "multiple" and formula.unit != 1 for formula in formulas)
    is_ambiguous = is_multiple or A_RATE.search(name) or _OF_THE_MODEL.search(name)
    by_name = _A_BLOCK if formulas and formulas[0].kind == "share" else _A_SIZE
    is_likely = bool(power or by_name.search(name) or not isinstance(value, int | float))
    is_named_so = by_name is _A_BLOCK and _FOR_EACH_DEVICE.search(name)
    return Number(variables, formulas, bool(power or is_named_so) and not is_ambiguous, is_likely)


def frozen_numbers(reach: Reach, mesh: MeshSpec, dims: Dims) -> list[Number]:
    """Return the numbers that a step can read and that may come from the mesh.

    A number without formulas does come from the mesh, but in a way that shardcheck cannot follow.
    """
    groups: dict[tuple[str, str, float], list[Variable]] = {}
    for variable in reach.variables:
        value = variable.value
        is_sizes = issubclass(type(value), dict) and all(map(_is_numeric, value.values())) and value == mesh.sizes
        if is_sizes or _is_numeric(value):
            power = _power_of(variable, sorted(reach.files))
            is_rate = power > 0 and isinstance(value, float) and (abs(value) < 1 or A_RATE.search(variable.name))
            if not is_rate:
                groups.setdefault((variable.name, repr(value), power), []).append(variable)
    numbers = [_number(variables, power, mesh, dims) for (*_, power), variables in groups.items()]
    return [number for number in numbers if number.formulas or number.is_certain]


def guesses_of(numbers: Sequence[Number], meshes: Sequence[MeshSpec]) -> list[tuple[Choice, ...]]:
    """Return the guesses to try, the likeliest first. Formulas that agree on all these meshes count as one."""

    def choices(number: Number) -> list[Choice]:
        distinct = {repr([formula.on(mesh) for mesh in meshes]): formula for formula in number.formulas}
        return [(number, formula) for formula in distinct.values()]

    certain = [number for number in numbers if number.is_certain and number.formulas]
    likely = [number for number in numbers if number.is_likely and not number.is_certain]
    unlikely = [number for number in numbers if not number.is_likely]
    further = itertools.chain(
        [(), likely] if likely else [()],
        (some for count in range(1, min(len(likely), 3)) for some in itertools.combinations(likely, count)),
        ((*likely, *some) for count in (1, 2) for some in itertools.combinations(unlikely, count)),
    )
    guesses = (guess for more in further for guess in itertools.product(*map(choices, (*certain, *more))))
    return list(itertools.islice(guesses, MOST_GUESSES))


def guesses_with_written_numbers(
    base: tuple[Choice, ...], reach: Reach, mesh: MeshSpec, dims: Dims, whole_dims: set[int]
) -> list[tuple[Choice, ...]]:
    """Return guesses that extend `base` by changing a hard-coded block length or mesh size in the step's code.

    They are the last resort for a step that cannot be traced otherwise. Such a number may mean something else as well,
    above all if it is 2, or is among the `whole_dims` of the arguments.
    """

    def chosen(formulas: dict[int, Formula], in_tuples_only: bool) -> list[Choice]:
        choices = []
        for value in sorted(formulas, reverse=True):  # What one is changed to must not be changed again.
            if value > 1 and (variable := written_out(value, reach.functions, in_tuples_only)):
                is_likely = value > 2 and value not in whole_dims and formulas[value].kind == "share"
                choices.append((Number([variable], [formulas[value]], False, is_likely), formulas[value]))
        return choices

    blocks = {
        dim // size: Formula("share", axis, dim) for axis, size in _axes(mesh) for dim in dims.get(axis or "", ())
    }
    sizes = {size: Formula("multiple", axis) for axis, size in _axes(mesh)}
    ways = [chosen(blocks, True), chosen(blocks, False), chosen(sizes, False), chosen(sizes | blocks, False)]
    return [(*base, *way) for way in ways if way]


def apply_guess(guess: Sequence[Choice], mesh: MeshSpec) -> None:
    """Assign to each variable of a guess its value for this mesh."""
    for number, formula in guess:
        for variable in number.variables:
            variable.assign(formula.on(mesh))
