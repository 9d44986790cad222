"""Finds the numbers in a trace that should follow the mesh and do not, or that do and should not.

Two traces of one step are compared, and the numbers that they multiply or divide by are paired by source line and
order. A `Role` says what such a pair may stand for.
"""

import enum
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from shardcheck.meshes import MeshSpec

from ...jaxpr.dataflow import from_gradients
from ...jaxpr.reading import Equation, Place, inner_jaxprs, is_backward, is_literal, name_of, opened
from ...jaxpr.sources import lines_of
from ...jaxpr.unsharding import COLLECTIVES
from ...support.source_lines import with_code
from .frozen_sizes import A_RATE

_ON_THE_WAY = ("pvary", "pbroadcast", "convert_element_type", "broadcast_in_dim")
Site = tuple[tuple[str, ...], str, bool]  # The source lines, the primitive, and whether it is in the backward pass.


class Role(enum.Enum):
    RATE = "a learning rate that is scaled by the mesh's size"  # It always keeps its value.
    MULTIPLE = "a multiple of the mesh's size that stays as it is"  # Such as a global batch size.
    WRITTEN_OUT = "the mesh's size"  # As in `psum(x) / 4`.
    LOCAL_COUNT = "the length of a block"  # As in `x.sum(0) / 6`.
    COINCIDENT = "perhaps the mesh's size"  # The same, but away from any collective.


@dataclass(frozen=True)
class _Use:
    """A multiplication or division by a literal number.

    The op is at `place`. The number is operand `position` of `holder`, which is that op or an earlier one that passes
    the number on.
    """

    place: Place
    holder: Equation
    position: int
    is_after_a_collective: bool
    counts: tuple[float, ...]  # If the other operand is a sum: the sizes that were summed over, and their product.

    @property
    def value(self) -> float:
        return float(self.holder.invars[self.position].val)


def _is_number(variable: Any) -> bool:
    return is_literal(variable) and not np.ndim(variable.val) and not np.iscomplexobj(variable.val)


def _uses_in(jaxpr: Any, outside: Place = ()) -> Iterator[_Use]:
    """Yield each multiplication or division by a literal number, at any depth of a jaxpr."""
    held: dict[int, Equation] = {}  # Variables that are a number, by their ids.
    collected: set[int] = set()
    sums: dict[int, tuple[int, ...]] = {}
    for equation in opened(jaxpr).eqns:
        place, name, operands = (*outside, equation), name_of(equation), equation.invars
        if name in _ON_THE_WAY and operands and (_is_number(operands[0]) or id(operands[0]) in held):
            held[id(equation.outvars[0])] = held.get(id(operands[0]), equation)
        elif name in COLLECTIVES or (name in _ON_THE_WAY and operands and id(operands[0]) in collected):
            collected.update(map(id, equation.outvars))
        elif name == "reduce_sum":
            dims = [operands[0].aval.shape[axis] for axis in equation.params["axes"]]
            sums[id(equation.outvars[0])] = *dims, math.prod(dims)
        for position in {"mul": (0, 1), "div": (1,)}.get(name, ()):
            other = id(operands[1 - position])
            circumstances = other in collected, sums.get(other, ())
            if _is_number(operands[position]):
                yield _Use(place, equation, position, *circumstances)
            elif id(operands[position]) in held:
                yield _Use(place, held[id(operands[position])], 0, *circumstances)
        for inner in inner_jaxprs(equation):
            yield from _uses_in(inner, place)


def _by_site(jaxpr: Any) -> dict[Site, list[_Use]]:
    sites = defaultdict(list)
    for use in _uses_in(jaxpr):
        sites[tuple(lines_of(use.place)), name_of(use.place[-1]), is_backward(use.place)].append(use)
    return sites


@dataclass(frozen=True)
class Literal:
    """A number in a trace that has a `Role`.

    Attributes:
        order: Which of the numbers at its `site` this is.
        value: Its value on the step's own mesh.
        axis: The axis that it relates to, or None for all devices.
        size: The size of that axis on the step's own mesh.
    """

    role: Role
    site: Site
    order: int
    value: float
    axis: str | None
    size: int

    def __str__(self) -> str:
        return f"the {abs(self.value):.4g} at {self.site[0][0]}"

    def on(self, mesh: MeshSpec) -> float:
        """Return the value that this number should have on another mesh."""
        if self.role in (Role.RATE, Role.MULTIPLE):
            return self.value
        size = mesh.sizes[self.axis] if self.axis else mesh.size
        return self.value * self.size / size if self.role is Role.LOCAL_COUNT else size


