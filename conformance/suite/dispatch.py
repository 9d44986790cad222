"""Runs a variant in a worker and judges it, for `shardcheck run` and the test runners alike."""

import functools
import sys
from dataclasses import replace

from ..faults.excusing import Judge, Verdict
from ..faults.known import Fault
from ..faults.outcomes import Outcome, outcome_in
from ..faults.retry import Retrier, Ruling
from ..workers.backends import can_join_processes
from ..workers.target import Target
from ..workers.worker import Worker
from .evidence import fault_shown
from .execution import execute
from .properties import Effort, run_property
from .variants import Variant, is_property

CASE_SECONDS = 60.0


def target_for(variant: Variant, target: Target) -> Target:
    """With the processes that the variant's suite asks for, where the target and the release can have them."""
    wanted = variant.suite_class().processes
    return (
        replace(target, processes=wanted)
        if wanted > target.processes and target.runs and can_join_processes()
        else target
    )


class Dispatcher:
    """`timeout` overrides each case's own. Without an `effort`, Hypothesis's own settings apply to properties."""

    def __init__(self, judge: Judge, timeout: float | None = None, effort: Effort | None = None):
        self.judge, self.timeout, self.effort = judge, timeout, effort
        self._retrier = Retrier(judge)

    def rule(self, worker: Worker, variant: Variant) -> Ruling:
        seconds = self.timeout or variant.options().timeout or CASE_SECONDS
        if is_property(variant.function()):
            return self._rule_on_property(worker, variant, seconds)

        def verdict_on(outcome: Outcome) -> Verdict:
            pick = functools.partial(fault_shown, worker, variant, outcome, self.judge.live_faults)
            return self.judge.verdict(variant.id, outcome, variant.beyond_default, pick)

        run = lambda: outcome_in(worker, execute, variant, tuple(map(str, sys.path)), timeout=seconds)
        return self._retrier.rule(worker, variant.id, run, verdict_on)

    def _rule_on_property(self, worker: Worker, variant: Variant, seconds: float) -> Ruling:
        def known(outcome: Outcome) -> Fault | None:
            cause = self.judge.verdict(variant.id, outcome, beyond_default=True).cause
            cause = cause or self.judge.verdict_when_retried(variant.id, outcome).cause
            return cause if isinstance(cause, Fault) else None

        outcome = run_property(worker, variant, seconds, self.effort, known)
        return Ruling(outcome, self.judge.verdict(variant.id, outcome, beyond_default=True))
