"""Describes the verdicts on a step's results, for reports."""

import math
from collections.abc import Callable, Sequence

from ..engine.comparison import LeafResult, Reason

SHOWN_LEAVES = 12
ENDINGS = {"crash": "aborts", "timeout": "hangs", "error": "fails"}


def listed(leaves: Sequence[LeafResult], describe: Callable[[LeafResult], str]) -> str:
    lines = [f"  {leaf.path}: {describe(leaf)}" for leaf in leaves[:SHOWN_LEAVES]]
    if len(leaves) > SHOWN_LEAVES:
        lines.append(f"  and {', '.join(leaf.path for leaf in leaves[SHOWN_LEAVES:])}")
    return "\n".join(lines)


def how_wrong(leaf: LeafResult) -> str:
    parts = []
    if leaf.widened:
        parts.append(f"when rerun in {leaf.widened}")
    if leaf.reason is Reason.REPLICAS:
        parts.append("replicas disagree")
    elif 0.001 <= leaf.share < math.inf:
        parts.append(f"{'its update is ' if leaf.continues else ''}off by {leaf.share:.1%}")
    parts.append(leaf.error.headline if leaf.error else leaf.reason.value)
    return "; ".join(parts)


def how_unclear(leaf: LeafResult) -> str:
    words = leaf.reason.value
    if leaf.reason in (Reason.ROUNDING, Reason.RARE_ROUNDING) and 0.001 <= leaf.share < math.inf:
        words += f", which is {leaf.share:.1%}"
    return f"{words}; {leaf.note}" if leaf.note else words


def about_widening(leaves: Sequence[LeafResult]) -> str:
    widths = sorted({leaf.widened for leaf in leaves} - {""})
    if not widths:
        return ""
    count = sum(bool(leaf.widened) for leaf in leaves)
    return f" Rounding made {count} inconclusive, so they were checked again in {' and '.join(widths)}."
