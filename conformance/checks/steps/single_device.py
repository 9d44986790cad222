"""Compares a call's results with those of the same step, traced for a mesh of one device.

That trace gives the values, and the simulation of the call gives the tolerances for rounding (engine/reference.py). For
a result that differs, each harmless explanation is then considered:

1. Its shape follows the mesh, as that of a loss for each device does. It is correct if its parts combine to the whole.
2. It has random numbers that each device draws for itself. Both calls are run again with those draws held constant.
3. Those random numbers pick among a block's rows, which no constant does alike on two meshes. Both calls are run on
   rows that are all the same, which still reveals a wrong factor.
4. It comes from a pmap whose axis is not a batch after all (batches.py).
"""

import contextlib
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ...jaxpr.dataflow import computed_results
from ...jaxpr.manual import cuts_of, regions_in
from ...jaxpr.noise import HoldingStill, PerDeviceNoise
from ...jaxpr.reading import is_key, opened
from ...judging.judge import bits_of
from ...judging.measures import largest, roughly_equal, widen
from ...judging.shards import wrong_type
from ...support.text import first_line
from ..engine.comparison import RIGHT, LeafResult, Reason, Verdict, compare
from ..engine.reference import Reference
from ..engine.traced import TracedCall, as_results
from .batches import batch_results, fitted, minding_the_order, spread

LEFT_OUT = LeafResult(Verdict.UNCLEAR)
_NOISY = LeafResult(Verdict.UNCLEAR, Reason.PER_DEVICE_NOISE)
Judged = tuple[list[LeafResult], Reference]


@dataclass(frozen=True)
class SingleDevice:
    """The step traced for one device, as the source of the expected results for a `Reference`.

    Attributes:
        fixed: The positions of the arguments that are sizes of the mesh, and so keep their single-device value.
        shapes: The shapes of the sharded call's results.
        stand_ins: By position, the values to return for the results that are not compared.
    """

    call: TracedCall
    fixed: Collection[int] = ()
    heeding_callbacks: Callable[[], contextlib.AbstractContextManager] = contextlib.nullcontext
    shapes: Sequence[tuple[int, ...]] = ()
    stand_ins: Mapping[int, np.ndarray] = field(default_factory=dict)

    def arguments_for(self, values: Sequence[Any]) -> list[Any]:
        own = enumerate(self.call.values)
        return [mine if at in self.fixed else fitted(values[at], mine.shape) for at, mine in own]

    def own_results(self, values: Sequence[Any]) -> list[np.ndarray]:
        with self.heeding_callbacks():
            return self.call.without_noise(self.arguments_for(values))

    def results(self, values: Sequence[Any]) -> list[np.ndarray]:
        own = enumerate(self.own_results(values))
        return [self.stand_ins[at] if at in self.stand_ins else spread(value, self.shapes[at]) for at, value in own]

    def widened(self, least: str) -> "SingleDevice":
        return replace(self, call=self.call.widened(least))


