"""Findings on disk: a script to paste into a bug report, and beside it the program as data."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from ..errors import UsageError
from ..faults.known import Fault
from ..faults.outcomes import Outcome, symptom
from ..faults.results import Environment, FindingRecord
from ..faults.scripts import writer_for
from ..generators.programs.model import Program
from ..generators.programs.ops import OPS
from ..generators.programs.source import source_of
from ..generators.programs.validity import is_valid
from ..support.files import json_text, read_json, write_text
from ..support.text import first_line

_SUFFIX = ".finding.json"


@dataclass
class Finding:
    """`needs_code`: it shows only once code has been generated."""

    program: Program
    outcome: Outcome
    known: Fault | None = None
    needs_code: bool = True
    hits: int = 1
    shrink_seconds: float = 0.0
    found_after_cpu_seconds: float = 0.0
    replayed: bool = False
    reproducer: Path | None = None

    @property
    def kind(self) -> str:
        return self.outcome.kind

    @property
    def instructions(self) -> frozenset[str]:
        """The kinds of op that the program is made of, less the plain ones."""
        kinds = (name if OPS[name].kind is None else OPS[name].kind for name in self.program.ops)
        return frozenset(filter(None, kinds))

    def has_cause_of(self, other: "Finding") -> bool:
        """A guess: by the message where it points at a cause, else by the ops that shrinking has left."""
        if self.known or other.known:
            return self.known == other.known
        if (self.kind, symptom(self.outcome)) != (other.kind, symptom(other.outcome)):
            return False
        if symptom(self.outcome):
            return True
        if (self.program.mode == "manual") != (other.program.mode == "manual"):
            return False
        ours, theirs = self.instructions, other.instructions
        return ours == theirs or bool(ours and theirs and (ours < theirs or theirs < ours))

    def script(self, environment: Environment) -> str:
        return writer_for(self.outcome, environment, [self.known] if self.known else []).write(source_of(self.program))

    def save(self, folder: Path, environment: Environment) -> None:
        digest = hashlib.sha256(repr(self.program).encode()).hexdigest()[:8]
        name = "-".join([self.kind, *dict.fromkeys(self.program.ops), digest])
        self.reproducer = self.reproducer or folder.resolve() / f"{name}.py"
        if not self.reproducer.exists():
            write_text(self.reproducer, self.script(environment))
        path = self.reproducer.with_suffix(_SUFFIX)
        if not path.exists():
            saved = {"environment": environment, "kind": self.kind, "program": self.program.to_json()}
            write_text(path, json_text(saved))

    def record(self, environment: Environment) -> FindingRecord:
        return FindingRecord(
            kind=self.kind,
            known=self.known is not None,
            hits=self.hits,
            ops=self.program.ops,
            reproducer=str(self.reproducer),
            transforms=self.program.kinds,
            mode=self.program.mode,
            message=self.outcome.message,
            picture=self.outcome.picture,
            fault=self.known.name if self.known else None,
            reason=self.known.reason if self.known else None,
            replayed=self.replayed,
            shrink_seconds=round(self.shrink_seconds, 1),
            found_after_cpu_seconds=round(self.found_after_cpu_seconds, 1),
            script=self.script(environment),
        )


class _Saved(msgspec.Struct):
    program: dict[str, Any]


def saved_programs(folder: Path) -> dict[Path, Program]:
    """Maps each saved finding's script to its program."""
    programs = {}
    for path in sorted(folder.resolve().glob(f"*{_SUFFIX}")):
        document = read_json(path, "finding")
        try:
            program = Program.from_json(msgspec.convert(document, _Saved).program)
            problem = "" if is_valid(program) else "its ops, shapes and specs do not fit each other"
        except (ValueError, msgspec.ValidationError, RecursionError) as error:
            problem = first_line(str(error), 200)
        if problem:
            raise UsageError(f"{path} holds no valid program ({problem}): restore it, or move it out of the folder")
        programs[path.with_name(path.name.removesuffix(_SUFFIX) + ".py")] = program
    return programs
