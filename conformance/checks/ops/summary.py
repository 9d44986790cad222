"""Writes the report of `check`."""

import textwrap
from collections import Counter
from dataclasses import dataclass

from ..engine.layouts import Layout
from .search import Failure, LayoutSearch

_ASPECTS = {"values": "the result", "gradients": "the gradient", "vmap": "the result under vmap"}


@dataclass(frozen=True)
class Summary:
    """The counts of layouts that `check` returns. Print it to see the details.

    Attributes:
        passed: The number of layouts on which the op is correct.
        refused: The number of layouts that the op or jax rejected with a clear error, or that `refuses=` ruled out.
        xla_faults: The number of layouts on which jax itself is at fault, so that the op could not be checked.
    """

    passed: int
    refused: int
    xla_faults: int
    text: str

    def __str__(self) -> str:
        return self.text


def summarise(search: LayoutSearch) -> Summary:
    counts = len(search.passed), len(search.refused), len(search.xla_faults)
    failed = f"{len(search.failures)} layouts failed, " if search.failures else ""
    lines = [f"{failed}{counts[0]} layouts passed, {counts[1]} were refused"]
    lines += [f"  refused {count} times: {why}" for why, count in Counter(search.refused.values()).most_common(3)]
    for evidence, count in Counter(search.xla_faults.values()).items():
        lines.append(f"  XLA is at fault, not the op, on {count} layout(s): {evidence}")
    for layout, words in list(search.heavy.items())[:1]:
        lines.append(f"  on {len(search.heavy)} layout(s), such as {layout.describe()}, {words}")
    for layout, leaf in list(search.unclear.items())[:1]:
        why = "; ".join(filter(None, [leaf.reason.value, leaf.note]))
        where = f"on {len(search.unclear)} layout(s), such as {layout.describe()}"
        lines.append(f"  {where}, {leaf.path} is inconclusive: {why}")
    return Summary(*counts, "\n".join(lines))


def _circumstances(search: LayoutSearch, failures: list[Failure]) -> list[str]:
    """Return hints about what all the failures of one cause have in common."""
    notes = []
    if all(not failure.layout.is_even(search.plan.shapes) for failure in failures):
        notes.append(
            "it fails only where a dimension does not divide evenly. XLA pads the last shards with arbitrary values: "
            "mask them, or replicate that dimension (uneven=False skips these layouts)"
        )
    elif len(failures) > 2 and all(not failure.layout.mesh.in_order for failure in failures):
        notes.append("it failed only where the devices are out of order: is a device id used as a shard index?")
    kinds = {failure.attempt.data for failure in failures}
    if not kinds & {"ordinary", ""}:
        notes.append(f"it fails only on {' or '.join(sorted(kinds))} data")
    if failures[0].kind == "error":
        notes.append("if the op rejects such layouts on purpose, say so with refuses=")
    return notes


def how_to_rerun(layout: Layout) -> str:
    return f"add only={layout.label!r} to this call of check"


def describe_cause(search: LayoutSearch, best: Failure) -> str:
    """Write the report on one cause of failure. `best` is the smallest failure with that cause."""
    failures = [failure for failure in search.failures.values() if failure.cause == best.cause]
    nearest = min(search.passed, key=best.layout.distance, default=None)
    lines = [
        best.attempt.outcome.message,
        f"smallest failing layout: {best.layout.describe()}",
        f"nearest passing layout:  {nearest.describe() if nearest else 'none passed'}",
        *(f"hint: {note}" for note in [best.attempt.hint, *_circumstances(search, failures)] if note),
        f"run it again: {how_to_rerun(best.layout)}",
    ]
    if culprit := search.blame.first_wrong_op(best.layout, best.aspect, best.attempt):
        lines.insert(-1, culprit)
    heading = f"{best.kind} in {_ASPECTS[best.aspect]}, on {len(failures)} layout(s)"
    return f"{heading}:\n" + textwrap.indent("\n".join(lines), "  ")
