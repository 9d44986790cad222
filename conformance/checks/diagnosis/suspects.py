"""Describes one op of a traced call, so that the owner of a worker can report it even after an abort."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from shardcheck.meshes import MeshSpec
from shardcheck.meshes.placement import Spec, show_spec

from ...compat.spellings import axis_kinds
from ...faults.known import Fault, Traits
from ...faults.matching import first, fitting
from ...faults.outcomes import Outcome
from ...faults.traits import Describer, diverging_guard, loses_varying
from ...generators.runner import Source
from ...jaxpr.dataflow import Dependence, is_residual
from ...jaxpr.reading import Place, inner_jaxprs, is_backward, is_call, name_of, walk_inside
from ...jaxpr.sources import lines_of
from ..engine.traced import TracedCall
from .layouts import in_whole_axes, on_finer_mesh
from .op_script import op_source

Specs = Sequence[Spec | None]


@dataclass(frozen=True)
class Suspect:
    """A description of one op that may be the cause of a failure.

    Attributes:
        number: The op's number from `op_numbers`.
        lines: The user's source line of the op, and then the lines that call it.
        circumstances: Phrases for the report, such as "in the backward pass".
        traits: The traits of the op and, for a `shard_map`, those of each op in its body.
        source: A script that runs the op alone, if one can be written.
        users_data: The content of the .npz file that the script needs, or empty.
        replicas_disagree: The user's own code makes the replicas of a result differ.
    """

    number: int
    primitive: str
    lines: list[str]
    circumstances: list[str]
    operands: list[str]
    results: list[str]
    traits: list[Traits]
    source: Source | None
    users_data: bytes
    replicas_disagree: bool = False

    def known_fault(self, outcome: Outcome, faults: Iterable[Fault]) -> Fault | None:
        """Return the first fault that explains how this op went wrong. No fault explains a user's own mistake."""
        splits_a_collective = any("diverging" in traits and "backward" not in traits for traits in self.traits)
        if self.replicas_disagree or splits_a_collective:
            return None
        return first(fitting(faults, outcome, operations=self.traits))


def _described(variables: Sequence[Any], specs: Specs) -> list[str]:
    types = [f"{variable.aval.dtype}{list(variable.aval.shape)}" for variable in variables]
    return [f"{text} as {show_spec(spec)}" if spec else text for text, spec in zip(types, specs)]


def _is_clamped(place: Place, operands: Sequence[Any]) -> bool:
    """Return whether this is a dynamic slice or update whose start is out of range for these operands."""
    equation = place[-1]
    if name_of(equation) not in ("dynamic_slice", "dynamic_update_slice") or not operands:
        return False
    whole = np.shape(operands[0])
    part = equation.params.get("slice_sizes") or np.shape(operands[1])
    return any(not 0 <= int(at) <= size - length for at, size, length in zip(operands[-len(whole) :], whole, part))


def with_parts_as_axes(mesh: MeshSpec, specs: tuple[Specs, Specs]) -> tuple[MeshSpec, tuple[Specs, Specs]]:
    """Apply `on_finer_mesh` to the specs of an op's operands and results.

    The compiler may split a value over a part of an axis, which a spec can name only on a finer mesh.
    """
    finer, renamed = on_finer_mesh(mesh, [*specs[0], *specs[1]])
    return finer, (renamed[: len(specs[0])], renamed[len(specs[0]) :])


@functools.lru_cache(maxsize=1)
def describer_of(call: TracedCall) -> Describer:
    return Describer(call.jaxpr, call.mesh_spec, axis_kinds(call.mesh))


def _body_of(place: Place) -> list[Place]:
    return walk_inside(place) if name_of(place[-1]) == "shard_map" else []


def _traits(call: TracedCall, place: Place, specs: tuple[Specs, Specs], operands: Sequence[Any]) -> list[Traits]:
    describer, variables = describer_of(call), (*place[-1].invars, *place[-1].outvars)
    layouts = dict(zip(map(id, variables), in_whole_axes(call.mesh_spec, [*specs[0], *specs[1]])))
    own = describer.traits_of(place, layouts) | ({"clamped"} if _is_clamped(place, operands) else set())
    return [own, *map(describer.traits_of, _body_of(place))]


def _line_to_look_at(place: Place) -> Place:
    """Return the op to show in the report.

    For a `shard_map`, that is a branch or loop which devices take differently, if there is one.
    """
    body = _body_of(place)
    for inner in body:
        if guard := diverging_guard(inner):
            return inner[: inner.index(guard) + 1]
    return next((inner for inner in body if loses_varying(inner[-1])), place)


def with_disagreeing_replicas(suspect: Suspect, call: TracedCall, place: Place, results: Sequence[int]) -> Suspect:
    """Record in `suspect` who is to blame for the differing replicas of these results of a hand-partitioned op.

    jax is to blame only for what its own differentiation wrote: a value that it saves for the backward pass, or one
    that comes out of the backward pass of a branch. Any other result is the user's, even if `check_vma` should have
    rejected it.
    """
    if name_of(place[-1]) != "shard_map":
        return replace(suspect, replicas_disagree=True)

    def is_gradient_of_branch(inner: Place) -> bool:
        return is_backward((*place, *inner)) and bool(loses_varying(inner[-1]) or diverging_guard(inner))

    from_gradient = Dependence(inner_jaxprs(place[-1])[0], is_gradient_of_branch).results
    residuals = [number for number in results if is_residual(call.jaxpr, place, number)]
    if any(not from_gradient[number] and number not in residuals for number in results):
        return replace(suspect, replicas_disagree=True)
    return replace(suspect, traits=[traits | {"residual"} for traits in suspect.traits]) if residuals else suspect


def suspect_at(
    call: TracedCall,
    place: Place,
    number: int,
    specs: tuple[Specs, Specs],
    operands: Sequence[Any],
    goes_wrong_on: Callable[[list[Any]], bool] | None = None,
) -> Suspect:
    """Describe the op at `place`, whose operands and results have these `specs`.

    `operands` are its single-device operands, if they are known. `goes_wrong_on` tries the op on other operands.
    """
    equation, shown = place[-1], _line_to_look_at(place)
    circumstances = [f"inside {name_of(outer)}" for outer in shown[:-1] if not is_call(outer)]
    if is_backward(shown):
        circumstances.insert(0, "in the backward pass")
    operands_and_results = _described(equation.invars, specs[0]), _described(equation.outvars, specs[1])
    traits = _traits(call, place, specs, operands)
    source = op_source(equation, *with_parts_as_axes(call.mesh_spec, specs), operands, goes_wrong_on)
    return Suspect(number, name_of(shown[-1]), lines_of(shown), circumstances, *operands_and_results, traits, *source)
