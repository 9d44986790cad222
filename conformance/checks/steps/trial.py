"""The worker's side of the comparison of a trace with its run on one device."""

import contextlib
import enum
import functools
import itertools
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from shardcheck.meshes import MeshSpec

from ...compat.spellings import is_unreduced, reduced
from ...errors import Inconclusive, NotSharded, UsageError
from ...faults.outcomes import outcome_of
from ...jaxpr.dataflow import Dependence, computed_results
from ...jaxpr.manual import regions_in
from ...jaxpr.reading import (
    FEEDS,
    OLD_PMAP,
    OLD_PMAP_REFUSAL,
    X64_TYPES,
    donated_arguments,
    dtypes_in,
    jaxpr_of,
    meshes_in,
    name_of,
    size_in_bytes,
    walk,
)
from ...jaxpr.staging import call_inside_trace, call_jit, shardings_of
from ...jaxpr.tracebacks import attributed_to
from ...jaxpr.unsharding import stays_sharded, takes_parts_of_a_sum
from ...judging.judge import bits_of
from ...judging.measures import is_float, is_narrow, widen
from ...judging.shards import disagreeing_replicas
from ...workers.callbacks import heeding
from ...workers.logs import authors_error
from ..engine.comparison import RIGHT, LeafResult, Reason, Verdict, compare
from ..engine.hints import hint
from ..engine.reference import Reference
from ..engine.session import Comparison
from ..engine.trace import Trace
from ..engine.traced import TracedCall, as_results
from .made_up import arguments_of
from .memory import require_room
from .other_data import OtherData, choose_other_data, gradient_results, idle


class ResultsFrom(enum.Enum):
    """Where the sharded results on the step's own data come from.

    A method that takes this also accepts an `OtherData`, and then runs the step on those data.
    """

    PROGRAMS_OWN = enum.auto()  # Or the worker's, if the program kept none.
    IN_THE_WORKER = enum.auto()


@dataclass(frozen=True)
class Prepared:
    """What the worker has found out about a step before it is compared.

    Attributes:
        has_own_results: The trace came with the results that the program itself got.
        split_arguments: A message for each argument whose replicas differ.
    """

    mesh: MeshSpec
    has_own_results: bool
    split_arguments: list[str]


def _fresh(array: Any) -> Any:
    return jnp.copy(array) if isinstance(array, jax.Array) else array


