"""Audits a step's arguments and results: their layouts, wasted memory, and state whose sharding changes."""

import functools
import math
from collections.abc import Iterator

from shardcheck.meshes import MeshSpec
from shardcheck.meshes.placement import Block, unused_axes

from ...judging.judge import blocks_of
from ...judging.shards import show_layout
from ...support.text import show_bytes
from .compiling import Value
from .pairing import Pairs
from .report import AuditFinding, Placed


class Layouts:
    """Describes how values are sharded. It has a cache, since a model has many leaves but few distinct layouts."""

    def __init__(self, mesh: MeshSpec):
        self.mesh = mesh
        self._blocks = functools.cache(blocks_of)
        self._shown = functools.cache(show_layout)
        self._unused = functools.cache(lambda sharding, shape: unused_axes(mesh, self._blocks(sharding, shape)))

    def blocks(self, value: Value) -> dict[int, Block]:
        return self._blocks(value.sharding, value.shape)

    def show(self, value: Value) -> str:
        return self._shown(value.sharding, value.shape, self.mesh)

    def is_whole(self, value: Value) -> bool:
        return len(set(self.blocks(value).values())) == 1

    def shard_bytes(self, value: Value) -> int:
        return math.prod(stop - start for start, stop in next(iter(self.blocks(value).values()))) * value.dtype.itemsize

    def placed(self, value: Value) -> Placed:
        return Placed(value.path, f"{value.dtype}{list(value.shape)}", self.show(value), self.shard_bytes(value))

    def bytes_by_device(self, values: list[Value]) -> dict[int, int]:
        totals: dict[int, int] = {}
        for value in values:
            size = self.shard_bytes(value) if value.sharding is not None else 0
            for device in self.blocks(value) if size else ():
                totals[device] = totals.get(device, 0) + size
        return totals

    def waste(self, value: Value, large: int) -> AuditFinding | None:
        """Return a finding if a large value is on one device, is replicated, or leaves a mesh axis unused."""
        if value.bytes < large or math.prod(value.shape) <= 1 or value.is_whole_by_type:
            return None
        blocks, size = self.blocks(value), show_bytes(value.bytes)
        if len(blocks) == 1:
            return AuditFinding("one-device", value.path, f"all {size} are on device {next(iter(blocks))}")
        if self.is_whole(value):
            return AuditFinding("replicated", value.path, f"every device holds all {size}")
        if unused := self._unused(value.sharding, value.shape):
            return AuditFinding(
                "unused-axis", value.path, f"{size} as {self.show(value)}, copied over {'+'.join(unused)}"
            )
        return None


def moved_state(state: Pairs, layouts: Layouts, lines: dict[str, str]) -> Iterator[AuditFinding]:
    """Yield a finding for each piece of state that comes out with another sharding or memory kind than it went in.

    `lines` maps each result's path to the source line that computes it.
    """
    for candidates, after in state:
        known = [before for before in candidates if before.sharding is not None]
        if not known or math.prod(after.shape) <= 1:
            continue
        made_at = f", from {lines[after.path]}" if lines.get(after.path) else ""
        if all(layouts.blocks(before) != layouts.blocks(after) for before in known):
            detail = f"goes in as {layouts.show(known[0])}, but {after.path} comes out as {layouts.show(after)}"
            yield AuditFinding("state-moved", known[0].path, detail + made_at)
        memories = [before.sharding.memory_kind for before in known]
        if None not in (*memories, after.sharding.memory_kind) and after.sharding.memory_kind not in memories:
            detail = (
                f"goes in in {memories[0]} memory, but {after.path} comes out in {after.sharding.memory_kind} memory"
            )
            yield AuditFinding("memory-kind", known[0].path, detail + made_at)


def donation_notes(state: Pairs, large: int) -> list[str]:
    """Return a note if at least `large` bytes of state are not donated."""
    kept = [candidates[0] for candidates, _ in state if not any(before.donated for before in candidates)]
    size = sum(value.bytes for value in kept)
    if not kept or size < large:
        return []
    arguments = ", ".join(dict.fromkeys("".join(value.keys[:2]) for value in kept))
    return [f"{show_bytes(size)} of state in {arguments} is not donated, so it is held twice: jit with donate_argnums."]
