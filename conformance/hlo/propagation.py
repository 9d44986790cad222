"""Reads the layouts that the compiler has chosen for a function's ops, from its dump before the partitioner."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from shardcheck.meshes import MeshSpec
from shardcheck.meshes.placement import Spec, axes_of, entry_of, spec_of

from .collectives import IOTA, bytes_of, iota, numbers_in

Shape = tuple[int, ...]
Laid = tuple[Shape, Spec | None]
_INSTRUCTION = re.compile(
    r"\s+(?:ROOT )?%?(?P<name>[\w.-]+) = (?P<type>\(.*?\)|\S+) (?P<opcode>[\w-]+)\((?P<operands>.*?)\)(?:, |$)"
)


def read_sharding(text: str, mesh: MeshSpec, rank: int) -> Spec | None:
    """Convert one of XLA's shardings to a spec, or return None if no spec fits.

    The spec may name a part of an axis, as in `x:(2)2`.
    """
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


def extent_of(name: str, mesh: MeshSpec) -> tuple[str, int, int]:
    """Parse the name of an axis, or of a part of one such as `x:(2)2`.

    Return the axis, the size of what precedes the part in that axis, and that size times the part's own.
    """
    if name in mesh.sizes:
        return name, 1, mesh.sizes[name]
    axis, _, part = name.rpartition(":")
    before, size = numbers_in(part)
    return axis, before, before * size


def pieces_of(mesh: MeshSpec, entry: Any) -> int:
    """Return the number of pieces into which one entry of a spec splits its dimension."""
    return math.prod(end // start for _, start, end in (extent_of(name, mesh) for name in axes_of(entry)))


def _braced(text: str) -> list[str]:
    """Return the contents of each outermost pair of braces."""
    groups, depth, start = [], 0, 0
    for brace in re.finditer(r"[{}]", text):
        depth += 1 if brace[0] == "{" else -1
        if depth == 1 and brace[0] == "{":
            start = brace.end()
        elif depth == 0:
            groups.append(text[start : brace.start()])
    return groups


def _results(line: str, type_text: str, mesh: MeshSpec) -> list[Laid]:
    """Return the shape and the spec of each result of an instruction."""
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
    """One HLO instruction before partitioning, when its shapes are still those of whole values.

    Attributes:
        results: The shape and the spec of each result. The spec is None if it could not be read.
        operands: For each operand, the instruction that makes it, and which of that instruction's results it is.
        manual: The instruction's sharding is manual, as inside a `shard_map`.
    """

    opcode: str
    results: list[Laid]
    bytes: int
    operands: list[tuple["Instruction", int]]
    metadata: str
    manual: bool

    @property
    def taken(self) -> list[Laid]:
        """The shape and the spec of each operand."""
        return [laid for maker, number in self.operands for laid in maker.results[number : number + 1]]


def dump_options(folder: str) -> dict[str, str]:
    """Return the compiler options that dump the module to `folder` after sharding propagation.

    The dump is written before the partitioner runs, so it survives an abort there.
    """
    return {"xla_dump_to": folder, "xla_dump_hlo_pass_re": "shardy-xla|sharding-propagation"}


def read_dump(folder: str) -> str:
    """Return the dump that `dump_options` asked for, or an empty string if the compiler wrote none."""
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


def read_rematerialization(warning: str, mesh: MeshSpec) -> tuple[Shape, Spec | None, Spec | None] | None:
    """Parse a warning of involuntary rematerialization, or return None if it has an unknown form.

    Return the whole value's shape, and the two specs between which XLA could not move it efficiently.
    """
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
