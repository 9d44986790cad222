"""Writes the table and the reports that `watch` prints."""

import shlex
from collections.abc import Mapping, Sequence

from ...support.text import table
from .rows import NOT_CHECKED, Row
from .spool import Function

NOTHING_SHARDED = (
    "no call was sharded over several devices, so nothing was checked. Give the program devices with "
    "{option} 8, and place its arrays on a mesh."
)
SAME_LAYOUT = (
    "every function is sharded the same way in the baseline, so the two runs show nothing. Give the baseline another "
    "mesh with --against, or use --against-devices if the program does not set its own device count"
)
LOST_CALLS = (
    "some calls were missed. If no internal error is shown above, the disk was full: free some space, or set TMPDIR"
)
Cells = tuple[str, str, int, int, str]  # A function, its place, its calls, those that were checked, and the verdict.
_OPS = "(ops outside jit)"


def verdict_of(row: Row) -> str:
    if row.wrong:
        return f"WRONG, and in part {NOT_CHECKED}" if row.gaps else "WRONG"
    if row.gaps:
        return f"in part {NOT_CHECKED}" if row.right else NOT_CHECKED
    if not row.right:
        return "raised"
    remarks = {"on other data": row.on_other_data, "with the note above": row.warnings or row.raised}
    return ", ".join(["right", *(remark for remark, applies in remarks.items() if applies)])


def has_verdict(row: Row) -> bool:
    return bool(row.checked or row.gaps or row.raised)


def cells_of(rows: Sequence[Row], calls: Mapping[Function, int]) -> list[Cells]:
    """Return the table's cells for each row that has a verdict. jax's own correct ops all get the same name."""
    cells = []
    for row in filter(has_verdict, rows):
        verdict = verdict_of(row)
        name, place = (_OPS, "") if row.function.is_op and verdict == "right" else (row.name, row.place)
        cells.append((name, place, max(calls[row.function], row.checked), row.checked, verdict))
    return cells


def table_of(cells: Sequence[Cells]) -> str:
    """Format the table, with wrong and unchecked functions first. Lines that differ only in counts are added up."""
    totals: dict[tuple[str, str, str], tuple[int, int]] = {}
    for name, place, calls, checked, verdict in cells:
        calls_so_far, checked_so_far = totals.get((name, place, verdict), (0, 0))
        totals[name, place, verdict] = calls_so_far + calls, checked_so_far + checked

    def rank(line: tuple[str, str, str]) -> tuple[bool, ...]:
        name, _, verdict = line
        return not verdict.startswith("WRONG"), NOT_CHECKED not in verdict, verdict != "raised", name == _OPS

    lines = [(line[0], line[1] or "-", *totals[line], line[2]) for line in sorted(totals, key=rank)]
    return table([("function", "where", "calls", "checked", "verdict"), *lines], numeric=[2, 3])


def gist_of(error: AssertionError) -> str:
    """Return a key that two reports of one mistake share, whatever their shapes and values."""
    return getattr(error, "line", "") or str(error)


def new_accounts(row: Row, told: set[str]) -> list[str]:
    """Return the row's reports and notes that are not in `told` yet, and add them to it."""
    texts = [(gist_of(error), str(error)) for error in row.failures().values()]
    texts += [(text, text) for text in (*row.raised[:1], *row.warnings[:1])]
    accounts = []
    for gist, text in texts:
        if gist not in told:
            told.add(gist)
            accounts.append(f"{row.place}: {text}")
    return accounts


def about_gaps(row: Row) -> str:
    """Return the full reasons why a row was not checked."""
    reasons = "".join(f"\n  {gap.rstrip('.')}." if "\n" not in gap else f"\n  {gap}" for gap in row.gaps)
    return f"{row.place}: {row.name} was {'in part ' if row.checked else ''}{NOT_CHECKED}:{reasons}"


def how_to_accept(case_ids: Sequence[str], option: str) -> str:
    """Return the message for exit status 3, which says how to accept the checks that could not be made."""
    words = " ".join(f"{option} {shlex.quote(case_id)}" for case_id in case_ids[:3])
    more = ", and so on" if len(case_ids) > 3 else ""
    why = f"{len(case_ids)} of the checks could not be made, for the reasons above"
    return f"{why}. To skip them, pass {words}{more}"
