"""Copies an array as its devices hold it: every replica, its memory kind and its order of dimensions."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from ..compat.features import find
from ..compat.spellings import dim_order, with_dim_order


def _has_same_bits(one: np.ndarray, other: np.ndarray) -> bool:
    bits = f"u{min(one.itemsize, 8)}"
    return np.array_equal(one.reshape(-1).view(bits), other.reshape(-1).view(bits))


def _blocks(array: Any) -> list[tuple[Any, np.ndarray]]:
    """Returns each device's sharding and shard. Equal replicas share one object, so that it is pickled only once."""
    first: dict[bytes, np.ndarray] = {}  # By a sample of its values.
    blocks = []
    for held in array._arrays:  # `addressable_shards` is cached, and stale once a ref has been written.
        # jax keeps a view in the array that it was taken of, and a buffer that has a view cannot be donated.
        values = np.asarray(jax.make_array_from_single_device_arrays(held.shape, held.sharding, [held]), order="C")
        replica = first.setdefault(values.reshape(-1)[:: 1 + values.size // 64].tobytes(), values)
        blocks.append((held.sharding, replica if replica is values or _has_same_bits(replica, values) else values))
    return blocks


def host_copy(array: Any) -> np.ndarray:
    """Copies an array to NumPy. Unlike after `np.asarray`, it can still be donated. Keys become their bits."""
    array = getattr(array, "_base_array", array)
    if not isinstance(array, jax.Array):
        return np.asarray(array)
    whole, indices = np.empty(array.shape, array.dtype), array.sharding.devices_indices_map(array.shape)
    for home, values in _blocks(array):
        whole[indices[next(iter(home.device_set))]] = values
    return whole


def _unusual_order(array: Any) -> tuple[int, ...] | None:
    try:
        order = dim_order(array)
    except AttributeError:  # Such a release has only the usual one on CPU.
        return None
    return None if order == tuple(range(len(order))) else order


def _from_blocks(shape: tuple, sharding: Any, blocks: Sequence[tuple[Any, np.ndarray]], order: Any) -> Any:
    with find("jax.enable_x64", "jax.experimental.enable_x64")(True):  # No dtype is to be narrowed.
        parts = jax.device_put([values for _, values in blocks], [home for home, _ in blocks])
        array = jax.make_array_from_single_device_arrays(shape, sharding, parts)
        return jax.device_put(array, with_dim_order(order, sharding)) if order else array


def _on_any_device(values: np.ndarray) -> Any:
    with find("jax.enable_x64", "jax.experimental.enable_x64")(True):
        return jax.device_put(values)


def _keys(bits: Any, impl: Any) -> Any:
    return find("jax._src.prng.PRNGKeyArray", "jax._src.random.prng.PRNGKeyArray")(impl, bits)


def reduce_array(array: Any) -> tuple:
    """Pickles an array shard by shard. This copies nothing in memory, since the shards of a CPU array are views."""
    if array.is_deleted():
        raise ValueError("an array has been deleted or donated")
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        return _keys, (array._base_array, array._impl)
    blocks = _blocks(array)
    if len(blocks) == 1 and not hasattr(array.sharding, "mesh"):
        return _on_any_device, (blocks[0][1],)
    return _from_blocks, (array.shape, array.sharding, blocks, _unusual_order(array))