def _combines_to(parts: np.ndarray, whole: np.ndarray) -> bool:
    """Return whether per-device results give `whole` when they are joined, or reduced by sum, mean, max or min."""
    if parts.size == whole.size and 1 in whole.shape:  # A stack of blocks.
        return roughly_equal(widen(parts).ravel(), widen(whole).ravel(), whole.dtype)
    if parts.ndim != whole.ndim or not whole.size or any(size % part for size, part in zip(parts.shape, whole.shape)):
        return False
    shape = [size for ours, theirs in zip(parts.shape, whole.shape) for size in (ours // theirs, theirs)]
    stacked, dims = widen(parts).reshape(shape), tuple(range(0, len(shape), 2))
    return any(
        roughly_equal(way(stacked, dims), widen(whole), whole.dtype) for way in (np.sum, np.mean, np.max, np.min)
    )


def _is_joined_the_wrong_way(shape: tuple[int, ...], whole: tuple[int, ...]) -> bool:
    """Return whether a result's blocks were split along one dimension and joined along another.

    A deliberate stack of blocks does not count. It is joined along a dimension that has size 1 on one device.
    """
    grown = [theirs for ours, theirs in zip(shape, whole) if ours > theirs]
    return math.prod(shape) == math.prod(whole) and min(grown, default=1) > 1


def _shapes_of_own_state(call: TracedCall) -> set[tuple[int, ...]]:
    """Return the shapes of the arguments that are a state for each device.

    A region takes and returns such an argument with one row for each device, beside a batch with more rows.
    """
    shapes = set()
    for *_, region in regions_in(call.jaxpr):
        body = opened(region.params["jaxpr"])
        taken, returned = (
            {(whole.aval.shape, block.aval.shape[0]) for whole, block, cuts in zip(*parts) if cuts.get(0)}
            for parts in (
                (region.invars, body.invars, cuts_of(region, "in")),
                (region.outvars, body.outvars, cuts_of(region, "out")),
            )
        )
        if any(rows > 1 for _, rows in taken):
            shapes |= {shape for shape, rows in taken & returned if rows == 1}
    return shapes & {aval.shape for aval in call.jaxpr.in_avals}


def _with_rows_alike(call: TracedCall, single: TracedCall) -> TracedCall:
    """Return the call with the first row repeated along each dimension that is split, or that a pmap merges."""
    split = {
        (variable.aval.shape, dim)
        for *_, region in regions_in(call.jaxpr)
        for variable, cuts in zip(region.invars, cuts_of(region, "in"))
        for dim, axes in cuts.items()
        if axes
    }
    arguments = []
    for at, (argument, values, other) in enumerate(zip(call.arguments, call.values, single.values)):
        if values.shape == other.shape:
            sharding = getattr(argument, "sharding", None)
            block = sharding.shard_shape(values.shape) if sharding else values.shape
            dims = [dim for dim, size in enumerate(values.shape) if (values.shape, dim) in split or block[dim] < size]
        else:
            dims = [0, 1] if values.size == other.size else []
        if dims and not is_key(values):
            first = values[tuple(slice(1 if dim in dims else None) for dim in range(values.ndim))]
            argument = call.placed_like(at, np.broadcast_to(first, values.shape).copy())
        arguments.append(argument)
    return call.with_arguments(arguments)


def _differs(leaf: LeafResult) -> bool:
    return leaf.error is not None and leaf.reason is not Reason.REPLICAS


@dataclass
class Judgement:
    """Compares `call` with its single-device form, `single`.

    Attributes:
        noise_from: The call on the step's own mesh. It gives the tolerances, as its simulation is compiled already.
        left_out: The positions of the results that need no verdict.
        is_simulated: The call is simulated on one device, and never run on its mesh.
        held_still: After the comparison, whether random draws were held constant.
        evidence: After the comparison, the call with the data that showed the last difference.
    """

    call: TracedCall
    single: SingleDevice
    noise_from: TracedCall
    left_out: set[int]
    is_pmap: bool = False
    is_simulated: bool = False
    held_still: bool = False

    def __post_init__(self) -> None:
        self.evidence = self.call
        self.noise = PerDeviceNoise(self.call.jaxpr)

    def _run(self, call: TracedCall) -> list[Any]:
        with call.options():
            return as_results(call.without_noise(call.values)) if self.is_simulated else call.run()

    def _once(
        self, call: TracedCall, single: SingleDevice, only: Collection[int], results: Sequence[Any] = ()
    ) -> Judged:
        """Compare the results at the positions `only`. For the other results, only check that replicas agree."""
        results = results or self._run(call)
        stand_ins = {at: np.asarray(bits_of(result)) for at, result in enumerate(results) if at not in only}
        single = replace(single, shapes=[bits_of(result).shape for result in results], stand_ins=stand_ins)
        reference = Reference([self.noise_from if call is self.call else call], call.values, source=single)
        with call.options():
            leaves = compare(results, reference, None if self.is_simulated else lambda: call)
        return [
            leaf if at in only or leaf.reason is Reason.REPLICAS else LEFT_OUT for at, leaf in enumerate(leaves)
        ], reference

    def _held_at(self, share: float) -> tuple[TracedCall, SingleDevice]:
        call, single = (
            each.rewritten(HoldingStill(self.noise.sites, share), each.arguments)
            for each in (self.call, self.single.call)
        )
        return call, replace(self.single, call=single)

    def _without_noise(self, compared: set[int]) -> Judged:
        """Compare the two calls with their per-device random draws held constant (steps 2 and 3)."""
        call, single = self._held_at(0.5)
        picks_rows = self.noise.picks_rows(self.single.call.jaxpr)
        leaves, reference = self._once(call, single, compared)
        chosen = {at for at in compared if _differs(leaves[at]) and self.noise.results[at]}
        if chosen and picks_rows:
            call = _with_rows_alike(call, single.call)
            again, _ = self._once(call, single, chosen)
            leaves = [again[at] if at in chosen else leaf for at, leaf in enumerate(leaves)]
            self.evidence = self.call.with_arguments(call.arguments)
        self._leave_out_what_minds_the_order(call, single, leaves)
        # Held at its middle, noise is next to nothing. A result that is nothing but noise needs another constant.
        empty = {at for at in compared if self.noise.results[at] and largest(reference.values[at]) <= 1e-5}
        if empty := {at for at in empty if leaves[at].reason is not Reason.REPLICAS and leaves[at] is not LEFT_OUT}:
            again, _ = self._once(*self._held_at(0.25), empty)
            for at in empty:
                leaves[at] = RIGHT if again[at].verdict is Verdict.RIGHT else _NOISY
        self.held_still = True
        return leaves, reference

    def _leave_out_what_minds_the_order(self, call: TracedCall, single: SingleDevice, leaves: list[LeafResult]) -> None:
        """Mark as left out the differing results of a pmap for which the rows are not a batch (step 4)."""
        differing = [at for at, leaf in enumerate(leaves) if _differs(leaf)]
        if self.is_pmap and differing:
            for at in minding_the_order(call, single.call.with_arguments(single.arguments_for(call.values)), differing):
                leaves[at] = LEFT_OUT

    def _comparable(self, values: Sequence[np.ndarray]) -> set[int]:
        if self.is_pmap:
            return set(batch_results(self.call, self.single.call, values)) - self.left_out
        pairs = enumerate(zip(self.call.jaxpr.out_avals, self.single.call.jaxpr.out_avals))
        return {at for at, (aval, single) in pairs if aval.shape == single.shape} - self.left_out

    def _with_parts_combined(self, leaves: list[LeafResult], values: Sequence[np.ndarray], compared: set[int]) -> None:
        """Update `leaves` for the results whose shape or meaning follows the mesh (step 1).

        A state for each device keeps its shape on one device, but not its meaning.
        """
        own_state = _shapes_of_own_state(self.noise_from)
        is_computed = computed_results(self.call.jaxpr)
        following = {at for at, leaf in enumerate(leaves) if leaf is LEFT_OUT} - compared - self.left_out
        wholes = self.single.own_results(self.call.values) if following else []
        for at, leaf in enumerate(leaves):
            if _differs(leaf) and not is_computed[at] and values[at].size == 1:  # It says how large the mesh is.
                leaves[at] = LEFT_OUT
            elif at in following and _combines_to(values[at], wholes[at]):
                leaves[at] = RIGHT
            elif at in following and _is_joined_the_wrong_way(values[at].shape, wholes[at].shape):
                error = wrong_type(values[at], wholes[at], wholes[at].dtype)
                leaves[at] = LeafResult(Verdict.WRONG, Reason.TYPE, math.inf, error)
            elif at in following or (_differs(leaf) and values[at].shape in own_state):
                leaves[at] = LeafResult(Verdict.UNCLEAR, Reason.SHAPE_FOLLOWS_MESH)

    def _has_other_noise(self, values: Sequence[np.ndarray], noisy: Collection[int]) -> bool:
        """Return whether the `noisy` results differ from those on one device, so that draws must be held constant.

        They need not differ: a key for each row of the whole batch gives the same random numbers on any mesh.
        """
        theirs = self.single.own_results(self.call.values) if noisy else []
        return not all(
            np.allclose(widen(values[at]), widen(spread(theirs[at], values[at].shape)), 1e-5, 1e-6) for at in noisy
        )

    def of(self, results: Sequence[Any]) -> Judged:
        """Return the verdict on each of the call's `results`, and the reference. With none, run the call first."""
        results = results or self._run(self.call)
        values = [np.asarray(bits_of(result)) for result in results]
        compared = self._comparable(values)
        noisy = {at for at in compared if self.noise.results[at]}
        try:
            judged = self._without_noise(compared) if self._has_other_noise(values, noisy) else None
            doubt = _NOISY
        except Exception as error:
            judged, doubt = None, replace(_NOISY, note=f"it could not be held constant ({first_line(str(error))})")
        if judged:
            leaves, reference = judged
        else:
            leaves, reference = self._once(self.call, self.single, compared, results)
            leaves = [doubt if at in noisy and _differs(leaf) else leaf for at, leaf in enumerate(leaves)]
            self._leave_out_what_minds_the_order(self.call, self.single, leaves)
        if not self.is_pmap:
            self._with_parts_combined(leaves, values, compared)
        return leaves, reference
