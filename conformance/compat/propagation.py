"""The layouts that the compiler has chosen for a function's ops, read from its dump before the partitioner."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from shardcheck.meshes import MeshSpec
from shardcheck.meshes.placement import Spec, entry_of, spec_of

from .collectives import IOTA, iota, numbers_in
from .jaxprs import Equation, Interpreter, Place, name_of, walk

Shape = tuple[int, ...]
Laid = tuple[Shape, Spec | None]
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?(?P<name>[\w.-]+) = (?P<type>\(.*?\)|\S+) [\w-]+\((?P<operands>.*?)\)(?:, |$)")
_SCOPE = re.compile(r'op_name="[^"]*shardcheck_op(\d+)')


def read_sharding(text: str, mesh: MeshSpec, rank: int) -> Spec | None:
    """One of XLA's shardings as a spec, or None where it needs a part of an axis."""
    if by_axes := re.search(r"mesh\[[^\]]*\].*?, \[(.*?)\]", text):
        entries = [re.findall(r"'([^']*)'", entry) for entry in re.findall(r"\{(.*?)\}", by_axes[1])]
        fits = ":(" not in by_axes[1] and all(axis in mesh.names for entry in entries for axis in entry)
        return tuple(map(entry_of, entries)) + (None,) * (rank - len(entries)) if fits else None
    tiled = re.search(r"devices=\[([\d,]+)\](?:<=" + IOTA + r"|([\d,]+))", text)
    if not tiled:
        return (None,) * rank if "replicated" in text else None
    tiles = numbers_in(tiled[1])
    if math.prod(tiles) != mesh.size:
        return None
    grid = (np.array(numbers_in(tiled[4])) if tiled[4] else iota(tiled[2], tiled[3])).reshape(tiles)
    blocks = {mesh.ids[grid[tile]]: tuple((at, at + 1) for at in tile[:rank]) for tile in np.ndindex(*tiles)}
    return spec_of(mesh, tiles[:rank], blocks)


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
    if len(shardings) != len(shapes):
        return [(shape, None) for shape in shapes]
    return [(shape, read_sharding(text, mesh, len(shape))) for shape, text in zip(shapes, shardings)]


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


def read_layouts(folder: str, mesh: MeshSpec) -> dict[int, OpLayouts]:
    """By the number of each op that was compiled."""
    dumps = sorted([*Path(folder).glob("*after_shardy-xla*.txt"), *Path(folder).glob("*after_sharding-propagation*.txt")])
    defined: dict[str, tuple[int | None, list[Laid]]] = {}
    layouts: dict[int, OpLayouts] = {}
    for line in dumps[-1].read_text(errors="replace").splitlines() if dumps else ():
        if not (instruction := _INSTRUCTION.match(line)):
            continue
        number = int(scope[1]) if (scope := _SCOPE.search(line)) else None
        results = _results(line, instruction["type"], mesh)
        defined[instruction["name"]] = number, results
        if number is None:
            continue
        own = layouts.setdefault(number, OpLayouts([], []))
        own.given += results
        for name, element in re.findall(r"%?([\w.-]+)(?:#(\d+))?(?:, |$)", instruction["operands"]):
            if name in defined and defined[name][0] != number:
                own.taken += defined[name][1][int(element or 0) :][:1]
    return layouts
