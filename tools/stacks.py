"""Adds stacks to cases/known/stacks.txt until every pair of choices is covered. It takes none out, so ids stay.

    python tools/stacks.py [STACK...]

Run it on the newest jax after adding a layer. The stacks given, such as findings of `shardcheck fuzz`, are added too.
A stack that fails hides whatever else it would have shown, so its pairs are tried again in other company.
"""

import sys
from collections.abc import Iterable

from shardcheck.faults.outcomes import outcome_in
from shardcheck.faults.stacks import outcome_of_stack
from shardcheck.generators.programs.choices import Choices
from shardcheck.generators.stacks.covering import Pair, covering, pairs_in
from shardcheck.generators.stacks.generate import random_stack
from shardcheck.generators.stacks.model import Stack
from shardcheck.support.files import read_text, write_text
from shardcheck.support.shipped import cases_folder
from shardcheck.workers.pool import Pool

PATH = cases_folder() / "known" / "stacks.txt"
DRAWS = 100_000  # A pair that none of so many stacks has is taken to be invalid.
ROUNDS = 3


def pairs_lacking(stacks: Iterable[Stack], draws: int = DRAWS) -> dict[Pair, Stack]:
    """Each with a stack that has it."""
    covered, choices = set[Pair]().union(*map(pairs_in, stacks)), Choices.seeded("pairs")
    drawn = (random_stack(choices) for _ in range(draws))
    return {pair: stack for stack in drawn for pair in pairs_in(stack) - covered}


def main(given: list[str]) -> None:
    stacks = set(map(Stack.parse, [*read_text(PATH).split(), *given]))
    wanted = pairs_lacking(stacks)
    with Pool(2, preload=[outcome_of_stack.__module__]) as pool:
        for number in range(1, ROUNDS + 1):
            planned = list(covering(wanted, Choices.seeded("round", number)))
            if number < ROUNDS:
                tried = pool.map(lambda worker, stack: (stack, outcome_in(worker, outcome_of_stack, stack)), planned)
                kept = [stack for stack, outcome in tried if outcome.status == "pass"]
            else:
                kept = planned
            print(f"round {number}: {len(wanted)} pairs, {len(planned)} stacks, {len(kept)} kept", flush=True)
            covered = set[Pair]().union(*map(pairs_in, kept))
            wanted = {pair: stack for pair, stack in wanted.items() if pair not in covered}
            stacks.update(kept)
    write_text(PATH, "".join(sorted(f"{stack}\n" for stack in stacks)))


if __name__ == "__main__":
    main(sys.argv[1:])
