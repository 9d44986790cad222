"""Determines whether the blocks of an intermediate value can still be combined into its single-device value."""

import enum
import itertools
from collections.abc import Callable

import numpy as np

Close = Callable[[np.ndarray, np.ndarray], bool]


class Agreement(enum.Enum):
    """How the blocks of a value in a `shard_map` relate to its single-device value."""

    WHOLE = enum.auto()  # The blocks repeat it or tile it.
    PARTIAL = enum.auto()  # They combine to it by a sum, a mean, a maximum or a minimum.
    MOVED = enum.auto()  # They hold its values in other places, or parts of them, as after a local sort.
    NONE = enum.auto()
    NO_COUNTERPART = enum.auto()  # One device has no such value, or none that could be compared.


def _joined(blocks: np.ndarray, axes: int, whole: np.ndarray, is_close: Close) -> Agreement:
    """Remove the `axes` leading dimensions of `blocks` in each plausible way, and return the best agreement.

    Along each one, the blocks may be replicas, be concatenated, or be reduced.
    """
    if not axes:
        return Agreement.WHOLE if is_close(blocks, whole) else Agreement.NONE
    parts = list(np.moveaxis(blocks, axes - 1, 0))
    short = [dim for dim in range(-whole.ndim, 0) if blocks.shape[dim] < whole.shape[dim]]
    joined = [np.concatenate(parts, dim) for dim in short]
    combined = [combine(parts, 0) for combine in (np.sum, np.mean, np.max, np.min)]
    if all(np.array_equal(part, parts[0], equal_nan=True) for part in parts):
        joined, combined = [parts[0], *joined], []
    agreements = {_joined(way, axes - 1, whole, is_close) for way in joined}
    if Agreement.WHOLE in agreements:
        return Agreement.WHOLE
    agreements |= {_joined(way, axes - 1, whole, is_close) for way in combined}
    return Agreement.PARTIAL if agreements - {Agreement.NONE} else Agreement.NONE


def _has_the_same_values(blocks: np.ndarray, whole: np.ndarray, is_close: Close) -> bool:
    """Return whether the blocks hold the nonzero values of `whole` in any order, each equally often."""
    ours, theirs = np.sort(blocks[blocks != 0]), np.sort(whole[whole != 0])
    if not ours.size or not theirs.size or ours.size % theirs.size:
        return False
    return is_close(ours[:: ours.size // theirs.size], theirs)


def agreement_of(blocks: np.ndarray, axes: int, whole: np.ndarray, is_close: Close) -> Agreement:
    """Return how `blocks` relate to `whole`. They have one leading dimension for each of the `axes` manual axes."""
    shape = blocks.shape[axes:]
    is_comparable = len(shape) == whole.ndim and all(block <= size for block, size in zip(shape, whole.shape))
    split = [size for size in blocks.shape[:axes] if size > 1]
    blocks = blocks.reshape((*split, *shape))
    for order in itertools.permutations(range(len(split))) if is_comparable else ():
        found = _joined(blocks.transpose((*order, *range(len(split), blocks.ndim))), len(split), whole, is_close)
        if found is not Agreement.NONE:
            return found
    summed = (some for count in range(max(len(split), 1)) for some in itertools.combinations(range(len(split)), count))
    if any(_has_the_same_values(np.asarray(blocks.sum(some)), whole, is_close) for some in summed):
        return Agreement.MOVED
    return Agreement.NONE if is_comparable else Agreement.NO_COUNTERPART
