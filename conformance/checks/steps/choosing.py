"""Chooses the meshes on which a step is compared."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from shardcheck.meshes import MeshSpec
from shardcheck.meshes.placement import axes_of

from ...compat.spellings import entries_of
from ...errors import Inconclusive
from ...jaxpr.manual import cuts_of, manual_regions
from ...jaxpr.reading import meshes_in
from ...jaxpr.staging import shardings_of
from ..engine.trace import Trace
from .frozen_sizes import Dims

MOST_DEVICES = 8  # In a mesh that shardcheck chooses.
_SIZES = (4, 3, 2, 8, 6, 5, 7)  # Most telling first: two devices cannot tell forwards from backwards.


def shown(mesh: MeshSpec, in_full: bool = False) -> str:
    """Format a mesh as `x=2,y=3`. Unless `in_full`, a mesh with over four axes is shown without those of size 1."""
    is_short = in_full or len(mesh.names) <= 4
    return ",".join(f"{name}={size}" for name, size in mesh.sizes.items() if size > 1 or is_short)


def meshes_of(trace: Trace) -> list[Any]:
    """Return the meshes that a trace names, or that its arguments are on."""
    shardings: list[Any] = [getattr(argument, "sharding", None) for argument in trace.arguments]
    shardings += shardings_of(trace.params)
    return [*meshes_in(trace.params["jaxpr"]), *(each.mesh for each in shardings if hasattr(each, "mesh"))]


def mesh_of(trace: Trace) -> MeshSpec | None:
    """Return the axis sizes of a trace's largest mesh, or None if it has no mesh of several devices."""
    meshes = meshes_of(trace)
    sizes = dict(max(meshes, key=lambda mesh: mesh.size).shape) if meshes else {}
    return MeshSpec(tuple(sizes), tuple(sizes.values())) if any(size > 1 for size in sizes.values()) else None


def split_dims(trace: Trace) -> Dims:
    """Return for each mesh axis the sizes of the dimensions that it splits in the arguments or the first region."""
    dims = defaultdict(set)
    for argument in trace.arguments:
        spec = getattr(getattr(argument, "sharding", None), "spec", ())
        for size, entry in zip(getattr(argument, "shape", ()), entries_of(spec)):
            for axis in axes_of(entry):
                dims[axis].add(size)
    # Later regions may take what an earlier one made for each device, such as a gradient's residuals.
    for *_, region in manual_regions(trace.params["jaxpr"])[:1]:
        for variable, cuts in zip(region.invars, cuts_of(region, "in")):
            for dim, axes in cuts.items():
                for axis in axes:
                    dims[axis].add(variable.aval.shape[dim])
    return dict(dims)


def _only(axis: str, size: int, mesh: MeshSpec) -> MeshSpec:
    return MeshSpec(mesh.names, tuple(size if name == axis else 1 for name in mesh.names))


def _of_our_choice(given: MeshSpec, dims: Dims) -> list[list[MeshSpec]]:
    """Choose meshes that split one axis alone: at its own size, and at another size that divides the shapes."""
    choices = []
    for axis, own in given.sizes.items():
        if 1 < own < given.size:
            choices.append([_only(axis, own, given)])
        sizes = [size for size in _SIZES if size != own and all(dim % size == 0 for dim in dims.get(axis, ()))]
        if own > 1 or axis in dims:
            choices.append([_only(axis, size, given) for size in sizes])
    return choices


def meshes_to_try(asked_for: Sequence[MeshSpec], given: MeshSpec, dims: Dims) -> list[list[MeshSpec]]:
    """Return the meshes to try besides the given one and one device: those `asked_for`, or else a choice.

    Each entry lists alternatives, of which the first that fits is used.
    """
    if not asked_for:
        return _of_our_choice(given, dims)
    for mesh in asked_for:
        if set(mesh.names) != set(given.names):
            raise Inconclusive(
                f"the mesh {shown(mesh, True)} should have the step's own axes, as in '{shown(given, True)}'"
            )
    shapes = dict.fromkeys(tuple(mesh.sizes[name] for name in given.names) for mesh in asked_for if mesh.size > 1)
    return [[MeshSpec(given.names, shape)] for shape in shapes if shape != given.shape]
