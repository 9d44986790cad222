"""A CI job summary."""

import re
from collections.abc import Iterable, Sequence

from ..faults.results import label_of
from ..support.text import one_and_more
from .changes import TITLES, Change, shown
from .review import Review
from .terminal import advice_on, describe_kinds, notices, score_rows

MOST_ROWS = 40  # GitHub refuses a summary above 1 MiB.


def _text(value: object) -> str:
    """Entities for everything that Markdown or HTML could read as markup, a link or a mention."""
    return re.sub(
        r"[^A-Za-z0-9 ,./'=;-]|(?<=www)\.", lambda match: f"&#{ord(match[0])};", " ".join(str(value).split())[:300]
    )


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [[*map(_text, header)], ["---"] * len(header), *([*map(_text, row)] for row in rows)]
    return "\n".join("| " + " | ".join(line) + " |" for line in lines)


def _listing(title: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> list[str]:
    if not rows:
        return []
    parts = [f"### {_text(title)}", _table(header, rows[:MOST_ROWS])]
    if len(rows) > MOST_ROWS:
        parts.append(f"And {len(rows) - MOST_ROWS} more.")
    return parts


def _row(change: Change) -> list[str]:
    reason, workaround = advice_on(change)
    what = reason if change.fault else shown(change.results[0])
    return [
        change.fault or change.results[0].library,
        describe_kinds(change),
        one_and_more(change.ids),
        what,
        workaround,
    ]


def markdown_summary(review: Review) -> str:
    parts = ["## shardcheck", *map(_text, notices(review))]
    header = ["fault", "kind", "variants", "what happens", "workaround"]
    for comparison in review.comparisons:
        between = f"{label_of(comparison.old)} to {label_of(comparison.new)}"
        for kind in ("regression", "new-failure", "now-refused", "stopped", "fix"):
            rows = [_row(change) for change in comparison.changes if change.kind == kind]
            parts += _listing(f"{TITLES[kind]}, {between}", header, rows)
        parts += _listing(f"Accepted, {between}", header, list(map(_row, comparison.accepted)))
    for run, results in review.unexpected:
        rows = [[result.id, result.status, result.message] for result in results]
        parts += _listing(f"Unexpected on {label_of(run)}", ["id", "status", "message"], rows)
    for campaign in review.campaigns:
        rows = [[f.kind, "known" if f.known else "new", str(f.hits), " ".join(f.ops)] for f in campaign.findings]
        parts += _listing(f"Fuzz findings on {label_of(campaign)}", ["kind", "standing", "hits", "ops"], rows)
    if review.runs:
        header, *scores = score_rows(review.runs)
        parts += ["### Variants that pass, of those that ran", _table(header, scores)]
    return "\n\n".join(parts) + "\n"
