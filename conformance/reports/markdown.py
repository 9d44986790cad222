"""Writes a review as Markdown, for the summary of a CI job."""

import re
from collections.abc import Iterable, Sequence

from ..faults.results import label_of
from ..support.text import first_few
from .changes import TITLES, Change, shown
from .review import Review
from .terminal import advice_on, describe_kinds, notices, score_rows
from .verdicts import Conclusion, verdict_on, verdicts_on_lone_runs

# GitHub rejects a summary above 1 MiB, so tables are cut off, and those that call for no action are cut off sooner.
MOST_ROWS = 40
FEW_ROWS = 10
_SHORT_TABLES = ("now-works", "error-type", "wording", "started")
_MARKS = {"good": "✅", "bad": "❌", "unknown": "⚠️"}


def _text(value: object) -> str:
    """Escape every character that Markdown or HTML could read as markup, a link or a mention."""
    return re.sub(
        r"[^A-Za-z0-9 ,./'=;-]|(?<=www)\.", lambda match: f"&#{ord(match[0])};", " ".join(str(value).split())[:300]
    )


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [[*map(_text, header)], ["---"] * len(header), *([*map(_text, row)] for row in rows)]
    return "\n".join("| " + " | ".join(line) + " |" for line in lines)


def _listing(title: str, header: Sequence[str], rows: Sequence[Sequence[object]], most: int = MOST_ROWS) -> list[str]:
    if not rows:
        return []
    parts = [f"### {_text(title)}", _table(header, rows[:most])]
    if len(rows) > most:
        parts.append(f"And {len(rows) - most} more.")
    return parts


def _verdict(verdict: Conclusion, between: str = "") -> str:
    return f"{_MARKS[verdict.state]} **{_text(verdict.headline)}**{_text(between)}: {_text(verdict.reason)}"


def _row(change: Change) -> list[str]:
    reason, workaround = advice_on(change)
    what = reason if change.fault else shown(change.results[0])
    return [
        change.fault or change.results[0].library,
        describe_kinds(change),
        first_few(change.ids),
        what,
        workaround,
    ]


def markdown_summary(review: Review) -> str:
    """Return the summary: first the verdicts, then the groups that `diff` prints, the failures and the pass counts."""
    parts = ["## shardcheck"]
    parts += [_verdict(verdict_on(c), f", {label_of(c.old)} to {label_of(c.new)}") for c in review.comparisons]
    parts += map(_verdict, verdicts_on_lone_runs(review).values())
    parts += map(_text, notices(review))
    header = ["fault", "kind", "variants", "what happens", "workaround"]
    for comparison in review.comparisons:
        between = f"{label_of(comparison.old)} to {label_of(comparison.new)}"
        for kind, title in TITLES.items():
            rows = [_row(change) for change in comparison.changes if change.kind == kind]
            parts += _listing(f"{title}, {between}", header, rows, FEW_ROWS if kind in _SHORT_TABLES else MOST_ROWS)
        parts += _listing(f"Accepted, {between}", header, list(map(_row, comparison.accepted)))
    for run, results in review.unexpected:
        rows = [[result.id, result.status, result.message] for result in results]
        parts += _listing(f"Unexpected on {label_of(run)}", ["id", "status", "message"], rows)
    for campaign in review.campaigns:
        rows = [[f.kind, "known" if f.known else "new", str(f.hits), " ".join(f.ops)] for f in campaign.findings]
        parts += _listing(f"Fuzz findings on {label_of(campaign)}", ["kind", "known or new", "hits", "ops"], rows)
    if review.runs:
        header, *scores = score_rows(review.runs)
        parts += ["### Variants that pass, of those that ran", _table(header, scores)]
    return "\n\n".join(parts) + "\n"
