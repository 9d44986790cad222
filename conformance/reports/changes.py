"""What differs between two runs."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from ..faults.known import known_faults
from ..faults.outcomes import KINDS, Outcome, symptom
from ..faults.results import Result, RunResults, case_of, cause_of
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


def fault_of(result: Result | None) -> str:
    """Older files give a fault's reason, and not its name."""
    if result is None or not result.failed:
        return ""
    return result.fault or next(
        (name for name, fault in known_faults().items() if result.reason.startswith(fault.reason.rstrip("."))), ""
    )


@dataclass(frozen=True)
class Change:
    """The variants that changed in the same way for one fault, at one line of jax, or in one case with one symptom."""

    kind: str
    fault: str
    pairs: list[tuple[Result | None, Result | None]]  # Before and after.

    @property
    def results(self) -> list[Result]:
        """Those that say what it is about: the newer, unless they pass or are gone."""
        sides = [(old, new) if self.kind in ("fix", "stopped") else (new, old) for old, new in self.pairs]
        return [telling or other for telling, other in sides]  # type: ignore[misc]

    @property
    def ids(self) -> list[str]:
        return [result.id for result in self.results]

    @property
    def name(self) -> str:
        """What its variants have in common."""
        return self.fault or self.results[0].library or cause_of(self.results[0])

    @property
    def known(self) -> bool:
        return all(result.expected for result in self.results)

    @property
    def kinds(self) -> dict[str, int]:
        """How many fail in each way, the most harmful first."""
        counts = Counter(result.kind for result in self.results if result.failed)
        return {kind: counts[kind] for kind in KINDS if counts[kind]}

    @property
    def is_alarming(self) -> bool:
        """A known fault is still a regression: the user is about to meet it."""
        return self.kind in ("regression", "now-refused") or (self.kind == "new-failure" and not self.known)


def workaround_for(fault: str, stored: str = "") -> str:
    """Older files have none, and neither has a finding."""
    return stored or (known_faults()[fault].workaround if fault in known_faults() else "")


def shown(result: Result | None) -> str:
    if result is None:
        return "absent"
    detail = result.message or "; ".join(result.refusals[:1])
    return f"{result.status}: {first_line(detail)}" if detail else result.status


def _wording(text: str) -> str:
    """An error's words, less the reprs and source positions in it, which change with every release."""
    text = re.sub(r"\.(cc|h):\d+", "", text[:1000])
    while (shorter := re.sub(r"\w*(\([^()]*\)|\{[^{}]*\})", "", text)) != text:
        text = shorter
    return " ".join(re.split(r"[({]", text)[0].split())[:120]


def _failure_wording(result: Result) -> str:
    return _wording(symptom(Outcome(result.status, result.message[:1000])))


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
    if new.kind == "wrong-value" and old.kind not in ("wrong-value", "failed-check"):  # It has gone silent.
        return "regression"
    if (old.status, _error_type(old)) != (new.status, _error_type(new)):
        return "error-type"
    return "wording" if _failure_wording(old) != _failure_wording(new) else "still-failing"


def _result_for(case_id: str, results: Mapping[str, Result]) -> Result | None:
    """A file or a folder of tests has a result only if it cannot be collected. Otherwise a test in it stands for it."""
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


def compare(old: RunResults, new: RunResults, among: Iterable[str] | None = None) -> list[Change]:
    """In the order of `TITLES`, and within each the most harmful first. By default it is `among` all ids."""
    before, after = ({result.id: result for result in run.results} for run in (old, new))
    changes: dict[tuple[str, ...], Change] = {}
    for case_id in {**after, **before} if among is None else among:
        pair = _result_for(case_id, before), _result_for(case_id, after)
        if kind := kind_of_change(*pair):
            telling = pair[0] if kind == "fix" else pair[1]
            change = changes.setdefault((kind, *_cause(telling, case_id)), Change(kind, fault_of(telling), []))
            change.pairs.append(pair)
    harm = lambda change: KINDS.index(next(iter(change.kinds), KINDS[-1]))
    return sorted(changes.values(), key=lambda c: (list(TITLES).index(c.kind), harm(c), c.fault, c.ids[0]))


def successive(runs: Sequence[RunResults]) -> list[tuple[RunResults, RunResults]]:
    """Each run with the next one for the same target."""
    settings = dict.fromkeys(run.environment.setting for run in runs)
    lines = [[run for run in runs if run.environment.setting == setting] for setting in settings]
    return [pair for line in lines for pair in itertools.pairwise(line)]
