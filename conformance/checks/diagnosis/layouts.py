"""Finds the layouts that the compiler has chosen for each op of a jaxpr."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax

from shardcheck.meshes import MeshSpec
from shardcheck.meshes.placement import Spec, axes_of, entry_of, used_axes

from ...hlo.propagation import Laid, extent_of, read_dump, read_instructions
from ...jaxpr.interpreter import Interpreter
from ...jaxpr.reading import Equation, Place, name_of, walk

_SCOPE = re.compile(r'op_name="[^"]*shardcheck_op(\d+)')


def in_whole_axes(mesh: MeshSpec, specs: Sequence[Spec | None]) -> list[Spec | None]:
    """Replace with None each spec that names a part of an axis."""
    return [spec if set(used_axes(spec or ())) <= set(mesh.names) else None for spec in specs]


def on_finer_mesh(mesh: MeshSpec, specs: Sequence[Spec | None]) -> tuple[MeshSpec, list[Spec | None]]:
    """Split the mesh's axes so that every part which the specs name is an axis, and return the new mesh and specs.

    If the parts do not nest, the mesh stays as it is, and the specs that name a part become None.
    """
    cuts = {axis: {1, size} for axis, size in mesh.sizes.items()}
    for axis, start, end in (extent_of(name, mesh) for spec in specs for name in used_axes(spec or ())):
        cuts[axis] |= {start, end}
    parts = {axis: list(itertools.pairwise(sorted(ends))) or [(1, 1)] for axis, ends in cuts.items()}
    if any(end % start for pairs in parts.values() for start, end in pairs):
        return mesh, in_whole_axes(mesh, specs)
    name_of_part = lambda axis, start: axis if len(parts[axis]) == 1 else f"{axis}_{start}"

    def finer(entry: Any) -> Any:
        extents = [extent_of(name, mesh) for name in axes_of(entry)]
        return entry_of(
            [name_of_part(a, at) for a, start, end in extents for at, to in parts[a] if start <= at and to <= end]
        )

    sizes = {name_of_part(axis, start): end // start for axis in mesh.names for start, end in parts[axis]}
    return MeshSpec(tuple(sizes), tuple(sizes.values()), mesh.ids), [spec and tuple(map(finer, spec)) for spec in specs]


@dataclass
class OpLayouts:
    """The shapes and specs that the HLO instructions of one op take from other ops, and those that they produce."""

    taken: list[Laid]
    given: list[Laid]

    def of(self, equation: Equation) -> tuple[list[Spec | None], list[Spec | None]]:
        """Return the specs of the op's operands and of its results, matched by shape and order."""

        def matched(variables: Sequence[Any], found: list[Laid]) -> list[Spec | None]:
            left, specs = list(found), []
            for variable in variables:
                alike = [pair for pair in left or found if pair[0] == getattr(variable.aval, "shape", None)]
                alike = alike or [pair for pair in found if pair[0] == getattr(variable.aval, "shape", None)]
                specs.append(alike[0][1] if alike else None)
                if alike and alike[0] in left:
                    left.remove(alike[0])
            return specs

        if name_of(equation) == "select_and_scatter_add":  # XLA takes its operands the other way round.
            operands = matched(equation.invars[::-1], self.taken)[::-1]
        else:
            operands = matched(equation.invars, self.taken)
        return operands, matched(equation.outvars[::-1], self.given[::-1])[::-1]


def op_numbers(jaxpr: Any) -> dict[tuple[int, ...], int]:
    """Number the ops of a jaxpr. The numbers are the same in every process that traces the function."""
    return {tuple(map(id, place)): number for number, place in enumerate(walk(jaxpr))}


def number_of(place: Place, numbers: dict[tuple[int, ...], int]) -> int:
    return numbers[tuple(map(id, place))]


class Numbering(Interpreter):
    """Replays a function unchanged, except that each op gets its number as a name that appears in the dump."""

    def __init__(self, jaxpr: Any):
        super().__init__()
        self.numbers = op_numbers(jaxpr)

    def apply(self, equation: Equation, operands: list[Any]) -> list[Any]:
        with jax.named_scope(f"shardcheck_op{number_of(self.place, self.numbers)}"):
            return super().apply(equation, operands)


def read_layouts(folder: str, mesh: MeshSpec) -> dict[int, OpLayouts]:
    """Read the layouts of each compiled op, by its number, from the dump of a function that `Numbering` replayed."""
    op_number = lambda instruction: int(scope[1]) if (scope := _SCOPE.search(instruction.metadata)) else None
    layouts: dict[int, OpLayouts] = {}
    for instruction in read_instructions(read_dump(folder), mesh):
        if (number := op_number(instruction)) is not None:
            own = layouts.setdefault(number, OpLayouts([], []))
            own.given += instruction.results
            for maker, result in instruction.operands:
                if op_number(maker) != number:
                    own.taken += maker.results[result : result + 1]
    return layouts
