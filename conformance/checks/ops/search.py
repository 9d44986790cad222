"""Tries layouts, sorts the failures by cause, and finds the smallest layout for each."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...faults.outcomes import Outcome, symptom
from ...judging.refusals import NO_GUESS, UNEVEN_BLOCKS, is_refusal
from ...judging.snapshots import Entries
from ...support.text import first_line
from ...workers.logs import is_runtime_error
from ..engine.comparison import LeafResult
from ..engine.layouts import Layout
from ..engine.session import Session
from .attempts import Task, TaskResult
from .blame import Blame
from .planning import Plan

COMMUNICATION = ("any", "none", "like-reference", "reference-bytes")
FAR_MORE = 4  # Times the bytes that the reference moves.
SHRINK_ATTEMPTS = 25
MOST_REFUSALS = 200
_KINDS = {"fail": "wrong value", "error": "error", "crash": "crash", "timeout": "hang"}


@dataclass(frozen=True)
class Failure:
    layout: Layout
    aspect: str
    kind: str
    attempt: TaskResult

    @property
    def cause(self) -> tuple[str, str, str]:
        return self.aspect, self.kind, symptom(self.attempt.outcome)


def _listed(attempt: TaskResult) -> str:
    return "; ".join(collective.describe() for collective in attempt.collectives) or "no collective"


@dataclass
class LayoutSearch:
    """Tries layouts for one `check`, and records how each one ended.

    Attributes:
        explicit: Some mesh has Explicit axes.
        refused: The layouts that the op or jax rejected with a clear error, each with the reason.
        xla_faults: The layouts on which jax is at fault, each with the evidence.
        unclear: The layouts that have an inconclusive result, each with one such result.
    """

    session: Session
    plan: Plan
    aspects: Sequence[str]
    communication: str | Callable
    refuses: Any
    blame: Blame
    explicit: bool
    passed: list[Layout] = field(default_factory=list)
    refused: dict[Layout, str] = field(default_factory=dict)
    failures: dict[Layout, Failure] = field(default_factory=dict)
    xla_faults: dict[Layout, str] = field(default_factory=dict)
    unclear: dict[Layout, LeafResult] = field(default_factory=dict)
    heavy: dict[Layout, str] = field(default_factory=dict)  # Where the op moves far more bytes than its reference.
    snapshot: Entries = field(default_factory=dict)

    def explore(self, layouts: Iterable[Layout], budget: int) -> None:
        """Try layouts until the budget is used up. Rejected layouts cost little, so they do not count against it.

        The search stops early after a hang, three crashes or `MOST_REFUSALS` rejections.
        """
        for layout in layouts:
            if len(self.passed) + len(self.failures) + len(self.xla_faults) >= budget:
                return
            failure = self._try(layout)
            if (failure and failure.kind == "hang") or len(self.refused) >= MOST_REFUSALS:
                return
            if sum(failure.kind == "crash" for failure in self.failures.values()) >= 3:
                return  # Each crash costs a new worker, and a stuck collective a long wait before it.

    def probe_communication(self, layouts: Iterable[Layout]) -> None:
        """Check only the collectives on some further layouts. Those that pass are in no count and no snapshot."""
        if self.communication not in COMMUNICATION[1:] or self.failures:
            return
        for layout in layouts:
            attempt = self._call(layout, "values")
            if attempt.outcome.status == "pass" and (objection := self._beyond_reference(layout, attempt)):
                self.failures[layout] = Failure(
                    layout, "values", "communication", TaskResult(Outcome("fail", objection))
                )

    def causes(self) -> list[list[Failure]]:
        groups: dict[tuple[str, str, str], list[Failure]] = {}
        for failure in self.failures.values():
            groups.setdefault(failure.cause, []).append(failure)
        return list(groups.values())

    def smallest(self, failures: list[Failure]) -> Failure:
        """Shrink the simplest of these failures to a smaller layout that fails with the same cause."""
        best, attempts = min(failures, key=lambda failure: failure.layout.complexity()), 0
        even = best.layout.is_even(self.plan.shapes)
        pending = list(best.layout.simpler()) if best.kind not in ("hang", "crash") else []
        while pending and attempts < SHRINK_ATTEMPTS:
            layout = pending.pop(0)
            tried = layout in self.failures or layout in self.passed or layout in self.refused
            if not tried and self.plan.allows(layout) and (layout.is_even(self.plan.shapes) or not even):
                attempts += 1
                failure = self._try(layout)
                if failure and failure.cause == best.cause:
                    best, pending = failure, list(layout.simpler())
                elif failure and failure.kind == "hang":
                    break
        return best

    def _call(self, layout: Layout, aspect: str, plain: bool = False) -> TaskResult:
        comparison = self.session.compare(Task(layout, aspect, plain=plain))
        return comparison if isinstance(comparison, TaskResult) else TaskResult(comparison.outcome)

    def _try(self, layout: Layout) -> Failure | None:
        """Check every aspect on one layout, record how that ended, and return the failure if there is one."""
        if callable(self.refuses) and not isinstance(self.refuses, type) and self.refuses(layout):
            self.refused[layout] = "declared by refuses="
            return None
        lines = []
        for aspect in self.aspects:
            attempt = self._call(layout, aspect)
            outcome, kind = attempt.outcome, _KINDS.get(attempt.outcome.status, "")
            if kind and self._is_refusal(outcome):
                self.refused[layout] = outcome.message.partition("\n")[0][:200]
                return None
            if kind and (evidence := self.blame.evidence_against_jax(layout, aspect, attempt)):
                self.xla_faults[layout] = evidence
                return None
            if not kind and aspect == "values" and (objection := self._objection(layout, attempt)):
                kind, attempt = "communication", TaskResult(Outcome("fail", objection))
            if kind:
                self.failures[layout] = Failure(layout, aspect, kind, attempt)
                return self.failures[layout]
            if attempt.leaves:
                self.unclear[layout] = attempt.leaves[0]
            lines += attempt.result_layouts + sorted(f"{aspect}: {found.describe()}" for found in attempt.collectives)
        self.passed.append(layout)
        self.snapshot[layout.label] = lines
        return None

    def _is_refusal(self, outcome: Outcome) -> bool:
        """Return whether an error is a deliberate rejection of the layout, by jax or as `refuses=` declares."""
        if outcome.status != "error":
            return False
        if isinstance(self.refuses, type):
            name = self.refuses.__name__
            is_of_class = name in [kind.rpartition(".")[2] for kind in outcome.facts]
            # An error in a callback arrives as text, inside a runtime error.
            is_buried = re.match(rf"[\w.]*\b{name}:", outcome.message)
            if is_buried or (is_of_class and not is_runtime_error(outcome.error_type)):
                return True
        if isinstance(self.refuses, str) and self.refuses in outcome.message:
            return True
        return is_refusal(outcome.message, f"{UNEVEN_BLOCKS}|{NO_GUESS}" if self.explicit else UNEVEN_BLOCKS)

    def _objection(self, layout: Layout, attempt: TaskResult) -> str:
        """Describe how the op's collectives break the `communication=` rule, or return an empty string."""
        found = _listed(attempt)
        if callable(self.communication):
            try:
                verdict = self.communication(layout, attempt.collectives)
            except AssertionError as error:
                return f"the op compiles to {found}, and your rule says: {error}"
            return "" if verdict is None or verdict else f"the op compiles to {found}, which your rule rejects"
        # Elsewhere jax itself must move data, to bring the arguments together or to pin the results.
        judged = layout.natural and layout.is_even(self.plan.shapes)
        if self.communication == "any" or not attempt.collectives or not judged:
            return ""
        if self.communication == "none":
            return f"the op compiles to {found}, but should need no collective"
        return self._beyond_reference(layout, attempt)

    def _beyond_reference(self, layout: Layout, attempt: TaskResult) -> str:
        """Describe how the op communicates more than its reference, or return an empty string if that is allowed.

        What deserves only a warning is recorded in `heavy`.
        """
        if not attempt.collectives:
            return ""
        plain = self._call(layout, "values", plain=True)
        if plain.outcome.failed:
            self.heavy[layout] = f"the reference's communication is unknown: {first_line(plain.outcome.message)}"
            return ""
        if not plain.collectives:
            return f"the op compiles to {_listed(attempt)}, but the reference needs no collective here"
        moved, needed = (sum(collective.bytes for collective in side.collectives) for side in (attempt, plain))
        if moved < FAR_MORE * needed or self.communication == "none":
            return ""
        words = (
            f"the op moves {moved} bytes, {moved / needed:.0f} times the reference's {needed}: it compiles to "
            f"{_listed(attempt)}, and the reference to {_listed(plain)}"
        )
        if self.communication == "reference-bytes":
            return words
        self.heavy[layout] = f"{words}. communication='reference-bytes' makes that a failure"
        return ""
