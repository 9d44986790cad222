"""`shardcheck.audit_on_mesh`."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from shardcheck.meshes import MeshSpec
from shardcheck.meshes.placement import axes_of

from ...compat.spellings import entries_of
from ...errors import UsageError
from ...workers.moving import open_moved
from ...workers.pickling import mesh_options, rebuild_mesh
from ...workers.sending import received
from ...workers.target import Target
from ..engine.call import Call, call_and_options
from ..engine.trace import shape_of, trace_of
from .audit import audit_here, audit_in_worker
from .report import Audit


def _require_fit(call: Call, mesh: MeshSpec) -> None:
    """Raise a usage error unless the mesh has the arguments' axis names, and divides their dimensions evenly."""
    for keys, leaf in call.inputs:
        sharding = getattr(leaf, "sharding", None)
        if not isinstance(sharding, NamedSharding) or not sharding.mesh.axis_names:
            continue
        if set(sharding.mesh.axis_names) != set(mesh.names):
            raise UsageError(
                f"{''.join(keys)} is on a mesh with the axes {sharding.mesh.axis_names}, and the mesh to audit on has "
                f"{mesh.names}: give it the same names"
            )
        for dim, (size, entry) in enumerate(zip(leaf.shape, entries_of(sharding.spec))):
            ways = math.prod(mesh.sizes[axis] for axis in axes_of(entry))
            if size % ways:
                raise UsageError(
                    f"{''.join(keys)} has shape {leaf.shape}: dim {dim}, of size {size}, does not divide by {ways}, "
                    f"the size of axis {' and '.join(map(repr, axes_of(entry)))}. Pass a jax.ShapeDtypeStruct of the "
                    "real shape, or another mesh."
                )


def _on_devices(leaf: Any) -> Any:
    """Move a shape from an abstract mesh, for which nothing can be compiled, to a mesh of real devices."""
    sharding = leaf.sharding
    if not isinstance(sharding, NamedSharding) or isinstance(sharding.mesh, jax.sharding.Mesh):
        return leaf
    ids = np.arange(sharding.mesh.size).reshape(tuple(sharding.mesh.shape.values()))
    mesh = rebuild_mesh(ids, sharding.mesh.axis_names, mesh_options(sharding.mesh))
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=NamedSharding(mesh, sharding.spec))


def _audit_moved(large: int, mesh: MeshSpec) -> Audit:
    assert received.parcel is not None
    call = open_moved(received.parcel, lambda sizes: mesh.sizes if set(sizes) == set(mesh.names) else None)
    with call.contexts.entered():
        report = audit_here(trace_of(call.without_values(_on_devices)), large)
    if report.mesh.sizes != mesh.sizes:
        raise UsageError(f"the step builds its own mesh {report.mesh.sizes}: pass the mesh in, or close over it")
    return report


def audit_on_mesh(
    mesh: Any, step: Callable, /, *args: Any, large: Any = None, target: Any = None, **kwargs: Any
) -> Audit:
    """Audit a step on the mesh that it will really run on, however few devices this process has.

    The step is moved onto that mesh in a worker process, together with its closures, its arguments' specs and the mesh
    in its context. It is compiled there, and never run. The arguments keep their shapes, so pass each one as a
    `jax.ShapeDtypeStruct` of its real size.

    Args:
        mesh: The mesh to audit on, such as `"data=64,model=4"`. It must have the step's own axis names, and at most 256
            devices.
        step, *args, **kwargs, large, target: These mean the same as in `audit`.

    Returns:
        An `Audit`. Its `device_bytes` says how much memory the arguments and results take on each device.

    Raises:
        TypeError, ValueError: The mesh is too large, has other axis names or does not divide an argument, or the step
            builds a mesh of its own. The errors of `audit` can occur too.

    Example:
        >>> shardcheck.audit_on_mesh("data=64,model=4", train_step, params, batch).assert_fits(16 * 2**30)
    """
    call, (large, target) = call_and_options(step, args, kwargs, large=large, target=target)
    wanted = MeshSpec.of(mesh)
    _require_fit(call, wanted)
    home = Target(target or "cpu", devices=max(wanted.size, jax.device_count()))
    return audit_in_worker(call.without_values(shape_of), home, _audit_moved, large, wanted, by_value=True)
