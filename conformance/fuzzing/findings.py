"""Findings on disk: a script to paste into a bug report, and beside it the program as data."""

import abc
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, NamedTuple, Self, TypeVar

from ..faults.known import Fault
from ..faults.outcomes import Outcome, symptom
from ..faults.results import Environment, FindingRecord
from ..faults.scripts import writer_for
from ..generators.script import ScriptWriter
from ..support.files import json_text, write_text
from ..workers.worker import Worker

SUFFIX = ".finding.json"
PROGRAM_SECONDS = 30.0
Drawn = TypeVar("Drawn")


class Outline(NamedTuple):
    """A short description of a program, for the name of its file and for reports."""

    ops: list[str]
    transforms: list[str]
    mode: str


@dataclass
class Finding(abc.ABC, Generic[Drawn]):
    """A failure of a generated program or stack. subjects.py has a subclass for each of the two.

    `needs_code` says that the failure appears only once machine code is generated, which is after partitioning.
    """

    program: Drawn
    outcome: Outcome
    known: Fault | None = None
    needs_code: bool = True
    hits: int = 1
    shrink_seconds: float = 0.0
    found_after_cpu_seconds: float = 0.0
    replayed: bool = False
    reproducer: Path | None = None

    @abc.abstractmethod
    def outline(self) -> Outline: ...

    @abc.abstractmethod
    def as_json(self) -> dict[str, Any]: ...

    @abc.abstractmethod
    def written_by(self, writer: ScriptWriter) -> str: ...

    @abc.abstractmethod
    def outcome_of(self, worker: Worker, program: Drawn) -> Outcome:
        """Tries another program of this kind, up to the stage at which this one failed."""

    @abc.abstractmethod
    def fault_among(self, worker: Worker, live: Sequence[Fault]) -> Fault | None:
        """Returns the known fault that explains this failure, if any. Both its symptom and its trigger must match."""

    @abc.abstractmethod
    def shrink(self, still_fails: Callable[[Drawn], bool], in_detail: bool) -> None:
        """Calls `still_fails` on smaller programs, until there are no more or it raises `GiveUp`."""

    @abc.abstractmethod
    def doubt(self, worker: Worker) -> str:
        """Returns a reason why this failure may have nothing to do with sharding, or an empty string."""

    @abc.abstractmethod
    def is_made_like(self, other: Self) -> bool:
        """Whether two shrunk programs have similar parts. This groups failures whose messages name no cause."""

    @property
    def kind(self) -> str:
        return self.outcome.kind

    @property
    def signature(self) -> tuple[str, str]:
        """The kind of failure, and its line in jax or else its symptom. Only a stack's error has such a line."""
        return self.kind, self.outcome.site or symptom(self.outcome)

    def has_cause_of(self, other: "Finding") -> bool:
        """Guesses whether two failures have one cause: by known fault, by signature, or by their shrunk programs."""
        if self.known or other.known:
            return self.known == other.known
        if self.signature != other.signature:
            return False
        return bool(self.signature[1]) or (isinstance(other, type(self)) and self.is_made_like(other))

    def script(self, environment: Environment) -> str:
        return self.written_by(writer_for(self.outcome, environment, [self.known] if self.known else []))

    def save(self, folder: Path, environment: Environment) -> None:
        digest = hashlib.sha256(repr(self.program).encode()).hexdigest()[:8]
        name = "-".join([self.kind, *dict.fromkeys(self.outline().ops), digest])
        self.reproducer = self.reproducer or folder.resolve() / f"{name}.py"
        if not self.reproducer.exists():
            write_text(self.reproducer, self.script(environment))
        path = self.reproducer.with_suffix(SUFFIX)
        if not path.exists():
            write_text(path, json_text({"environment": environment, "kind": self.kind, "program": self.as_json()}))

    def record(self, environment: Environment) -> FindingRecord:
        return FindingRecord(
            kind=self.kind,
            known=self.known is not None,
            hits=self.hits,
            reproducer=str(self.reproducer),
            message=self.outcome.message,
            picture=self.outcome.picture,
            fault=self.known.name if self.known else None,
            reason=self.known.reason if self.known else None,
            replayed=self.replayed,
            shrink_seconds=round(self.shrink_seconds, 1),
            found_after_cpu_seconds=round(self.found_after_cpu_seconds, 1),
            script=self.script(environment),
            site=self.outcome.site,
            **self.outline()._asdict(),
        )
