"""Finds the sharding constraints that the compiled program does not honour.

The compiler's dump has each value's layout as the partitioner gets it. A constraint is honoured if the instruction that
stands for it cuts each dim into as many pieces as its spec does. The compiler merges equal instructions, so where none
has the constraint's line, any value of its shape will do.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from jax.sharding import PartitionSpec

from shardcheck.meshes.placement import axes_of, show_spec

from ...compat.spellings import entries_of
from ...hlo.propagation import Laid, pieces_of
from ...jaxpr.dataflow import Dependence
from ...jaxpr.reading import Equation, Place, is_key, name_of, walk
from ...jaxpr.sources import lines_of
from .intermediates import Intermediates
from .report import AuditFinding


def _pieces_due(equation: Equation) -> dict[int, int]:
    """For each dim that it decides. The Explicit axes of the value's type stay, whatever the spec adds."""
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


def ignored_constraints(jaxpr: Any, inside: Intermediates) -> Iterator[AuditFinding]:
    """One that does not divide its dim has a finding of its own."""
    constrained = [found for found in inside.instructions if "sharding_constraint" in found.metadata]
    by_line: dict[str, list[Laid]] = {}
    for instruction in constrained:
        by_line.setdefault(inside.sources.line(instruction.metadata), []).extend(instruction.results)
    everything = {laid for instruction in inside.instructions for laid in instruction.results}

    def fits(specs: Sequence[Any], due: dict[int, int]) -> bool:
        return any(spec is None or all(pieces_of(inside.mesh, spec[dim]) == due[dim] for dim in due) for spec in specs)

    for place in filter(_can_be_judged, walk(jaxpr)):
        equation, line = place[-1], lines_of(place)[0]
        shape, due = equation.outvars[0].aval.shape, _pieces_due(equation)
        own = [spec for other, spec in by_line.get(line, ()) if other == shape]
        if any(shape[dim] % due[dim] for dim in due) or fits(own, due):
            continue
        if not own and (
            max(due.values(), default=1) == 1 or fits([s for other, s in everything if other == shape], due)
        ):
            continue
        if _is_used(jaxpr, equation):
            asked = show_spec(entries_of(equation.params["sharding"].spec))
            held = f"holds it as {show_spec(own[0])}" if own else "holds no such value"
            yield AuditFinding(
                "constraint-ignored", line, f"{list(shape)} is constrained to {asked}, but the compiled program {held}"
            )
