"""The parameters of a `shard_map` equation, in one spelling."""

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

Cuts = dict[int, tuple[str, ...]]  # For each dim of one value, the manual axes that cut it.


def manual_axes(equation: Equation) -> dict[str, int]:
    """With their sizes."""
    params = equation.params
    sizes = dict(params["mesh"].shape)
    manual = params.get("newly_manual_axes", params.get("manual_axes", set(sizes) - set(params.get("auto", ()))))
    return {name: size for name, size in sizes.items() if name in manual}


def cuts_of(equation: Equation, side: str) -> list[Cuts]:
    """For each argument (`in`) or result (`out`)."""
    params, manual = equation.params, manual_axes(equation)
    if f"{side}_names" in params:
        return list(params[f"{side}_names"])
    entries = map(entries_of, params[f"{side}_specs"])
    return [
        {dim: tuple(a for a in axes_of(entry) if a in manual) for dim, entry in enumerate(spec)} for spec in entries
    ]


def unreduced_of(equation: Equation, side: str) -> list[frozenset[str]]:
    return list(map(unreduced_axes, _specs(equation, side)))


def _specs(equation: Equation, side: str) -> tuple[PartitionSpec, ...]:
    if f"{side}_specs" in equation.params:
        return tuple(equation.params[f"{side}_specs"])
    return tuple(PartitionSpec(*map(cuts.get, range(max(cuts, default=-1) + 1))) for cuts in cuts_of(equation, side))


def with_other_body(equation: Equation, body: Callable[..., list[Any]], operands: Sequence[Any]) -> list[Any]:
    specs = _specs(equation, "in"), _specs(equation, "out")
    # Where the check is the older rewrite of the body, it has been made already.
    check = equation.params.get("check_vma", False)
    mapped = shard_map(
        lambda *blocks: tuple(body(*blocks)), equation.params["mesh"], *specs, manual_axes(equation), check
    )
    with context_of(equation):
        return list(mapped(*operands))


def is_fully_manual(equation: Equation) -> bool:
    """A `shard_map` that leaves the partitioner no axis to split its body over."""
    return name_of(equation) == "shard_map" and set(manual_axes(equation)) == set(equation.params["mesh"].axis_names)


def regions_in(jaxpr: Any) -> list[Place]:
    """Each `shard_map` over several devices."""
    places = [place for place in walk(jaxpr) if name_of(place[-1]) == "shard_map"]
    return [place for place in places if math.prod(manual_axes(place[-1]).values()) > 1]


def split_axes(regions: Sequence[Place]) -> dict[str, int]:
    """The manual axes of these regions that have several devices, with their sizes."""
    return {axis: size for *_, region in regions for axis, size in manual_axes(region).items() if size > 1}


def _is_from_pmap(equation: Equation) -> bool:
    """jax describes its body by a function of its own."""
    source = getattr(opened(equation.params["jaxpr"]).debug_info, "func_src_info", None) or ""
    return bool(re.search(r"jax[/\\]_src[/\\](pmap|linear_util)\.py:\d+$", source))


def manual_regions(jaxpr: Any) -> list[Place]:
    """Less those with which jax runs a pmap."""
    return [place for place in regions_in(jaxpr) if not _is_from_pmap(place[-1])]


def outermost_region(jaxpr: Any) -> Equation | None:
    """The `shard_map` that is all that a jaxpr does, and takes each of its arguments."""
    inner = opened(jaxpr)
    if len(inner.eqns) != 1 or not set(map(id, inner.invars)) <= set(map(id, inner.eqns[0].invars)):
        return None
    (equation,) = inner.eqns
    if is_call(equation):
        return outermost_region(inner_jaxprs(equation)[0])
    return equation if name_of(equation) == "shard_map" else None


def pmap_region(jaxpr: Any) -> Equation | None:
    """Where the jaxpr is that of a pmap over several devices."""
    region = outermost_region(jaxpr)
    return region if region and region.params["mesh"].size > 1 and _is_from_pmap(region) else None


def first_rows_taken(on_one_device: Any, on_its_mesh: Any) -> list[str]:
    """The lines at which a body takes `block[0]` for the whole of a block that is one row on its own mesh.

    Such a step, like a pipeline with one stage for each device, means nothing on another mesh.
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
    """Whether a `shard_map` deals out an array as a pipeline does its stages. Keys do not count."""
    for *_, region in regions_in(jaxpr):
        for block, cuts in zip(opened(region.params["jaxpr"]).invars, cuts_of(region, "in")):
            if cuts.get(0) and block.aval.shape[0] == 1 and not is_keys(block.aval):
                return True
    return False


def places_beyond_the_mesh(on_one_device: Any) -> list[str]:
    """The lines at which a permutation names a second device."""
    permutations = [place for place in walk(on_one_device) if name_of(place[-1]) == "ppermute"]
    return [lines_of(place)[0] for place in permutations if any(map(any, place[-1].params["perm"]))]


def is_keys(aval: Any) -> bool:
    is_raw = aval.dtype == "uint32" and aval.shape[-1:] == (2,)
    return is_raw or is_key(aval)
