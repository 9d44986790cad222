"""Lists the sharding constraints in a traced function, and the lines that make its results."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from jax.sharding import PartitionSpec

from shardcheck.meshes.placement import axes_of, show_spec

from ...compat.spellings import entries_of
from ...jaxpr.reading import CONSTRAINTS, Place, constraint_sharding, inner_jaxprs, name_of, opened
from ...jaxpr.sources import lines_of


@dataclass(frozen=True)
class Constraint:
    """One sharding constraint in a step.

    Attributes:
        source: The source line of the constraint.
        path: The pytree path of the constrained value if it is an argument or a result, or else empty.
        problem: Says which dimension the spec does not divide evenly. It is empty if the spec divides all.
        callers: The source lines that call `source`.
    """

    source: str
    path: str
    shape: tuple[int, ...]
    spec: str
    problem: str
    callers: tuple[str, ...] = ()

    def describe_problem(self) -> str:
        text = f"{self.path} {list(self.shape)} as {self.spec}: {self.problem}".strip()
        return f"{text}; called from {', '.join(self.callers[:2])}" if self.callers else text


def _problem(shape: Sequence[int], sharding: Any) -> str:
    for dim, (size, entry) in enumerate(zip(shape, entries_of(getattr(sharding, "spec", ())))):
        axes = () if entry is PartitionSpec.UNCONSTRAINED else axes_of(entry)
        pieces = math.prod(sharding.mesh.shape[axis] for axis in axes)
        if size % pieces:
            return f"dim {dim} has size {size}, which {'+'.join(axes)} ({pieces} ways) does not divide"
    return ""


def _shown(spec: Any) -> str:
    kinds = {kind: sorted(getattr(spec, kind, None) or ()) for kind in ("unreduced", "reduced")}
    return " ".join(
        [show_spec(entries_of(spec)), *(f"{kind} over {'+'.join(axes)}" for kind, axes in kinds.items() if axes)]
    )


def find_constraints(
    jaxpr: Any, in_paths: Sequence[str] = (), out_paths: Sequence[str] = (), enclosing: Place = ()
) -> Iterator[tuple[Constraint, Any]]:
    """Yield each constraint with its sharding, at any depth of calls, loops and branches."""
    paths = {
        id(variable): path for variable, path in [*zip(jaxpr.invars, in_paths), *zip(jaxpr.outvars, out_paths)] if path
    }
    named = lambda variables: [paths.get(id(variable), "") for variable in variables]
    for equation in jaxpr.eqns:
        place = (*enclosing, equation)
        if name_of(equation) in CONSTRAINTS:
            sharding, (source, *callers) = constraint_sharding(equation), lines_of(place)
            shape, path = equation.outvars[0].aval.shape, max(named([*equation.invars, *equation.outvars]))
            spec = _shown(sharding.spec) if hasattr(sharding, "spec") else str(sharding)
            yield Constraint(source, path, shape, spec, _problem(shape, sharding), tuple(callers)), sharding
            continue
        is_jit = name_of(equation) in ("jit", "pjit")
        inner_paths = (named(equation.invars), named(equation.outvars)) if is_jit else ([], [])
        for inner in inner_jaxprs(equation):
            yield from find_constraints(opened(inner), *inner_paths, place)


def result_lines(jaxpr: Any, enclosing: Place = ()) -> list[str]:
    """Return the source line that computes each result. It is empty for an argument that is passed through."""
    lines: dict[int, str] = {}
    results = set(map(id, jaxpr.outvars))
    for equation in jaxpr.eqns:
        place = (*enclosing, equation)
        if results.isdisjoint(map(id, equation.outvars)):
            continue
        if name_of(equation) in ("jit", "pjit"):
            made = result_lines(opened(inner_jaxprs(equation)[0]), place)
        else:
            made = lines_of(place)[:1] * len(equation.outvars)
        lines.update(zip(map(id, equation.outvars), made))
    return [lines.get(id(variable), "") for variable in jaxpr.outvars]
