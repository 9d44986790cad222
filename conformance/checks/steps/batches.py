"""Compares a pmap whose axis is a batch with one device that holds all the rows, which should give the same results.

Nothing in a pmap says that its axis is a batch, so that is inferred from the call. Each argument that differs between
the devices must have the same number of rows on each. A result is then compared only if it has been through a
collective, and does not depend on the order of a device's rows.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from ...jaxpr.dataflow import Dependence
from ...jaxpr.manual import cuts_of, is_keys, outermost_region
from ...jaxpr.reading import is_key, name_of, walk
from ...jaxpr.unsharding import COLLECTIVES, collectives_in
from ...judging.measures import distance, norm
from ...workers.shard_copies import host_copy
from ..engine.rounding import NO_NOISE
from ..engine.trace import Trace
from ..engine.traced import TracedCall

Shape = tuple[int, ...]


def fitted(value: Any, shape: tuple[int, ...]) -> Any:
    """Convert a pmap's argument to the shape that it has on one device: all the rows, or the first device's copy."""
    if value.shape == shape:
        return value
    return value.reshape(shape) if math.prod(value.shape) == math.prod(shape) else value[:1]


def spread(value: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Convert a pmap's value on one device to the shape in which its own devices would hold it."""
    return value.reshape(shape) if value.size == math.prod(shape) else np.broadcast_to(value, shape)


def mapped_dims(jaxpr: Any) -> list[int | None]:
    """Return a pmap's `in_axes`, with one entry for each flat argument."""
    cuts = cuts_of(outermost_region(jaxpr), "in")
    own = cuts[len(cuts) - len(jaxpr.in_avals) :]  # Constants come first.
    return [next((dim for dim, axes in cut.items() if axes), None) for cut in own]


def is_same_along(values: np.ndarray, dim: int) -> bool:
    return not distance(values, values.take([0], dim)).any()


def _runs(positions: Sequence[int], rows: dict[int, int]) -> list[list[int]]:
    """Group the positions into runs of neighbours with equally many rows, which are likely leaves of one argument."""
    groups = itertools.groupby(enumerate(positions), lambda pair: (pair[1] - pair[0], rows[pair[1]]))
    return [run for _, pairs in groups if len(run := [position for _, position in pairs]) > 1]


def _ways_around(differing: list[int], rows: dict[int, int], alike: list[int]) -> list[list[int]]:
    """Return the plausible sets of arguments whose rows to merge, given that the `differing` ones must be merged.

    `rows` has each argument's number of rows on one device, and `alike` has the arguments that look like a batch.
    """
    count = rows.get(differing[0])
    if count is None or any(rows.get(at) != count for at in differing):
        return []
    fitting = [at for at in rows if rows[at] == count]
    neighbours = [
        at for run in _runs([at for at in alike if at in fitting], rows) if set(run) & set(differing) for at in run
    ]
    return [
        sorted({*differing, *neighbours}),
        [at for at in fitting if at in alike],
        [at for at in fitting if at >= differing[0]],
        differing,
    ]


def merged_shapes(trace: Trace) -> list[list[Shape]]:
    """Return the ways in which one device could hold a pmap's arguments, the likeliest first.

    Each way has a shape for every argument that is not a scalar. The list is empty if the axis is not a batch. An
    argument that is equal on all devices is usually shared, as weights are. But it may also be a mask of ones, or a
    state for each row.
    """
    jaxpr = trace.params["jaxpr"]
    collectives = [place[-1] for place in collectives_in(jaxpr)]
    dims, avals = mapped_dims(jaxpr), jaxpr.in_avals
    if not collectives or any(each.params.get("axis_index_groups") for each in collectives) or any(dims):
        return []
    is_one_key = [is_keys(aval) and aval.ndim == (1 if is_key(aval) else 2) for aval in avals]
    mapped = [at for at, dim in enumerate(dims) if dim == 0 and not is_one_key[at]]
    if any(isinstance(trace.arguments[at], jax.ShapeDtypeStruct) for at in mapped):
        return []
    values = {at: host_copy(trace.arguments[at]) for at in mapped}
    differing = [at for at in mapped if not is_same_along(values[at], 0)]
    rows = {at: avals[at].shape[1] for at in mapped if avals[at].ndim > 1}
    alike = [at for at in rows if at in differing or is_same_along(values[at], 1)]
    if differing:
        ways = _ways_around(differing, rows, alike)
    else:  # Each device may make its own data from its key, as in an environment that always starts alike.
        ways = sorted(_runs(alike, rows), key=len, reverse=True)[:3] if any(is_one_key) else []

    def shape(at: int, merged: Sequence[int]) -> Shape:
        whole = avals[at].shape
        if at in merged:
            return (1, whole[0] * whole[1], *whole[2:])
        return whole if dims[at] is None else (1, *whole[1:])

    given = [at for at, aval in enumerate(avals) if aval.ndim and trace.in_keys[at][0] != "closed over"]
    return [[shape(at, merged) for at in given] for merged in dict.fromkeys(map(tuple, ways))]


