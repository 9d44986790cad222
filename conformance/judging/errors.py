"""The errors of a failed check. Known faults match an error's `facts` rather than its message."""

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
    "wording",  # An expected error does not name what it should.
]


class Picture(msgspec.Struct, omit_defaults=True):
    """The data for a drawing of which device holds which shard of an array.

    Attributes:
        held: Each device id, with the `(start, stop)` of its shard in each dimension.
        due: The same for the shards that the devices should hold.
        wrong: The ids of the devices that are wrong.
        wrong_parts: For each device with wrong values, the bounding box of those values.
    """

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
    """A device holds a different shard than the spec gives it, or holds it in the wrong kind of memory."""


class WrongValue(ShardingError):
    """A device holds other values, or another dtype or shape, than it should."""


class WrongShape(WrongValue):
    """A device's buffer has another shape or dtype than its array says, which the next use is likely to reject."""


class WrongCommunication(ShardingError):
    """Devices exchange data where they need not, or do not where they must."""
