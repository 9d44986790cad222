"""Copies a call before it runs, since its arguments may be donated."""

from collections.abc import Callable
from typing import Any

import jax

from ..calls.call import Call
from ..compat.interception import outer_call
from ..compat.jaxprs import is_plain_jit, meshes_of_jit
from ..isolation.sending import Packed
from ..support.text import first_line, show_bytes
from .spool import Caught, Function


def is_sharded(transformed: Any, args: tuple, kwargs: dict[str, Any]) -> bool:
    """By its arguments, or else by its body. jax keeps that trace for the call, so the body's Python runs once."""
    __tracebackhide__ = True
    arrays = [leaf for leaf in jax.tree.leaves((args, kwargs)) if isinstance(leaf, jax.Array)]
    if any(len(array.sharding.device_set) > 1 for array in arrays):
        return True
    if jax.device_count() == 1 or jax.config.jax_disable_jit:
        return False
    if not is_plain_jit(transformed):  # A pmap or a shard_map.
        return True
    return any(mesh.size > 1 for mesh in meshes_of_jit(transformed.trace(*args, **kwargs)))


def copied(function: Function, transformed: Callable, args: tuple, kwargs: dict[str, Any], most_bytes: int) -> Caught:
    try:
        call = Call(*outer_call(transformed, args, kwargs))
        size = sum(leaf.size * leaf.dtype.itemsize for _, leaf in call.inputs)
        if size <= most_bytes:
            packed = Packed.of(call, function.name)
            size = len(packed.parcel.data)  # With what it closes over.
    except Exception as error:
        return Caught(function, None, why_not=f"it could not be copied: {first_line(str(error))}")
    if size > most_bytes:
        limit = show_bytes(most_bytes)
        return Caught(function, None, why_not=f"it holds {show_bytes(size)}, and --max-mib allows {limit}")
    return Caught(function, packed, jax.device_count())
