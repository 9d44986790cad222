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
    """A program in a few words, for its file's name and for reports."""

    ops: list[str]
    transforms: list[str]
    mode: str


@dataclass
class Finding(abc.ABC, Generic[Drawn]):
    """A failure of something drawn: subjects.py has each kind. `needs_code`: it shows only once code is generated."""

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
        """Takes another program of this kind as far as this one had to go."""

    @abc.abstractmethod
    def fault_among(self, worker: Worker, live: Sequence[Fault]) -> Fault | None:
        """A known fault needs its symptom and its trigger."""

    @abc.abstractmethod
    def shrink(self, still_fails: Callable[[Drawn], bool], in_detail: bool) -> None:
        """Offers smaller programs, until there are none or `still_fails` raises `GiveUp`."""

    @abc.abstractmethod
    def doubt(self, worker: Worker) -> str:
        """Why this may have nothing to do with sharding, if there is a reason."""

    @abc.abstractmethod
    def is_made_like(self, other: Self) -> bool:
        """For shrunk failures whose messages do not point at a cause."""

    @property
    def kind(self) -> str:
        return self.outcome.kind

    @property
    def signature(self) -> tuple[str, str]:
        """The kind, and what points at a cause. Only a stack's error has a site."""
        return self.kind, self.outcome.site or symptom(self.outcome)

    def has_cause_of(self, other: "Finding") -> bool:
        """A guess: by the line or the message where those point at a cause, else by what shrinking has left."""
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
