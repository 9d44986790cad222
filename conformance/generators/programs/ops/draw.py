"""Draws the parameters and further operands of an op, given the shape of its first operand."""

import math
from typing import Any

from ..choices import Choices
from ..model import Index, Shape

Params = dict[str, Any]


class Draw:
    """`operands` collects the shapes of the op's further operands."""

    def __init__(self, choices: Choices, shape: Shape, sizes: dict[str, int], even: bool):
        self.integer, self.pick, self.chance = choices.integer, choices.pick, choices.chance
        self.shuffled = choices.shuffled
        self.shape, self.rank, self.sizes, self.even = shape, len(shape), sizes, even
        self.operands: list[Shape] = []

    def axis(self) -> int:
        return self.integer(0, self.rank - 1)

    def size(self) -> int:
        if not self.even:
            return self.pick((2, 3, 1, 4, 5, 6, 7, 8, 9, 12, 13))
        size = math.prod(ways for ways in self.sizes.values() if self.chance(70))
        return size * self.pick((1, 2, 3) if size <= 4 else (1, 2) if size <= 6 else (1,))

    def resized(self, axis: int, *sizes: int) -> Shape:
        return (*self.shape[:axis], *sizes, *self.shape[axis + 1 :])

    def index(self, at: Any, unsigned: bool = False) -> Index:
        narrow: Any = ("int8", "int16", "uint8", "uint32") if unsigned else ("int8", "int16")
        fits = max(self.shape) < 100 and self.chance(25)
        return Index(at, self.pick(narrow) if fits else "int32", self.chance(55))


def nothing(d: Draw) -> Params:
    return {}


def one_axis(d: Draw) -> Params:
    return {"axis": d.axis()}


def some_axes(d: Draw) -> Params:
    return {"axes": tuple(sorted(d.shuffled(range(d.rank))[: d.integer(1, d.rank)]))}


def alike(d: Draw) -> Params:
    d.operands.append(d.shape)
    return {}


def two_alike(d: Draw) -> Params:
    d.operands += [d.shape, d.shape]
    return {}


def alike_on_axis(d: Draw) -> Params:
    return {**alike(d), **one_axis(d)}


def resized_on_axis(d: Draw) -> Params:
    axis = d.axis()
    d.operands.append(d.resized(axis, d.size()))
    return {"axis": axis}