class TracedStep:
    """The object that holds a step in the worker of a `Session`.

    A trace has only one layout, so where a layout is expected, this takes a `ResultsFrom` or an `OtherData`.
    """

    def __init__(self, trace: Trace):
        self.trace = trace
        self.paths = trace.out_paths
        self._on_other_data: dict[OtherData, TracedCall] = {}
        self._references: dict[TracedCall, Reference] = {}

    @functools.cached_property
    def arguments(self) -> list[Any]:
        return arguments_of(self.trace)

    def _jaxpr(self) -> Any:
        """Return the step's jaxpr, with the user's own jit as one equation, and with unreduced results added up."""
        trace, jaxpr = self.trace, self.trace.params["jaxpr"]
        if not trace.has_own_jit and not any(map(is_unreduced, jaxpr.out_avals)):
            return jaxpr

        def step(*arrays: Any) -> list[Any]:
            with attributed_to(trace.caller):
                results = call_inside_trace(trace.params, arrays) if trace.has_own_jit else jaxpr_as_fun(jaxpr)(*arrays)
            return list(map(reduced, results))

        with trace.contexts.entered():
            return jaxpr_of(jax.jit(step).trace(*self.arguments))

    def _mesh(self, jaxpr: Any) -> Any:
        """Return the step's largest mesh, or None. A step that is sharded without a mesh gets a 1-D one."""
        contexts = self.trace.contexts
        arrays = [value for value in (*self.arguments, *(self.trace.results or ())) if isinstance(value, jax.Array)]
        shardings = [*(array.sharding for array in arrays), *shardings_of(self.trace.params)]
        meshes = [getattr(sharding, "mesh", None) for sharding in shardings]
        if inside := meshes_in(jaxpr):
            meshes = [*(region.params["mesh"] for *_, region in regions_in(jaxpr)), *meshes]
            meshes += [*inside, contexts.mesh, contexts.legacy_mesh]
        for sharding in shardings:
            if not hasattr(sharding, "mesh") and len(sharding.device_set) > 1:
                meshes.append(jax.sharding.Mesh(sorted(sharding.device_set, key=lambda device: device.id), ("x",)))
        concrete = [mesh for mesh in meshes if isinstance(mesh, jax.sharding.Mesh)]
        return max(concrete, key=lambda mesh: mesh.size, default=None)

    @functools.cached_property
    def _traced(self) -> TracedCall:
        inner = self.trace.params["jaxpr"]
        if not inner.out_avals:
            raise Inconclusive("the step returns no array and changes none in place, so there is nothing to compare")
        dtypes = {*dtypes_in(inner), *(aval.dtype for aval in inner.in_avals)}
        has_wide_types = any(str(dtype) in X64_TYPES for dtype in dtypes)
        call = TracedCall(None, self.arguments, None, self.trace.contexts.entered, needs_x64=has_wide_types)
        with call.options():
            call.jaxpr = self._jaxpr()
        call.mesh = self._mesh(call.jaxpr)
        return call

    def traced(self, layout: ResultsFrom | OtherData | None = None) -> TracedCall:
        if not isinstance(layout, OtherData):
            return self._traced
        if layout not in self._on_other_data:
            self._on_other_data[layout] = self._traced.with_arguments(layout.arguments_for(self._traced))
        return self._on_other_data[layout]

    def heeding_callbacks(self, layout: ResultsFrom | OtherData | None) -> contextlib.AbstractContextManager:
        """Return a context in which the stand-ins for the callbacks notice operands that they have no answer for.

        Operands within the tolerance differ by rounding alone. The user's callbacks are never called with `OtherData`.
        """
        tolerance = 2.0**-5 if any(map(is_narrow, self._traced.floats)) else 2.0**-13
        return heeding(self.trace.answers, tolerance, may_ask=not isinstance(layout, OtherData))

    def require_sure_answers(self) -> None:
        if doubt := next((answers.doubt for answers in self.trace.answers if answers.doubt), ""):
            raise Inconclusive(doubt)

    def reference_for(self, layout: ResultsFrom | OtherData | None = None) -> Reference:
        call = self.traced(layout)
        if call not in self._references:
            try:
                with self.heeding_callbacks(layout):
                    reference = Reference.of(call)
            except Exception as error:
                raise self._without_reference(authors_error(error)) from None
            self.require_sure_answers()
            self._references[call] = reference
        return self._references[call]

    def _without_reference(self, problem: str) -> Exception:
        """Return the error for a step whose reference failed. It is a usage error if the sharded step fails too."""
        if self.trace.results is None:
            try:
                self.run()
            except Exception as error:
                return UsageError(f"the step fails, and not only when it is sharded: {authors_error(error)}")
        return Inconclusive(f"the step runs, but it could not be run unsharded for comparison: {problem}")

    def _split_arguments(self) -> list[str]:
        messages = []
        for keys, argument in zip(self.trace.in_keys, self.arguments):
            has_replicas = isinstance(argument, jax.Array) and not is_unreduced(argument)
            if has_replicas and (error := disagreeing_replicas(bits_of(argument))):
                messages.append(f"{''.join(keys)}: {error.headline}")
        return messages

    def require_mesh(self) -> Prepared:
        """Raise unless the step is on several devices, can be run unsharded, and fits in memory."""
        traced = self.traced()
        equations = [place[-1] for place in walk(traced.jaxpr)]
        if any(name_of(equation) == OLD_PMAP for equation in equations):
            raise Inconclusive(OLD_PMAP_REFUSAL)
        if any(name_of(equation) in FEEDS for equation in equations):
            raise Inconclusive("it has an infeed, an outfeed or a host_callback, which cannot be run again")
        if traced.mesh is None or traced.mesh.size == 1:
            raise NotSharded(
                "nothing in this step is on a mesh of several devices, so there is nothing to compare: pass arguments "
                "placed with a NamedSharding, or shapes with one, or put a constraint in the step"
            )
        sizes = [size_in_bytes(variable) for equation in equations for variable in equation.outvars]
        require_room(max(sizes, default=0), "its largest value")
        return Prepared(traced.mesh_spec, self.trace.results is not None, self._split_arguments())

    @functools.cached_property
    def _is_computed(self) -> list[bool]:
        """For each result, whether it depends on an argument. The others are constants, which may well be NaN."""
        return computed_results(self.traced().jaxpr)

    def is_defined(self, layout: ResultsFrom | OtherData | None = None) -> bool:
        """Compute the reference, and return whether it has anything to compare.

        If the step computes floats, one of them must be finite. Otherwise, some result must not be empty.
        """
        values = self.reference_for(layout).values
        computed = itertools.compress(values, self._is_computed)
        floats = [value for value in computed if is_float(value.dtype) and value.size]
        return any(np.isfinite(widen(value)).any() for value in floats) if floats else any(v.size for v in values)

    def other_data(self) -> tuple[OtherData | None, str]:
        """Return the other data to try and their description, or None and an empty string."""
        data = choose_other_data(self.traced(), self.reference_for().values)
        return data, data.describe(self.trace.in_paths) if data else ""

    def idle_share(self, layout: ResultsFrom | OtherData) -> float:
        """Return the fraction of the backward pass's results that could not reveal a mistake, or 0 if it has none."""
        call = self.traced(layout)
        gradients = gradient_results(call)
        return len(idle(gradients, self.reference_for(layout).values, call.values)) / max(len(gradients), 1)

    def run(self, layout: ResultsFrom | OtherData | None = None) -> list[Any]:
        """Run the sharded step as the user would, with its own jit if it has one."""
        call = self.traced(layout)
        donated = donated_arguments(call.jaxpr)
        with call.options(), call.context(), self.heeding_callbacks(layout):
            arguments = [_fresh(array) if at in donated else array for at, array in enumerate(call.arguments)]
            return as_results(call_jit(self.trace.params, arguments))

    def results_for(self, layout: ResultsFrom | OtherData) -> list[Any]:
        """Return the program's own results, if those are asked for and were kept. Otherwise run the step."""
        if layout is ResultsFrom.PROGRAMS_OWN and self.trace.results is not None:
            return as_results(self.trace.results)
        return self.run(layout)

    def compare(self, layout: ResultsFrom | OtherData = ResultsFrom.PROGRAMS_OWN) -> Comparison:
        """Compare the sharded results with the reference. Those that it cannot simulate reliably are inconclusive."""
        reference, call = self.reference_for(layout), self.traced(layout)
        try:
            results = self.results_for(layout)
        except Exception as error:
            return Comparison(outcome_of(error))
        with call.options():
            leaves = compare(results, reference, lambda: call)
        unknown = Dependence(call.jaxpr, lambda place: stays_sharded(place[-1]))
        from_parts = Dependence(call.jaxpr, lambda place: takes_parts_of_a_sum(place[-1]))
        for number, leaf in enumerate(leaves):
            proves_nothing = unknown.results[number] and leaf.verdict is not Verdict.WRONG
            if proves_nothing or (from_parts.results[number] and leaf.reason is Reason.VALUES):
                leaves[number] = LeafResult(Verdict.UNCLEAR, Reason.UNKNOWN_CALL)
            elif leaf.reason is Reason.UNDEFINED and not self._is_computed[number]:
                leaves[number] = RIGHT
        return self.named(leaves, results, reference)

    def named(self, leaves: list[LeafResult], results: list[Any], reference: Reference) -> Comparison:
        """Build a `Comparison` with each result's path, and with a hint about the first wrong result."""
        wrong, words = next((at for at, leaf in enumerate(leaves) if leaf.verdict is Verdict.WRONG), None), ""
        if wrong is not None and results and leaves[wrong].reason is not Reason.TYPE:
            primitives = {name_of(place[-1]) for place in walk(self.traced().jaxpr)}
            words = hint(bits_of(results[wrong]), reference.values[wrong], self.traced().mesh_spec, primitives)
        return Comparison.of([replace(leaf, path=path) for leaf, path in zip(leaves, self.paths, strict=True)], words)
