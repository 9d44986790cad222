"""One op of a traced call, described so that the owner of a worker can report it even after an abort."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardcheck.meshes import MeshSpec
from shardcheck.meshes.placement import Spec, show_spec

from ..compat.jaxprs import Place, inner_jaxprs, is_backward, is_call, name_of, walk
from ..compat.propagation import in_whole_axes, on_finer_mesh
from ..compat.sources import lines_of
from ..verdicts.faults import ANYTHING, Traits
from ..verdicts.traits import diverging_guard, loses_varying, traits_of
from .op_script import op_source

Specs = Sequence[Spec | None]
_X64 = ("float64", "complex128", "int64", "uint64")


@dataclass(frozen=True)
class Suspect:
    """`lines` starts with the user's own, and goes on with its callers. `source` is a script's body, or empty."""

    number: int
    primitive: str
    lines: list[str]
    circumstances: list[str]
    operands: list[str]
    results: list[str]
    traits: list[Traits]
    source: str
    source_mesh: MeshSpec
    needs_x64: bool
    replicas_disagree: bool = False


def _described(variables: Sequence[Any], specs: Specs) -> list[str]:
    types = [f"{variable.aval.dtype}{list(variable.aval.shape)}" for variable in variables]
    return [f"{text} as {show_spec(spec)}" if spec else text for text, spec in zip(types, specs)]


def _is_clamped(place: Place, operands: Sequence[Any]) -> bool:
    equation = place[-1]
    if name_of(equation) not in ("dynamic_slice", "dynamic_update_slice") or not operands:
        return False
    whole = np.shape(operands[0])
    part = equation.params.get("slice_sizes") or np.shape(operands[1])
    return any(not 0 <= int(at) <= size - length for at, size, length in zip(operands[-len(whole) :], whole, part))


def with_parts_as_axes(mesh: MeshSpec, specs: tuple[Specs, Specs]) -> tuple[MeshSpec, tuple[Specs, Specs]]:
    """The compiler may split a value over a part of an axis, which a spec can name only on a finer mesh."""
    finer, renamed = on_finer_mesh(mesh, [*specs[0], *specs[1]])
    return finer, (renamed[: len(specs[0])], renamed[len(specs[0]) :])


def traits_as_laid_out(place: Place, mesh: MeshSpec, specs: tuple[Specs, Specs]) -> Traits:
    by_variable = dict(
        zip(map(id, (*place[-1].invars, *place[-1].outvars)), in_whole_axes(mesh, [*specs[0], *specs[1]]))
    )
    return traits_of(place, mesh, lambda variable: by_variable.get(id(variable)))


def suspect_at(
    place: Place, number: int, mesh: MeshSpec, specs: tuple[Specs, Specs], operands: Sequence[Any]
) -> Suspect:
    """`operands` are the op's values on one device, where they are known."""
    equation = place[-1]
    extra = {ANYTHING, "clamped"} if _is_clamped(place, operands) else {ANYTHING}
    traits = [traits_as_laid_out(place, mesh, specs) | extra]
    shown = place
    if name_of(equation) == "shard_map":  # A branch that splits a collective's devices is the line to look at.
        body = [inner for jaxpr in inner_jaxprs(equation) for inner in walk(jaxpr, place)]
        inside = [inner for inner in body if diverging_guard(inner)] or [i for i in body if loses_varying(i[-1])]
        traits += [traits_of(inner, mesh, lambda variable: None) for inner in inside]
        if inside:
            shown = inside[0][: inside[0].index(diverging_guard(inside[0]) or inside[0][-1]) + 1]
    circumstances = [f"inside {name_of(outer)}" for outer in shown[:-1] if not is_call(outer)]
    if is_backward(shown):
        circumstances.insert(0, "in the backward pass")
    lines, (finer, finer_specs) = lines_of(shown), with_parts_as_axes(mesh, specs)
    return Suspect(
        number,
        name_of(shown[-1]),
        lines,
        circumstances,
        _described(equation.invars, specs[0]),
        _described(equation.outvars, specs[1]),
        traits,
        op_source(equation, finer_specs, operands),
        finer,
        any(str(getattr(variable.aval, "dtype", "")) in _X64 for variable in (*equation.invars, *equation.outvars)),
    )
