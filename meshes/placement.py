"""Which block of an array each device must hold. Independent of jax."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from .spec import MeshSpec

Spec = tuple[Any, ...]
Block = tuple[tuple[int, int], ...]


def axes_of(entry: Any) -> tuple[str, ...]:
    """The mesh axes in one entry of a spec, major first."""
    return (entry,) if isinstance(entry, str) else tuple(entry or ())


def entry_of(axes: Sequence[str]) -> Any:
    return tuple(axes) if len(axes) > 1 else next(iter(axes), None)


def used_axes(spec: Iterable[Any]) -> list[str]:
    return [axis for entry in spec for axis in axes_of(entry)]


def ways(mesh: MeshSpec, entry: Any) -> int:
    """Into how many pieces an entry cuts its dim."""
    return math.prod(mesh.sizes[axis] for axis in axes_of(entry))


def divides(mesh: MeshSpec, shape: Sequence[int], spec: Iterable[Any]) -> bool:
    return all(size % ways(mesh, entry) == 0 for size, entry in zip(shape, spec))


def spec_problem(mesh: MeshSpec, shape: Sequence[int], spec: Iterable[Any]) -> str | None:
    """Why an array cannot be laid out so: `undefined-axis`, `duplicate-axis`, `rank`, `indivisible`, or None."""
    entries = tuple(spec)
    axes = used_axes(entries)
    if not set(axes) <= set(mesh.names):
        return "undefined-axis"
    if len(set(axes)) < len(axes):
        return "duplicate-axis"
    if len(entries) > len(shape):
        return "rank"
    return None if divides(mesh, shape, entries) else "indivisible"


def blocks_due(mesh: Any, shape: Sequence[int], spec: Iterable[Any]) -> dict[int, Block]:
    """The placement model itself, for a `MeshSpec` or a jax mesh. A dim's axes count its pieces, major first."""
    blocks, sizes = {}, dict(zip(mesh.axis_names, mesh.device_ids.shape))
    for position, device in np.ndenumerate(mesh.device_ids):
        coordinate, block = dict(zip(sizes, position)), []
        for size, entry in itertools.zip_longest(shape, spec):
            piece, pieces = 0, 1
            for axis in axes_of(entry):
                piece, pieces = piece * sizes[axis] + coordinate[axis], pieces * sizes[axis]
            length = -(-size // pieces)
            block.append((min(piece * length, size), min((piece + 1) * length, size)))
        blocks[int(device)] = tuple(block)
    return blocks


def placement(mesh: Any, shape: Sequence[int], spec: Iterable[Any]) -> dict[int, Block]:
    """Maps each device id to its `(start, stop)` in every dim. Uneven dims leave the last blocks short."""
    mesh, entries = MeshSpec.of(mesh), tuple(spec)
    problem = spec_problem(mesh, shape, entries)
    if problem not in (None, "indivisible"):
        raise ValueError(f"{show_spec(entries)} does not fit shape {tuple(shape)} on axes {mesh.sizes}: {problem}")
    return blocks_due(mesh, shape, entries)


def all_specs(names: Sequence[str], rank: int) -> list[Spec]:
    """Every spec of exactly `rank` entries, those with the fewest axes first."""
    specs = []
    for count in range(len(names) + 1):
        for axes in itertools.permutations(names, count):
            for dims in itertools.combinations_with_replacement(range(rank), count):
                specs.append(tuple(entry_of([a for a, d in zip(axes, dims) if d == dim]) for dim in range(rank)))
    return specs


def show_spec(spec: Iterable[Any]) -> str:
    return "P(" + ", ".join(repr(entry) for entry in spec) + ")"


def spec_label(spec: Iterable[Any]) -> str:
    """A spec as part of a case id: `x+y,_`."""
    return ",".join("+".join(axes_of(entry)) or "_" for entry in spec)


def _neighbours(mesh: MeshSpec) -> dict[str, int]:
    """For each axis longer than 1, the device one step along it from the first device."""
    return {name: mesh.ids[math.prod(mesh.shape[at + 1 :])] for at, name in enumerate(mesh.names) if mesh.shape[at] > 1}


def unused_axes(mesh: MeshSpec, blocks: dict[int, Block]) -> list[str]:
    """The axes along which devices hold copies."""
    return [name for name, device in _neighbours(mesh).items() if blocks.get(device) == blocks.get(mesh.ids[0])]


def spec_of(mesh: MeshSpec, shape: Sequence[int], blocks: dict[int, Block]) -> Spec | None:
    """The simplest spec that gives this placement, or None if no spec on this mesh does."""
    if set(blocks) != set(mesh.ids):
        return None
    neighbours, entries = _neighbours(mesh), []
    for dim in range(len(shape)):
        steps = {name: blocks[device][dim][0] for name, device in neighbours.items() if blocks[device][dim][0]}
        entries.append(entry_of(sorted(steps, key=steps.__getitem__, reverse=True)))
    fits = spec_problem(mesh, shape, entries) is None and placement(mesh, shape, entries) == blocks
    return tuple(entries) if fits else None


def without_axis(spec: Spec, axis: str) -> Spec:
    return only_axes(spec, set(used_axes(spec)) - {axis})


def only_axes(spec: Spec, axes: Iterable[str]) -> Spec:
    kept = set(axes)
    return tuple(entry_of([name for name in axes_of(entry) if name in kept]) for entry in spec)


def device_groups(mesh: MeshSpec, axes: Sequence[str]) -> list[list[int]]:
    """The row-major positions that a collective over `axes` joins, each group in the order of those axes."""
    others = [name for name in mesh.names if name not in axes]
    grid = np.arange(mesh.size).reshape(mesh.shape).transpose([mesh.names.index(name) for name in (*others, *axes)])
    return grid.reshape(-1, ways(mesh, tuple(axes))).tolist()
