"""One self-contained HTML page. The data go in as JSON, and the script only ever writes them as text."""

import base64
import hashlib
import importlib.resources
import itertools
import json
from collections import Counter
from collections.abc import Sequence
from typing import Any

import msgspec

from ..faults.outcomes import KINDS
from ..faults.results import Result, RunResults, label_of
from .changes import TITLES, fault_of, workaround_for
from .review import Review, RunPair
from .terminal import advice_on, notices

# One letter for each variant and run keeps ten full runs small.
_LETTERS = {"pass": "p", "known": "k", "pitfall": "k", "unexpected": "u", "fixed": "f", "skip": "s"}
_SHOWN_CHANGES = ("regression", "new-failure", "now-refused", "fix")
_DETAILS = (
    *("status", "kind", "fault", "message", "refusal", "site"),
    *("reason", "workaround", "link", "command", "picture"),
)
_SCRIPTS = ("page_parts.js", "page_filters.js", "page_detail.js", "page_lists.js", "page.js")


class _Shared:
    """Stores each distinct value once."""

    def __init__(self) -> None:
        self.numbers: dict[str, int] = {}
        self.values: list[Any] = []

    def __call__(self, value: Any) -> int:
        number = self.numbers.setdefault(json.dumps(value), len(self.values))
        if number == len(self.values):
            self.values.append(value)
        return number


def _details(result: Result, paragraphs: list[int], shared: _Shared) -> dict[str, Any]:
    fault = fault_of(result)
    fields = msgspec.to_builtins(result) | {
        "fault": fault,
        "kind": result.kind if result.failed else "",
        "workaround": workaround_for(fault, result.workaround),
        "refusal": "\n".join(result.refusals) if result.answer == "refused" else "",
    }
    kept = {name: shared(fields[name]) for name in _DETAILS if fields.get(name)}
    return {**kept, "script": [paragraphs[number] for number in result.script]}


def _column(run: RunResults, label: str, places: dict[str, int], shared: _Shared) -> dict[str, Any]:
    letters, details, paragraphs = ["-"] * len(places), {}, list(map(shared, run.script_paragraphs))
    for result in run.results:
        letters[places[result.id]] = _LETTERS[result.standing]
        if result.standing != "pass" or result.answer == "refused":
            details[places[result.id]] = shared(_details(result, paragraphs, shared))
    return {
        "label": label,
        "environment": msgspec.to_builtins(run.environment),
        "complete": run.complete,
        "letters": "".join(letters),
        "details": details,
    }


def _labels(runs: Sequence[RunResults]) -> list[str]:
    """A link names a run by its label, so no two may share one."""
    labels, seen = [], Counter[str]()
    for label in map(label_of, runs):
        seen[label] += 1
        labels.append(label if seen[label] == 1 else f"{label} #{seen[label]}")
    return labels


def _listed(comparison: RunPair, places: dict[str, int], shared: _Shared) -> list[int]:
    sections = [(change.kind, change) for change in comparison.changes if change.is_alarming or change.kind == "fix"]
    rows = []
    for section, change in [*sections, *(("accepted", change) for change in comparison.accepted)]:
        reason, workaround = advice_on(change)
        row = {"section": section, "name": change.name, "variants": [places[case_id] for case_id in change.ids]}
        rows.append(shared({**row, "reason": reason if change.fault else "", "workaround": workaround}))
    return rows


def _comparisons(review: Review, places: dict[str, int], shared: _Shared) -> list[dict[str, Any]]:
    """Of every two runs for one target, as `diff` makes them. Only ids whose outcome differs can be listed."""
    outcomes = [{r.id: (r.status, r.kind, r.answer, r.library) for r in run.results} for run in review.runs]
    every_id = {case_id: None for run in outcomes for case_id in run}
    unsteady = [case_id for case_id in every_id if len({run.get(case_id) for run in outcomes}) > 1]
    neighbours = {(id(comparison.old), id(comparison.new)) for comparison in review.comparisons}
    comparisons = []
    for (first, old), (second, new) in itertools.permutations(enumerate(review.runs), 2):
        if old.environment.setting == new.environment.setting:
            among = [case_id for case_id in unsteady if outcomes[first].get(case_id) != outcomes[second].get(case_id)]
            changes = _listed(review.comparison(old, new, among), places, shared) if among else []
            comparisons.append(
                {"old": first, "new": second, "successive": (id(old), id(new)) in neighbours, "changes": changes}
            )
    return comparisons[::-1]


def _page_data(review: Review) -> dict[str, Any]:
    ids, shared = sorted({result.id for run in review.runs for result in run.results}), _Shared()
    places = {case_id: at for at, case_id in enumerate(ids)}
    return {
        "ids": ids,
        "runs": [_column(run, label, places, shared) for run, label in zip(review.runs, _labels(review.runs))],
        "comparisons": _comparisons(review, places, shared),
        "shared": shared.values,
        "kinds": KINDS,
        "titles": {**{kind: TITLES[kind] for kind in _SHOWN_CHANGES}, "accepted": "Accepted"},
        "unexpected": [[places[result.id] for result in results] for _, results in review.unexpected],
        "notices": notices(review),
        "promises": {case: promise for run in review.runs for case, promise in run.promises.items()},
        "findings": [
            {
                **msgspec.to_builtins(finding),
                "jax": label_of(campaign),
                "workaround": workaround_for(finding.fault or ""),
            }
            for campaign in review.campaigns
            for finding in campaign.findings
        ],
    }


def html_page(review: Review) -> str:
    read = lambda name: (importlib.resources.files(__package__) / name).read_text(encoding="utf-8")
    script, data = "\n".join(map(read, _SCRIPTS)), json.dumps(_page_data(review), separators=(",", ":"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return read("page.html").format(
        style=read("page.css"), digest=digest, data=data.replace("<", "\\u003c"), script=script
    )
