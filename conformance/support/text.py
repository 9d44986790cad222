"""Plain text for people: tables, sizes, patterns and warnings."""

import functools
import re
import sys
import warnings
from collections.abc import Sequence


def table(rows: Sequence[Sequence[object]], numeric: Sequence[int] = ()) -> str:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    align = lambda column, cell: cell.rjust(widths[column]) if column in numeric else cell.ljust(widths[column])
    return "\n".join("  ".join(align(*pair) for pair in enumerate(row)).rstrip() for row in cells)


def show_bytes(count: float) -> str:
    for power, unit in ((3, "GiB"), (2, "MiB"), (1, "KiB")):
        if count >= 1024**power:
            return f"{count / 1024**power:.1f} {unit}"
    return f"{count:.0f} B"


def first_line(text: str, limit: int = 300) -> str:
    return text.partition("\n")[0][:limit]


def first_few(items: Sequence[str], most: int = 1) -> str:
    """List the first items and count the rest, as in `a, b and 3 more`."""
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")


@functools.cache
def wildcard(patterns: tuple[str, ...]) -> re.Pattern[str]:
    """Compiles id patterns into one regular expression. Only `*` is special, because ids are full of brackets."""
    alternatives = []
    for pattern in patterns:
        first, *rest = map(re.escape, pattern.split("*"))
        # Atomic groups take each middle part where it first fits, so many stars cannot make matching slow.
        middle = "".join(f"(?>.*?{part})" for part in rest[:-1])
        alternatives.append(f"{first}{middle}.*{rest[-1]}" if rest else first)
    return re.compile("|".join(alternatives) or "(?!)")


def warn(text: str) -> None:
    """Warns the caller's caller. If warnings are errors it prints instead, so that the user's test does not fail."""
    try:
        warnings.warn(text, RuntimeWarning, stacklevel=3)
    except RuntimeWarning:
        print(text, file=sys.stderr)
