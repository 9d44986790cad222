"""What was found in a watched program, for people and as results."""

import textwrap
from collections import Counter
from collections.abc import Sequence

from ..support.text import table
from ..verdicts.results import Result
from .judging import FAMILY, Row

NOTHING_SHARDED = (
    "no jitted call was sharded over several devices, so nothing was checked. Give the program devices with "
    "{option} 8, and place its arrays on a mesh."
)


def _verdict(row: Row) -> str:
    why_not = textwrap.shorten(row.not_checked[0], 200) if row.not_checked else ""
    if row.wrong:
        return "WRONG"
    if not row.right:
        return f"not checked: {why_not}"
    verdict = "right, with the note above" if row.warnings else "right"
    return f"{verdict}; in part not checked: {why_not}" if why_not else verdict


def table_row(row: Row, calls: int) -> list[str]:
    name = f"{row.function.name} [{row.check}]" if row.check else row.function.name
    return [name, row.place, str(calls), _verdict(row)]


def table_of(rows: Sequence[Sequence[str]]) -> str:
    return table([["function", "where", "calls", "verdict"], *rows], numeric=[2])


def notes(rows: Sequence[Row]) -> list[str]:
    return [f"{row.place}: {warning}" for row in rows for warning in row.warnings[:1]]


def reports(rows: Sequence[Row]) -> list[str]:
    return [f"{row.place}: {row.wrong[0]}" for row in rows if row.wrong]


def results_of(rows: Sequence[Row], command: str) -> list[Result]:
    """An id has no line number, so that it outlives an edit above its function."""
    times_seen: Counter[tuple[str, str, str]] = Counter()
    results = []
    for row in rows:
        key = row.file, row.function.name, row.check
        times_seen[key] += 1
        number = f"#{times_seen[key]}" if times_seen[key] > 1 else ""
        variant = f"[{row.check}]" if row.check else ""
        results.append(row.result(f"{FAMILY}/{row.file}::{row.function.name}{number}{variant}", command))
    return results
