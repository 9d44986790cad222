"""Finds the state of a pmap that goes in equal on every device and comes out different, as it does without a `pmean`.

State is a result that carries an argument of its own shape (jaxpr/carrying.py). These kinds of state differ by design,
and are ignored:

- State that is only added to and never used, such as a bias in a forward pass or a running total.
- State with a row for each row of the batch, such as that of an environment or an RNN.
- State that differs only by each device's own random numbers or index, unless those have gone through a gradient.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...jaxpr.carrying import Carried, Carrying
from ...jaxpr.dataflow import Dependence, is_gradient_op
from ...jaxpr.manual import is_keys
from ...jaxpr.noise import OnThePlace
from ...jaxpr.reading import Place, name_of, walk
from ...jaxpr.sources import lines_of, with_callers
from ...judging.measures import distance, is_float
from ...support.source_lines import with_code
from ..engine.allowing import DRIFT, Allowed, how_to_allow
from ..engine.reference import Reference
from ..engine.traced import TracedCall
from .batches import is_same_along, mapped_dims
from .other_data import gradient_results

_JOINING = ("psum", "psum2", "psum_invariant", "pmax", "pmin", "all_gather", "all_gather_invariant")


@dataclass(frozen=True)
class Drift:
    """One piece of state that drifts apart between devices.

    Attributes:
        lines: The source lines that lead to the op that last adds to the state.
        spread: The largest difference between the first device and another.
        gradient_lines: The source lines at which the gradient is taken, if the update comes from one.
    """

    path: str
    lines: list[str]
    spread: float
    is_from_gradient: bool
    gradient_lines: list[str]

    def is_among(self, allowed: Allowed) -> bool:
        return any(allowed.covers(DRIFT, place) for place in (self.path, *self.lines))


def about_drift(name: str, drifts: Sequence[Drift]) -> tuple[str, str]:
    """Return the report on drifting state, and the source line that it blames."""
    first = next((drift for drift in drifts if drift.is_from_gradient), drifts[0])
    lines = [
        f"{name} lets its state drift apart. {len(drifts)} of its results go in equal on every device, and come out "
        "different:",
        *(f"  {drift.path}: the devices differ by up to {drift.spread:.3g}" for drift in drifts[:6]),
        f"\nEach device adds its own values to {first.path} at:",
        *(f"  {line}" for line in with_callers(first.lines)),
        *(f"  after the gradient at {with_code(line)}" for line in first.gradient_lines),
        f"\nIs a lax.pmean missing before that?\n{how_to_allow(name, first.path)}",
    ]
    return "\n".join(lines), first.lines[0]


class _Unsynced(Dependence):
    """Marks what each device computes from its own data, or from a gradient with its own random numbers.

    A collective that combines all devices' values clears the mark.
    """

    def __init__(self, jaxpr: Any, differing: Sequence[int]):
        on_the_place = OnThePlace(jaxpr)

        def is_own_gradient(place: Place) -> bool:
            return is_gradient_op(place) and any(on_the_place.operands_of(place))

        super().__init__(jaxpr, is_own_gradient, [at in differing for at in range(len(jaxpr.in_avals))])

    def through_equation(self, place: Place, operands: list[bool]) -> list[bool]:
        if name_of(place[-1]) in _JOINING and not place[-1].params.get("axis_index_groups"):
            return [False] * len(place[-1].outvars)
        return super().through_equation(place, operands)


def _gradient_lines(jaxpr: Any, update: Sequence[str]) -> list[str]:
    """Return the source lines at which the step takes its gradient, leaving out those that lead to the `update`."""
    backward = (lines_of(place) for place in walk(jaxpr) if is_gradient_op(place))
    return [line for line in next(backward, ()) if line not in update][-2:]


def drifting_state(call: TracedCall, reference: Reference, paths: Sequence[str], batch_rows: set[int]) -> list[Drift]:
    """Return the state of a pmap that drifts apart in the reference's results.

    `batch_rows` has the number of rows on each device, if the step could be traced for one device with all the rows.
    """
    dims, carrying, gradients = mapped_dims(call.jaxpr), Carrying(call.jaxpr), gradient_results(call)
    numbers = [at for at, aval in enumerate(call.jaxpr.in_avals) if not is_keys(aval)]
    by_device = {at: np.moveaxis(call.values[at], dim, 0) for at in numbers if (dim := dims[at]) is not None}
    differing = [at for at, values in by_device.items() if not is_same_along(values, 0)]
    # Where only the keys differ, any state may have a row for each example.
    rows = batch_rows or {by_device[at].shape[1] for at in differing or by_device if by_device[at].ndim > 1}
    unsynced = _Unsynced(call.jaxpr, differing).results

    def is_state(argument: int, carried: Carried, result: int) -> bool:
        if not carried.last_sum or argument not in numbers:
            return False
        if dims[argument] is None:
            return result in gradients and reference.values[result].shape[1:] == call.values[argument].shape
        is_used = argument in carrying.read or carried.is_scaled
        return is_used and reference.values[result].shape == call.values[argument].shape

    def is_for_each_row(argument: int) -> bool:
        values = by_device.get(argument, np.zeros(0))
        return values.ndim > 1 and values.shape[1] in rows and is_same_along(values, 1)

    drifts: list[tuple[Drift, bool]] = []
    has_shared_weights = False
    for result, marks in enumerate(carrying.results):
        state = [argument for argument, carried in marks.items() if is_state(argument, carried, result)]
        if not state or set(state) & set(differing) or not is_float(reference.values[result].dtype):
            continue
        values = np.moveaxis(reference.values[result], dims[state[0]] or 0, 0)
        spread = float(distance(values, values[:1]).max(initial=0))
        has_shared_weights |= result in gradients and not is_for_each_row(state[0])
        if spread and unsynced[result]:
            lines = lines_of(marks[state[0]].last_sum)
            gradient_lines = _gradient_lines(call.jaxpr, lines) if result in gradients else []
            drift = Drift(paths[result], lines, spread, result in gradients, gradient_lines)
            drifts.append((drift, is_for_each_row(state[0])))
    # A gradient is for some weights. If there are no others, they only look like a state for each row.
    return [drift for drift, per_row in drifts if not per_row or (drift.is_from_gradient and not has_shared_weights)]