def _role(own: _Use, single: _Use, size: int, is_on_a_gradient: bool) -> Role | None:
    """Return what a number may stand for on an axis of this size, given its use on its own mesh and on one device."""
    code, name = with_code(lines_of(own.place)[0]).partition(": ")[2], name_of(own.place[-1])
    on_one = single.value
    if own.value == on_one and name == "div" and (own.value, own.value * size) in zip(own.counts, single.counts):
        return Role.LOCAL_COUNT
    if own.value == on_one == size and name == "div" and re.search(rf"/=?\s*{size}(\.0?)?(?![\d.])", code):
        if own.is_after_a_collective:
            return Role.WRITTEN_OUT
        return Role.COINCIDENT if size > 2 else None  # Halving is too common.
    if not on_one or not any(math.isclose(own.value, on_one * by, rel_tol=0.01) for by in (size, math.sqrt(size))):
        return None
    if name == "mul" and not is_backward(own.place) and (A_RATE.search(code) or (is_on_a_gradient and abs(on_one) < 1)):
        return Role.RATE
    return Role.MULTIPLE if abs(on_one) != 1 else None


def _with_their_transposes(literals: list[Literal], sites: dict[Site, list[_Use]]) -> list[Literal]:
    """Add the backward pass's copies of these literals.

    The backward pass divides by the same number on the same line, but after other ops.
    """
    by_place = {(literal.site, literal.order): literal for literal in literals}
    for literal in literals:
        backward = literal.site[0], "div", True
        for order, use in enumerate(sites.get(backward, ())):
            if literal.role in (Role.WRITTEN_OUT, Role.LOCAL_COUNT) and use.value == literal.value:
                by_place[backward, order] = replace(literal, site=backward, order=order)
    return list(by_place.values())


def literals_of(on_its_mesh: Any, on_one_device: Any, mesh: MeshSpec) -> list[Literal]:
    """Return the numbers that have a role, given the jaxprs of one step for its own mesh and for one device."""
    ours, theirs, found = _by_site(on_its_mesh), _by_site(on_one_device), []
    gradients = from_gradients(on_its_mesh)
    sizes = [(axis, size) for axis, size in (*mesh.sizes.items(), (None, mesh.size)) if size > 1]
    for site, uses in ours.items():
        singles = theirs[site] if len(theirs[site]) == len(uses) else []
        for order, (use, single) in enumerate(zip(uses, singles)):
            is_on_a_gradient = any(gradients.operands_of(use.place))
            roles = [(_role(use, single, size, is_on_a_gradient), axis, size) for axis, size in sizes]
            found += [Literal(role, site, order, use.value, axis, size) for role, axis, size in roles if role][:1]
    return _with_their_transposes(found, ours)


def _as_residuals(use: _Use) -> list[Equation]:
    """Return the ops with which a `shard_map` passes the same number on to its backward pass."""
    bodies = [opened(region.params["jaxpr"]) for region in use.place if name_of(region) == "shard_map"]
    return [
        equation
        for body in bodies
        for equation in body.eqns
        if name_of(equation) in (*_ON_THE_WAY, "reshape") and id(equation.outvars[0]) in map(id, body.outvars)
        if _is_number(equation.invars[0]) and float(equation.invars[0].val) == use.value
    ]


def set_literals(jaxpr: Any, literals: Iterable[Literal], mesh: MeshSpec) -> None:
    """Set these literals to their values for `mesh`. The jaxpr is changed in place, so it keeps its source lines."""
    sites = _by_site(jaxpr) if literals else {}
    for literal in literals:
        for use in sites[literal.site][literal.order : literal.order + 1]:
            for holder, position in [*((each, 0) for each in _as_residuals(use)), (use.holder, use.position)]:
                old = holder.invars[position]
                holder.invars[position] = type(old)(np.asarray(literal.on(mesh), old.aval.dtype), old.aval)
