"""The layouts that the compiler has chosen for a function's ops, read from its dump before the partitioner."""

import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from shardcheck.meshes import MeshSpec
from shardcheck.meshes.placement import Spec, axes_of, entry_of, spec_of, used_axes

from .collectives import IOTA, bytes_of, iota, numbers_in
from .jaxprs import Equation, Interpreter, Place, name_of, walk

Shape = tuple[int, ...]
Laid = tuple[Shape, Spec | None]
_INSTRUCTION = re.compile(
    r"\s+(?:ROOT )?%?(?P<name>[\w.-]+) = (?P<type>\(.*?\)|\S+) (?P<opcode>[\w-]+)\((?P<operands>.*?)\)(?:, |$)"
)
_SCOPE = re.compile(r'op_name="[^"]*shardcheck_op(\d+)')


def read_sharding(text: str, mesh: MeshSpec, rank: int) -> Spec | None:
    """One of XLA's shardings as a spec, or None where none fits. It may name a part of an axis, as `x:(2)2`."""
    if "manual" in text:
        return None
    if by_axes := re.search(r"mesh\[[^\]]*\].*?, \[(.*?)\]", text):
        entries = [re.findall(r"'([^']*)'(:\(\d+\)\d+)?", entry) for entry in re.findall(r"\{(.*?)\}", by_axes[1])]
        if not all(axis in mesh.names for entry in entries for axis, _ in entry):
            return None
        return tuple(entry_of(list(map("".join, entry))) for entry in entries) + (None,) * (rank - len(entries))
    tiled = re.search(r"devices=\[([\d,]+)\](?:<=" + IOTA + r"|([\d,]+))", text)
    if not tiled:
        return (None,) * rank if "replicated" in text else None
    tiles = numbers_in(tiled[1])
    if math.prod(tiles) != mesh.size:
        return None
    grid = (np.array(numbers_in(tiled[4])) if tiled[4] else iota(tiled[2], tiled[3])).reshape(tiles)
    blocks = {mesh.ids[grid[tile]]: tuple((at, at + 1) for at in tile[:rank]) for tile in np.ndindex(*tiles)}
    return spec_of(mesh, tiles[:rank], blocks)


def _extent(name: str, mesh: MeshSpec) -> tuple[str, int, int]:
    """An axis or a part of one: the axis, and the sizes of its major end without and with the part."""
    if name in mesh.sizes:
        return name, 1, mesh.sizes[name]
    axis, _, part = name.rpartition(":")
    before, size = numbers_in(part)
    return axis, before, before * size


