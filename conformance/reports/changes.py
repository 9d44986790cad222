"""Finds what changed between two runs, and groups the changes by their cause."""

import functools
import itertools
import re
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..faults.known import known_faults
from ..faults.outcomes import KINDS, Outcome, symptom
from ..faults.results import Result, RunResults, case_of
from ..support.text import first_line

TITLES = {
    "regression": "Regressions",
    "new-failure": "Failing, and not run before",
    "now-refused": "Worked, and now refused",
    "stopped": "No longer running",
    "fix": "Fixes",
    "now-works": "Refused, and now working",
    "error-type": "Changed error types",
    "wording": "Changed wording",
    "still-failing": "Failing on both",
    "started": "Newly running",
}


def fault_with_reason(reason: str) -> str:
    """Return the known fault whose reason has the same first sentence, or "". Older files store no fault's name."""
    for name, fault in known_faults().items():
        if reason.startswith(fault.reason.partition(". ")[0].rstrip(".")):
            return name
    return ""


def fault_of(result: Result | None) -> str:
    """Return the name of the known fault behind a failure, or "" if there is none."""
    if result is None or not result.failed:
        return ""
    return result.fault or fault_with_reason(result.reason)


@dataclass(frozen=True)
class Change:
    """A group of variants that changed in the same way and share a cause. `kind` is a key of `TITLES`."""

    kind: str
    fault: str
    pairs: list[tuple[Result | None, Result | None]]  # Before and after.

    @property
    def is_about_old_run(self) -> bool:
        """Whether the old results describe this change, because the new ones pass or are gone."""
        return self.kind in ("fix", "stopped")

    @property
    def results(self) -> list[Result]:
        """The result that describes each variant of this change."""
        sides = [(old, new) if self.is_about_old_run else (new, old) for old, new in self.pairs]
        return [telling or other for telling, other in sides]  # type: ignore[misc]

    @property
    def ids(self) -> list[str]:
        return [result.id for result in self.results]

    @property
    def site(self) -> str:
        """The line of jax that raised the error, if it is the same for every variant."""
        sites = {result.site for result in self.results}
        return sites.pop() if len(sites) == 1 else ""

    @property
    def name(self) -> str:
        """The cause: a known fault, a library that cannot be imported, a line of jax, or a case."""
        return self.fault or self.results[0].library or self.site or case_of(self.ids[0])

    @property
    def known(self) -> bool:
        return all(result.expected for result in self.results)

    @property
    def kinds(self) -> dict[str, int]:
        """The number of variants with each kind of failure, the most harmful kind first."""
        counts = Counter(result.kind for result in self.results if result.failed)
        return {kind: counts[kind] for kind in KINDS if counts[kind]}

    @property
    def is_alarming(self) -> bool:
        """Whether this change fails the comparison. A known fault counts, since the user is about to hit it."""
        return self.kind in ("regression", "now-refused") or (self.kind == "new-failure" and not self.known)


def workaround_for(fault: str, stored: str = "") -> str:
    """Return the stored workaround, or else the catalogue's. Older files and fuzz findings store none."""
    return stored or (known_faults()[fault].workaround if fault in known_faults() else "")


def shown(result: Result | None) -> str:
    """Describe a result in one line."""
    if result is None:
        return "absent"
    detail = result.message or "; ".join(result.refusals[:1])
    return f"{result.status}: {first_line(detail)}" if detail else result.status


@functools.cache  # The page compares every pair of runs, so it sees each message many times.
def _wording(text: str) -> str:
    """Return an error message without its reprs and source positions, which change with every release."""
    text = re.sub(r"\.(cc|h):\d+", "", text[:1000])
    while (shorter := re.sub(r"\w*(\([^()]*\)|\{[^{}]*\})", "", text)) != text:
        text = shorter
    return " ".join(re.split(r"[({]", text)[0].split())[:120]


@functools.cache
def _symptom(status: Any, message: str) -> str:
    return symptom(Outcome(status, message))


def _failure_wording(result: Result) -> str:
    return _wording(_symptom(result.status, result.message[:1000]))


def _error_type(result: Result) -> str:
    return result.error_type or (result.message.partition(":")[0] if result.status == "error" else "")