def is_merged(shape: Shape, on_one_device: Shape) -> bool:
    """Return whether `on_one_device` is `shape` with the rows of all devices joined on a single device."""
    return len(shape) > 1 and on_one_device == (1, shape[0] * shape[1], *shape[2:])


def batch_results(call: TracedCall, on_one: TracedCall, values: Sequence[np.ndarray]) -> list[int]:
    """Return the positions of a pmap's results that can be compared with one device.

    They have been through a collective, and are either shared by all devices or have a row for each row of the batch.
    """
    from_all = Dependence(call.jaxpr, lambda place: name_of(place[-1]) in COLLECTIVES).results
    positions = []
    for at, (aval, single) in enumerate(zip(call.jaxpr.out_avals, on_one.jaxpr.out_avals)):
        if not from_all[at] or is_keys(aval):
            continue
        if aval.shape == single.shape or (
            single.shape == (1, *aval.shape[1:])
            if is_same_along(values[at], 0)
            else is_merged(aval.shape, single.shape)
        ):
            positions.append(at)
    return positions


def _collectives_run(jaxpr: Any) -> int:
    """Count the collectives that a jaxpr runs, once for each iteration of the scans around them."""
    places = collectives_in(jaxpr)
    return sum(math.prod(each.params["length"] for each in place if name_of(each) == "scan") for place in places)


def _pairs_rows_off(jaxpr: Any, on_one_device: Any) -> bool:
    """Return whether a collective combines each row with the row of the same number on another device."""

    def operands(each: Any) -> list[Shape]:
        joining = [place[-1] for place in walk(each) if name_of(place[-1]).startswith(("psum", "pm", "ppermute"))]
        return [variable.aval.shape for equation in joining for variable in equation.invars]

    return operands(jaxpr) != operands(on_one_device)


def minding_the_order(call: TracedCall, on_one: TracedCall, differing: Sequence[int]) -> list[int]:
    """Return those of the `differing` results for which a row's position matters, so that the rows are no batch.

    That is all of them if the devices communicate once for each row, or row by row. Otherwise one device is given the
    rows in another order. The order matters to a result if that moves it by over 1% of what the two meshes differ by.
    """
    if _collectives_run(call.jaxpr) < _collectives_run(on_one.jaxpr) or _pairs_rows_off(call.jaxpr, on_one.jaxpr):
        return list(differing)

    def turned(values: Sequence[Any], avals: Sequence[Any], singles: Sequence[Any]) -> list[Any]:
        return [
            value[:, np.roll(np.arange(single.shape[1]), 1)] if is_merged(aval.shape, single.shape) else value
            for value, aval, single in zip(values, avals, singles)
        ]

    plain, on_its_mesh = on_one.without_noise(on_one.values), call.on_one_device(call.values, NO_NOISE)
    before = turned(plain, call.jaxpr.out_avals, on_one.jaxpr.out_avals)
    after = on_one.without_noise(turned(on_one.values, call.jaxpr.in_avals, on_one.jaxpr.in_avals))
    gaps = {at: norm(distance(fitted(on_its_mesh[at], plain[at].shape), plain[at])) for at in differing}
    return [at for at in differing if norm(distance(before[at], after[at])) > 0.01 * gaps[at]]
