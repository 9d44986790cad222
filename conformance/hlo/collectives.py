"""Reads the collectives out of compiled HLO text, by opcode."""

import math
import re
from dataclasses import dataclass

import numpy as np

from shardcheck.meshes.spec import MeshSpec

# Accelerators split a collective in two: the -start has its groups, and the -done the shape of its result.
OPCODE = (
    r" (?P<kind>all-reduce|all-gather|(?:ragged-)?all-to-all|reduce-scatter|collective-(?:permute|broadcast))"
    r"(?P<half>-start)?\("
)
_COLLECTIVE = re.compile(rf"\s*(?:ROOT )?%?(?P<name>[\w.-]+) = (?P<result>\(.*?\)|\S+){OPCODE}")
_COMPUTATION = re.compile(r"(?:ENTRY )?%?([\w.-]+) .*\{$")
_CALLEES = re.compile(
    r" (body|condition|calls|to_apply|(?:true|false|branch|called)_computations?)=(\{[^}]*\}|%?[\w.-]+)"
)
_ARRAY = re.compile(r"\b([a-z]+)(\d*)\w*\[([\d,]*)\]")
IOTA = r"\[([\d,]+)\](?:T\(([\d,]+)\))?"


@dataclass(frozen=True)
class Collective:
    """One collective operation in a compiled program.

    Attributes:
        kind: The HLO opcode, such as `all-gather`.
        axes: The mesh axes along which devices exchange data.
        bytes: The size of the collective's result on one device.
        in_loop: Whether the collective is inside a loop. `bytes` then counts one iteration.
    """

    kind: str
    axes: tuple[str, ...]
    bytes: int
    in_loop: bool
    metadata: str
    shape: tuple[int, ...] = ()  # The shape of its first result on one device.

    def describe(self) -> str:
        """Return a description such as `all-gather over x, 1024 bytes`."""
        text = f"{self.kind} over {'+'.join(self.axes) or '?'}, {self.bytes} bytes"
        return f"{text}, in a loop" if self.in_loop else text


def numbers_in(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]


def iota(dims: str, order: str | None) -> np.ndarray:
    """Expand XLA's short form for a grid of device ids, `[dims]T(order)`."""
    grid = np.arange(math.prod(numbers_in(dims))).reshape(numbers_in(dims))
    return grid.transpose(numbers_in(order)) if order else grid


def _groups_by_axes(axes: str, devices: str, chosen: str) -> list[list[int]]:
    """Read replica groups written as `mesh['a'=2,'b'=4], device_ids=(...) {'b':(1)2}`. `(1)2` is part of an axis."""
    sizes = {name: int(size) for name, size in re.findall(r"'([^']*)'=(\d+)", axes)}
    count, written = math.prod(sizes.values()), re.search(IOTA, devices)
    ids = iota(written[1], written[2]).ravel().tolist() if written else numbers_in(devices) or range(count)
    groups: dict[tuple[int, ...], list[int]] = {}
    for device, position in zip(ids, np.ndindex(*sizes.values())):
        rest = dict(zip(sizes, position))
        for name, before, part in re.findall(r"'([^']*)'(?::\((\d+)\)(\d+))?", chosen):
            length = int(part or sizes[name])
            stride = sizes[name] // (int(before or 1) * length)
            rest[name] -= rest[name] // stride % length * stride
        groups.setdefault(tuple(rest.values()), []).append(device)
    return list(groups.values())


def _groups(line: str, devices: int) -> list[list[int]]:
    """Return the groups of devices that exchange data in a collective, as positions in the mesh."""
    if listed := re.search(r"(?:replica_groups|source_target_pairs)=\{(\{[\d,{} ]*\})?\}", line):
        return [numbers_in(group) for group in re.findall(r"\{[\d, ]+\}", listed[1] or "")] or [list(range(devices))]
    if written := re.search(r"replica_groups=\[(\d+),\d+\]<=" + IOTA, line):
        return iota(written[2], written[3]).reshape(int(written[1]), -1).tolist()
    if by_axes := re.search(r"replica_groups=mesh\[([^\]]*)\]([^{]*)\{([^}]*)\}", line):
        return _groups_by_axes(*by_axes.groups())
    return []


def _axes(groups: list[list[int]], mesh: MeshSpec) -> tuple[str, ...]:
    """Return the mesh axes along which the devices of a group differ, or none if the groups do not fit the mesh."""
    if not groups or max(map(max, groups)) >= mesh.size:
        return ()
    varies = np.zeros(len(mesh.shape), bool)
    for group in groups:
        varies |= np.ptp(np.array(np.unravel_index(group, mesh.shape)), axis=1) > 0
    return tuple(name for name, varying in zip(mesh.names, varies) if varying)


def bytes_of(result: str) -> int:
    """Return the total size of the arrays in an HLO type."""
    arrays = _ARRAY.findall(result)
    return sum(math.ceil(math.prod(numbers_in(dims)) * int(bits or 8) / 8) for _, bits, dims in arrays)


def moves_data(line: str) -> bool:
    """Return whether an HLO line is a collective with a group of several devices. XLA writes groups in three forms."""
    if not re.search(OPCODE, line.partition(", metadata={")[0]):
        return False
    if listed := re.search(r"(?:replica_groups|source_target_pairs)=\{(\{[\d,{} ]*\})\}", line):
        return any(len(set(re.findall(r"\d+", group))) > 1 for group in listed[1].split("}"))
    if by_axes := re.search(r"replica_groups=mesh\[([^\]]*)\][^{]*\{([^}]*)\}", line):
        return any(f"{axis}=1," not in f"{by_axes[1]}," for axis in re.findall(r"'[^']*'", by_axes[2]))
    return not re.search(r"replica_groups=\[\d+,1\]<=", line)


def read_collectives(text: str, mesh: MeshSpec) -> list[Collective]:
    """Return the collectives in compiled HLO text that move data, each with its mesh axes and its size."""
    computation, found = "", []
    callees: dict[str, list[str]] = {}
    looping: list[str] = []
    for line in text.splitlines():
        if not line.startswith(" "):
            computation = header[1] if (header := _COMPUTATION.match(line)) else computation
            continue
        instruction, _, metadata = line.partition(", metadata={")
        for role, names in _CALLEES.findall(instruction):
            called = re.findall(r"[\w.-]+", names)
            (looping if role in ("body", "condition") else callees.setdefault(computation, [])).extend(called)
        if moves_data(instruction) and (match := _COLLECTIVE.match(instruction)):
            found.append((match, instruction, metadata, computation))
    in_loop: set[str] = set()
    while looping:
        in_loop.add(name := looping.pop())
        looping += callees.pop(name, [])
    collectives = []
    for match, instruction, metadata, home in found:
        groups, result = _groups(instruction, mesh.size), match["result"]
        if match["half"] and (done := re.search(rf"= (.*?) [\w-]+-done\(.*?%?{re.escape(match['name'])}\)", text)):
            result = done[1]
        shape = tuple(numbers_in(array[3])) if (array := _ARRAY.search(result)) else ()
        axes = _axes(groups, mesh)
        collectives.append(Collective(match["kind"], axes, bytes_of(result), home in in_loop, metadata, shape))
    return collectives
