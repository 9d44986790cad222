"""The worker's side of `check`: holds the op and its expected results, and tries one layout at a time."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from shardcheck.meshes.placement import Spec, divides, used_axes

from ...errors import UsageError
from ...faults.outcomes import Outcome, outcome_of
from ...hlo.collectives import Collective, read_collectives
from ...jaxpr.reading import jaxpr_of
from ...judging.measures import is_float
from ...judging.shards import show_layout
from ...workers.logs import authors_error
from ..engine.comparison import Reason, Verdict, compare
from ..engine.hints import hint
from ..engine.layouts import Layout
from ..engine.rounding import NO_NOISE
from ..engine.session import Comparison
from ..engine.traced import TracedCall, as_results
from .op import UsersOp
from .oracle import Example, Oracle, pull_back

PADDING = 3


@dataclass(frozen=True)
class Task:
    """A request to check one aspect of the op on one layout.

    Attributes:
        aspect: `values`, `gradients` or `vmap`.
        data: The kind of data that a diagnosis should use.
        plain: Only compile the reference, to find its collectives.
    """

    layout: Layout
    aspect: str
    data: str = ""
    plain: bool = False


@dataclass
class TaskResult(Comparison):
    """The result of one `Task`. Its `leaves` holds only results that are wrong or inconclusive.

    Attributes:
        data: The kind of data on which the op is wrong.
        result_layouts: A line for each result that says how it is sharded, for the snapshot.
    """

    data: str = ""
    collectives: list[Collective] = field(default_factory=list)
    result_layouts: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class OpSurvey:
    """What the worker has learnt by running the op on one device.

    Attributes:
        name_sets: The tuples of axis names that meshes may have.
        slope_disagreement: How the op's gradient differs from finite differences, or empty.
        doubt: A warning that the data would hide many mistakes, or empty.
    """

    name_sets: Sequence[tuple[str, ...]]
    out_shapes: Sequence[tuple[int, ...]]
    slope_disagreement: str
    doubt: str


@dataclass(frozen=True)
class Staged:
    """The function for one `Task`, ready to compile, with its data.

    Attributes:
        pins: The shardings of the results, if they are fixed.
        place: Puts an example on the mesh, and returns the arguments for `function`.
        names: The names of the results in reports.
    """

    function: Callable
    pins: list[Any] | None
    place: Callable[[Example], list[Any]]
    examples: list[Example]
    names: list[str]
    mesh: Any

    def example(self, kind: str) -> Example:
        return next((example for example in self.examples if example.kind == kind), self.examples[0])

    def jitted(self, pins: list[Any] | None = None) -> Any:
        options: dict[str, Any] = {"out_shardings": pins or self.pins} if pins or self.pins else {}
        return jax.jit(self.function, keep_unused=True, **options)

    def compiled(self) -> Any:
        placed = self.place(self.examples[0])
        try:
            return self.jitted().lower(*placed).compile()
        except Exception as error:
            if self.pins is not None or type(error).__name__ != "IndivisibleError":
                raise
        # jax cannot always name the layout that the compiler chose for a free result.
        return self.jitted([NamedSharding(self.mesh, PartitionSpec())] * len(self.names)).lower(*placed).compile()


class Check:
    """The object that holds the op in the worker. `needs` names the parts of the oracle that will be asked for."""

    def __init__(
        self,
        op: UsersOp,
        needs: Sequence[str],
        name_sets: Sequence[tuple[str, ...]],
        seed: int,
        tolerance: float | None,
    ):
        self.op = op
        self.needs = needs
        self._asked_names = name_sets
        self._settings = seed, tolerance
        self._latest: dict[Layout, Oracle] = {}
        self._traced: dict[Task, TracedCall] = {}
        self.result_shardings: dict[Layout, list[Any]] = {}

    @functools.cached_property
    def name_sets(self) -> Sequence[tuple[str, ...]]:
        """The tuples of axis names under which the op can be traced, or all of them if there are none.

        An op with a `shard_map` names its axes, so only meshes with those names can be meant.
        """
        op = self.op
        return [
            names for names in self._asked_names if op.traced(op.flat(op.fn), names, op.shapes)
        ] or self._asked_names

    @functools.cached_property
    def oracle(self) -> Oracle:
        names = self.name_sets[0]
        return Oracle(self.op.seeing(self.op.unsharded_layout(names)), names, *self._settings)

    def survey(self) -> OpSurvey:
        """Compute the expected results on one device, so that a failure there is reported as a usage error."""
        try:
            oracle = self.oracle
            for part in sorted(set(self.needs) - {"vmap"}, reverse=True):
                getattr(oracle, part)
            own_rule = "gradients" in self.needs and not (self.op.reference and oracle.traceable)
            slopes = oracle.slope_disagreement() if own_rule else ""
            doubt = oracle.doubt_about_data()
        except UsageError:
            raise
        except Exception as error:
            raise UsageError(
                f"the {'reference' if self.op.reference else 'op'} fails on one device with {authors_error(error)}\n"
                "Check the arguments. If it names mesh axes, pass axis_names=; if it needs a context, pass context=."
            ) from None
        return OpSurvey(self.name_sets, [result.shape for result in oracle.results], slopes, doubt)

    def _oracle_for(self, layout: Layout) -> Oracle:
        if not self.op.reference_sees_layout:
            return self.oracle
        if layout not in self._latest:
            first = self.oracle
            settings = self.name_sets[0], first.seed, first.tolerance, first.bounds
            self._latest = {layout: Oracle(self.op.seeing(layout), *settings)}
        return self._latest[layout]

    def staged(self, task: Task) -> Staged:
        """Build the function, the shardings and the data for a task."""
        layout, aspect, op = task.layout, task.aspect, self.op
        oracle = self._oracle_for(layout)
        mesh = op.kinds.build(layout.mesh)
        on = lambda spec: NamedSharding(mesh, PartitionSpec(*spec))
        function = oracle.plain if task.plain else op.flat(op.fn)
        specs, pins, names = list(layout.specs), layout.out_specs, oracle.result_names
        extra: list[Any] = []
        if aspect == "values":
            examples = oracle.values
        elif aspect == "gradients":
            floats = [number for number, argument in enumerate(op.arguments) if is_float(argument.dtype)]
            function, examples = pull_back(function, len(specs)), oracle.gradients
            # Cotangents arrive laid out like the results; on the host, a linear op's gradient would run on one device.
            results = self.result_shardings.get(layout) or [on(())] * len(oracle.results)
            extra = [sharding for sharding, result in zip(results, oracle.results) if is_float(result.dtype)]
            pins = tuple(specs[n] if divides(layout.mesh, op.arguments[n].shape, specs[n]) else () for n in floats)
            names = [f"gradient for {op.arguments[number].name}" for number in floats]
        else:
            function, examples, specs, pins = self._batched(function, layout)
        even = [divides(layout.mesh, values.shape, spec) for values, spec in zip(examples[0].inputs, specs)]
        if pins is None and not all(even):
            pins = ((),) * len(names)
        shardings = [on(spec if fits else ()) for spec, fits in zip(specs, even)] + extra
        uneven = {number: on(spec) for number, (spec, fits) in enumerate(zip(specs, even)) if not fits}
        masks = [np.ones(examples[0].inputs[number].shape, bool) for number in uneven]
        place = lambda example: jax.device_put([masks, list(example.inputs)], [on(()), shardings])
        pinned = [on(spec) for spec in pins] if pins else None
        return Staged(_with_padding(function, uneven), pinned, place, examples, names, mesh)

    def compare(self, task: Task) -> TaskResult:
        try:
            return self._attempt(task)
        except Exception as error:
            return TaskResult(msgspec.structs.replace(outcome_of(error), status="error", message=authors_error(error)))

    def _attempt(self, task: Task) -> TaskResult:
        """Compile a task, and run it on each kind of data until a result is wrong."""
        staged, mesh = self.staged(task), task.layout.mesh
        with self.op.entered(staged.mesh):
            compiled = staged.compiled()
        attempt = TaskResult(Outcome("pass"), collectives=read_collectives(compiled.as_text() or "", mesh))
        for example in () if task.plain else staged.examples:
            with self.op.entered(staged.mesh):
                results = jax.block_until_ready(compiled(*staged.place(example)))
            traced = functools.partial(self.traced, replace(task, data=example.kind))
            for number, leaf in enumerate(compare(results, example.reference, traced)):
                name = staged.names[number]
                if leaf.error and leaf.is_beyond_usual_rounding:
                    outcome, words = outcome_of(leaf.error), hint(results[number], example.wanted[number], mesh)
                    widened = f", when rerun in {leaf.widened}" if leaf.widened else ""
                    outcome.message = f"{name}: {leaf.error}{widened}"
                    return TaskResult(outcome, [leaf], words, data=example.kind)
                if leaf.verdict is Verdict.UNCLEAR and leaf.reason not in (Reason.UNDEFINED, Reason.SMALL_UPDATE):
                    attempt.leaves.append(replace(leaf, path=name))
            if task.aspect == "values" and not attempt.result_layouts:
                self.result_shardings = {task.layout: [result.sharding for result in results]}
                layouts = [show_layout(result.sharding, result.shape, mesh) for result in results]
                attempt.result_layouts = [f"{name}: {layout}" for name, layout in zip(staged.names, layouts)]
        return attempt

    def traced(self, task: Task) -> TracedCall:
        """Return the call that `compare` runs for this task, on the task's kind of data."""
        if task not in self._traced:
            staged = self.staged(task)
            arguments, structure = jax.tree.flatten(staged.place(staged.example(task.data)))
            context = functools.partial(self.op.entered, staged.mesh)
            with context():
                traced = jax.jit(lambda *flat: staged.jitted()(*jax.tree.unflatten(structure, flat))).trace(*arguments)
            self._traced = {task: TracedCall(jaxpr_of(traced), arguments, staged.mesh, context)}
        return self._traced[task]

    def is_right_unpartitioned(self, task: Task) -> bool:
        """Return whether the op, as traced for this layout, matches the reference when one device simulates it."""
        call, reference = self.traced(task), self.staged(task).example(task.data).reference
        results = as_results(call.on_one_device(call.values, NO_NOISE))
        return all(leaf.verdict is not Verdict.WRONG for leaf in compare(results, reference, traced=None))

    def _batched(self, function: Callable, layout: Layout) -> tuple[Callable, list[Example], list[Spec], Any]:
        """Return the op under `vmap`, with its example, its argument specs and its result specs.

        All arguments are batched on a mesh with an even number of devices, and otherwise only the first. The batch is
        split over an unused mesh axis if there is a suitable one.
        """
        taken = {axis for spec in (*layout.specs, *(layout.out_specs or ())) for axis in used_axes(spec)}
        spare = next((name for name, size in layout.mesh.sizes.items() if name not in taken and 1 < size <= 4), None)
        batched = tuple(number == 0 or layout.mesh.size % 2 == 0 for number in range(len(layout.specs)))
        example = self._oracle_for(layout).batch(layout.mesh.sizes[spare] if spare else 3, batched)
        specs = [(spare, *spec) if varies else spec for spec, varies in zip(layout.specs, batched)]
        pins = layout.out_specs and tuple((spare, *spec) for spec in layout.out_specs)
        return jax.vmap(function, tuple(0 if varies else None for varies in batched)), [example], specs, pins


def _with_padding(function: Callable, uneven: dict[int, Any]) -> Callable:
    """Wrap a function so that the `uneven` arguments are sharded inside it, with nonzero values in their padding."""

    def step(masks: list[Any], arrays: list[Any]) -> Any:
        arrays = list(arrays)
        for mask, (number, sharding) in zip(masks, uneven.items()):
            # XLA pads a fresh input with zeros, but an intermediate's padding holds whatever was computed there.
            # The mask is true everywhere, so only its padding selects the filler.
            constrain = lambda value, sharding=sharding: jax.lax.with_sharding_constraint(value, sharding)
            filler = jnp.asarray(PADDING).astype(arrays[number].dtype)
            arrays[number] = constrain(jnp.where(constrain(mask), constrain(arrays[number]), filler))
        return function(*arrays)

    return step