def pieces_of(mesh: MeshSpec, entry: Any) -> int:
    """Into how many pieces an entry cuts its dim."""
    return math.prod(end // start for _, start, end in (_extent(name, mesh) for name in axes_of(entry)))


def in_whole_axes(mesh: MeshSpec, specs: Sequence[Spec | None]) -> list[Spec | None]:
    return [spec if set(used_axes(spec or ())) <= set(mesh.names) else None for spec in specs]


def on_finer_mesh(mesh: MeshSpec, specs: Sequence[Spec | None]) -> tuple[MeshSpec, list[Spec | None]]:
    """Cuts axes up, so that every part which the specs name is an axis of its own."""
    cuts = {axis: {1, size} for axis, size in mesh.sizes.items()}
    for axis, start, end in (_extent(name, mesh) for spec in specs for name in used_axes(spec or ())):
        cuts[axis] |= {start, end}
    parts = {axis: list(itertools.pairwise(sorted(ends))) or [(1, 1)] for axis, ends in cuts.items()}
    if any(end % start for pairs in parts.values() for start, end in pairs):
        return mesh, in_whole_axes(mesh, specs)
    name_of_part = lambda axis, start: axis if len(parts[axis]) == 1 else f"{axis}_{start}"

    def finer(entry: Any) -> Any:
        extents = [_extent(name, mesh) for name in axes_of(entry)]
        return entry_of(
            [name_of_part(a, at) for a, start, end in extents for at, to in parts[a] if start <= at and to <= end]
        )

    sizes = {name_of_part(axis, start): end // start for axis in mesh.names for start, end in parts[axis]}
    return MeshSpec(tuple(sizes), tuple(sizes.values()), mesh.ids), [spec and tuple(map(finer, spec)) for spec in specs]


def _braced(text: str) -> list[str]:
    """The outermost groups in braces."""
    groups, depth, start = [], 0, 0
    for brace in re.finditer(r"[{}]", text):
        depth += 1 if brace[0] == "{" else -1
        if depth == 1 and brace[0] == "{":
            start = brace.end()
        elif depth == 0:
            groups.append(text[start : brace.start()])
    return groups


def _results(line: str, type_text: str, mesh: MeshSpec) -> list[Laid]:
    shapes = [tuple(numbers_in(dims)) for dims in re.findall(r"\w\[([\d,]*)\]", type_text)]
    shardings = _braced(line.partition(", sharding=")[2])[:1]
    if shardings and shardings[0].startswith("{"):
        shardings = _braced(shardings[0])
    if not shardings:  # No layout reached it, so the partitioner keeps it whole.
        return [(shape, (None,) * len(shape)) for shape in shapes]
    if len(shardings) != len(shapes):
        return [(shape, None) for shape in shapes]
    return [(shape, read_sharding(text, mesh, len(shape))) for shape, text in zip(shapes, shardings)]


@dataclass(eq=False)
class Instruction:
    """Shapes are those of whole values. `operands` gives each one's maker, and which of its results it is."""

    opcode: str
    results: list[Laid]
    bytes: int
    operands: list[tuple["Instruction", int]]
    metadata: str
    manual: bool

    @property
    def taken(self) -> list[Laid]:
        return [laid for maker, number in self.operands for laid in maker.results[number : number + 1]]


@dataclass
class OpLayouts:
    """What the instructions of one op take from outside, and what they give."""

    taken: list[Laid]
    given: list[Laid]

    def of(self, equation: Equation) -> tuple[list[Spec | None], list[Spec | None]]:
        """The specs of its operands and of its results, matched by shape and order."""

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
    """The same in every process that traces the function."""
    return {tuple(map(id, place)): number for number, place in enumerate(walk(jaxpr))}


def number_of(place: Place, numbers: dict[tuple[int, ...], int]) -> int:
    return numbers[tuple(map(id, place))]


class Numbering(Interpreter):
    """Replays a function unchanged, but for a name on each op that reaches the dump."""

    def __init__(self, jaxpr: Any):
        super().__init__()
        self.numbers = op_numbers(jaxpr)

    def apply(self, equation: Equation, operands: list[Any]) -> list[Any]:
        with jax.named_scope(f"shardcheck_op{number_of(self.place, self.numbers)}"):
            return super().apply(equation, operands)


def dump_options(folder: str) -> dict[str, str]:
    """The dump is written before the partitioner runs, so it outlives an abort there."""
    return {"xla_dump_to": folder, "xla_dump_hlo_pass_re": "shardy-xla|sharding-propagation"}


def read_dump(folder: str) -> str:
    """Empty if the compiler wrote none."""
    dumps = [*Path(folder).glob("*after_shardy-xla*.txt"), *Path(folder).glob("*after_sharding-propagation*.txt")]
    return max(dumps).read_text(errors="replace") if dumps else ""


def read_instructions(dump: str, mesh: MeshSpec) -> list[Instruction]:
    defined: dict[str, Instruction] = {}
    instructions = []
    for line in dump.splitlines():
        if not (match := _INSTRUCTION.match(line)):
            continue
        text, _, metadata = line.partition(", metadata={")
        named = re.findall(r"%?([\w.-]+)(?:#(\d+))?(?:, |$)", match["operands"])
        operands = [(defined[name], int(number or 0)) for name, number in named if name in defined]
        if element := re.search(r"get-tuple-element\(.*?, index=(\d+)", text):
            operands = [(maker, int(element[1])) for maker, _ in operands]
        results, manual = _results(text, match["type"], mesh), "manual" in text.partition(", sharding=")[2]
        instructions.append(Instruction(match["opcode"], results, bytes_of(match["type"]), operands, metadata, manual))
        defined[match["name"]] = instructions[-1]
    return instructions


def read_layouts(folder: str, mesh: MeshSpec) -> dict[int, OpLayouts]:
    """By the number of each op that was compiled."""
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


def read_rematerialization(warning: str, mesh: MeshSpec) -> tuple[Shape, Spec | None, Spec | None] | None:
    """The whole value's shape, and the specs between which XLA could not move it."""
    move = re.search(r"from sharding (.*?) to (\{.*?\}) (?:efficiently|without)", warning)
    shard = re.search(r" = \w+\[([\d,]*)\]", warning)
    if not move or not shard:
        return None
    shape = numbers_in(shard[1])
    before, after = (read_sharding(text, mesh, len(shape)) for text in move.groups())
    if before is not None:
        pieces = [pieces_of(mesh, entry) for entry in before]
    else:
        pieces = numbers_in(tiles[1]) if (tiles := re.search(r"devices=\[([\d,]+)\]", move[1])) else [1] * len(shape)
    return tuple(size * count for size, count in zip(shape, pieces)), before, after
