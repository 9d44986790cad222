"""The worker's side of `assert_same_on_meshes`."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from shardcheck.meshes import MeshSpec
from shardcheck.meshes.placement import axes_of

from ...compat.spellings import entries_of
from ...errors import UsageError
from ...faults.outcomes import Outcome, outcome_of
from ...jaxpr.manual import cuts_of, first_rows_taken
from ...jaxpr.noise import HoldingStill, PerDeviceNoise
from ...jaxpr.reading import meshes_in, name_of, walk
from ...support.text import first_line
from ...workers.logs import authors_error
from ...workers.moving import open_moved
from ...workers.sending import received
from ..diagnosis.dependence import first_dependent_value
from ..engine.call import Call
from ..engine.comparison import LeafResult, Reason, Verdict, compare
from ..engine.reference import Reference
from ..engine.session import Comparison
from ..engine.traced import TracedCall
from .frozen_sizes import FrozenSizes, Guess, apply_guess, frozen_sizes
from .tracing import traced_step
from .trial import TracedStep


@dataclass(frozen=True)
class Move:
    """Onto `mesh`, with the numbers of `guess` made to follow it."""

    mesh: MeshSpec
    guess: Guess = ()

    @property
    def to_one_device(self) -> "Move":
        return Move(MeshSpec(self.mesh.names, (1,) * len(self.mesh.names)), self.guess)


@dataclass(frozen=True)
class StepSurvey:
    """`dims` has the sizes of the dims that each axis splits."""

    mesh: MeshSpec
    dims: dict[str, set[int]]
    paths: list[str]
    frozen: FrozenSizes


def _split_dims(call: TracedCall) -> dict[str, set[int]]:
    dims = defaultdict(set)
    for argument in call.arguments:
        for size, entry in zip(argument.shape, entries_of(getattr(getattr(argument, "sharding", None), "spec", ()))):
            for axis in axes_of(entry):
                dims[axis].add(size)
    # Later regions may take what an earlier one made for each device, such as a gradient's residuals.
    for region in [place[-1] for place in walk(call.jaxpr) if name_of(place[-1]) == "shard_map"][:1]:
        for variable, cuts in zip(region.invars, cuts_of(region, "in")):
            for dim, axes in cuts.items():
                for axis in axes:
                    dims[axis].add(variable.aval.shape[dim])
    return dict(dims)


def _step_of(call: Call) -> TracedStep:
    with call.contexts.entered():
        return TracedStep(traced_step(call))


class StepOnMeshes:
    def __init__(self, call: Call):
        self.call = call
        self.mesh: MeshSpec | None = None
        self._steps: dict[Move, TracedStep] = {}

    def _given(self) -> MeshSpec:
        self.mesh = self.mesh or _step_of(self.call).require_mesh().mesh
        return self.mesh

    def _copy(self, mesh: MeshSpec) -> tuple[Call, list[Any]]:
        given = self._given()
        assert received.parcel is not None
        resize = lambda sizes: mesh.sizes if sizes == given.sizes != mesh.sizes else None
        return open_moved(received.parcel, resize)

    def _step(self, move: Move) -> TracedStep:
        """Traced at once: the copies of a class share their methods, and so the mesh of the latest copy."""
        if move not in self._steps:
            call, objects = self._copy(move.mesh)
            apply_guess(move.guess, objects, self._given(), move.mesh)
            step = _step_of(call)
            if any(dict(mesh.shape) != move.mesh.sizes for mesh in meshes_in(step.traced().jaxpr)):
                raise UsageError(
                    "it keeps a mesh of its own, as pmap does, or a step that makes its mesh: pass the mesh in, or "
                    "close over it"
                )
            self._steps = {kept: self._steps[kept] for kept in self._steps if kept.mesh.size == 1} | {move: step}
        return self._steps[move]

    def survey(self) -> StepSurvey:
        step = _step_of(self.call)
        prepared = step.require_mesh()
        self.mesh = prepared.mesh
        dims = _split_dims(step.traced())
        frozen = frozen_sizes(self._copy(prepared.mesh)[1], prepared.mesh, dims)
        return StepSurvey(prepared.mesh, dims, step.paths, frozen)

    def traced(self, move: Move) -> TracedCall:
        return self._step(move).traced()

    def make_reference(self, move: Move) -> str:
        """Returns why that cannot be done, if so."""
        try:
            one = self._step(move.to_one_device)
            if not one.is_defined():
                return "it then gives only NaN, infinity or nothing"
            if lines := first_rows_taken(one.traced().jaxpr, self.traced(Move(self._given(), move.guess)).jaxpr):
                return (
                    f"it takes the first row of a block that has one row on the given mesh alone, at {lines[0]}. "
                    "Loop over the block's rows"
                )
        except Exception as error:
            return _why(error)
        return ""

    def compare(self, move: Move) -> Comparison:
        """It is a skip if the step cannot be traced on that mesh, or on one device."""
        try:
            one = self._step(move.to_one_device)
            reference = one.reference_for()
            step = self._step(move)
            if step.paths != one.paths:
                raise UsageError("its results are another tree")
        except Exception as error:
            return Comparison(Outcome("skip", _why(error)))
        try:
            results = step.run()
        except Exception as error:
            return Comparison(outcome_of(error))
        leaves = compare(results, reference, step.traced)
        for number, leaf in enumerate(leaves):
            if leaf.reason is Reason.TYPE and results[number].shape != one.traced().jaxpr.out_avals[number].shape:
                leaves[number] = LeafResult(Verdict.UNCLEAR, Reason.SHAPE_FOLLOWS_MESH)
        held_still = self._judge_noisy(leaves, step.traced(), one.traced())
        return replace(step.named(leaves, results, reference), held_still=held_still)

    @staticmethod
    def _judge_noisy(leaves: list[LeafResult], call: TracedCall, on_one: TracedCall) -> bool:
        differing = [at for at, leaf in enumerate(leaves) if leaf.error and leaf.reason is not Reason.REPLICAS]
        if not differing:
            return False
        noise = PerDeviceNoise(call.jaxpr, [axis for axis, size in call.mesh_spec.sizes.items() if size > 1])
        noisy = [number for number in differing if noise.results[number]]
        for number in noisy:
            leaves[number] = LeafResult(Verdict.UNCLEAR, Reason.PER_DEVICE_NOISE)
        if not noisy or noise.chooses:
            return False
        try:
            still = call.rewritten(HoldingStill(noise.sites), call.arguments)
            reference = Reference.of(on_one.rewritten(HoldingStill(noise.sites), on_one.arguments))
            judged = compare(still.run(), reference, lambda: still)
        except Exception as error:
            for number in noisy:
                leaves[number] = replace(leaves[number], note=f"it could not be held constant ({_why(error)})")
            return False
        for number in noisy:
            # With next to no noise, a result that is nothing but noise says nothing.
            if np.abs(reference.values[number].astype(complex)).max(initial=0) > 1e-5:
                leaves[number] = judged[number]
        return True

    def explain(self, move: Move, results: Sequence[int]) -> str:
        """Empty if jax does not run the step as it is written, so that the mistake is not the user's."""
        on_one, step = self.traced(move.to_one_device), self._step(move)
        call = step.traced()
        leaf = step.compare().leaves[results[0]]
        if leaf.verdict is Verdict.WRONG and leaf.reason is not Reason.REPLICAS:
            return ""
        noise = PerDeviceNoise(call.jaxpr, [axis for axis, size in move.mesh.sizes.items() if size > 1])
        if any(noise.results[result] for result in results):
            call, on_one = (each.rewritten(HoldingStill(noise.sites), each.arguments) for each in (call, on_one))
        return first_dependent_value(call, on_one, results)


def _why(error: Exception) -> str:
    return str(error) if isinstance(error, UsageError) else first_line(authors_error(error), 400)
