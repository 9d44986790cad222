"""Runs a variant in a worker and compares the outcome with the expectations, for `run` and the test runners."""

import functools
import sys
from collections import Counter
from dataclasses import dataclass, field, replace

from ..faults.excusing import Excuses
from ..faults.known import known_faults
from ..faults.outcomes import Outcome, outcome_in
from ..faults.results import Result, cause_of
from ..workers.backends import can_join_processes
from ..workers.target import Target
from ..workers.worker import Worker
from .evidence import fault_shown
from .execution import execute
from .properties import Effort, run_property
from .variants import Variant, is_property

CASE_SECONDS = 60.0
ENOUGH_CONFIRMED = 3
UNREPEATED = "unrepeated"  # The fact of a failure that a fresh worker did not repeat.


def target_for(variant: Variant, target: Target) -> Target:
    """Return the target with as many processes as the variant's suite asks for, if the target and jax allow that."""
    wanted = variant.suite_class().processes
    can_have_more = target.runs and can_join_processes()
    return replace(target, processes=wanted) if wanted > target.processes and can_have_more else target


@dataclass
class Dispatcher:
    """Turns variants into results.

    `timeout` overrides each case's own limit. Without an `effort`, Hypothesis's own settings apply to properties.
    """

    excuses: Excuses
    timeout: float | None = None
    effort: Effort | None = None
    _confirmed: Counter[str] = field(default_factory=Counter)

    def judged(self, worker: Worker, variant: Variant, outcome: Outcome) -> Result:
        """Decide whether the outcome was expected. The worker runs any program that is needed to confirm a fault."""
        pick = functools.partial(fault_shown, worker, variant, outcome, self.excuses.live_faults)
        return self.excuses.judge(Result.of(variant.id, outcome), variant.beyond_default, pick)

    def result_of(self, worker: Worker, variant: Variant) -> Result:
        """Run the variant, and retry an unexpected result in a fresh worker, as its reproducer would run.

        The retry is needed because jax's caches can carry one case's layouts into another. Once a cause has failed in
        `ENOUGH_CONFIRMED` fresh workers, its further failures are not retried. Nor are aborts and hangs.
        """
        seconds = self.timeout or variant.options().timeout or CASE_SECONDS
        if is_property(variant.function()):
            return self._result_of_property(worker, variant, seconds)
        run = functools.partial(outcome_in, worker, execute, variant, tuple(map(str, sys.path)), timeout=seconds)
        first = self.judged(worker, variant, run())
        is_believed = first.status in ("crash", "timeout") or self._confirmed[cause_of(first)] >= ENOUGH_CONFIRMED
        if first.expected or is_believed:
            return first
        worker.restart()
        result = self.judged(worker, variant, run())
        if first.failed and (result.expected or not result.failed):  # A pass on the retry does not clear it.
            words = f"Wrong once, and then {result.status} in a fresh worker: {first.message}"
            result = self.excuses.judge_as_unrepeated(Result.of(variant.id, first))
            result.message, result.facts = words, [*first.facts, UNREPEATED]
        elif not result.expected:
            self._confirmed[cause_of(result)] += 1
        if first.status != result.status or UNREPEATED in result.facts:
            result.in_a_used_worker = f"{first.status}: {first.message}"
        return result

    def _result_of_property(self, worker: Worker, variant: Variant, seconds: float) -> Result:
        def known_fault(outcome: Outcome) -> str:
            """Return the known fault's name, if any. A user's expectation does not count, so it ends the search."""
            result = self.excuses.judge(Result.of(variant.id, outcome), beyond_default=True)
            result = result if result.expected else self.excuses.judge_as_unrepeated(Result.of(variant.id, outcome))
            return result.fault if result.expected and result.fault in known_faults() else ""

        outcome = run_property(worker, variant, seconds, self.effort, known_fault)
        return self.excuses.judge(Result.of(variant.id, outcome), beyond_default=True)
