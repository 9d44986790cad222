"""Searches an ordered list of releases for where a verdict changes."""

import itertools
from collections.abc import Callable, Sequence
from typing import TypeVar

GOOD, BAD, UNTESTABLE = "good", "bad", "untestable"
T = TypeVar("T")


def first_change(releases: Sequence[T], verdict_on: Callable[[T], str]) -> list[T]:
    """Bisects for a change of verdict, given that the first and the last release have different verdicts.

    Returns the last release before the change, any untestable releases that follow it, and the first release after it.
    """
    low, high, before = 0, len(releases) - 1, verdict_on(releases[0])
    untestable: set[int] = set()
    while between := [at for at in range(low + 1, high) if at not in untestable]:
        middle = between[len(between) // 2]
        verdict = verdict_on(releases[middle])
        if verdict == UNTESTABLE:
            untestable.add(middle)
        elif verdict == before:
            low = middle
        else:
            high = middle
    return list(releases[low : high + 1])


def all_changes(releases: Sequence[T], verdict_on: Callable[[T], str]) -> list[list[T]]:
    """Tests every release, and returns each change of verdict in the form that `first_change` uses."""
    tested = [(at, verdict) for at, release in enumerate(releases) if (verdict := verdict_on(release)) != UNTESTABLE]
    return [list(releases[a : b + 1]) for (a, before), (b, after) in itertools.pairwise(tested) if before != after]
