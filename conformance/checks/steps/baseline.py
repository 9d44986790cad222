"""The worker's side of the comparison of a call with its partner in another run of the program, the *baseline*.

The baseline's trace takes the place of the trace for one device, and is run on the call's own arguments.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from shardcheck.meshes import MeshSpec

from ...errors import Inconclusive
from ...jaxpr.manual import pmap_region, regions_in, split_axes
from ...jaxpr.reading import constants_in, is_key
from ...judging.measures import is_float, roughly_equal, widen
from ...workers.sending import Openable
from ..engine.layouts import one_device
from ..engine.session import Comparison
from ..engine.trace import Trace
from .arguments import ArgumentReport, compare_arguments
from .batches import is_merged
from .choosing import mesh_of
from .literals import Literal, Role, literals_of, set_literals
from .moved import Move, StepOnMeshes
from .retracing import Evidence, Guess, Retraces
from .trial import ResultsFrom, TracedStep


@dataclass(frozen=True)
class Partners:
    """Two stored traces, which a worker opens together."""

    own: Openable
    baseline: Openable

    def open(self) -> tuple[Trace, Trace]:
        baseline = self.baseline.open()
        return self.own.open(), baseline


@dataclass(frozen=True)
class Difference:
    """How the sharding of one call differs between two runs.

    Attributes:
        is_any: The traces or the shardings of their arguments differ at all.
        resizes_each_manual_axis: Each manual axis has another size in the baseline, so the baseline reveals all that a
            mesh of one device would.
    """

    is_any: bool
    resizes_each_manual_axis: bool


def _without_partner(kind: str, ours: Sequence[str], theirs: Sequence[str]) -> str:
    """Describe how the paths of the arguments or results differ between the runs, or return an empty string."""
    if alone := [path for path in ours if path not in theirs]:
        return f"its {kind} {', '.join(alone[:4])} is missing in the baseline"
    if alone := [path for path in theirs if path not in ours]:
        return f"the baseline's {kind} {', '.join(alone[:4])} is missing in this run"
    return "" if ours == theirs else f"the baseline has its {kind}s in another order"


class StepAgainstBaseline(StepOnMeshes):
    """A `StepOnMeshes` whose only other trace is the baseline's."""

    def __init__(self, traces: tuple[Trace, Trace]):
        own, baseline = traces
        super().__init__(own)
        self._baseline = TracedStep(replace(baseline, caller=own.caller))
        self._in_paths = own.in_paths
        self._given = mesh_of(own) or self.traced().mesh_spec
        self._devices = (mesh_of(baseline) or one_device(self._given.names)).size
        self._is_pmap = pmap_region(own.params["jaxpr"]) is not None
        self._retraces = Retraces(self._given, self._is_pmap, [], False, False)
        ratio = MeshSpec(("devices",), (math.ceil(self._given.size / self._devices),))
        found = literals_of(own.params["jaxpr"], baseline.params["jaxpr"], self._given if self._devices == 1 else ratio)
        self._rates = [literal for literal in found if literal.role is Role.RATE]
        set_literals(baseline.params["jaxpr"], self._rates, ratio)

    def _about_shapes(self, path: str, ours: Any, theirs: Any) -> str:
        """Say why the baseline's trace cannot take this argument, or return an empty string if it can."""
        is_fitting = ours.shape == theirs.shape
        if self._is_pmap and ours.ndim:
            is_fitting |= is_merged(ours.shape, theirs.shape) or theirs.shape == (1, *ours.shape[1:])
        if is_fitting and ours.dtype == theirs.dtype:
            return ""
        words = f"{path} is {ours.dtype}{list(ours.shape)} here, and {theirs.dtype}{list(theirs.shape)} in the baseline"
        if self._is_pmap and self._devices > 1:
            return f"{words}. For a pmap, use --against-devices 1"
        if self._given.size != self._devices and ours.size * self._devices == theirs.size * self._given.size:
            return f"{words}. The global batch size seems to depend on the device count: set it with --against"
        return words

    def require_partner(self) -> Difference:
        """Return how the runs differ, or raise `Inconclusive` unless their arguments and results correspond."""
        ours, theirs = self.trace, self._baseline.trace
        problems = [
            _without_partner("argument", self._in_paths, theirs.in_paths),
            _without_partner("result", self.paths, self._baseline.paths),
            *map(self._about_shapes, self._in_paths, ours.params["jaxpr"].in_avals, theirs.params["jaxpr"].in_avals),
        ]
        if any(problems):
            raise Inconclusive(next(filter(None, problems)))

        def layout(trace: Trace) -> tuple:
            shardings = [str(getattr(argument, "sharding", None)) for argument in trace.arguments]
            return str(trace.params), shardings

        own_sizes, other_sizes = (split_axes(regions_in(trace.params["jaxpr"])) for trace in (ours, theirs))
        resizes = all(other_sizes.get(axis) != size for axis, size in own_sizes.items())
        return Difference(layout(ours) != layout(theirs), resizes)

    def _sizes_among_arguments(self) -> list[int]:
        """Return the positions of the integer scalars whose ratio between the runs is a size of the mesh."""
        ratios = {*self._given.shape, self._given.size / self._devices} - {1}
        positions = []
        for at, (ours, theirs) in enumerate(zip(self.traced().values, self._baseline.traced().values)):
            is_number = not is_key(ours) and not ours.ndim and ours == np.round(ours) and ours and theirs
            if is_number and ratios & {float(ours / theirs), float(theirs / ours)}:
                positions.append(at)
        return positions

    def plan(self) -> Retraces:
        """Return the guesses to try.

        A mesh size that is passed as an argument belongs to its run, so a second guess lets the baseline keep its own.
        """
        traces: dict[MeshSpec, bytes | str] = {one_device(self._given.names): b""}
        guesses = [Guess((), Evidence.CERTAIN, traces)]
        if sizes := self._sizes_among_arguments():
            guesses.append(Guess(tuple(self._in_paths[at] for at in sizes), Evidence.LIKELY, traces))
        return replace(self._retraces, guesses=guesses)

    def _step(self, mesh: MeshSpec, move: Move) -> TracedStep:
        return self if mesh == self._given else self._baseline

    def _fixed_arguments(self, move: Move) -> list[int]:
        return self._sizes_among_arguments() if move.guess else []

    def literals(self, guess: int) -> list[Literal]:
        """Return only the scaled learning rates, which are made equal in the two runs.

        Any other number stays, since it is what that run really computes with.
        """
        return self._rates

    def obstacle(self, move: Move) -> str:
        """Describe a closed-over array that differs between the runs, or return an empty string."""

        def tables(step: TracedStep) -> list[np.ndarray]:
            constants = constants_in(step.trace.params["jaxpr"])
            return [widen(each) for each in constants if np.size(each) > 1 and is_float(getattr(each, "dtype", int))]

        for ours, theirs in zip(tables(self), tables(self._baseline)):
            if ours.shape == theirs.shape and not roughly_equal(ours, theirs, np.float32):
                return (
                    f"its results differ, but it closes over an array of shape {list(ours.shape)} that differs "
                    "between the runs. Seed that array, or pass it as an argument"
                )
        return ""

    def compare(self, layout: Any = ResultsFrom.PROGRAMS_OWN) -> Comparison:
        return self._compared(self, layout) if isinstance(layout, Move) else super().compare(layout)

    def arguments_report(self, earlier: ArgumentReport) -> ArgumentReport:
        results = [result for result in self.trace.results or () if isinstance(result, jax.Array)]
        return compare_arguments(self.traced(), self._baseline.traced().values, self._in_paths, results, earlier)
