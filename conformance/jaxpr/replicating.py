"""Replays a jaxpr with some ops replicated on every device, which removes any partitioner fault in those ops."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from ..compat.spellings import axis_kinds, reshard
from .interpreter import Interpreter
from .reading import Equation, Place, is_key, name_of, uses_refs
from .unsharding import Unsharded


def _with_start_in_range(equation: Equation, operands: list[Any]) -> list[Any]:
    """Clamp the start indices of a `dynamic_slice` in advance. The operands of other ops are returned unchanged.

    The compiler merges even a replicated slice with the split of its result into shards, and then clamps wrongly.
    """
    if name_of(equation) != "dynamic_slice":
        return operands
    array, *starts = operands
    lasts = [whole - size for whole, size in zip(array.shape, equation.params["slice_sizes"])]
    return [array, *(jnp.clip(start, 0, last) for start, last in zip(starts, lasts))]


class Replicating(Interpreter):
    """Replays a jaxpr, and computes the ops that `is_chosen` picks in full on every device.

    A chosen `shard_map` is simulated on each device. Ops on refs stay as they are.
    """

    def __init__(self, is_chosen: Callable[[Place], bool], mesh: Any):
        super().__init__()
        self.is_chosen, self.mesh, self.kinds = is_chosen, mesh, axis_kinds(mesh)

    def _replicated(self, value: Any) -> Any:
        whole = NamedSharding(self.mesh, PartitionSpec())
        if "Explicit" in self.kinds:
            value = reshard(value, whole)
        return lax.with_sharding_constraint(value, whole) if "Auto" in self.kinds and not is_key(value) else value

    def apply(self, equation: Equation, operands: list[Any]) -> list[Any]:
        if not self.is_chosen(self.place) or uses_refs(equation):
            return super().apply(equation, operands)
        operands = list(map(self._replicated, _with_start_in_range(equation, operands)))
        results = list(map(self._replicated, Unsharded().apply(equation, operands)))
        if "Explicit" not in self.kinds:
            return results
        return [reshard(result, typed.aval.sharding.spec) for result, typed in zip(results, equation.outvars)]
