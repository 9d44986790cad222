"""`shardcheck.check`."""

import functools
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from shardcheck.meshes.catalogue import devices_needed
from shardcheck.meshes.spec import MeshSpec, listed_meshes

from ...errors import Inconclusive
from ...faults.outcomes import outcome_of_death
from ...jaxpr.reading import X64_TYPES
from ...judging.errors import ShardingError
from ...judging.snapshots import assert_snapshot, read_snapshot
from ...support.text import warn
from ...workers.worker import START_SECONDS, WorkerDied
from ..engine.layouts import Layout
from ..engine.session import Session, new_worker
from . import settings
from .attempts import Check
from .blame import Blame
from .op import UsersOp
from .planning import Plan
from .search import COMMUNICATION, LayoutSearch
from .summary import Summary, describe_cause, summarise


class OpIsWrong(ShardingError):
    """The op failed on some layout.

    The message has one report for each cause, and `layouts` has the smallest failing layout of each.
    """

    layouts: Sequence[Layout] = ()


class NothingRan(Inconclusive, AssertionError):
    """No layout ran on several devices. Callers may catch it as either kind of error."""


def check(
    fn: Callable,
    /,
    *args: Any,
    reference: Callable | None = None,
    grad: bool = False,
    vmap: bool = False,
    communication: str | Callable = "any",
    axis_names: Sequence[str] | None = None,
    axis_types: Any = "auto",
    meshes: Any = None,
    specs: Any = None,
    out_specs: Any = None,
    uneven: bool | None = None,
    context: Callable | None = None,
    refuses: Any = None,
    snapshot: str | os.PathLike[str] | None = None,
    budget: int = 48,
    seed: int = 0,
    tolerance: float | None = None,
    timeout: float = 30,
    only: str | None = None,
    **kwargs: Any,
) -> Summary:
    """Check that an op is correct on many meshes and specs.

    `check` runs `fn` on one layout after another, and compares every shard of its results with `reference`. A layout is
    a mesh with a spec for each array. The work is done in another process, with its own fake CPU devices.
    docs/partitioners.md has examples.

    Args:
        fn: The op. It must work under `jax.jit`.
        *args: The op's arguments, which may be pytrees. An array is used as it is, and a `jax.ShapeDtypeStruct` is
            filled with several kinds of random data.
        **kwargs: The op's own keyword arguments. Arrays among them get specs too, after those of `args` and in
            alphabetical order.
        reference: A function in jax or NumPy that computes what the op should. The default is the op itself on one
            device. If the function has a required keyword-only parameter `layout`, it is given each `Layout`.
        grad: Whether to check the op's gradient too.
        vmap: Whether to check the op under `jax.vmap` too.
        communication: Which collectives the op may compile to. `"any"` allows all, and `"none"` allows none.
            `"like-reference"` allows them only where the reference needs one too. `"reference-bytes"` also fails an op
            that moves at least four times as many bytes as the reference. A function is given the layout and a list of
            `Collective`, and rejects them by returning False or by failing an `assert`.
            The named rules skip the layouts on which jax has to move data whatever the op does.
        axis_names: The axis names that every mesh should have.
        axis_types: `"auto"`, `"explicit"`, or a tuple with one of these for each axis. A `jax.sharding.Mesh` keeps its
            own axis types.
        meshes: The mesh or the list of meshes to use in place of generated ones, such as `["x=2,y=3"]`.
        specs: The arguments' specs, in place of generated ones. Give a `PartitionSpec` or a `NamedSharding`, a tuple
            with one for each argument, or a list of such alternatives.
        out_specs: The same for the results. With `"free"`, or with `specs` alone, the compiler chooses them.
        uneven: Whether to try layouts that do not divide a dimension evenly. By default they are tried, unless you give
            `specs` without a mesh. They are never tried with Explicit axes.
        context: A function that takes a mesh, and returns the context manager that the op runs in.
        refuses: Identifies the layouts that the op rejects on purpose, which then do not count as failures. Give part
            of the error's message, an exception class, or a function that returns True for such a layout.
        snapshot: The path of a file that stores the collectives and the results' shardings for each layout. The check
            fails if they change.
        budget: How many layouts to try. Rejected layouts do not count.
        seed: The seed for the random layouts and data.
        tolerance: The allowed error, as a fraction of the largest value. By default it is estimated for each element.
        timeout: The time limit for each layout, in seconds. Three times the time that the reference took is added.
        only: The label of a single layout to try, copied from a report.

    Returns:
        A `Summary`, with the counts `passed`, `refused` and `xla_faults`.

    Raises:
        AssertionError: On some layout the op is wrong, raises, aborts, hangs or breaks the `communication` rule, or the
            snapshot has changed.
        Inconclusive: No layout ran on several devices, or the data could not reveal a mistake.
        TypeError, ValueError: An option is invalid, or the op cannot be sent to the other process or run on one device.

    Example:
        >>> shardcheck.check(rms_norm, jax.ShapeDtypeStruct((24, 48), "float32"), grad=True)
    """
    __tracebackhide__ = True
    _validate(fn, reference, context, communication, refuses, budget, timeout, tolerance)
    meshes = listed_meshes(meshes) or settings.meshes_of([specs, out_specs])
    specs, out_specs = settings.bare_specs(specs), settings.bare_specs(out_specs)
    op = UsersOp.of(fn, args, kwargs, reference, context, settings.read_axis_kinds(axis_types, meshes))
    if not op.arguments:
        raise TypeError("check needs an array or a jax.ShapeDtypeStruct among the arguments, or nothing can be sharded")
    if snapshot is not None:
        read_snapshot(os.fspath(snapshot))
    free_results = isinstance(out_specs, str) and out_specs == "free"
    out_specs = None if free_results else out_specs
    chosen = None if only is None else Layout.parse(only)
    fixed_meshes = [chosen.mesh] if chosen else list(map(MeshSpec.of, meshes))
    fixed_specs = [] if chosen else settings.read_specs(specs, op.trees)
    name_sets = settings.name_sets(axis_names, fixed_meshes, None if chosen else [specs, out_specs])
    name_sets, explicit = settings.fitting(name_sets, op.kinds), op.kinds.any_explicit
    aspects = [aspect for aspect, wanted in (("values", True), ("gradients", grad), ("vmap", vmap)) if wanted]

    needs = [*aspects, "plain"] if communication in ("like-reference", "reference-bytes") else aspects
    front = functools.partial(Check, needs=needs, name_sets=name_sets, seed=seed, tolerance=tolerance)
    with new_worker(devices_needed(fixed_meshes), Check.__module__) as worker:
        try:
            session = Session(worker, op, front, "the op", options={"jax_enable_x64": True} if _needs_x64(op) else {})
            survey = session.prepare(Check.survey, timeout=START_SECONDS)
        except WorkerDied as death:
            raise OpIsWrong(
                f"{outcome_of_death(death).status} on one device, before anything was sharded: {death}"
            ) from None
        session.patience = timeout + 3 * session.seconds_preparing  # A slow op is no hang.
        shapes = [argument.shape for argument in op.arguments]
        pins = [] if chosen else settings.read_out_specs(out_specs, survey.out_shapes)
        uneven = bool(fixed_meshes or not fixed_specs) if uneven is None else uneven
        uneven = uneven and not explicit  # An Explicit axis must divide its dimension.
        pin_results = not fixed_specs and not free_results and not op.reference_sees_layout
        plan = Plan(shapes, survey.out_shapes, survey.name_sets, fixed_meshes, fixed_specs, pins, uneven, pin_results)
        search = LayoutSearch(session, plan, aspects, communication, refuses, Blame(session), explicit)
        search.explore(_layouts(plan, chosen, seed, op), budget)
        search.probe_communication(() if chosen else plan.lone_layouts())
        smallest = list(map(search.smallest, search.causes()))
        reports = [describe_cause(search, failure) for failure in smallest]

    name = op.call.name
    if survey.slope_disagreement:
        reports.insert(0, f"wrong value in the gradient, even on one device:\n  {survey.slope_disagreement}")
    summary = summarise(search)
    if reports:
        error = OpIsWrong("\n\n".join([f"{name} is wrong:", *reports, summary.text]))
        error.layouts = [failure.layout for failure in smallest]
        raise error
    if not any(layout.mesh.size > 1 for layout in search.passed):
        raise NothingRan(f"no layout of {name} ran on several devices: allow more meshes or specs\n{summary}")
    if survey.doubt:
        warn(f"{name}: {survey.doubt}")
    if summary.xla_faults or search.heavy or search.unclear:
        warn(f"{name}: {summary}")
    if snapshot is not None and chosen is None:
        assert_snapshot(os.fspath(snapshot), search.snapshot)
    return summary


