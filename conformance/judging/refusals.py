"""Tells the errors with which jax declines a program on purpose from its internal ones."""

import re

# In a shard_map's body: axes of which only some vary, axes out of order, and one key for every device's own data.
DELIBERATE_REFUSALS = (
    "can only accept axis_name which",
    "raise_on_ppermute_sort_diff",
    "If your key is less varying",
    "`vma` on `jax.ShapeDtypeStruct` must not be `None`",
)
_NAMES_THE_LAYOUT = re.compile(
    r"should be replicated|cannot be sharded|Cannot apply \w+ over sharded|sharded ref \(array reference\) can only"
    r"|requires all mesh axes to be Manual|Incompatible types for broadcasting"
    r"|does not evenly divide the dimension size (?!1\b)"  # A dim of size 1 is the function's own, made to broadcast.
)


def is_uneven_block_refusal(message: str) -> bool:
    return bool(re.search(r"shard_map.*not evenly divisible", message, re.DOTALL))


def is_deliberate_refusal(message: str) -> bool:
    return any(words in message for words in DELIBERATE_REFUSALS)


def is_explicit_refusal(error_type: str, message: str) -> bool:
    """On Explicit axes jax will not guess a layout, and says so with several kinds of error."""
    return "ShardingTypeError" in error_type or bool(re.search(r"out_sharding|[Ss]pecify the output sharding", message))


def is_refusal_of_layout(error: Exception) -> bool:
    """Whether jax says that a function cannot take its caller's Explicit layout."""
    return is_explicit_refusal(type(error).__name__, str(error)) or bool(_NAMES_THE_LAYOUT.search(str(error)))
