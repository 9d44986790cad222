"""Collects what decides the exit status of a set of runs: regressions, unexpected failures and new fuzz findings."""

import itertools
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ..errors import UsageError
from ..faults.expectations import matches
from ..faults.known import fault_named, names_of
from ..faults.results import FuzzResults, Result, RunResults
from .changes import Change, compare, fault_of, successive

# These results say only that a watched program ran to its end, which is no evidence about its sharded calls.
_WATCHED_PROGRAMS = {"watch/program", "watch/baseline"}


@dataclass(frozen=True)
class RunPair:
    """The comparison of two runs. `accepted` holds the changes that `--accept` took out of `changes`."""

    old: RunResults
    new: RunResults
    changes: list[Change]
    accepted: list[Change]

    @cached_property
    def compared(self) -> int:
        """The number of variants that were really compared: those that ran in both runs, regressed or were fixed."""
        before, after = ({r.id for r in run.results if r.status != "skip"} for run in (self.old, self.new))
        decided = [change for change in (*self.changes, *self.accepted) if change.kind in ("regression", "fix")]
        return len((before & after) - _WATCHED_PROGRAMS | {case_id for change in decided for case_id in change.ids})


def check_accepted(entries: Sequence[str], runs: Sequence[RunResults] = ()) -> None:
    """Reject an `--accept` entry that is neither an id pattern, a known fault, nor a fault named in `runs`."""
    named = {result.fault for run in runs for result in run.results}
    for entry in entries:
        if "/" not in entry and "*" not in entry and entry not in named:
            try:
                fault_named(entry)
            except UsageError as error:
                raise UsageError(f"--accept takes a fault or an id pattern such as 'ops/*', and {error}") from None


class Review:
    """What the terminal, the Markdown summary and the page report about some runs and fuzzing runs.

    `accept` lists the faults and id patterns that must not fail the command. `unchecked` lists skipped results that
    fail it unless they are accepted too.
    """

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
        """Tell whether an `--accept` entry covers `result`, and remember that the entry was needed."""
        entries = [e for e in self._accept if result and (e in names_of(fault_of(result)) or matches(e, result.id))]
        self._needed.update(entries)
        return bool(entries)

    def comparison(self, old: RunResults, new: RunResults, among: Container[str] | None = None) -> RunPair:
        """Compare two runs, and set apart the alarming changes that the user has accepted."""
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
