"""Users' expectation files: which cases fail, on which releases, how, and why."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from ..errors import UsageError
from ..support.files import as_record, read_text, read_toml
from ..support.imports import installed_version
from ..support.text import wildcard
from ..workers.target import Target
from .outcomes import Outcome
from .results import Environment, case_of


def matches(patterns: str | Iterable[str], case_id: str) -> bool:
    """Return whether any of the patterns matches the id. A pattern of the form `family/name` matches all variants."""
    matcher = wildcard((patterns,) if isinstance(patterns, str) else tuple(patterns))
    return bool(matcher.fullmatch(case_id) or matcher.fullmatch(case_of(case_id)))


def has_library(requirement: str, environment: Environment) -> bool:
    if not requirement:
        return True
    wanted = Requirement(requirement)
    version = (environment.libraries or {}).get(wanted.name) or installed_version(wanted.name)
    return version is not None and wanted.specifier.contains(version, prereleases=True)


def _neighbours(version: Version) -> list[str]:
    """Return the versions that stand for this one. A nightly lies between its release and the release before that."""
    if not version.is_prerelease:
        return [str(version)]
    parts = list(version.release)
    while len(parts) > 1 and parts[-1] == 0:
        parts.pop()
    return [version.base_version, ".".join(map(str, [*parts[:-1], max(parts[-1] - 1, 0), 999]))]


class Expectation(Struct, forbid_unknown_fields=True):
    """One `[[expect]]` entry. docs/expectations.md explains the fields."""

    id: str | list[str]
    status: Literal["fail", "error", "crash", "timeout"]
    message: str
    reason: str
    jax: str = ""
    link: str = ""
    partitioner: Literal["", "shardy", "gspmd"] = ""
    library: str = ""
    target: str = ""
    processes: int = 0
    fault: str = ""
    may_also: str | list[str] = []

    def __post_init__(self) -> None:
        for key in ("id", "message", "reason"):
            if not getattr(self, key):
                raise ValueError(f"{key} is missing or empty; an expectation needs id, status, message and reason")
        if self.target not in ("", "tpu"):
            Target(self.target)
        for key, parse, example in (("jax", SpecifierSet, ">=0.9.2,<0.11"), ("library", Requirement, "keras>=3.16")):
            try:
                if getattr(self, key):
                    parse(getattr(self, key))
            except ValueError:
                raise ValueError(f"{key} is {getattr(self, key)!r}; write it like {example!r}") from None

    def _in_range(self, environment: Environment) -> list[bool]:
        return [SpecifierSet(self.jax).contains(v, prereleases=True) for v in _neighbours(Version(environment.jax))]

    def applies(self, environment: Environment) -> bool:
        return (
            self.partitioner in ("", environment.partitioner)
            and self.target in ("", environment.target, environment.target.partition(":")[0])
            and self.processes in (0, environment.processes)
            and has_library(self.library, environment)
            and (any(self._in_range(environment)) or SpecifierSet(self.jax).contains(environment.jax, prereleases=True))
        )

    def is_certain(self, environment: Environment) -> bool:
        """Return whether the failure must happen. On a nightly at the edge of the range, a pass is expected too."""
        return all(self._in_range(environment))

    def explains(self, outcome: Outcome) -> bool:
        return outcome.status == self.status and self.message in outcome.message


_IGNORED_KEYS = ("symptoms", "trigger", "varies")  # Files of format 1 may have them.


class _ExpectationsFile(Struct, forbid_unknown_fields=True):
    expect: list[dict[str, Any]] = []
    fault: dict[str, dict[str, Any]] = {}


def _stripped(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_stripped, value))
    return value.strip() if isinstance(value, str) else value


def read_expectations(path: str | Path) -> list[Expectation]:
    document, lines = read_toml(path), read_text(path).split("\n")

    def lines_of(pattern: str) -> list[int]:
        return [number for number, line in enumerate(lines, 1) if re.match(pattern, line)] or [1]

    stray = next((key for key in document if key not in _ExpectationsFile.__struct_fields__), "expect")
    line = lines_of(rf"[\s\[]*{re.escape(stray)}")[0]
    file = as_record(document, _ExpectationsFile, f"{path}, line {line}: start each entry with [[expect]]")
    starts, expectations = lines_of(r"\s*\[\[\s*expect\s*\]\]"), []
    for index, entry in enumerate(file.expect):
        place = f"{path}, line {starts[min(index, len(starts) - 1)]}"
        if "fault" in entry and str(entry["fault"]) not in file.fault:
            raise UsageError(f"{place}: there is no [fault.{entry['fault']}] table")
        shared = file.fault.get(str(entry.get("fault")), {})
        fields = {key: _stripped(value) for key, value in {**shared, **entry}.items() if key not in _IGNORED_KEYS}
        expectations.append(as_record(fields, Expectation, place))
    return expectations


def load_expectations(paths: Iterable[str | Path]) -> list[Expectation]:
    return [entry for path in paths for entry in read_expectations(path)]
