"""One self-contained HTML page. The data go in as JSON, and the script only ever writes them as text."""

import base64
import hashlib
import importlib.resources
import json
from typing import Any

import msgspec

from ..verdicts.outcomes import KINDS
from ..verdicts.results import Result, RunResults, label_of
from .changes import TITLES, Change, fault_of
from .review import Review
from .terminal import advice_on, notices

# One letter for each variant and run keeps ten full runs small.
_LETTERS = {"pass": "p", "known": "k", "pitfall": "k", "unexpected": "u", "fixed": "f", "skip": "s"}
_SHOWN_CHANGES = ("regression", "new-failure", "now-refused", "fix")
_SCRIPTS = ("page_parts.js", "page_detail.js", "page.js")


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
    fields = msgspec.to_builtins(result) | {"fault": fault_of(result), "kind": result.kind if result.failed else ""}
    fields["refusal"] = "\n".join(result.refusals) if result.answer == "refused" else ""
    names = ("status", "kind", "fault", "message", "refusal", "reason", "workaround", "link", "command", "picture")
    kept = {name: shared(fields[name]) for name in names if fields.get(name)}
    return {**kept, "script": [paragraphs[number] for number in result.script]}


def _column(run: RunResults, places: dict[str, int], shared: _Shared) -> dict[str, Any]:
    letters, details, paragraphs = ["-"] * len(places), {}, list(map(shared, run.script_paragraphs))
    for result in run.results:
        letters[places[result.id]] = _LETTERS[result.standing]
        if result.standing != "pass" or result.answer == "refused":
            details[places[result.id]] = _details(result, paragraphs, shared)
    environment = msgspec.to_builtins(run.environment)
    return {
        "label": label_of(run),
        "environment": environment,
        "complete": run.complete,
        "letters": "".join(letters),
        "details": details,
    }


def _page_data(review: Review) -> dict[str, Any]:
    ids, shared = sorted({result.id for run in review.runs for result in run.results}), _Shared()
    places = {case_id: at for at, case_id in enumerate(ids)}
    position = {id(run): number for number, run in enumerate(review.runs)}

    def row(change: Change, section: str, old: RunResults, new: RunResults) -> dict[str, Any]:
        reason, workaround = advice_on(change)
        return {
            "section": section,
            "fault": change.fault,
            "reason": reason,
            "workaround": workaround,
            "old": position[id(old)],
            "new": position[id(new)],
            "variants": [places[case_id] for case_id in change.ids],
        }

    changes = []
    for c in reversed(review.comparisons):
        listed = [change for change in c.changes if change.is_alarming or change.kind == "fix"]
        changes += [row(change, change.kind, c.old, c.new) for change in listed]
        changes += [row(change, "accepted", c.old, c.new) for change in c.accepted]
    return {
        "ids": ids,
        "runs": [_column(run, places, shared) for run in review.runs],
        "shared": shared.values,
        "kinds": KINDS,
        "titles": {**{kind: TITLES[kind] for kind in _SHOWN_CHANGES}, "accepted": "Accepted"},
        "changes": changes,
        "unexpected": [[places[result.id] for result in results] for _, results in review.unexpected],
        "notices": notices(review),
        "promises": {case: promise for run in review.runs for case, promise in run.promises.items()},
        "findings": [
            {**msgspec.to_builtins(finding), "jax": label_of(campaign)}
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
