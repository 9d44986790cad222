"""The worker's side of the comparison of a step with its traces for other meshes."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax

from shardcheck.meshes import MeshSpec

from ...errors import Inconclusive, UsageError
from ...faults.outcomes import Outcome, outcome_of
from ...jaxpr.manual import first_rows_taken, places_beyond_the_mesh
from ...jaxpr.reading import name_of
from ...jaxpr.unsharding import collectives_in
from ...support.text import first_line
from ...workers.forking import load_shared
from ...workers.logs import authors_error
from ..diagnosis.dependence import DependenceReport, first_dependent_value
from ..engine.allowing import MESH, NOTHING, Allowed
from ..engine.comparison import Reason, Verdict
from ..engine.layouts import one_device
from ..engine.session import Comparison
from ..engine.trace import Trace
from ..engine.traced import TracedCall, on_host
from .batches import fitted, is_merged
from .drift import Drift, drifting_state
from .literals import Literal, literals_of, set_literals
from .other_data import OtherData
from .retracing import Retraces
from .single_device import LEFT_OUT, Judgement, SingleDevice
from .trial import ResultsFrom, TracedStep


@dataclass(frozen=True)
class Move:
    """A request to run the step on `mesh`, and to compare it with a mesh of one device.

    Attributes:
        guess: The index of the guess whose traces to use.
        literals: The numbers in the trace to set for this mesh.
        data: Other data to use in place of the step's own.
        is_simulated: Simulate the mesh on one device, so that no fault of jax affects the result.
    """

    mesh: MeshSpec
    guess: int = 0
    literals: tuple[Literal, ...] = ()
    data: OtherData | None = None
    allowed: Allowed = NOTHING
    is_simulated: bool = False


def _collectives(trace: Trace) -> list[str]:
    return [name_of(place[-1]) for place in collectives_in(trace.params["jaxpr"])]


def _why(error: Exception) -> str:
    return str(error) if isinstance(error, UsageError) else first_line(authors_error(error), 400)


def _is_settled(comparison: Comparison) -> bool:
    """Return whether a comparison has passed with no doubt that a second trace of the step could remove."""
    in_doubt = (Reason.RARE_ROUNDING, Reason.DEPENDS_ON_DTYPE, Reason.PER_DEVICE_NOISE)
    has_passed = comparison.outcome.status == "pass" and bool(comparison.leaves)
    return has_passed and not any(leaf.reason in in_doubt for leaf in comparison.leaves)


class StepOnMeshes(TracedStep):
    """A `TracedStep` that also has traces for other meshes, and so accepts a `Move` as a layout too."""

    def __init__(self, trace: Trace):
        super().__init__(trace)
        self._retraces: Retraces = trace.retraces
        self._steps: dict[Move, TracedStep] = {}
        self._judgements: dict[Move, Judgement] = {}

    def plan(self) -> Retraces | None:
        """Return the `Retraces` without their pickles and arrays, for the worker's owner to plan with."""
        if self._retraces is None:
            return None
        guesses = [
            replace(
                guess, traces={mesh: b"" if isinstance(made, bytes) else made for mesh, made in guess.traces.items()}
            )
            for guess in self._retraces.guesses
        ]
        return replace(self._retraces, own=b"", arrays={}, guesses=guesses)

    def _opened(self, data: bytes | str) -> Trace:
        """Unpickle one of the further traces, and connect it to the first trace's arrays, callbacks and paths."""

        def array_for(number: int, sharding: Any) -> Any:
            array = self._retraces.arrays[number]
            is_moved = hasattr(sharding, "mesh") and sharding != array.sharding
            return jax.device_put(on_host(array), sharding) if is_moved else array

        assert isinstance(data, bytes)
        trace = load_shared(data, array_for)
        trace.caller = self.trace.caller  # Ops are paired by their lines, the callers' included.
        for answers, first in zip(trace.answers, self.trace.answers):
            answers.given = list(first.given)
        if len(trace.out_keys) == len(self.trace.out_keys):
            trace.out_keys = self.trace.out_keys
        return trace

    @functools.cached_property
    def _own(self) -> TracedStep:
        """The second trace for the step's own mesh. It has its own arguments only if they differ from the first's."""
        trace = self._opened(self._retraces.own)
        if self._retraces.is_same_call:
            trace.arguments = self.arguments
        return TracedStep(trace)

    @property
    def _with_the_arguments(self) -> TracedStep:
        return self if self._retraces.is_same_call else self._own

    def _changed_numbers(self, arguments: Sequence[Any]) -> list[int]:
        """Return the positions of the Python numbers among the arguments that a guess has changed."""
        return [at for at, number in self._retraces.numbers.items() if arguments[at] != number]

    def _arguments_like(self, shapes: Sequence[Any]) -> list[Any]:
        """Return the step's own arguments, with the shapes and shardings of a trace for another mesh."""
        given, changed = self._with_the_arguments.traced(), self._changed_numbers(shapes)
        arguments = []
        for at, (value, like) in enumerate(zip(given.values, shapes, strict=True)):
            if at in changed:
                value = like
            elif isinstance(like, jax.ShapeDtypeStruct):
                with given.options():
                    value = fitted(value, like.shape)
                    value = value if like.sharding is None else jax.device_put(value, like.sharding)
            arguments.append(value)
        return arguments

    def _step(self, mesh: MeshSpec, move: Move) -> TracedStep:
        """Return the step for this mesh, under the move's guess and literals."""
        if mesh == self._retraces.mesh:
            return self._own
        key = Move(mesh, move.guess, move.literals)
        if key not in self._steps:
            trace = self._opened(self._retraces.guesses[move.guess].traces[mesh])
            set_literals(trace.params["jaxpr"], move.literals, mesh)
            trace.arguments = self._arguments_like(trace.arguments)
            self._steps = {kept: step for kept, step in self._steps.items() if kept.mesh.size == 1}
            self._steps[key] = TracedStep(trace)
        return self._steps[key]

    def _on_one(self, move: Move) -> TracedStep:
        return self._step(one_device(move.mesh.names), move)

    def literals(self, guess: int) -> list[Literal]:
        mesh = self._retraces.mesh
        own = self._with_the_arguments
        return literals_of(own.trace.params["jaxpr"], self._on_one(Move(mesh, guess)).trace.params["jaxpr"], mesh)

    def obstacle(self, move: Move) -> str:
        """Say why the step may mean something else on one device, so that a difference proves nothing, or return ""."""
        own, on_one = (step.trace.params["jaxpr"] for step in (self._own, self._on_one(move)))
        if not self._retraces.is_pmap and (lines := first_rows_taken(on_one, own)):
            return (
                f"at {lines[0]} it takes the first row of a block, which has a single row only on this mesh. "
                "Loop over the block's rows"
            )
        if lines := places_beyond_the_mesh(on_one):
            return f"the permutation at {lines[0]} is hard-coded for this mesh. Build it from lax.axis_size(AXIS)"
        return ""

    def traced(self, layout: Any = None) -> TracedCall:
        if isinstance(layout, Move):
            return self._step(layout.mesh, layout).traced(layout.data)
        return super().traced(layout)

    def _fixed_arguments(self, move: Move) -> list[int]:
        arguments = self._on_one(move).trace.arguments
        return [at for at in self._retraces.numbers if isinstance(arguments[at], int | float)]

    def _single(self, move: Move) -> SingleDevice:
        on_one = self._on_one(move)

        @contextlib.contextmanager
        def heeding_callbacks() -> Iterator[None]:
            with on_one.heeding_callbacks(move.data):
                yield
            on_one.require_sure_answers()

        return SingleDevice(on_one.traced(), self._fixed_arguments(move), heeding_callbacks)

    def _compared(self, step: TracedStep, move: Move) -> Comparison:
        """Compare `step` with the trace for one device. The outcome is a skip if that trace cannot be used."""
        try:
            call, single = step.traced(move.data), self._single(move)
            if len(single.call.jaxpr.out_avals) != len(step.paths):
                raise Inconclusive("its results have another pytree structure there")
        except Exception as error:
            return Comparison(Outcome("skip", _why(error)))
        try:
            results = [] if move.is_simulated else step.results_for(move.data or ResultsFrom.PROGRAMS_OWN)
        except Exception as error:
            return Comparison(outcome_of(error))
        left_out = {at for at, path in enumerate(step.paths) if move.allowed.covers(MESH, path)}
        noise_from = self._with_the_arguments.traced(move.data)
        judgement = Judgement(call, single, noise_from, left_out, self._retraces.is_pmap, move.is_simulated)
        try:
            leaves, reference = judgement.of(results)
        except Exception as error:
            return Comparison(Outcome("skip", _why(error)))
        self._judgements = {move: judgement}
        named = step.named(leaves, [] if judgement.held_still else results, reference)
        kept = [named for named, leaf in zip(named.leaves, leaves) if leaf is not LEFT_OUT]
        return replace(named, leaves=kept, held_still=judgement.held_still)

    def compare(self, layout: Any = ResultsFrom.PROGRAMS_OWN) -> Comparison:
        """Compare the step on one layout. On its own mesh, try the first trace first, as it is compiled already."""
        if not isinstance(layout, Move):
            return super().compare(layout)
        if layout.mesh == self._retraces.mesh and self._retraces.is_same_call:
            if _is_settled(comparison := self._compared(self, layout)):
                return comparison
            if _collectives(self.trace) != _collectives(self._own.trace):
                return Comparison(Outcome("skip", "its collectives change when it is traced a second time"))
        try:
            step = self._step(layout.mesh, layout)
        except Exception as error:
            return Comparison(Outcome("skip", _why(error)))
        return self._compared(step, layout)

    def explain(self, move: Move, paths: Sequence[str]) -> DependenceReport | None:
        """Find the first value that makes the results at `paths` depend on the mesh.

        Return None if jax does not run the step as it is written, so that the mistake is not the user's.
        """
        if move not in self._judgements:
            self.compare(move)
        step, judgement = self._step(move.mesh, move), self._judgements[move]
        results = [step.paths.index(path) for path in paths]
        leaf = None if move.is_simulated else step.compare(move.data or ResultsFrom.IN_THE_WORKER).leaves[results[0]]
        if leaf and leaf.verdict is Verdict.WRONG and leaf.reason is not Reason.REPLICAS:
            return None
        call, single = judgement.evidence, judgement.single
        on_one = single.call.with_arguments(single.arguments_for(call.values))
        held = judgement.noise.sites if judgement.held_still else ()
        return first_dependent_value(call, on_one, results, held, functools.partial(move.allowed.covers, MESH))

    def drift(self, data: OtherData | None) -> list[Drift]:
        """Return the state of a pmap that drifts apart, on the step's own data or on `data`."""
        mesh, rows = self._retraces.mesh, set()
        traces = [guess.traces[one_device(mesh.names)] for guess in self._retraces.guesses]
        if made := [number for number, trace in enumerate(traces) if isinstance(trace, bytes)]:
            singles = self._on_one(Move(mesh, made[0])).trace.params["jaxpr"].in_avals
            pairs = zip(self.trace.params["jaxpr"].in_avals, singles)
            rows = {aval.shape[1] for aval, single in pairs if is_merged(aval.shape, single.shape)}
        return drifting_state(self.traced(data), self.reference_for(data), self.paths, rows)
