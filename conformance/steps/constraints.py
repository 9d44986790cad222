"""Lists the sharding constraints in a traced function."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from jax.sharding import PartitionSpec

from shardcheck.meshes.placement import axes_of, show_spec

from ..compat.sources import equation_line


@dataclass(frozen=True)
class Constraint:
    """`path` is set where the constrained value is an argument or a result. `problem` is empty if it divides evenly."""

    source: str
    path: str
    shape: tuple[int, ...]
    spec: str
    problem: str


def _problem(shape: Sequence[int], sharding: Any) -> str:
    for dim, (size, entry) in enumerate(zip(shape, getattr(sharding, "spec", ()))):
        axes = () if entry is PartitionSpec.UNCONSTRAINED else axes_of(entry)
        pieces = math.prod(sharding.mesh.shape[axis] for axis in axes)
        if size % pieces:
            return f"dim {dim} has size {size}, which {'+'.join(axes)} ({pieces} ways) does not divide"
    return ""


def _inner_jaxprs(equation: Any) -> Iterator[Any]:
    for value in equation.params.values():
        for item in value if isinstance(value, tuple) else (value,):
            if hasattr(item, "eqns"):
                yield getattr(item, "jaxpr", item)


def find_constraints(
    jaxpr: Any, in_paths: Sequence[str] = (), out_paths: Sequence[str] = ()
) -> Iterator[tuple[Constraint, Any]]:
    """Yields each with its sharding, at any depth of calls, loops and branches."""
    paths = {
        id(variable): path for variable, path in [*zip(jaxpr.invars, in_paths), *zip(jaxpr.outvars, out_paths)] if path
    }
    named = lambda variables: [paths.get(id(variable), "") for variable in variables]
    for equation in jaxpr.eqns:
        if equation.primitive.name in ("sharding_constraint", "reshard"):
            sharding = equation.params.get("sharding") or equation.params["dst_sharding"]
            shape, path = equation.outvars[0].aval.shape, max(named([*equation.invars, *equation.outvars]))
            spec = show_spec(sharding.spec) if hasattr(sharding, "spec") else str(sharding)
            yield Constraint(equation_line(equation), path, shape, spec, _problem(shape, sharding)), sharding
            continue
        for inner in _inner_jaxprs(equation):
            is_call = equation.primitive.name in ("jit", "pjit")
            yield from find_constraints(inner, *((named(equation.invars), named(equation.outvars)) if is_call else ()))
