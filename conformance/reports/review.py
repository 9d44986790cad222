"""All in some runs and campaigns that decides an exit status, for the terminal, Markdown and the page."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from ..errors import UsageError
from ..faults.expectations import matches
from ..faults.known import fault_named, names_of
from ..faults.results import FuzzResults, Result, RunResults
from .changes import Change, compare, fault_of, successive


@dataclass(frozen=True)
class RunPair:
    old: RunResults
    new: RunResults
    changes: list[Change]
    accepted: list[Change]


def check_accepted(entries: Sequence[str], runs: Sequence[RunResults] = ()) -> None:
    """An entry that is no pattern must name a fault: ours, or one in the user's own expectations."""
    named = {result.fault for run in runs for result in run.results}
    for entry in entries:
        if "/" not in entry and "*" not in entry and entry not in named:
            try:
                fault_named(entry)
            except UsageError as error:
                raise UsageError(f"--accept takes a fault or an id pattern such as 'ops/*', and {error}") from None


class Review:
    """`accept` lists faults and id patterns that the user can live with. `unchecked` are skips that need that too."""

    def __init__(
        self,
        runs: Sequence[RunResults],
        campaigns: Sequence[FuzzResults] = (),
        accept: Sequence[str] = (),
        unchecked: Iterable[Result] = (),
    ):
        self.runs, self.campaigns, self._accept = runs, campaigns, accept
        self._needed: set[str] = set()
        self.comparisons = [self.comparison(old, new) for old, new in successive(runs)]
        self.unexpected = [
            (run, [r for r in run.results if r.standing == "unexpected" and not self.accepts(r)]) for run in runs
        ]
        self.cut_short = [run for run in runs if not run.complete]
        self.new_findings = sum(not finding.known for campaign in campaigns for finding in campaign.findings)
        self.unchecked = [result for result in unchecked if not self.accepts(result)]
        self.needless = [entry for entry in accept if entry not in self._needed]

    def accepts(self, result: Result | None) -> bool:
        entries = [e for e in self._accept if result and (e in names_of(fault_of(result)) or matches(e, result.id))]
        self._needed.update(entries)
        return bool(entries)

    def comparison(self, old: RunResults, new: RunResults, among: Iterable[str] | None = None) -> RunPair:
        changes, accepted = [], []
        for change in compare(old, new, among):
            is_taken = [change.is_alarming and self.accepts(after) for _, after in change.pairs]
            if taken := list(itertools.compress(change.pairs, is_taken)):
                accepted.append(replace(change, pairs=taken))
            if left := [pair for pair, is_accepted in zip(change.pairs, is_taken) if not is_accepted]:
                changes.append(replace(change, pairs=left))
        return RunPair(old, new, changes, accepted)

    @property
    def has_regression(self) -> bool:
        return any(change.is_alarming for comparison in self.comparisons for change in comparison.changes)

    @property
    def needs_a_look(self) -> bool:
        unexpected = any(results for _, results in self.unexpected)
        return self.has_regression or unexpected or bool(self.cut_short) or self.new_findings > 0
