"""Describes which sharding features a program exercises."""

from collections.abc import Iterator

from shardcheck.meshes.placement import axes_of, divides, used_axes, ways

from ..generators.programs.model import Index, Program
from ..generators.programs.ops import OPS
from ..generators.programs.reference import value_shapes


def _specs(program: Program) -> list[tuple]:
    return [spec for spec in program.all_specs if spec]


def is_split(program: Program) -> bool:
    """Whether some value is split across devices, so that the partitioner has work to do."""
    manual = list(program.mesh.names) if program.mode == "manual" else [t.axis for t in program.transforms if t.axis]
    manual += [step.params["mesh_axis"] for step in program.steps if OPS[step.op].has("blocks")]
    return any(ways(program.mesh, entry) > 1 for spec in [*_specs(program), manual] for entry in spec)


def features(program: Program) -> Iterator[str]:
    mesh, specs = program.mesh, _specs(program)
    indices = [value for step in program.steps for value in step.params.values() if isinstance(value, Index)]
    uses = [arg for step in program.steps for arg in step.args]
    constrained = zip(value_shapes(program), program.constraints)
    present = {
        "unused axis": set(mesh.names) - {axis for spec in specs for axis in used_axes(spec)},
        "size-1 axis": 1 in mesh.shape,
        "size-3 axis": 3 in mesh.shape,
        "permuted devices": not mesh.in_order,
        "axis tuple": any(len(axes_of(entry)) > 1 for spec in specs for entry in spec),
        "uneven dim": any(spec and not divides(mesh, shape, spec) for shape, spec in constrained),
        "traced index": any(index.traced for index in indices),
        "constant index": any(not index.traced for index in indices),
        "narrow index": any(index.dtype != "int32" for index in indices),
        "value used twice": len(set(uses)) < len(uses),
        "stacked transforms": len(program.transforms) > 1,
        "x64": program.x64,
        "shared input": any(item.shared for item in program.inputs),
        "batch dim alone": program.local,
    }
    return (name for name, found in present.items() if found)
