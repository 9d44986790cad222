"""The data that the HTML page shows.

Everything is grouped and judged here, by the code behind `shardcheck diff`. The page's script only filters and draws.
To keep several full runs small, a variant is its position in `ids`, and most values are positions in `shared`.
"""

import dataclasses
import itertools
import json
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import msgspec

from ..faults.outcomes import KINDS
from ..faults.results import FindingRecord, FuzzResults, Result, RunResults, family_of, label_of
from .changes import TITLES, Change, failures_by_cause, fault_of, fault_with_reason, unsteady_ids, workaround_for
from .rerun import rerun_command
from .review import Review
from .terminal import advice_on, before_and_after, notices
from .verdicts import NOTHING_COMPARED, verdict_on, verdicts_on_lone_runs

# A run has one letter for each variant, and "-" for those that it lacks.
_LETTERS = {"pass": "p", "known": "k", "pitfall": "k", "unexpected": "u", "fixed": "f", "skip": "s"}
_STORED_DETAILS = ("status", "message", "site", "reason", "link", "picture", "function", "culprit")


def _unique_labels(runs: Sequence[RunResults]) -> list[str]:
    """Return a different label for each run, because a link names a run by its label."""
    labels, seen = [], Counter[str]()
    for label in map(label_of, runs):
        seen[label] += 1
        labels.append(label if seen[label] == 1 else f"{label} #{seen[label]}")
    return labels


def _watched_function(result: Result) -> dict[str, str]:
    """Recover the function and the guilty line from a `watch` result that was stored without those fields."""
    if family_of(result.id) != "watch" or result.function:
        return {}
    name = result.id.partition("::")[2].partition("[")[0] or result.id.partition("/")[2]
    line = re.search(r"^The first .*:\n  (.+:\d+: .*)", result.message, re.MULTILINE)
    return {"function": name, "culprit": line[1] if line else ""}


def _finding(finding: FindingRecord, fuzzed: FuzzResults) -> dict[str, Any]:
    fault = finding.fault or fault_with_reason(finding.reason or "")
    more = {"release": label_of(fuzzed), "fault": fault, "workaround": workaround_for(fault)}
    return msgspec.to_builtins(finding) | more


class _Encoder:
    """Turns the runs and comparisons of a review into JSON values, and stores each repeated value once."""

    def __init__(self, review: Review) -> None:
        self.review = review
        self.ids = sorted({result.id for run in review.runs for result in run.results})
        self.shared: list[Any] = []
        self._positions = {case_id: position for position, case_id in enumerate(self.ids)}
        self._numbers: dict[str, int] = {}
        self._unsteady = unsteady_ids(review.runs)

    def _share(self, value: Any) -> int:
        number = self._numbers.setdefault(json.dumps(value), len(self.shared))
        if number == len(self.shared):
            self.shared.append(value)
        return number

    def _details(self, result: Result, run: RunResults, paragraphs: list[int]) -> int:
        fault = fault_of(result)
        fields = {name: msgspec.to_builtins(getattr(result, name)) for name in _STORED_DETAILS} | {
            "fault": fault,
            "kind": result.kind if result.failed else "",
            "workaround": workaround_for(fault, result.workaround),
            "answer": result.answer if result.answer == "refused" else "",
            "refusal": "\n".join(result.refusals),
            "command": rerun_command(result, run),
            **_watched_function(result),
        }
        numbers = {name: self._share(value) for name, value in fields.items() if value}
        return self._share({**numbers, "script": [paragraphs[number] for number in result.script]})

    def _group(self, change: Change, section: str) -> int:
        reason, workaround = advice_on(change)
        group = {
            "section": section,
            "name": change.name,
            "variants": self._share([self._positions[case_id] for case_id in change.ids]),
            "isAboutOld": change.is_about_old_run,
            "isAlarming": change.is_alarming and section != "accepted",
            "reason": self._share(reason if change.fault else ""),
            "workaround": self._share("" if change.is_about_old_run else workaround),
            "example": [self._share(line) for line in before_and_after(change)],
        }
        return self._share(group)

    def run(self, run: RunResults, label: str, unexpected: Sequence[Result]) -> dict[str, Any]:
        letters, details = ["-"] * len(self.ids), {}
        paragraphs = [self._share(paragraph) for paragraph in run.script_paragraphs]
        for result in run.results:
            position = self._positions[result.id]
            letters[position] = _LETTERS[result.standing]
            has_more_to_say = result.message or result.function or result.answer == "refused"
            if result.standing != "pass" or has_more_to_say or (result.refusals and result.id in self._unsteady):
                details[position] = self._details(result, run, paragraphs)
        return {
            "label": label,
            "environment": msgspec.to_builtins(run.environment),
            "complete": run.complete,
            "letters": "".join(letters),
            "details": details,
            "failures": [self._group(change, "failures") for change in failures_by_cause(run)],
            "unexpected": [self._positions[result.id] for result in unexpected],
        }

    def comparisons(self) -> list[dict[str, Any]]:
        """Compare every ordered pair of runs for one target, the newest first."""
        neighbours = {(id(pair.old), id(pair.new)) for pair in self.review.comparisons}
        comparisons = []
        for (first, old), (second, new) in itertools.permutations(enumerate(self.review.runs), 2):
            if old.environment.setting != new.environment.setting:
                continue
            pair = self.review.comparison(old, new, self._unsteady)
            groups = [self._group(change, change.kind) for change in pair.changes]
            groups += [self._group(change, "accepted") for change in pair.accepted]
            comparisons.append(
                {
                    "old": first,
                    "new": second,
                    "successive": (id(old), id(new)) in neighbours,
                    "verdict": dataclasses.asdict(verdict_on(pair)),
                    "groups": groups,
                }
            )
        return comparisons[::-1]


def page_data(review: Review) -> dict[str, Any]:
    """Return everything that the page's script reads, as JSON values."""
    encoder, labels = _Encoder(review), _unique_labels(review.runs)
    runs = [encoder.run(run, label, unexpected) for (run, unexpected), label in zip(review.unexpected, labels)]
    for position, verdict in verdicts_on_lone_runs(review).items():
        runs[position]["verdict"] = dataclasses.asdict(verdict)
    return {
        "ids": encoder.ids,
        "runs": runs,
        "comparisons": encoder.comparisons(),
        "shared": encoder.shared,
        "kinds": KINDS,
        "titles": {**TITLES, "accepted": "Accepted"},
        "nothingCompared": NOTHING_COMPARED,
        "notices": notices(review),
        "promises": {case: promise for run in review.runs for case, promise in run.promises.items()},
        "findings": [_finding(finding, fuzzed) for fuzzed in review.campaigns for finding in fuzzed.findings],
    }
