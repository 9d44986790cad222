"""The rows of `watch`'s table, and their conversion to the results that are stored."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ...faults.excusing import attribute_to
from ...faults.known import known_faults
from ...faults.results import Result, paragraph_numbers
from ...reports.review import check_accepted
from ..steps.match import GuiltyLine, StepIsWrong
from .spool import Function

FAMILY = "watch"
NOT_CHECKED = "not checked"
_GAP = "not-checked"  # The fact of such a skip.


def _causes_of(error: AssertionError) -> dict[str, GuiltyLine]:
    """Return the causes of a failure, by the name of their known fault. An audit's failure blames no single line."""
    return error.causes if isinstance(error, StepIsWrong) else {"": GuiltyLine()}


@dataclass
class Row:
    """The results of one check of one function, over one call or over all that were caught.

    Attributes:
        check: The name of the check. It is empty for the comparison with one device.
        right: The number of calls that were correct.
        wrong: The error of each call that was wrong.
        not_checked: The reason for each call that could not be checked.
        mesh_doubts: Why it is inconclusive whether a call depends on the mesh. A baseline run may settle that.
        blind: The reason for each call that matched, but could not have revealed a mistake.
        raised: A description of each call that raised an error.
        on_other_data: Some call counts as correct only because other data were tried.
    """

    function: Function
    check: str = ""
    right: int = 0
    wrong: list[AssertionError] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
    mesh_doubts: list[str] = field(default_factory=list)
    blind: list[str] = field(default_factory=list)
    raised: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    on_other_data: bool = False
    seconds: float = 0.0

    @property
    def name(self) -> str:
        return f"{self.function.name} [{self.check}]" if self.check else self.function.name

    @property
    def place(self) -> str:
        return f"{self.function.short_file}:{self.function.line}"

    @property
    def checked(self) -> int:
        return self.right + len(self.wrong)

    @property
    def gaps(self) -> list[str]:
        """The reasons why the function was not fully checked. `blind` calls count only if no other call was checked."""
        return list(dict.fromkeys([*self.not_checked, *self.mesh_doubts, *(() if self.checked else self.blind)]))

    def add(self, other: "Row") -> None:
        """Add the results of a further call to this row."""
        self.right += other.right
        self.wrong += other.wrong
        self.not_checked += other.not_checked
        self.mesh_doubts += other.mesh_doubts
        self.blind += other.blind
        self.raised += other.raised
        self.warnings += other.warnings
        self.on_other_data |= other.on_other_data
        self.seconds += other.seconds

    def failures(self) -> dict[str, AssertionError]:
        """Return the first error for each known fault, by its name. Any other error comes first, under the name ""."""
        by_fault: dict[str, AssertionError] = {}
        for error in self.wrong:
            for fault in _causes_of(error):
                by_fault.setdefault(fault, error)
        return dict(sorted(by_fault.items(), key=lambda item: bool(item[0])))

    def _failed(self, case_id: str, fault_name: str, error: AssertionError, command: str) -> Result:
        result = Result(getattr(error, "status", "fail"), str(error), case_id, False, round(self.seconds, 3))
        result.command, result.error_type = command, type(error).__name__ if self.check == "audit" else "WrongValue"
        result.culprit = _causes_of(error)[fault_name].text
        return attribute_to(result, known_faults().get(fault_name))

    def results(self, case_id: str, command: str) -> list[Result]:
        """Convert this row to stored results, of which the first has the id `case_id`.

        Each further finding gets its own result, so that accepting one hides no other.
        """

        def next_id(word: str) -> str:
            if not results:
                return case_id
            return f"{case_id[:-1]}-{word}]" if self.check else f"{case_id}[{word}]"

        results: list[Result] = []
        for fault, error in self.failures().items():
            results.append(self._failed(next_id(fault), fault, error, command))
        if self.gaps:
            results.append(
                Result("skip", f"{NOT_CHECKED}: {'; '.join(self.gaps)}", next_id("unchecked"), True, facts=[_GAP])
            )
        if results:
            return results
        if self.right:
            return [Result("pass", "\n".join(self.warnings), case_id, True, round(self.seconds, 3))]
        return [Result("skip", self.raised[0], case_id, True)] if self.raised else []


def results_of(rows: Iterable[Row], command: str) -> list[tuple[Row, Result]]:
    """Return the stored results of all rows, each with its row.

    An id has no line number, so that it stays the same after an edit above its function.
    """
    lines: dict[tuple[str, str], list[int]] = {}
    pairs = []
    for row in rows:
        function = row.function
        seen = lines.setdefault((function.short_file, function.name), [])
        if function.line not in seen:
            seen.append(function.line)
        number = f"#{seen.index(function.line) + 1}" if function.line != seen[0] else ""
        variant = f"[{row.check}]" if row.check else ""
        case_id = f"{FAMILY}/{function.short_file}::{function.name}{number}{variant}"
        for result in row.results(case_id, command):
            result.function = function.name
            pairs.append((row, result))
    return pairs


def add_scripts(results: Iterable[tuple[Row, Result]]) -> list[str]:
    """Give each failure its standalone script, if it has one, and return the file's `script_paragraphs`."""
    paragraphs: dict[str, int] = {}
    for row, result in results:
        if result.failed and (script := _causes_of(row.failures()[result.fault])[result.fault].script):
            result.script = paragraph_numbers(script, paragraphs)
    return list(paragraphs)


def is_unchecked(result: Result) -> bool:
    return _GAP in result.facts


def read_accepted(entries: Sequence[str]) -> list[str]:
    """Validate the entries of `--accept`, and return them as fault names and id patterns.

    A function's bare name becomes a pattern for its id. It cannot be confused with a fault's name, which has a hyphen.
    """
    patterns = []
    for entry in entries:
        is_name = entry.isidentifier() or entry == "<lambda>"
        patterns.append(f"{FAMILY}/*::{entry}" if is_name else entry)
    check_accepted(patterns)
    return patterns
