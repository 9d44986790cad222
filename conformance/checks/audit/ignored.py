"""Finds the sharding constraints that the compiled program does not honour.

The compiler's dump has each value's layout as the partitioner gets it. A constraint is honoured if its instruction
splits each dimension into as many pieces as its spec does. The compiler merges equal instructions, so if none has the
constraint's source line, any value of the same shape is accepted.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from jax.sharding import PartitionSpec

from shardcheck.meshes import MeshSpec
from shardcheck.meshes.placement import Spec, axes_of, show_spec

from ...compat.spellings import entries_of
from ...hlo.propagation import Laid, Shape, pieces_of
from ...jaxpr.dataflow import Dependence
from ...jaxpr.reading import Equation, Place, is_key, name_of, walk
from ...jaxpr.sources import lines_of
from .compiling import Compiled
from .intermediates import Intermediates
from .report import AuditFinding


def _pieces_due(equation: Equation) -> dict[int, int]:
    """Return how many pieces each dimension should have, for the dimensions that a constraint decides.

    The Explicit axes of the value's type stay, whatever the spec adds.
    """
    sharding, aval = equation.params["sharding"], equation.outvars[0].aval
    typed = entries_of(getattr(getattr(aval, "sharding", None), "spec", ()))
    entries, due = entries_of(sharding.spec), {}
    for dim in set(range(aval.ndim)) - set(equation.params.get("unconstrained_dims", ())):
        own, kept = (spec[dim] if dim < len(spec) else None for spec in (entries, typed))
        if own is not PartitionSpec.UNCONSTRAINED:
            due[dim] = math.prod(sharding.mesh.shape[axis] for axis in {*axes_of(own), *axes_of(kept)})
    return due


def _can_be_judged(place: Place) -> bool:
    equation = place[-1]
    if name_of(equation) != "sharding_constraint" or any(name_of(outer) == "shard_map" for outer in place):
        return False
    aval = equation.outvars[0].aval
    return hasattr(equation.params["sharding"], "spec") and not is_key(aval) and math.prod(aval.shape) > 1


def _is_used(jaxpr: Any, equation: Equation) -> bool:
    return any(Dependence(jaxpr, lambda place: place[-1] is equation).results)


def _fits(spec: Spec | None, due: dict[int, int], mesh: MeshSpec) -> bool:
    """Return whether a spec splits the dimensions as is `due`. A layout that could not be read counts as fitting."""
    return spec is None or all(pieces_of(mesh, spec[dim]) == pieces for dim, pieces in due.items())


def ignored_constraints(step: Compiled, inside: Intermediates) -> Iterator[AuditFinding]:
    """Yield a finding for each constraint that affects a result, and that the compiled program does not honour.

    A constraint that does not divide its dimension is skipped, because it has a finding of its own.
    """
    by_line: dict[str, list[Laid]] = defaultdict(list)
    for instruction in inside.instructions:
        if "sharding_constraint" in instruction.metadata:
            by_line[inside.sources.line(instruction.metadata)] += instruction.results
    everything = {laid for instruction in inside.instructions for laid in instruction.results}
    is_on_one_device = all(len(value.sharding.device_set) == 1 for value in step.outputs if value.sharding)

    def how_it_is_held(line: str, shape: Shape, due: dict[int, int]) -> str:
        """Describe how the compiled program departs from the constraint, or return an empty string."""
        splits = max(due.values(), default=1) > 1
        if is_on_one_device:
            return "runs on one device" if splits else ""
        if own := [spec for other, spec in by_line[line] if other == shape]:
            return (
                "" if any(_fits(spec, due, inside.mesh) for spec in own) else f"holds it as {show_spec(own[0] or ())}"
            )
        is_found = any(_fits(spec, due, inside.mesh) for other, spec in everything if other == shape)
        return "has no value in that layout" if step.dump and splits and not is_found else ""

    for place in filter(_can_be_judged, walk(step.jaxpr)):
        equation, line = place[-1], lines_of(place)[0]
        shape, due = equation.outvars[0].aval.shape, _pieces_due(equation)
        held = "" if any(shape[dim] % due[dim] for dim in due) else how_it_is_held(line, shape, due)
        if held and _is_used(step.jaxpr, equation):
            asked = show_spec(entries_of(equation.params["sharding"].spec))
            detail = f"{list(shape)} is constrained to {asked}, but the compiled program {held}"
            yield AuditFinding("constraint-ignored", line, detail)
