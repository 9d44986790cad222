"""Audits the values inside a step: those that every device holds in full, and gathers that are too large."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from shardcheck.meshes import MeshSpec
from shardcheck.meshes.placement import Spec, show_spec

from ...hlo.collectives import Collective
from ...hlo.propagation import Instruction, Laid, Shape, pieces_of, read_instructions, read_rematerialization
from ...hlo.sources import HloSources
from ...support.text import show_bytes
from .report import AuditFinding

UNKNOWN_LINE = "unknown line"
FAR_LARGER = 2
# They read a whole weight, which FSDP gathers for them on purpose.
_WEIGHT_READERS = ("dot", "convolution", "gather", "scatter")
_COPIES = ("copy", "convert", "transpose", "reshape", "opt-barrier")
_PARTS = ("dynamic-slice", "slice", "get-tuple-element")


def _forms(shapes: Iterable[Shape]) -> set[Shape]:
    """Return the `_form` of each shape, and that of one layer of it if it is a stack of layers."""
    return {_form(part) for shape in shapes for part in (shape, shape[1:])}


def _form(shape: Shape) -> Shape:
    """Return what a transpose preserves of a shape: its sorted sizes above 1."""
    return tuple(sorted(size for size in shape if size > 1))


def _shown(spec: Spec | None) -> str:
    return "parts of axes" if spec is None else show_spec(spec)


class Intermediates:
    """Searches the compiler's dump for intermediate values of at least `large` bytes that waste memory or traffic."""

    def __init__(self, dump: str, mesh: MeshSpec, large: int):
        self.mesh, self.large, self.sources = mesh, large, HloSources(dump)
        self.instructions = [found for found in read_instructions(dump, mesh) if not found.manual]
        self._users: dict[Instruction, list[Instruction]] = defaultdict(list)
        for instruction in self.instructions:
            for maker, _ in instruction.operands:
                self._users[maker].append(instruction)

    def _line(self, instruction: Instruction) -> str:
        return self.sources.line(instruction.metadata) or UNKNOWN_LINE

    def _shard_size(self, laid: Laid) -> int:
        shape, spec = laid
        return math.prod(shape) // math.prod(pieces_of(self.mesh, entry) for entry in spec or ())

    def _is_split(self, laid: Laid) -> bool:
        return laid[1] is None or self._shard_size(laid) < math.prod(laid[0])

    def _becomes_whole(self, instruction: Instruction) -> bool:
        """Return whether this instruction starts a chain of large replicated values.

        Broadcasts do not count, because masks and constants are made where they are read.
        """
        if len(instruction.results) != 1 or instruction.bytes < self.large or self._is_split(instruction.results[0]):
            return False
        if instruction.opcode in ("broadcast", "tuple", "get-tuple-element", "while", "conditional", "call"):
            return False
        size = math.prod(instruction.results[0][0])
        grows = instruction.opcode in _WEIGHT_READERS and all(math.prod(shape) < size for shape, _ in instruction.taken)
        return grows or any(map(self._is_split, instruction.taken))

    def _is_for_a_matmul(self, instruction: Instruction) -> bool:
        """Return whether this is an argument gathered for an op that reads weights, or an op of the backward pass.

        The latter is taken to be the gradient of such a gather.
        """
        if "transpose(" in instruction.metadata:
            return True
        source = instruction
        while source.opcode in _COPIES + _PARTS and source.operands:
            source = source.operands[0][0]
        return source.opcode == "parameter" and any(
            user.opcode in _WEIGHT_READERS for user in self._readers(instruction)
        )

    def _readers(self, instruction: Instruction) -> Iterator[Instruction]:
        """Yield the instructions that read this one's result, directly or through copies."""
        for user in self._users[instruction]:
            yield user
            if user.opcode in _COPIES:
                yield from self._readers(user)

    def held_whole(self, arguments: Sequence[Shape], whole_at_boundary: Sequence[Shape]) -> Iterator[AuditFinding]:
        """Yield a finding for each large intermediate that every device holds in full.

        A value with the shape of a replicated argument or result is skipped. It is taken to be the gradient or the
        update of that array, which has a finding of its own.
        """
        weights, reported = _forms(arguments), _forms(whole_at_boundary)
        for instruction in filter(self._becomes_whole, self.instructions):
            shape = instruction.results[0][0]
            if _form(shape) in reported or (_form(shape) in weights and self._is_for_a_matmul(instruction)):
                continue
            detail = f"every device holds all {show_bytes(instruction.bytes)} of a {list(shape)} as P()"
            if split := next(filter(self._is_split, instruction.taken), None):
                detail += f", made from a {list(split[0])} as {_shown(split[1])}"
            yield AuditFinding("whole-intermediate", self._line(instruction), detail)

    def _makers(self, gather: Collective, sources: HloSources) -> list[Instruction]:
        """Return the ops that a gather was made for. One that XLA has moved has no origin, so its shape is used."""
        if gather.metadata:
            origin = sources.origin(gather.metadata)
            return self._by_origin.get(origin, [])
        is_gathered = lambda results: len(results) == 1 and results[0][0] == gather.shape and self._is_split(results[0])
        return [found for found in self.instructions if is_gathered(found.results)]

    @functools.cached_property
    def _by_origin(self) -> dict[tuple[str, str], list[Instruction]]:
        groups = defaultdict(list)
        for instruction in self.instructions:
            groups[self.sources.origin(instruction.metadata)].append(instruction)
        return groups

    def large_gathers(
        self, collectives: Iterable[Collective], sources: HloSources, arguments: Sequence[Shape]
    ) -> Iterator[AuditFinding]:
        """Yield a finding for each large all-gather that collects far more than is needed.

        A gather is needed to the extent that the ops on either side of it hold that much on one device themselves.
        """
        largest_argument = max(map(math.prod, arguments), default=0)
        gathers = [found for found in collectives if found.kind == "all-gather" and found.bytes >= self.large]
        by_size = sorted(gathers, key=lambda gather: gather.bytes)
        # XLA gathers one axis at a time, so of those with one origin the largest stands for all.
        for gather in {gather.metadata or gather.shape: gather for gather in by_size}.values():
            makers = self._makers(gather, sources)
            near = [*(reader for maker in makers for reader in self._readers(maker)), *makers]
            values = [laid for found in near if len(found.results) == 1 for laid in found.results]
            values += [laid for maker in makers if maker.opcode != "get-tuple-element" for laid in maker.taken]
            needed = max(map(self._shard_size, values), default=math.inf)
            if any(found.opcode in _WEIGHT_READERS for found in near):
                needed = max(needed * FAR_LARGER, largest_argument)
            if math.prod(gather.shape) > FAR_LARGER * needed:
                shape, spec = max(values, key=lambda laid: math.prod(laid[0]))
                known_lines = [line for line in dict.fromkeys(map(self._line, near)) if line != UNKNOWN_LINE]
                line, *others = known_lines or [UNKNOWN_LINE]
                detail = (
                    f"{show_bytes(gather.bytes)} of a {list(shape)} as {_shown(spec)} are gathered over "
                    f"{'+'.join(gather.axes)}, {math.prod(gather.shape) / needed:.0f} times what the op needs"
                )
                see_also = f"; see also {', '.join(others[:3])}" if others else ""
                yield AuditFinding("large-gather", line, detail + see_also)

    def rematerialization(self, warning: str, sources: HloSources) -> AuditFinding:
        """Turn one of XLA's warnings of involuntary rematerialization into a finding."""
        line, move = sources.line(warning), read_rematerialization(warning, self.mesh)
        if move is None:
            return AuditFinding("rematerialization", line or UNKNOWN_LINE, "XLA gathers a whole value to reshard it")
        shape, before, after = move
        # XLA's own helper functions have no line. The op that they stand for is among those that read such a value.
        readers = [found for found in self.instructions if (shape, before) in found.taken and found.metadata]
        readers.sort(key=lambda reader: reader.opcode not in _WEIGHT_READERS)
        detail = f"XLA gathers the whole {list(shape)} to go from {_shown(before)} to {_shown(after)}"
        return AuditFinding("rematerialization", line or next(map(self._line, readers), UNKNOWN_LINE), detail)