def _validate(
    fn: Any, reference: Any, context: Any, communication: Any, refuses: Any, budget: Any, timeout: Any, tolerance: Any
) -> None:
    for name, value in (("fn", fn), ("reference", reference or fn), ("context", context or fn)):
        if not callable(value):
            raise TypeError(f"{name} must be a function, got {value!r}")
    if not callable(communication) and communication not in COMMUNICATION:
        raise ValueError(f"communication must be one of {COMMUNICATION} or a function, got {communication!r}")
    if not (refuses is None or callable(refuses) or (isinstance(refuses, str) and refuses)):
        raise TypeError(
            f"refuses takes part of a message, an exception class, or a function of the layout, got {refuses!r}"
        )
    if budget < 1 or timeout <= 0 or (tolerance is not None and not tolerance >= 0):
        raise ValueError("budget and timeout must be above 0, and tolerance at least 0")


def _needs_x64(op: UsersOp) -> bool:
    return any(argument.dtype.name in X64_TYPES for argument in op.arguments)


def _layouts(plan: Plan, chosen: Layout | None, seed: int, op: UsersOp) -> Iterable[Layout]:
    """Yield the layouts to try: the one that `only=` has `chosen`, or else those of the plan."""
    if chosen:
        ranks = lambda specs: [len(spec) for spec in specs]
        fits = ranks([*chosen.specs, *(chosen.out_specs or plan.out_shapes)]) == ranks([*plan.shapes, *plan.out_shapes])
        fits = fits and len(chosen.specs) == len(plan.shapes)
        if not fits or not replace(plan, uneven=True).allows(chosen):
            raise ValueError(f"only={chosen.label!r} does not fit arguments of shapes {list(plan.shapes)}")
        yield chosen
        return
    if op.reference and not plan.meshes and not plan.specs:  # Only there does the op's unpartitioned body run.
        yield op.unsharded_layout(plan.name_sets[0])
    yield from plan.layouts(seed)
