"""The comparisons of values, placement and collectives that the cases and their reproducers share.

A reproducer contains a copy of these functions, so it cannot disagree with the run that wrote it. That is why they need
only jax and NumPy, and have short messages. shards.py writes the full messages.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from shardcheck.meshes.devices import id_of
from shardcheck.meshes.placement import Block, blocks_due

from ..hlo.collectives import moves_data
from .allowances import is_loop_vote


def bits_of(value: Any) -> Any:
    """Return the raw data of typed random keys, so that they can be compared. Any other value is returned unchanged."""
    return jax.random.key_data(value) if jnp.issubdtype(getattr(value, "dtype", int), jax.dtypes.prng_key) else value


def differs(got: np.ndarray, want: np.ndarray, allowed: Any = 0) -> np.ndarray:
    """Return a mask of the elements for which `|got - want| <= allowed` does not hold. A NaN equals only a NaN.

    With no tolerance nothing is converted, so integers of any size are compared exactly.
    """
    unequal = (got != want) & ((got == got) | (want == want))
    return unequal & ~(abs(got.astype(complex) - want) <= allowed) if np.any(allowed) else unequal


def check_values(array: Any, want: np.ndarray, allowed: Any = 0) -> None:
    """Raise an `AssertionError` unless every shard has the shape, dtype and values of its part of `want`.

    Every replica is read, whereas `np.asarray(array)` would read only one. The tolerance `allowed` is a number, or one
    number for each element.
    """
    for shard in array.addressable_shards:
        held, due = np.asarray(shard.data), want[shard.index[: want.ndim]]
        types = (array.shape, held.shape, held.dtype), (want.shape, due.shape, jax.dtypes.canonicalize_dtype(due.dtype))
        if types[0] != types[1] or differs(held, due, np.broadcast_to(allowed, want.shape)[shard.index]).any():
            raise AssertionError(f"{shard.device} holds\n{held!r}\nbut should hold\n{due!r}")


def block_of(index: Sequence[slice | int], shape: Sequence[int]) -> Block:
    """Return a shard's `(start, stop)` in each dimension. The old pmap indexes its mapped dimension with an integer."""
    return tuple(at.indices(size)[:2] if isinstance(at, slice) else (at, at + 1) for at, size in zip(index, shape))


def blocks_of(sharding: Any, shape: Sequence[int]) -> dict[int, Block]:
    """Map each device id to the bounds of its shard.

    Two shardings are the same layout when these maps agree, whatever `==` says.
    """
    indices = sharding.devices_indices_map(tuple(shape))
    return {id_of(device): block_of(index, shape) for device, index in indices.items()}


def check_placement(sharding: Any, shape: Sequence[int], mesh: Any, spec: Iterable) -> None:
    """Raise an `AssertionError` unless each device has the shard that the placement model gives it.

    The model is independent of jax.
    """
    held, due = blocks_of(sharding, shape), blocks_due(mesh, shape, spec)
    if held != due:
        raise AssertionError(f"the result is misplaced: the devices hold\n{held}\nbut should hold\n{due}")


def check_collectives(compiled_text: str, some: bool = False, may_vote: bool = False) -> None:
    """Raise an `AssertionError` if some collective moves data between devices, or with `some`, if none does.

    With `may_vote`, the all-reduce of a loop's condition does not count.
    """
    found = [line.partition(", metadata={")[0] for line in compiled_text.splitlines() if moves_data(line)]
    found = [line for line in found if not (may_vote and is_loop_vote(line, compiled_text))]
    if bool(found) != some:
        raise AssertionError(f"the compiled program should have {'a' if some else 'no'} collective, but has {found}")
