"""`shardcheck.audit`."""

import contextlib
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax

from shardcheck.meshes import MeshSpec

from ...errors import Inconclusive
from ...hlo.collectives import read_collectives
from ...hlo.logs import rematerialization_warnings, warnings_are_silenced
from ...hlo.sources import HloSources
from ...workers.sending import Packed, received, send
from ...workers.target import Target
from ...workers.worker import RemoteError, Worker, WorkerDied
from ..engine.call import Call, call_and_options
from ..engine.trace import Trace, shape_of, trace_of
from .boundary import Layouts, donation_notes, moved_state
from .compiling import compile_step
from .constraints import find_constraints, result_lines
from .ignored import ignored_constraints
from .intermediates import Intermediates
from .pairing import carried_state
from .report import CPU_LIMITS, Audit, AuditFinding

COMPILE_SECONDS = 3600.0
LARGE = 2**20
_UNSEEN = AuditFinding(
    "rematerialization",
    "TF_CPP_MIN_LOG_LEVEL",
    "it hides XLA's warnings, so none can be seen: unset it, or set it to 1",
)
_NO_DUMP = AuditFinding(
    "whole-intermediate",
    "the compiler's dump",
    "no dump was written, so intermediates and gathers were not checked: take any --xla_dump option out of XLA_FLAGS",
)


def audit(step: Callable, /, *args: Any, large: Any = None, target: Any = None, **kwargs: Any) -> Audit:
    """Compile `step(*args, **kwargs)` without running it, and report where its sharding may not be what you meant.

    Args:
        step: The function to audit. If it is jitted, its own shardings, donations and static arguments are used.
        *args, **kwargs: The step's arguments. They may be NNX objects, or pytrees of arrays, of refs or of
            `jax.ShapeDtypeStruct` with shardings. Other leaves are passed as they are. An argument that the step
            changes in place counts as a result too. A keyword `large` or `target` goes to the step if the step requires
            it, or if its value does not suit the option below.
        large: The size in bytes from which an array is expected to use every mesh axis. The default is 1 MiB.
        target: `"cpu"`, or a TPU generation such as `"tpu:v5e"`, for which you need no TPU. With a target, the step is
            compiled in a worker process. By default it is compiled for the arguments' own devices.

    Returns:
        An `Audit`. Print it, or call its `assert_clean`, `assert_fits` or `assert_snapshot`.

    Raises:
        Inconclusive: Nothing in the step is on a mesh of several devices.
        TypeError, ValueError: The step cannot be sent to the worker process, or compiled for the target.
        RuntimeError: The TPU compiler is not installed.

    Example:
        >>> shardcheck.audit(train_step, params, optimizer_state, batch).assert_clean(allow=["args[2]"])
    """
    call, (large, target) = call_and_options(step, args, kwargs, large=large, target=target)
    home = Target(target or "cpu", devices=jax.device_count())
    if not home.runs:  # A trace holds the kind of device that it was made for.
        return audit_in_worker(call.without_values(shape_of), home, _audit_call, large)
    trace = trace_of(call)
    if target is not None:
        return audit_in_worker(trace.of_shapes().packed(), home, _audit_trace, large)
    if not warnings_are_silenced():
        return audit_here(trace, large)
    if jax.default_backend() == "cpu":  # A worker's warnings are not silenced.
        with contextlib.suppress(TypeError, ValueError):
            return audit_in_worker(trace.of_shapes().packed(), home, _audit_trace, large)
    report = audit_here(trace, large)
    return dataclasses.replace(report, findings=[*report.findings, _UNSEEN])


def audit_in_worker(
    step: Call | Packed, target: Target, work: Callable, *arguments: Any, by_value: bool = False
) -> Audit:
    """Send the step to a new worker, and return `work(*arguments)` from there. `work` finds it in `received`."""
    with Worker(target, flags=(), preload=[__name__], recycle_bytes=math.inf, runaway_bytes=math.inf) as worker:
        send(worker, step, "the step", by_value=by_value)
        try:
            return worker.call(work, *arguments, timeout=COMPILE_SECONDS)
        except (WorkerDied, RemoteError) as error:
            raise ValueError(f"the step cannot be audited for {target.platform}: {error}") from None


