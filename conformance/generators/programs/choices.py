"""Random choices built on one primitive, so that a seed or Hypothesis can drive them. Low numbers are simplest."""

import math
import random
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

from shardcheck.meshes.placement import Spec, entry_of
from shardcheck.meshes.spec import USUAL_NAMES, MeshSpec

T = TypeVar("T")


class Choices:
    def __init__(self, integer: Callable[[int, int], int]):
        self.integer = integer

    @classmethod
    def seeded(cls, *seed: Any) -> Self:
        # Only `random()` promises the same numbers on every Python.
        uniform = random.Random("/".join(map(str, seed))).random
        return cls(lambda low, high: low + int(uniform() * (high - low + 1)))

    def chance(self, percent: int) -> bool:
        return self.integer(0, 99) >= 100 - percent

    def pick(self, options: Sequence[T]) -> T:
        return options[self.integer(0, len(options) - 1)]

    def shuffled(self, items: Sequence[T]) -> tuple[T, ...]:
        left = list(items)
        return tuple(left.pop(self.integer(0, len(left) - 1)) for _ in items)

    def mesh(self, max_devices: int = 12, min_devices: int = 2, max_axes: int = 3) -> MeshSpec:
        shape: list[int] = []
        for _ in range(min(max_axes, self.pick((1, 2, 2, 3, 3, 4)))):
            room = max_devices // math.prod(shape)
            shape.append(self.pick([size for size in (2, 3, 2, 3, 4, 1, 2, 3, 4, 6, 5) if size <= room]))
        if math.prod(shape) < min_devices:
            shape = [min_devices] + [1] * (len(shape) - 1)
        ids = self.shuffled(range(math.prod(shape))) if self.chance(25) else ()
        return MeshSpec(USUAL_NAMES[: len(shape)], tuple(shape), ids)

    def spec(self, sizes: dict[str, int], shape: Sequence[int], even: bool = False) -> Spec:
        """Draws a spec of full rank over some of the axes. With `even`, the spec divides `shape`."""
        entries: list[list[str]] = [[] for _ in shape]
        left = list(shape)
        for axis in self.shuffled(list(sizes)):
            dims = [dim for dim, size in enumerate(left) if not even or size % sizes[axis] == 0]
            if dims and self.chance(75):
                dim = self.pick(dims)
                entries[dim].append(axis)
                left[dim] //= sizes[axis]
        return tuple(entry_of(entry) for entry in entries)
