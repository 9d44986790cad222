"""The conclusion of a comparison, in the words that the terminal, the Markdown summary and the page all use."""

from collections import Counter
from dataclasses import dataclass
from typing import Literal

from ..faults.results import label_of
from .review import Review, RunPair

NOTHING_COMPARED = "Nothing was compared"
_ALARMS = {
    "regression": "regressed",
    "now-refused": "went from working to refused",
    "new-failure": "failed on a first run",
}


@dataclass(frozen=True)
class Conclusion:
    """A conclusion and its reason. Only the state `good` means that an upgrade was checked and broke nothing."""

    state: Literal["good", "bad", "unknown"]
    headline: str
    reason: str

    def __str__(self) -> str:
        return f"{self.headline}: {self.reason}"


def _variants(count: int) -> str:
    return "1 variant" if count == 1 else f"{count} variants"


def _why_nothing_was_compared(pair: RunPair) -> str:
    for run in (pair.old, pair.new):
        if all(result.status == "skip" for result in run.results):
            return f"no variant ran on {label_of(run)}."
    return "no variant ran in both runs."


def verdict_on(pair: RunPair) -> Conclusion:
    """Say whether the second run of `pair` is worse than the first, and how much evidence there is."""
    if not pair.compared:
        return Conclusion("unknown", NOTHING_COMPARED, _why_nothing_was_compared(pair))
    reason = f"shardcheck compared {_variants(pair.compared)}."
    if alarms := Counter(change.kind for change in pair.changes if change.is_alarming for _ in change.pairs):
        found = ", and ".join(f"{_variants(count)} {_ALARMS[kind]}" for kind, count in alarms.items())
        return Conclusion("bad", "Something broke", f"{found}. {reason}")
    if cut_short := [label_of(run) for run in (pair.old, pair.new) if not run.complete]:
        return Conclusion("unknown", "Inconclusive", f"the run on {cut_short[0]} was cut short. {reason}")
    if stopped := sum(len(change.pairs) for change in pair.changes if change.kind == "stopped"):
        reason += f" Another {stopped} stopped running."
    if pair.accepted:
        return Conclusion("good", "No regressions other than those that you accepted", reason)
    return Conclusion("good", "No regressions", reason)


def verdicts_on_lone_runs(review: Review) -> dict[int, Conclusion]:
    """Return a verdict for each run that is the only one for its target, by its position in `review.runs`."""
    runs_per_target = Counter(run.environment.setting for run in review.runs)
    scope = " for the same target" if len(review.runs) > 1 else ""
    return {
        position: Conclusion("unknown", NOTHING_COMPARED, f"{label_of(run)} has no other run{scope} to compare with.")
        for position, run in enumerate(review.runs)
        if runs_per_target[run.environment.setting] == 1
    }
