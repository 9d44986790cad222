"""Finds the random draws that a manual region makes for each device, and holds them still."""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .dataflow import Dependence
from .manual import cuts_of, is_keys
from .reading import Equation, Place, collective_axes, name_of, walk
from .sources import lines_of
from .widening import IntoManualRegions

Site = tuple[str, ...]  # The user's lines that lead to a draw. They are the same on any mesh.
_DRAWS = ("random_bits", "random_gamma")
_CHOOSING = ("gather", "dynamic_slice", "sort")


class _OnThePlace(Dependence):
    """What depends on a device's index along some axes, or on keys that are dealt out along them."""

    def __init__(self, jaxpr: Any, axes: Collection[str]):
        self._axes = set(axes)
        super().__init__(jaxpr, self._is_index)

    def _is_index(self, place: Place) -> bool:
        return name_of(place[-1]) == "axis_index" and bool(self._axes.intersection(collective_axes(place[-1])))

    def through_equation(self, place: Place, operands: list[bool]) -> list[bool]:
        if name_of(place[-1]) == "shard_map":
            operands = [
                is_marked or (is_keys(variable.aval) and any(map(self._axes.intersection, cuts.values())))
                for is_marked, variable, cuts in zip(operands, place[-1].invars, cuts_of(place[-1], "in"))
            ]
        return super().through_equation(place, operands)


class PerDeviceNoise:
    """`results` marks those that it reaches. If it `chooses` among a block's elements, no constant can stand for it."""

    def __init__(self, jaxpr: Any, axes: Collection[str]):
        on_the_place = _OnThePlace(jaxpr, axes)
        is_draw = lambda place: name_of(place[-1]) in _DRAWS and any(on_the_place.operands_of(place)[:1])
        noise = Dependence(jaxpr, is_draw)
        self.results = noise.results
        self.sites = {tuple(lines_of(place)) for place in walk(jaxpr) if is_draw(place)}
        self.chooses = any(self._chooses(place, noise.operands_of(place)) for place in walk(jaxpr))

    @staticmethod
    def _chooses(place: Place, marks: list[bool]) -> bool:
        name = name_of(place[-1])
        if name == "random_gamma":
            return any(marks)
        operands = [variable.aval for variable, is_marked in zip(place[-1].invars, marks) if is_marked]
        return name in _CHOOSING and any(jax.dtypes.issubdtype(aval.dtype, jnp.integer) for aval in operands)


class HoldingStill(IntoManualRegions):
    """At these sites a uniform draw is just under one half: dropout keeps its units, and normal noise is about zero."""

    def __init__(self, sites: Collection[Site]):
        super().__init__()
        self.sites = sites

    def apply(self, equation: Equation, operands: list[Any]) -> list[Any]:
        results = super().apply(equation, operands)
        if name_of(equation) == "random_bits" and tuple(lines_of(self.place)) in self.sites:
            dtype = results[0].dtype
            return [results[0] * dtype.type(0) + dtype.type(np.iinfo(dtype).max >> 1)]  # It keeps the varying axes.
        return results
