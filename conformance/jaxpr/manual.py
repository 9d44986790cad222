"""Reads `shard_map` equations in the same way on every jax release. A *region* is one such equation."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

from jax.sharding import PartitionSpec

from shardcheck.meshes.placement import axes_of

from ..compat.spellings import entries_of, shard_map, unreduced_axes
from .interpreter import context_of
from .reading import Equation, Place, inner_jaxprs, is_call, is_key, name_of, opened, walk
from .sources import lines_of

Cuts = dict[int, tuple[str, ...]]  # For each dimension of one value, the manual axes that split it.


def manual_axes(equation: Equation) -> dict[str, int]:
    """Return the axes that a `shard_map` makes manual, with their sizes."""
    params = equation.params
    sizes = dict(params["mesh"].shape)
    manual = params.get("newly_manual_axes", params.get("manual_axes", set(sizes) - set(params.get("auto", ()))))
    return {name: size for name, size in sizes.items() if name in manual}


def cuts_of(equation: Equation, side: str) -> list[Cuts]:
    """Return how a `shard_map` splits each of its arguments (`side="in"`) or results (`side="out"`)."""
    params, manual = equation.params, manual_axes(equation)
    if f"{side}_names" in params:
        return list(params[f"{side}_names"])
    entries = map(entries_of, params[f"{side}_specs"])
    return [
        {dim: tuple(a for a in axes_of(entry) if a in manual) for dim, entry in enumerate(spec)} for spec in entries
    ]


def unreduced_of(equation: Equation, side: str) -> list[frozenset[str]]:
    """Return the axes over which each argument (`side="in"`) or result (`side="out"`) is unreduced."""
    return list(map(unreduced_axes, _specs(equation, side)))


def _specs(equation: Equation, side: str) -> tuple[PartitionSpec, ...]:
    if f"{side}_specs" in equation.params:
        return tuple(equation.params[f"{side}_specs"])
    return tuple(PartitionSpec(*map(cuts.get, range(max(cuts, default=-1) + 1))) for cuts in cuts_of(equation, side))


def with_other_body(equation: Equation, body: Callable[..., list[Any]], operands: Sequence[Any]) -> list[Any]:
    """Run `body` in a `shard_map` with the mesh, specs and manual axes of this equation."""
    specs = _specs(equation, "in"), _specs(equation, "out")
    # The older `check_rep` rewrites the body, and has done so already.
    check = equation.params.get("check_vma", False)
    mapped = shard_map(
        lambda *blocks: tuple(body(*blocks)), equation.params["mesh"], *specs, manual_axes(equation), check
    )
    with context_of(equation):
        return list(mapped(*operands))


def is_fully_manual(equation: Equation) -> bool:
    """Return whether this is a `shard_map` that leaves the partitioner no axis to split its body over."""
    return name_of(equation) == "shard_map" and set(manual_axes(equation)) == set(equation.params["mesh"].axis_names)


def regions_in(jaxpr: Any) -> list[Place]:
    """Return each `shard_map` whose manual axes span several devices."""
    places = [place for place in walk(jaxpr) if name_of(place[-1]) == "shard_map"]
    return [place for place in places if math.prod(manual_axes(place[-1]).values()) > 1]


def split_axes(regions: Sequence[Place]) -> dict[str, int]:
    """Return the manual axes of these regions that have several devices, with their sizes."""
    return {axis: size for *_, region in regions for axis, size in manual_axes(region).items() if size > 1}


def _is_from_pmap(equation: Equation) -> bool:
    """Return whether jax made this `shard_map` for a pmap. Its body's debug info then names a function of jax's."""
    source = getattr(opened(equation.params["jaxpr"]).debug_info, "func_src_info", None) or ""
    return bool(re.search(r"jax[/\\]_src[/\\](pmap|linear_util)\.py:\d+$", source))


def manual_regions(jaxpr: Any) -> list[Place]:
    """Return `regions_in(jaxpr)` without the regions that jax made for a pmap."""
    return [place for place in regions_in(jaxpr) if not _is_from_pmap(place[-1])]


def outermost_region(jaxpr: Any) -> Equation | None:
    """Return the `shard_map` that makes up the whole jaxpr and takes all of its arguments, or else None."""
    inner = opened(jaxpr)
    if len(inner.eqns) != 1 or not set(map(id, inner.invars)) <= set(map(id, inner.eqns[0].invars)):
        return None
    (equation,) = inner.eqns
    if is_call(equation):
        return outermost_region(inner_jaxprs(equation)[0])
    return equation if name_of(equation) == "shard_map" else None


def pmap_region(jaxpr: Any) -> Equation | None:
    """Return the jaxpr's `shard_map` if the jaxpr is that of a pmap over several devices, or else None."""
    region = outermost_region(jaxpr)
    return region if region and region.params["mesh"].size > 1 and _is_from_pmap(region) else None


def first_rows_taken(on_one_device: Any, on_its_mesh: Any) -> list[str]:
    """Return the source lines at which a body uses only `block[0]` of a block that has one row on its own mesh.

    The arguments are two jaxprs of the same step. Such a step, like a pipeline with one stage for each device, means
    nothing on another mesh.
    """
    regions = [[place for place in walk(j) if name_of(place[-1]) == "shard_map"] for j in (on_one_device, on_its_mesh)]
    lines = []
    for place, other in zip(*regions):
        body = opened(place[-1].params["jaxpr"])
        blocks = zip(body.invars, opened(other[-1].params["jaxpr"]).invars, cuts_of(place[-1], "in"))
        stacks = [
            whole for whole, own, cuts in blocks if cuts.get(0) and own.aval.shape[:1] == (1,) != whole.aval.shape[:1]
        ]
        for stack in stacks:
            readers = [equation for equation in body.eqns if any(operand is stack for operand in equation.invars)]
            takes_first = lambda equation: name_of(equation) == "slice" and equation.params["limit_indices"][0] == 1
            if readers and all(map(takes_first, readers)) and not is_keys(stack.aval):
                lines.append(lines_of((*place, readers[0]))[0])
    return lines


def has_a_row_for_each_device(jaxpr: Any) -> bool:
    """Return whether a `shard_map` gives each device one row of an array other than keys, as a pipeline does."""
    for *_, region in regions_in(jaxpr):
        for block, cuts in zip(opened(region.params["jaxpr"]).invars, cuts_of(region, "in")):
            if cuts.get(0) and block.aval.shape[0] == 1 and not is_keys(block.aval):
                return True
    return False


def places_beyond_the_mesh(on_one_device: Any) -> list[str]:
    """Return the source lines at which a `ppermute` names a second device, although the mesh has only one."""
    permutations = [place for place in walk(on_one_device) if name_of(place[-1]) == "ppermute"]
    return [lines_of(place)[0] for place in permutations if any(map(any, place[-1].params["perm"]))]


def is_keys(aval: Any) -> bool:
    """Return whether a value holds typed random keys, or has the dtype and shape of raw ones."""
    is_raw = aval.dtype == "uint32" and aval.shape[-1:] == (2,)
    return is_raw or is_key(aval)
