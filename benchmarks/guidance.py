"""Whether stacks find more faults when those that reach new lines of jax are kept and varied, than drawn at random.

    python benchmarks/guidance.py [STACKS [SEED...]]

Each way lowers the same number of stacks. Faults are counted by the line in jax that raised. It needs Python 3.12.
"""

import importlib
import sys
from dataclasses import replace
from types import CodeType
from typing import Any

import jax
from measuring import cpu_seconds_of

from shardcheck.faults.outcomes import Outcome, outcome_in
from shardcheck.faults.stacks import outcome_of_stack
from shardcheck.generators.programs.choices import Choices
from shardcheck.generators.stacks.generate import random_stack_for, varied
from shardcheck.generators.stacks.model import Stack
from shardcheck.workers.worker import Worker

VARIED_PERCENT = 50
_new_lines: list[str] = []


def _note(code: CodeType, line: int) -> Any:
    if "/jax/" in code.co_filename:
        _new_lines.append(f"{code.co_filename}:{line}")
    return sys.monitoring.DISABLE


def watched(stack: Stack) -> Outcome:
    """Its facts are the lines of jax that this process had not run before."""
    monitoring = sys.monitoring
    if monitoring.get_tool(monitoring.COVERAGE_ID) is None:
        monitoring.use_tool_id(monitoring.COVERAGE_ID, "stacks")
        monitoring.register_callback(monitoring.COVERAGE_ID, monitoring.events.LINE, _note)
        monitoring.set_events(monitoring.COVERAGE_ID, monitoring.events.LINE)
    _new_lines.clear()
    outcome = outcome_of_stack(stack)
    outcome.facts = list(_new_lines)
    return outcome


def next_stack(parents: list[Stack], choices: Choices) -> Stack:
    if parents and choices.chance(VARIED_PERCENT):
        parent = choices.pick(parents[-50:])
        while True:
            child = replace(varied(parent, choices), stage="lowered")
            if child != parent and child.is_valid():
                return child
    return replace(random_stack_for(jax.__version__, choices), stage="lowered")


def search(seed: int, count: int, is_guided: bool, faults: dict[str, Stack]) -> None:
    check = importlib.import_module("guidance").watched if is_guided else outcome_of_stack  # Not that of __main__.
    choices, parents, reached = Choices.seeded(seed), list[Stack](), set[str]()
    with Worker() as worker:
        for _ in range(count):
            outcome = outcome_in(worker, check, stack := next_stack(parents, choices))
            if outcome.failed:
                faults.setdefault(outcome.site or outcome.message[:60], stack)
            if is_guided and not reached.issuperset(outcome.facts):
                reached.update(outcome.facts)
                parents.append(stack)


def compare(seed: int, count: int) -> None:
    for name in ("random", "guided"):
        faults: dict[str, Stack] = {}
        seconds = cpu_seconds_of(lambda: search(seed, count, name == "guided", faults))  # noqa: B023
        print(f"seed {seed}, {name}: {len(faults)} faults in {seconds:.0f} CPU s", *faults.values(), flush=True)


if __name__ == "__main__":
    count, *seeds = list(map(int, sys.argv[1:])) or [800]
    for seed in seeds or (1, 2, 3):
        compare(seed, count)
