"""`shardcheck.audit`."""

import functools
import math
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax

from shardcheck.meshes import MeshSpec
from shardcheck.meshes.placement import Block, unused_axes

from ..comparing.shards import blocks_of, show_layout
from ..compat.collectives import read_collectives
from ..compat.sources import HloSources
from .audit_report import CPU_LIMITS, Audit, Finding, Placed, show_bytes
from .compiling import Compiled, Value, compile_step
from .constraints import find_constraints
from .pairing import carried_state


def audit(fn: Callable, *args: Any, large: int = 2**20) -> Audit:
    """Compiles `fn(*args)` without running it, and reports where its sharding may not be what was meant.

    `args` are pytrees of arrays or of `jax.ShapeDtypeStruct`s with shardings; other leaves are passed as they are.
    An array of at least `large` bytes is expected to use every mesh axis.
    """
    if not callable(fn):
        raise TypeError(f"audit needs a function, got {fn!r}")
    step = compile_step(fn, args)
    in_paths = [value.path for value in step.inputs] if len(step.inputs) == len(step.jaxpr.invars) else []
    constraints = list(find_constraints(step.jaxpr, in_paths, [value.path for value in step.outputs]))
    values = [value for value in (*step.inputs, *step.outputs) if value.sharding is not None]
    layouts = _Layouts(_mesh([value.sharding for value in values] + [sharding for _, sharding in constraints]))
    text = step.executable.as_text() or ""
    sources = HloSources(text)

    findings = [
        Finding("uneven", c.source, f"{c.path} {c.spec}: {c.problem}".strip()) for c, _ in constraints if c.problem
    ]
    findings += [finding for value in values if (finding := layouts.waste(value, large))]
    findings += [*_moved_state(step, layouts), *_rematerializations(step.log, sources)]
    notes = [CPU_LIMITS] * (jax.default_backend() == "cpu")
    if os.environ.get("TF_CPP_MIN_LOG_LEVEL", "0") not in ("0", "1"):
        notes.append("TF_CPP_MIN_LOG_LEVEL hides XLA's warnings, so rematerializations cannot be seen: unset it.")
    totals = [layouts.bytes_by_device(group) for group in (step.inputs, step.outputs)]
    return Audit(
        layouts.mesh,
        list(dict.fromkeys(findings)),
        [constraint for constraint, _ in constraints],
        [layouts.placed(value) for value in values],
        [(collective, sources.line(collective.metadata)) for collective in read_collectives(text, layouts.mesh)],
        {device: (totals[0].get(device, 0), totals[1].get(device, 0)) for device in sorted(layouts.mesh.ids)},
        getattr(step.executable.memory_analysis(), "temp_size_in_bytes", None),
        notes,
    )


def _mesh(shardings: list[Any]) -> MeshSpec:
    for sharding in shardings:
        if isinstance(mesh := getattr(sharding, "mesh", None), jax.sharding.Mesh) and mesh.size > 1:
            return MeshSpec.of(mesh)
    raise ValueError(
        "nothing in this step is on a mesh of several devices, so there is nothing to audit: pass arrays, or "
        "jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, spec))"
    )


class _Layouts:
    """A model has thousands of leaves but few distinct layouts, so each is worked out once."""

    def __init__(self, mesh: MeshSpec):
        self.mesh = mesh
        self._blocks = functools.cache(blocks_of)
        self._shown = functools.cache(show_layout)
        self._unused = functools.cache(lambda sharding, shape: unused_axes(mesh, self._blocks(sharding, shape)))

    def blocks(self, value: Value) -> dict[int, Block]:
        return self._blocks(value.sharding, value.shape)

    def show(self, value: Value) -> str:
        return self._shown(value.sharding, value.shape, self.mesh)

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

    def waste(self, value: Value, large: int) -> Finding | None:
        size = math.prod(value.shape) * value.dtype.itemsize
        if size < large or math.prod(value.shape) <= 1:
            return None
        blocks = self.blocks(value)
        if len(blocks) == 1:
            return Finding("one-device", value.path, f"all {show_bytes(size)} are on device {next(iter(blocks))}")
        if len(set(blocks.values())) == 1:
            return Finding("replicated", value.path, f"every device holds all {show_bytes(size)}")
        if unused := self._unused(value.sharding, value.shape):
            return Finding(
                "unused-axis", value.path, f"{show_bytes(size)} as {self.show(value)}, copied over {'+'.join(unused)}"
            )
        return None


def _moved_state(step: Compiled, layouts: _Layouts) -> Iterator[Finding]:
    for candidates, after in carried_state(step.inputs, step.outputs):
        known = [before for before in candidates if before.sharding is not None]
        if known and math.prod(after.shape) > 1 and all(layouts.blocks(b) != layouts.blocks(after) for b in known):
            detail = f"goes in as {layouts.show(known[0])}, but {after.path} comes out as {layouts.show(after)}"
            yield Finding("state-moved", known[0].path, detail)


def _rematerializations(log: str, sources: HloSources) -> Iterator[Finding]:
    for line in log.splitlines():
        if "involuntary full rematerialization" in line.lower():
            move = re.search(r"from sharding (.*?) to (\{.*?\}) (?:efficiently|without)", line)
            detail = re.sub(r"mesh\[.*?\], ", "", f"from {move[1]} to {move[2]}") if move else ""
            yield Finding(
                "rematerialization", sources.line(line) or "unknown line", f"XLA gathers the whole value to go {detail}"
            )
