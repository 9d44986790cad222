"""No case may need what ran before it. The opposite, a case that fails only after others, is caught by the retry."""

import pytest

from shardcheck.faults.excusing import Excuses
from shardcheck.faults.results import Environment
from shardcheck.suite.collect import collect
from shardcheck.suite.dispatch import Dispatcher, target_for
from shardcheck.suite.properties import Effort
from shardcheck.workers.target import Target
from shardcheck.workers.worker import Worker

PARTS = 4  # So that xdist can share them out.


@pytest.mark.slow
@pytest.mark.parametrize("part", range(PARTS))
def test_each_case_is_as_expected_in_a_fresh_worker(part):
    one_of_each = list({variant.case: variant for variant in collect().variants}.values())
    chosen = [variant for variant in one_of_each[part::PARTS] if target_for(variant, Target()) == Target()]
    surprises = {}
    with Worker(preload=["shardcheck.suite"]) as worker:
        dispatcher = Dispatcher(Excuses(Environment.of(worker)), effort=Effort(examples=2))
        for variant in chosen:
            worker.restart()
            result = dispatcher.result_of(worker, variant)
            if not result.expected:
                surprises[variant.id] = result.message
    assert chosen and surprises == {}