def audit_in(worker: Worker, trace: Packed) -> Audit:
    """Audit a trace in an existing worker, which is restarted for that."""
    worker.restart(flags=())  # shardcheck's XLA flags would change what is compiled.
    send(worker, trace, "the step")
    return worker.call(_audit_trace, LARGE, timeout=COMPILE_SECONDS)


def _audit_trace(large: int) -> Audit:
    with received.value.contexts.entered():
        return audit_here(received.value, large)


def _audit_call(large: int) -> Audit:
    with received.value.contexts.entered():
        return audit_here(trace_of(received.value), large)


def _mesh(shardings: list[Any]) -> jax.sharding.Mesh:
    for sharding in shardings:
        if isinstance(mesh := getattr(sharding, "mesh", None), jax.sharding.Mesh) and mesh.size > 1:
            return mesh
    raise Inconclusive(
        "nothing in this step is on a mesh of several devices, so there is nothing to audit: pass arrays, or "
        "jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, spec))"
    )


def _platform_note(mesh: jax.sharding.Mesh) -> str:
    device = mesh.devices.flat[0]
    if device.platform == "cpu":
        return CPU_LIMITS
    return f"This was compiled for {mesh.size} {device.device_kind} devices, and not run: values were not checked."


def audit_here(trace: Trace, large: int | None) -> Audit:
    """Compile a trace in this process, and collect all the findings on it."""
    step, large = compile_step(trace), LARGE if large is None else large
    in_paths = [value.path for value in step.inputs] if len(step.inputs) == len(step.jaxpr.invars) else []
    out_paths = [value.path for value in step.outputs]
    constraints = list(find_constraints(step.jaxpr, in_paths, out_paths))
    values = [value for value in (*step.inputs, *step.outputs) if value.sharding is not None]
    mesh = _mesh([value.sharding for value in values] + [sharding for _, sharding in constraints])
    layouts, text = Layouts(MeshSpec.of(mesh)), step.executable.as_text() or ""
    sources, collectives = HloSources(text), read_collectives(text, layouts.mesh)
    inside, state = Intermediates(step.dump, layouts.mesh, large), carried_state(step, trace.params["jaxpr"])
    arguments = [value.shape for value in step.inputs]

    findings = [AuditFinding("uneven", c.source, c.describe_problem()) for c, _ in constraints if c.problem]
    findings += [finding for value in values if (finding := layouts.waste(value, large))]
    findings += moved_state(state, layouts, dict(zip(out_paths, result_lines(step.jaxpr))))
    if not step.dump:
        findings.append(_NO_DUMP)
    findings += ignored_constraints(step, inside)
    findings += inside.held_whole(arguments, [value.shape for value in values if layouts.is_whole(value)])
    findings += inside.large_gathers(collectives, sources, arguments)
    findings += [inside.rematerialization(warning, sources) for warning in rematerialization_warnings(step.log)]

    totals = [layouts.bytes_by_device(group) for group in (step.inputs, step.outputs)]
    return Audit(
        layouts.mesh,
        list(dict.fromkeys(findings)),
        [constraint for constraint, _ in constraints],
        [layouts.placed(value) for value in values],
        [(collective, sources.line(collective.metadata)) for collective in collectives],
        {device: (totals[0].get(device, 0), totals[1].get(device, 0)) for device in sorted(layouts.mesh.ids)},
        getattr(step.executable.memory_analysis(), "temp_size_in_bytes", None),
        [_platform_note(mesh), *donation_notes(state, large)],
        sum(layouts.shard_bytes(after) for candidates, after in state if candidates[0].donated),
    )
