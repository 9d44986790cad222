"""Tells a refusal, which is a clear error with which jax rejects a program on purpose, from an internal error.

Each kind of refusal is a regular expression for `Type: message`, so that a reproducer can contain it too.
"""

import contextlib
import re
from collections.abc import Iterator
from unittest import SkipTest

from .errors import ShardingError

# In a shard_map's body: axes of which only some vary, axes out of order, and one key for every device's own data.
DELIBERATE = (
    "can only accept axis_name which|raise_on_ppermute_sort_diff|If your key is less varying"
    "|`vma` on `jax.ShapeDtypeStruct` must not be `None`"
)
NOT_IMPLEMENTED = "^NotImplementedError: ."
# On Explicit axes jax will not guess a layout, and says so with several kinds of error.
NO_GUESS = "^[\\w.]*ShardingTypeError|out_sharding|[Ss]pecify the output sharding"
OF_THE_CALLERS_LAYOUT = (
    f"{NO_GUESS}|should be replicated|cannot be sharded|Cannot apply \\w+ over sharded"
    "|sharded ref .array reference. can|requires all mesh axes to be Manual|Incompatible types for broadcasting"
    "|does not evenly divide the dimension size (?!1\\b)"  # Size 1 is the function's own broadcast.
)
UNEVEN_BLOCKS = "shard_map.*not evenly divisible"


def is_refusal(error: BaseException | str, pattern: str) -> bool:
    """Return whether an error, or its `Type: message` text, matches `pattern`. An empty pattern matches nothing."""
    text = error if isinstance(error, str) else f"{type(error).__name__}: {error}"
    return bool(pattern and re.search(pattern, text, re.DOTALL))


def refusal_text(error: BaseException) -> str:
    """Return the start of an error's `Type: message`, without the addresses and paths that differ between runs."""
    return re.sub(r"0x[0-9a-f]+|(/[\w.+-]+){2,}(:\d+)*", "_", f"{type(error).__name__}: {error}")[:400]


@contextlib.contextmanager
def assert_refused(kind: type[Exception] | str, *culprits: str, where: str = "") -> Iterator[list[Exception]]:
    """Assert that the `with` body raises an error of this kind, whose message matches each pattern in `culprits`.

    `kind` is a class or its name. The error is appended to the list that is yielded.
    """
    name, caught = getattr(kind, "__name__", kind), list[Exception]()
    try:
        yield caught
    except SkipTest:
        raise
    except Exception as error:
        caught.append(error)
        if name not in [base.__name__ for base in type(error).__mro__]:
            own = type(error).__name__
            raise ShardingError(f"the error should be a {name}, but is {own}: {error}", f"raised-{own}") from error
        if missing := [culprit for culprit in culprits if not re.search(culprit, str(error), re.DOTALL)]:
            raise ShardingError(f"the {name} should name {missing[0]!r}, but says: {error}", "wording") from error
    else:
        raise ShardingError(f"nothing was raised, but a {name} should be{where}", "not-refused")
