"""Traces a step again for other meshes, since the shapes of the blocks are hard-coded in a trace.

This runs in the user's process. Each trace is made in a forked copy of it (workers/forking.py), whose meshes have been
resized. The step is traced once more on its own mesh too, because the first trace has advanced NumPy's random state,
and may have changed other state. All copies start from the same moment, so they can be compared with each other.
"""

import enum
import functools
import io
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
from jax.sharding import NamedSharding

from shardcheck.meshes import MeshSpec

from ...errors import Inconclusive
from ...jaxpr.manual import has_a_row_for_each_device, manual_regions, pmap_region, regions_in, split_axes
from ...jaxpr.reading import meshes_in, walk
from ...jaxpr.tracebacks import frames_of
from ...workers.forking import SharingPickler, arrays_to_share, in_a_copy, in_a_further_copy
from ...workers.pickling import dump
from ...workers.resizing import live_meshes, resize_meshes, set_device_count
from ..engine.allowing import MESH, Allowed
from ..engine.call import Call
from ..engine.layouts import one_device
from ..engine.trace import Trace, shape_of, trace_of
from .batches import is_merged, merged_shapes
from .choosing import mesh_of, meshes_of, meshes_to_try, split_dims
from .frozen_sizes import Choice, apply_guess, frozen_numbers, guesses_of, guesses_with_written_numbers
from .variables import Reach, parameters_of, positional

SMALL_STEP = 500  # Equations. A larger one that can be traced is not traced again for each coincidence.


class Evidence(enum.IntEnum):
    """How strong the evidence is that a number follows the mesh."""

    WEAK = enum.auto()  # Its value alone.
    LIKELY = enum.auto()  # Its name or its place too.
    CERTAIN = enum.auto()  # The source says so.


@dataclass(frozen=True)
class Guess:
    """The traces of a step under one assumption about which numbers follow the mesh.

    Attributes:
        numbers: The names of the numbers that were changed with the mesh.
        traces: For each mesh, the pickled trace, or a string that says why there is none.
    """

    numbers: tuple[str, ...]
    evidence: Evidence
    traces: dict[MeshSpec, bytes | str]


