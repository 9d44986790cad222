"""Finds the random draws that differ between the devices of a `shard_map`, and holds them constant."""

import itertools
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp

from .dataflow import Dependence
from .manual import cuts_of, is_keys, regions_in, split_axes
from .reading import Equation, Place, collective_axes, name_of, walk
from .sources import lines_of
from .widening import IntoManualRegions

Site = tuple[str, ...]  # The user's lines that lead to a draw. They are the same on any mesh.
_DRAWS = ("random_bits", "random_gamma")
_CHOOSING = ("gather", "dynamic_slice", "sort", "scatter", "dynamic_update_slice")


class OnThePlace(Dependence):
    """Marks the values that depend on a device's index, or on keys that are split among the devices."""

    def __init__(self, jaxpr: Any):
        self._axes = set(split_axes(regions_in(jaxpr)))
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
    """Finds the random draws whose key differs between devices.

    Attributes:
        results: For each result of the jaxpr, whether such a draw affects it.
        sites: The source lines of those draws.
    """

    def __init__(self, jaxpr: Any):
        on_the_place = OnThePlace(jaxpr)

        def is_draw(place: Place) -> bool:
            return name_of(place[-1]) in _DRAWS and any(on_the_place.operands_of(place)[:1])

        self._jaxpr, self._noise = jaxpr, Dependence(jaxpr, is_draw)
        self.results = self._noise.results
        self.sites = {tuple(lines_of(place)) for place in walk(jaxpr) if is_draw(place)}

    def picks_rows(self, on_one_device: Any) -> bool:
        """Return whether the noise indexes or shuffles a block, rather than an array that is the same on one device.

        `on_one_device` is the jaxpr of the same step for a mesh of one device. The arrays are compared by shape.
        """

        def choice(place: Place) -> tuple:
            return *lines_of(place), place[-1].invars[0].aval.shape

        theirs = {choice(place) for place in walk(on_one_device) if name_of(place[-1]) in _CHOOSING}
        for place in walk(self._jaxpr):
            if name_of(place[-1]) in _CHOOSING:
                marked = itertools.compress(place[-1].invars, self._noise.operands_of(place))
                if (
                    any(jax.dtypes.issubdtype(each.aval.dtype, jnp.integer) for each in marked)
                    and choice(place) not in theirs
                ):
                    return True
        return False


def all_draws(jaxpr: Any) -> set[Site]:
    """Return the site of every random draw in a jaxpr."""
    return {tuple(lines_of(place)) for place in walk(jaxpr) if name_of(place[-1]) in _DRAWS}


def held_still(draw: Any, share: float) -> Any:
    """Replace a random draw with a constant. Random bits become those of a uniform draw just under `share`.

    The constant is computed from the draw, so that it varies over the same manual axes.
    """
    is_bits = jnp.issubdtype(draw.dtype, jnp.integer)
    return jnp.where(
        draw == draw, draw.dtype.type(int(share * 2 ** (8 * draw.dtype.itemsize)) - 1 if is_bits else share), draw
    )


def is_held(place: Place, sites: Collection[Site]) -> bool:
    return name_of(place[-1]) in _DRAWS and tuple(lines_of(place)) in sites


class HoldingStill(IntoManualRegions):
    """Replays a jaxpr with the random draws at these sites held constant.

    With a `share` of one half, dropout keeps its units, and normal noise is about zero.
    """

    def __init__(self, sites: Collection[Site], share: float):
        super().__init__()
        self.sites, self.share = sites, share

    def apply(self, equation: Equation, operands: list[Any]) -> list[Any]:
        results = super().apply(equation, operands)
        return [held_still(results[0], self.share)] if is_held(self.place, self.sites) else results
