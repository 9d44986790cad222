"""The errors of a failed check. Known faults match their facts, so their words are free to change."""

from typing import Literal

import msgspec

Blocks = list[tuple[int, list[tuple[int, int]]]]
# Beside these, a fact may be the kind of a collective, or `raised-` and the name of an error's class.
Fact = Literal[
    "assertion",  # A check that is not ours has failed, such as `assertEqual`.
    "values",
    "shape",
    "dtype",
    "shard-type",  # A device's buffer has another shape or dtype than it should.
    "blocks",
    "one-device",
    "memory-kind",
    "state-moved",
    "not-refused",
    "wording",  # A refusal does not name what it should.
]


class Picture(msgspec.Struct, omit_defaults=True):
    """Which device holds which block, and which it should. `wrong_parts` bounds the wrong values on each."""

    shape: list[int]
    held: Blocks
    due: Blocks
    wrong: list[int]
    wrong_parts: Blocks = []


class ShardingError(AssertionError):
    """A check failed. Its message is `headline`, and then `details`."""

    def __init__(self, headline: str, *facts: Fact | str, details: str = "", picture: Picture | None = None):
        super().__init__(headline + details)
        self.headline, self.facts, self.picture = headline, list(facts), picture


class Misplaced(ShardingError):
    """A device holds another block than the spec gives it."""


class WrongValue(ShardingError):
    """A device holds other values, or another dtype or shape, than it should."""


class WrongShape(WrongValue):
    """A device's buffer has another shape or dtype than its array says, which the next use is likely to reject."""


class WrongCommunication(ShardingError):
    """Devices exchange data where they need not, or do not where they must."""
