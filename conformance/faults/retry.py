"""Tries a surprise again in a fresh process, which is what its reproducer gets."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from ..workers.worker import Worker
from .excusing import Judge, Verdict
from .outcomes import Outcome
from .results import case_of

ENOUGH_CONFIRMED = 3
WRONG_ONCE = "Wrong once, and then"


@dataclass(frozen=True)
class Ruling:
    """`in_a_used_worker` is the first outcome, where a fresh worker then gave another."""

    outcome: Outcome
    verdict: Verdict
    in_a_used_worker: Outcome | None = None


@dataclass
class Retrier:
    """jax's caches can carry one case's layouts into another. A case that keeps failing afresh is then believed."""

    judge: Judge
    _confirmed: Counter[str] = field(default_factory=Counter)

    def rule(
        self, worker: Worker, case_id: str, run: Callable[[], Outcome], verdict_on: Callable[[Outcome], Verdict]
    ) -> Ruling:
        first = run()
        verdict = verdict_on(first)
        believed = (
            first.status in ("crash", "timeout") or self._confirmed[first.site or case_of(case_id)] >= ENOUGH_CONFIRMED
        )
        if verdict.expected or believed:
            return Ruling(first, verdict)
        worker.restart()
        second = run()
        verdict = verdict_on(second)
        if first.failed and (verdict.expected or not second.failed):  # Being right the second time is not being right.
            outcome = replace(first, message=f"{WRONG_ONCE} {second.status} in a fresh worker: {first.message}")
            return Ruling(outcome, self.judge.verdict_when_retried(case_id, first), first)
        if not verdict.expected:
            self._confirmed[second.site or case_of(case_id)] += 1
        return Ruling(second, verdict, first if first.status != second.status else None)
