"""The placement model: which shard of an array each device must hold. It does not use jax."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from .spec import MeshSpec

Spec = tuple[Any, ...]
Block = tuple[tuple[int, int], ...]


def axes_of(entry: Any) -> tuple[str, ...]:
    """Return the mesh axes in one entry of a spec, from major to minor."""
    return (entry,) if isinstance(entry, str) else tuple(entry or ())


def entry_of(axes: Sequence[str]) -> Any:
    return tuple(axes) if len(axes) > 1 else next(iter(axes), None)


def used_axes(spec: Iterable[Any]) -> list[str]:
    return [axis for entry in spec for axis in axes_of(entry)]


def ways(mesh: MeshSpec, entry: Any) -> int:
    """Return the number of shards into which this entry of a spec splits its dimension."""
    return math.prod(mesh.sizes[axis] for axis in axes_of(entry))


def divides(mesh: MeshSpec, shape: Sequence[int], spec: Iterable[Any]) -> bool:
    return all(size % ways(mesh, entry) == 0 for size, entry in zip(shape, spec))


def spec_problem(mesh: MeshSpec, shape: Sequence[int], spec: Iterable[Any]) -> str | None:
    """Return why the spec does not fit: `undefined-axis`, `duplicate-axis`, `rank` or `indivisible`, or else None."""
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
    """Compute each device's shard on a `MeshSpec` or a jax mesh. The first axis of an entry is the major one."""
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
    """Return the shard that each device must hold when an array of `shape` is sharded as `spec`.

    The result maps each device id to a `(start, stop)` pair for every dimension. If the mesh does not divide a
    dimension evenly, the last shards are shorter or empty.

    Raises:
        ValueError: The spec is longer than the shape, or it names an axis twice or one that the mesh lacks.

    Example:
        >>> placement("x=2", (4, 3), P("x"))
        {0: ((0, 2), (0, 3)), 1: ((2, 4), (0, 3))}
    """
    mesh, entries = MeshSpec.of(mesh), tuple(spec)
    problem = spec_problem(mesh, shape, entries)
    if problem not in (None, "indivisible"):
        raise ValueError(f"{show_spec(entries)} does not fit shape {tuple(shape)} on axes {mesh.sizes}: {problem}")
    return blocks_due(mesh, shape, entries)


def all_specs(names: Sequence[str], rank: int) -> list[Spec]:
    """Return every spec of exactly `rank` entries, starting with those that use the fewest axes."""
    specs = []
    for count in range(len(names) + 1):
        for axes in itertools.permutations(names, count):
            for dims in itertools.combinations_with_replacement(range(rank), count):
                specs.append(tuple(entry_of([a for a, d in zip(axes, dims) if d == dim]) for dim in range(rank)))
    return specs


def show_spec(spec: Iterable[Any]) -> str:
    return "P(" + ", ".join(repr(entry) for entry in spec) + ")"


def spec_label(spec: Iterable[Any]) -> str:
    """Format a spec for a case id, as in `x+y,_`."""
    return ",".join("+".join(axes_of(entry)) or "_" for entry in spec)


def _neighbours(mesh: MeshSpec) -> dict[str, int]:
    """For each axis longer than 1, the device one step along it from the first device."""
    return {name: mesh.ids[math.prod(mesh.shape[at + 1 :])] for at, name in enumerate(mesh.names) if mesh.shape[at] > 1}


def unused_axes(mesh: MeshSpec, blocks: dict[int, Block]) -> list[str]:
    """Return the mesh axes along which the devices hold replicas."""
    return [name for name, device in _neighbours(mesh).items() if blocks.get(device) == blocks.get(mesh.ids[0])]


def spec_of(mesh: MeshSpec, shape: Sequence[int], blocks: dict[int, Block]) -> Spec | None:
    """Return the simplest spec that gives this placement, or None if no spec on this mesh does."""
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
    """Return the groups of row-major positions that a collective over `axes` joins, each in the order of `axes`."""
    others = [name for name in mesh.names if name not in axes]
    grid = np.arange(mesh.size).reshape(mesh.shape).transpose([mesh.names.index(name) for name in (*others, *axes)])
    return grid.reshape(-1, ways(mesh, tuple(axes))).tolist()