@dataclass
class Retraces:
    """The further traces that accompany a step's first trace, for the comparison with other meshes.

    Attributes:
        mesh: The step's own mesh.
        manual_axes: The axes that its regions split. A step with any, or a pmap, needs the comparison by default.
        are_meshes_named: The user has named the other meshes.
        why_not: Why the step could not be traced again, or empty.
        why_no_others: Why the meshes that the user has named cannot be used, or empty.
        own: The pickled second trace for the step's own mesh.
        is_same_call: `own` takes the arguments of the first trace. For a call under an eager `grad`, it does not.
        numbers: The Python numbers among the arguments of `own`, by position. A guess may change them.
        unexplained: The names of the numbers that come from the mesh, but could not be recomputed for another.
        arrays: The arrays that the pickles refer to by id.
    """

    mesh: MeshSpec
    is_pmap: bool
    manual_axes: list[str]
    are_meshes_named: bool
    has_a_row_for_each_device: bool
    why_not: str = ""
    why_no_others: str = ""
    own: bytes = b""
    is_same_call: bool = True
    numbers: dict[int, float] = field(default_factory=dict)
    guesses: list[Guess] = field(default_factory=list)
    unexplained: list[str] = field(default_factory=list)
    arrays: dict[int, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class _Made:
    """One pickled trace, as a forked copy returns it.

    `shared` has the ids of the arrays that it refers to. `asked` names the calls for a device count that were answered
    with the new size.
    """

    data: bytes
    shared: set[int]
    is_same_call: bool
    numbers: dict[int, float]
    asked: list[str]


def _on_resized_mesh(leaf: Any, shape: tuple[int, ...] | None = None) -> Any:
    """Return a shape with a new sharding on the resized mesh, since the old one has its own record of the devices."""
    home = leaf.sharding
    home = NamedSharding(home.mesh, home.spec, memory_kind=home.memory_kind) if hasattr(home, "mesh") else None
    weak = {"weak_type": True} if getattr(leaf, "weak_type", False) else {}
    return jax.ShapeDtypeStruct(shape or leaf.shape, leaf.dtype, sharding=home, **weak)


def _types_of(trace: Trace) -> list[list[tuple]]:
    jaxpr = trace.params["jaxpr"]
    return [[(aval.shape, aval.dtype) for aval in avals] for avals in (jaxpr.in_avals, jaxpr.out_avals)]


class _Retracing:
    """Makes the further traces of one call. It is created in the user's process, and used in a forked copy."""

    def __init__(self, call: Call, first: Trace, mesh: MeshSpec, may_ask: bool):
        self.first, self.mesh, self.may_ask = first, mesh, may_ask
        self.arrays = [leaf for _, leaf in call.inputs]
        self.call = call.without_values(shape_of)
        self.shared: set[int] = set()

    def _pickled(self, trace: Trace, is_own: bool, asked: list[str]) -> _Made:
        is_same_call = _types_of(trace) == _types_of(self.first)
        if is_own and not is_same_call:
            given = iter(self.arrays)
            arguments = [next(given, a) if isinstance(a, jax.ShapeDtypeStruct) else a for a in trace.arguments]
            trace = replace(trace, arguments=arguments)
        if self.may_ask:
            trace.pack_callbacks()
        pickler = SharingPickler(buffer := io.BytesIO(), trace.callbacks)
        dump(trace.to_send(), pickler, by_value=True, what="its trace")
        numbers = {at: argument for at, argument in enumerate(trace.arguments) if isinstance(argument, int | float)}
        return _Made(buffer.getvalue(), pickler.shared, is_same_call, numbers, asked)

    def _trace(self, mesh: MeshSpec, guess: Sequence[Choice], shapes: Sequence[Any]) -> _Made:
        """Resize the meshes, apply a guess and trace the call. This changes global state, so it needs its own fork.

        `shapes` replace the shapes of the arguments that are not scalars.
        """

        in_use = [dict(each.shape) for each in meshes_of(self.first)]

        def new_sizes(sizes: dict[str, int]) -> dict[str, int] | None:
            if mesh.size == 1:  # Others would become equal to these, and jax tells equal meshes apart by identity.
                return dict.fromkeys(sizes, 1) if sizes in in_use else None
            return mesh.sizes if sizes == self.mesh.sizes != mesh.sizes else None

        resize_meshes(self.meshes, new_sizes)
        asked = set_device_count(mesh.size) if jax.device_count() == self.mesh.size != mesh.size else []
        apply_guess(guess, mesh)
        jax.clear_caches()
        remaining = iter(shapes)
        call = self.call.without_values(
            lambda leaf: _on_resized_mesh(leaf, next(remaining, None) if leaf.shape else ())
        )
        trace = trace_of(call, summed=True)
        kept = [kept for kept in meshes_in(trace.params["jaxpr"]) if kept.size > 1 and dict(kept.shape) != mesh.sizes]
        if kept and mesh.sizes != self.mesh.sizes:
            raise Inconclusive("it builds its own mesh: build the mesh outside the step")
        return self._pickled(trace, mesh == self.mesh, asked)

    def _made(self, mesh: MeshSpec, guess: Sequence[Choice] = (), shapes: Sequence[Any] = ()) -> _Made:
        made = in_a_further_copy(functools.partial(self._trace, mesh, guess, shapes))
        self.shared |= made.shared
        return made

    def _traced(self, mesh: MeshSpec, guess: Sequence[Choice], shapes: Sequence[Any], asked: list[str]) -> bytes | str:
        """Return the pickled trace for a mesh, or a string that says why there is none."""
        try:
            made = self._made(mesh, guess, shapes)
        except Inconclusive as error:
            return str(error)
        asked += made.asked
        return made.data

    def _guess(
        self, guess: Sequence[Choice], choices: Sequence[Sequence[MeshSpec]], shapes: Sequence[Any] = ()
    ) -> Guess:
        """Trace the step under one guess, for one device and for the first mesh that works in each of `choices`."""
        one, names = one_device(self.mesh.names), [str(number) for number, _ in guess]
        traces = {one: self._traced(one, guess, shapes, names)}
        for alternatives in choices if isinstance(traces[one], bytes) else ():
            for mesh in alternatives:
                traces[mesh] = self._traced(mesh, guess, (), names)
                if isinstance(traces[mesh], bytes):
                    break
        levels = (Evidence(1 + number.is_likely + number.is_certain) for number, _ in guess)
        return Guess(tuple(dict.fromkeys(names)), min(levels, default=Evidence.CERTAIN), traces)

    def _reach(self) -> Reach:
        """Find the variables that the step can read. A library that its equations come from counts as user code."""
        call, tracebacks = self.call, (place[-1].source_info.traceback for place in walk(self.first.params["jaxpr"]))
        files = {frames[0][0] for traceback in tracebacks if traceback and (frames := frames_of(traceback))}
        reach = Reach([call.function, call.args, call.kwargs], files)
        write = functools.partial(setattr, call, "args")
        reach.variables += positional(parameters_of(call.function), lambda: call.args, write)
        return reach

    def all_traces(
        self, empty: Retraces, choices: Sequence[Sequence[MeshSpec]], merges: Sequence[Sequence[Any]]
    ) -> Retraces:
        """Return `empty`, filled with the traces for each guess.

        For a pmap, `merges` has the ways in which one device could hold its arguments.
        """
        self.meshes = live_meshes()
        own = self._made(self.mesh)
        reach, dims = self._reach(), split_dims(self.first)
        if merges:
            whole = [argument.shape for argument in self.arrays if argument.shape]
            dims = {self.mesh.names[0]: {shape[1] for own, shape in zip(whole, merges[0]) if is_merged(own, shape)}}
        numbers = frozen_numbers(reach, self.mesh, dims)
        meshes = [one_device(self.mesh.names), *(mesh for alternatives in choices for mesh in alternatives)]
        is_small = sum(1 for _ in walk(self.first.params["jaxpr"])) < SMALL_STEP
        guesses: list[Guess] = []

        def has_a_trace() -> bool:
            return any(isinstance(guess.traces[meshes[0]], bytes) for guess in guesses)

        for shapes in merges or [()]:
            if has_a_trace():
                break
            for guess in guesses_of(numbers, meshes):
                if is_small or not has_a_trace() or all(number.is_likely for number, _ in guess):
                    guesses.append(self._guess(guess, choices, shapes))
            if not has_a_trace() and any(number.is_certain for number in numbers):
                guesses.append(self._guess((), choices, shapes))  # They may be sizes of the data too.
        if not has_a_trace() and not merges:
            whole_dims = {size for aval in self.first.params["jaxpr"].in_avals for size in aval.shape}
            last_resorts = guesses_with_written_numbers(
                guesses_of(numbers, meshes)[0], reach, self.mesh, dims, whole_dims
            )
            guesses += [self._guess(guess, choices) for guess in last_resorts]
        unexplained = [str(number) for number in numbers if not number.formulas]
        return replace(
            empty,
            own=own.data,
            is_same_call=own.is_same_call,
            numbers=own.numbers,
            guesses=guesses,
            unexplained=unexplained,
            arrays=dict.fromkeys(self.shared),
        )


def retraces_of(
    call: Call | str, first: Trace, allowed: Allowed, meshes: Sequence[MeshSpec] | None = None, may_ask: bool = False
) -> Retraces | None:
    """Trace a step again for other meshes, or return None if there is nothing to compare.

    Args:
        call: The call, or a string that says why it is not available.
        first: The trace that has been made of it.
        allowed: The user's rules. If they let all results depend on the mesh, nothing is traced.
        meshes: The other meshes. If it is empty, shardcheck chooses some. With None, only a step with a manual region
            is traced, and only for one device.
        may_ask: Whether a worker may run the step's callbacks.
    """
    jaxpr, mesh = first.params["jaxpr"], mesh_of(first)
    is_pmap = pmap_region(jaxpr) is not None
    regions = regions_in(jaxpr) if is_pmap else manual_regions(jaxpr)
    axes = list(split_axes(regions))
    if mesh is None or (meshes is None and not axes):
        return None
    retraces, choices = Retraces(mesh, is_pmap, axes, bool(meshes), has_a_row_for_each_device(jaxpr)), []
    merges = merged_shapes(first) if is_pmap else []
    if (is_pmap and not merges) or allowed.in_function(first.name).covers(MESH, "out"):
        return retraces
    if isinstance(call, str):
        return replace(retraces, why_not=call)
    try:
        if meshes is not None and not is_pmap:
            choices = meshes_to_try(meshes, mesh, split_dims(first))
    except Inconclusive as error:
        retraces.why_no_others = str(error)
    retracing = _Retracing(call, first, mesh, may_ask)
    arrays = arrays_to_share(retracing.arrays)
    try:
        retraces = in_a_copy(functools.partial(retracing.all_traces, retraces, choices, merges), arrays)
    except Inconclusive as error:
        return replace(retraces, why_not=str(error))
    return replace(retraces, arrays={number: arrays[number] for number in retraces.arrays})