def _change_among_passes(old: Result, new: Result) -> str:
    if old.answer and new.answer and old.answer != new.answer:
        return f"now-{new.answer}" if new.answer in ("works", "refused") else ""
    if not old.refusals or not new.refusals:
        return ""
    types = lambda result: [refusal.partition(":")[0] for refusal in result.refusals]
    if types(old) != types(new):
        return "error-type"
    pairs = zip(map(_wording, old.refusals), map(_wording, new.refusals))
    return "" if all(a.startswith(b) or b.startswith(a) for a, b in pairs) else "wording"


def kind_of_change(old: Result | None, new: Result | None) -> str:
    """Return the key of `TITLES` under which a variant is listed, or "" if it is not listed."""
    ran_before, runs_now = (result is not None and result.status != "skip" for result in (old, new))
    if ran_before and new is not None and new.status == "skip" and new.library:
        return "regression"
    if new is None or not runs_now:
        return "stopped" if ran_before else ""
    if old is None or not ran_before:
        return "new-failure" if new.failed else "started"
    if old.failed != new.failed:
        return "regression" if new.failed else "fix"
    if not new.failed:
        return _change_among_passes(old, new)
    if new.kind == "wrong-value" and old.kind not in ("wrong-value", "failed-check"):  # The failure is now silent.
        return "regression"
    if (old.status, _error_type(old)) != (new.status, _error_type(new)):
        return "error-type"
    return "wording" if _failure_wording(old) != _failure_wording(new) else "still-failing"


def _result_for(case_id: str, results: Mapping[str, Result]) -> Result | None:
    """Look up a result. A pytest file or folder has its own only if collection fails, so a passing test stands in."""
    if case_id in results or not case_id.startswith("pytest/"):
        return results.get(case_id)
    starts = ("pytest/",) if case_id == "pytest/session" else (f"{case_id}::", f"{case_id}/")
    return next(
        (result for result in results.values() if result.id.startswith(starts) and result.status == "pass"), None
    )


def _cause(result: Result | None, case_id: str) -> tuple[str, ...]:
    if result is None:
        return (case_of(case_id),)
    if fault_of(result) or result.library:
        return (fault_of(result), "" if fault_of(result) else result.library)
    if result.site:
        return (result.site,)
    return (case_of(case_id), result.kind, _failure_wording(result)) if result.failed else (case_of(case_id),)


def compare(old: RunResults, new: RunResults, among: Container[str] | None = None) -> list[Change]:
    """Return the changes from `old` to `new` in the order of `TITLES`, and under each title the most harmful first.

    Only the ids in `among` are compared, if it is given.
    """
    before, after = ({result.id: result for result in run.results} for run in (old, new))
    changes: dict[tuple[str, ...], Change] = {}
    for case_id in {**after, **before}:
        if among is not None and case_id not in among:
            continue
        pair = _result_for(case_id, before), _result_for(case_id, after)
        if kind := kind_of_change(*pair):
            telling = pair[0] if kind == "fix" else pair[1]
            change = changes.setdefault((kind, *_cause(telling, case_id)), Change(kind, fault_of(telling), []))
            change.pairs.append(pair)
    harm = lambda change: KINDS.index(next(iter(change.kinds), KINDS[-1]))
    return sorted(changes.values(), key=lambda c: (list(TITLES).index(c.kind), harm(c), c.fault, c.ids[0]))


def unsteady_ids(runs: Sequence[RunResults]) -> set[str]:
    """Return the ids that do not pass in the same way in every run. `compare` lists no others for any two of them."""
    passes = [{(r.id, r.answer, *r.refusals) for r in run.results if r.status == "pass"} for run in runs]
    steady = {case_id for case_id, *_ in set.intersection(*passes)} if runs else set()
    return {result.id for run in runs for result in run.results} - steady


def failures_by_cause(run: RunResults) -> list[Change]:
    """Group the failures of one run as `compare` groups those that two runs share."""
    return compare(run, run, {result.id for result in run.results if result.failed})


def successive(runs: Sequence[RunResults]) -> list[tuple[RunResults, RunResults]]:
    """Pair each run with the next run for the same target."""
    settings = dict.fromkeys(run.environment.setting for run in runs)
    lines = [[run for run in runs if run.environment.setting == setting] for setting in settings]
    return [pair for line in lines for pair in itertools.pairwise(line)]
