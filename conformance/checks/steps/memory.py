"""Rejects a step that would not fit in this machine's memory, before it is run."""

import math

import psutil

from ...errors import UsageError
from ...support.text import show_bytes
from ..engine.call import Call


def require_room(needed: int, what: str) -> None:
    if needed > (available := psutil.virtual_memory().available):
        raise UsageError(
            f"the step is too large to run here: {what} would take {show_bytes(needed)}, and {show_bytes(available)} "
            "are free. Use fewer layers or a smaller batch on the same mesh; shardcheck.audit does not run it."
        )


def require_room_for(call: Call) -> None:
    held = 0
    for _, leaf in call.inputs:
        sharding = getattr(leaf, "sharding", None)
        on_devices = math.prod(sharding.shard_shape(leaf.shape)) * len(sharding.device_set) if sharding else 0
        held += (on_devices + 4 * math.prod(leaf.shape)) * leaf.dtype.itemsize  # Copies, results and their noise.
    require_room(held, "its arguments and results")


def most_for_a_worker() -> float:
    return 0.9 * psutil.virtual_memory().available
