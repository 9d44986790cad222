"""The report of an audit."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from shardcheck.meshes import MeshSpec

from ...hlo.collectives import Collective
from ...judging.errors import ShardingError
from ...judging.snapshots import assert_snapshot
from ...support.text import show_bytes, table
from ..engine.allowing import Allow, Allowed
from .constraints import Constraint

CPU_LIMITS = """\
This was compiled for CPU. Layouts, and which axes communicate, mostly carry over to an accelerator. These do not:
temporary memory, fusion, the merging and overlap of collectives, reduce-scatter (shown as all-reduce), the bytes
of bfloat16 collectives (converted to float32), and anything about speed."""


@dataclass(frozen=True)
class AuditFinding:
    """One place where an audit found that a step's sharding may not be what you meant.

    Attributes:
        kind: The kind of finding, such as `replicated`. docs/audit.md lists all kinds.
        where: The pytree path of an argument or a result, or a source line.
        detail: A description of what was found there.
    """

    kind: str
    where: str
    detail: str


@dataclass(frozen=True)
class Placed:
    """One argument or result, as the report lists it."""

    path: str
    type: str
    layout: str
    bytes_per_device: int


@dataclass(frozen=True, repr=False)
class Audit:
    """The report that `audit` and `audit_on_mesh` return. Print it to see all of it.

    Attributes:
        mesh: The `MeshSpec` that the step was compiled for.
        findings: A list of `AuditFinding`.
        collectives: A list of pairs, each with a `Collective` and its source line.
        device_bytes: A dict from each device id to the bytes of arguments and the bytes of results on that device.
        temporary_bytes: The temporary memory that each device needs, or None if the compiler does not say.
        donated_bytes: The bytes of results on each device that reuse the memory of donated arguments.
    """

    mesh: MeshSpec
    findings: list[AuditFinding]
    constraints: list[Constraint]
    values: list[Placed]
    collectives: list[tuple[Collective, str]]
    device_bytes: dict[int, tuple[int, int]]
    temporary_bytes: int | None
    notes: list[str]
    donated_bytes: int = 0

    def assert_clean(self, allow: Allow = ()) -> None:
        """Raise an `AssertionError` if the audit has a finding that is not allowed.

        Args:
            allow: The pytree paths or source lines at which findings are intended. To allow only one kind of finding,
                write `PATH=KIND`, or pass a dict from paths to kinds. A path covers everything below it, and `*`
                matches anything.
        """
        __tracebackhide__ = True
        allowed = Allowed.of(allow)
        if left := [finding for finding in self.findings if not allowed.covers(finding.kind, finding.where)]:
            raise ShardingError(
                f"{len(left)} finding(s). To allow one, pass its path to allow=, or to `watch` as --allow PATH=KIND\n"
                + _findings_table(left)
            )

    def assert_fits(self, bytes_per_device: float) -> None:
        """Raise an `AssertionError` if some device needs more than this many bytes of memory.

        The arguments, the results and the temporaries are added up, and donated memory counts once. If the compiler
        does not say how much temporary memory it needs, this raises `ValueError`.
        """
        __tracebackhide__ = True
        device, (arguments, results) = max(self.device_bytes.items(), key=lambda item: sum(item[1]))
        parts = {"arguments": arguments, "results": results - self.donated_bytes, "temporaries": self.temporary_bytes}
        if self.temporary_bytes is None:
            raise ValueError("this compiler does not say how much temporary memory it needs: audit for another target")
        if (total := sum(size or 0 for size in parts.values())) > bytes_per_device:
            listed = ", ".join(f"{show_bytes(size or 0)} of {name}" for name, size in parts.items())
            raise ShardingError(
                f"device {device} needs {show_bytes(total)} ({listed}), but should need at most "
                f"{show_bytes(bytes_per_device)}"
            )

    def assert_snapshot(self, path: str | os.PathLike[str]) -> None:
        """Raise an `AssertionError` if the mesh, a layout, a constraint or a collective differs from the file.

        Source lines are not stored. A missing file is written, unless the environment variable `CI` is set. To accept a
        change, run once with `SHARDCHECK_UPDATE_SNAPSHOTS=1`.
        """
        __tracebackhide__ = True
        entries = {
            "mesh": [self.mesh.name],
            "layouts": [f"{value.path}: {value.type} {value.layout}" for value in self.values],
            "constraints": _counted(f"{list(constraint.shape)} {constraint.spec}" for constraint in self.constraints),
            "collectives": _counted(collective.describe() for collective, _ in self.collectives),
        }
        assert_snapshot(os.fspath(path), entries)

    def __repr__(self) -> str:
        def section(title: str, header: list[str], rows: Iterable[tuple]) -> str:
            counted = [[*row, count] for row, count in Counter(rows).items()]
            return f"{title}\n{table([[*header, 'count'], *counted], [len(header)])}" if counted else f"{title}: none"

        constraints = map(_row_of, self.constraints)
        by_size = sorted(self.collectives, key=lambda pair: -pair[0].bytes)
        collectives = (
            (c.kind, "+".join(c.axes), show_bytes(c.bytes), "yes" if c.in_loop else "", line) for c, line in by_size
        )
        largest = sorted(self.values, key=lambda value: -value.bytes_per_device)[:12]
        values = [[value.path, value.type, value.layout, show_bytes(value.bytes_per_device)] for value in largest]
        temporary = "unknown" if self.temporary_bytes is None else show_bytes(self.temporary_bytes)
        memory = ((*map(show_bytes, sizes), temporary) for sizes in self.device_bytes.values())
        return "\n\n".join(
            [
                f"Audit on mesh {self.mesh.sizes}",
                f"Findings\n{_findings_table(self.findings)}" if self.findings else "Findings: none",
                section("Constraints", ["source", "called from", "path", "shape", "spec", "even"], constraints),
                f"Largest of {len(self.values)} arguments and results\n"
                + table([["path", "type", "layout", "per device"], *values], [3]),
                section("Collectives", ["kind", "axes", "per device", "in a loop", "source"], collectives),
                section("Bytes per device", ["arguments", "results", "temporaries"], memory),
                *self.notes,
            ]
        )


def _row_of(constraint: Constraint) -> tuple[str, ...]:
    caller, even = next(iter(constraint.callers), ""), "NO" if constraint.problem else "yes"
    return (
        constraint.source,
        caller,
        _across_layers(constraint.path),
        str(list(constraint.shape)),
        constraint.spec,
        even,
    )


def _across_layers(path: str) -> str:
    """Replace `.blocks[3]` with `.blocks[*]`, so that the constraints of a deep model share their rows."""
    return re.sub(r"(\.\w+|'\])\[\d+\]", r"\1[*]", path)


def _counted(lines: Iterable[str]) -> list[str]:
    return [f"{line} (x{count})" for line, count in sorted(Counter(lines).items())]


def _findings_table(findings: list[AuditFinding]) -> str:
    return table(
        [["kind", "where", "detail"], *([finding.kind, finding.where, finding.detail] for finding in findings)]
    )
