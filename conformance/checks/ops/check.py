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
    """The op failed on some layout. The message has one report for each cause, and `layouts` the smallest of each."""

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
    """Runs `fn` on many meshes and specs, and raises an `AssertionError` if any shard differs from `reference`.

    The work is done in another process, with its own devices. docs/partitioners.md explains every option.

    Args:
        fn: The op. It must work under `jax.jit`.
        *args: Arrays (used as they are), `jax.ShapeDtypeStruct`s (filled with several kinds of data), or pytrees.
        **kwargs: The op's own keywords. Arrays among them get specs too, after those of `args` and by name.
        reference: What the op should compute; by default the op on one device. If it has a required keyword-only
            parameter `layout`, it gets each layout.
        grad, vmap: Check the op's gradient, and the op under `jax.vmap`, too.
        communication: `"any"`, `"none"`, `"like-reference"`, `"reference-bytes"`, or a function
            of the layout and its collectives.
        axis_names: The names that every mesh has.
        axis_types: `"auto"`, `"explicit"`, or a tuple with one for each axis. A `jax.sharding.Mesh` keeps its own.
        meshes, specs, out_specs: Use these, or lists of these, instead of chosen ones. Specs may be `NamedSharding`s.
        uneven: Whether to try dims that do not divide.
        context: Given a mesh, returns the context that the op runs in.
        refuses: Text, an exception class, or a function of the layout, for layouts that the op rejects on purpose.
        snapshot: A file that keeps the collectives and the results' layouts.
        budget, seed: How many layouts to try, and which.
        tolerance: The allowed error, as a fraction of the largest value. By default it is estimated for each element.
        timeout: Seconds for each layout.
        only: One layout, as a report names it.

    Returns:
        A `Summary`, with the counts `passed`, `refused` and `xla_faults`.

    Raises:
        AssertionError: The op is wrong, aborts or hangs on some layout.
        Inconclusive: No layout ran on several devices, or the data could not reveal a mistake.
        TypeError, ValueError: The op cannot be sent or run on one device.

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
        uneven = uneven and not explicit  # An Explicit axis must divide its dim.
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
