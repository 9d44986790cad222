"""Compares the arguments that a call was given in two runs of a program.

They may differ for good reasons: by rounding, because earlier steps have drifted, or because nothing is seeded. So an
argument is wrong only if it differs in a way that none of those can explain:

- Its shards repeat each other, or some are zero, where the baseline's do not.
- It is the baseline's argument multiplied or divided by a size of the mesh.
- It has the baseline's values in other places, and the results change when they are put back. The same examples in
  another order only reorder the results, whereas shards in the wrong order change them.
"""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
import numpy as np

from shardcheck.meshes import MeshSpec

from ...jaxpr.noise import HoldingStill, all_draws
from ...jaxpr.reading import is_key
from ...judging.measures import distance, is_float, is_narrow, norm, roughly_equal, widen
from ..engine.comparison import Verdict, compare
from ..engine.hints import factor_between
from ..engine.reference import Reference
from ..engine.rounding import NO_NOISE
from ..engine.traced import TracedCall, as_results, on_host
from .batches import fitted, spread


@dataclass
class ArgumentReport:
    """How the arguments of one call differ from the baseline's.

    Attributes:
        wrong: For the path of each wrong argument, how it is wrong.
        reordered: The paths of the arguments that have the same values in another order, which changes no result.
        unrelated: The paths of the arguments that differ in no recognisable way.
        digests: The hashes of the results of this call and of the earlier calls.
        types: The shapes and dtypes of those results.
    """

    wrong: dict[str, str] = field(default_factory=dict)
    reordered: list[str] = field(default_factory=list)
    unrelated: list[str] = field(default_factory=list)
    digests: set[bytes] = field(default_factory=set)
    types: set[tuple] = field(default_factory=set)


def _digest(values: np.ndarray) -> bytes:
    return hashlib.sha256(values.tobytes()).digest()


def _is_rounding(ours: np.ndarray, theirs: np.ndarray) -> bool:
    if not is_float(ours.dtype):
        return np.array_equal(ours, theirs)
    share = 4 * float(jnp.finfo(ours.dtype).eps) if is_narrow(ours.dtype) else 1e-4
    return bool(np.linalg.norm(distance(ours, theirs)) <= share * norm(theirs))


def _is_telling(values: np.ndarray) -> bool:
    """Return whether two such arrays are unlikely to be equal by chance, unlike a few labels or a mask."""
    distinct = np.unique(widen(values))
    has_fractions = not np.array_equal(distinct, distinct.round())
    return len(distinct) > 1 and (has_fractions or values.size * math.log2(len(distinct)) >= 24)


def _cuts(shape: tuple[int, ...], mesh: MeshSpec) -> Iterator[tuple[int, int]]:
    """Yield each dimension with a number of shards that the mesh could split it into, the finest split first."""
    for count in sorted({*mesh.shape, mesh.size} - {1}, reverse=True):
        yield from ((dim, count) for dim, size in enumerate(shape) if size and size % count == 0)


def _wrong_blocks(ours: np.ndarray, theirs: np.ndarray, mesh: MeshSpec) -> str:
    """Describe a shard that repeats another or is all zeros, unlike the baseline's, or return an empty string."""
    for dim, count in _cuts(ours.shape, mesh):
        blocks, due = np.split(ours, count, dim), np.split(theirs, count, dim)
        first_with: dict[bytes, int] = {}
        for at, block in enumerate(blocks):
            first = first_with.setdefault(block.tobytes(), at)
            if first != at and _is_telling(block) and not np.array_equal(due[first], due[at]):
                return f"of its {count} blocks along dim {dim}, block {at} repeats block {first}. The baseline's differ"
        differing = [at for at in range(count) if not _is_rounding(blocks[at], due[at])]
        if len(differing) < count and _is_telling(theirs) and not any(blocks[at].any() for at in differing):
            return f"of its {count} blocks along dim {dim}, block {differing[0]} is all zeros. The baseline's is not"
    return ""


def _has_the_same_rows(ours: np.ndarray, theirs: np.ndarray) -> bool:
    return sorted(row.tobytes() for row in ours) == sorted(row.tobytes() for row in theirs)


def _changes_results(call: TracedCall, put_back: dict[int, np.ndarray], may_reorder: bool) -> bool:
    """Return whether the call's results change when the arguments in `put_back` replace its own.

    With `may_reorder`, results that are only reordered do not count. Random draws are held constant, since they depend
    on an element's position.
    """
    if draws := all_draws(call.jaxpr):
        call = call.rewritten(HoldingStill(draws, 0.5), call.arguments)
    reference = Reference.of(call)
    others = call.on_one_device([put_back.get(at, values) for at, values in enumerate(call.values)], NO_NOISE)
    with call.options():
        leaves = compare(as_results(others), reference, None)
    for leaf, got, want in zip(leaves, others, reference.values):
        is_reordered = may_reorder and roughly_equal(np.sort(widen(got), None), np.sort(widen(want), None), want.dtype)
        if leaf.verdict is Verdict.WRONG and not is_reordered:
            return True
    return False


def _how_moved(ours: np.ndarray, theirs: np.ndarray, mesh: MeshSpec) -> str:
    for dim, count in _cuts(ours.shape, mesh):
        places = {block.tobytes(): at for at, block in enumerate(np.split(theirs, count, dim))}
        order = [places.get(block.tobytes()) for block in np.split(ours, count, dim)]
        if None not in order:
            return f"it has the baseline's blocks along dim {dim} in the order {order}, which changes the results"
    return "it has the baseline's values in other places, which changes the results"


def compare_arguments(
    call: TracedCall, baseline: Sequence[Any], paths: Sequence[str], results: Sequence[Any], earlier: ArgumentReport
) -> ArgumentReport:
    """Compare a call's arguments with those of its partner in the `baseline`.

    An argument that an `earlier` call has returned is skipped, because it was checked as a result of that call.
    """
    made = [on_host(result) for result in results if not is_key(result)]
    report = ArgumentReport(
        digests=earlier.digests | set(map(_digest, made)), types=earlier.types | {(x.shape, x.dtype) for x in made}
    )
    moved: dict[int, tuple[np.ndarray, np.ndarray]] = {}
    for at, (whole, theirs) in enumerate(zip(call.values, baseline)):
        if (
            is_key(whole)
            or _is_rounding(ours := fitted(whole, theirs.shape), theirs)
            or _digest(whole) in earlier.digests
        ):
            continue
        if ours.shape != whole.shape:  # A pmap's.
            ours, theirs = ours[0], theirs[0]
        factor = factor_between(widen(ours), widen(theirs), call.mesh_spec, ours.dtype) if _is_telling(theirs) else ""
        if how := _wrong_blocks(ours, theirs, call.mesh_spec) or (factor and f"it is {factor}"):
            report.wrong[paths[at]] = how
        elif np.array_equal(np.sort(widen(ours), None), np.sort(widen(theirs), None), equal_nan=True):
            moved[at] = ours, theirs
        elif (whole.shape, whole.dtype) not in earlier.types:
            report.unrelated.append(paths[at])
    if report.unrelated or report.wrong:  # Labels then have the same values by chance.
        moved = {at: pair for at, pair in moved.items() if len(np.unique(widen(pair[0]))) > pair[0].size / 2 > 4}
    put_back = {at: spread(theirs, call.values[at].shape) for at, (_, theirs) in moved.items()}
    if moved and _changes_results(call, put_back, all(_has_the_same_rows(*pair) for pair in moved.values())):
        report.wrong |= {paths[at]: _how_moved(*pair, call.mesh_spec) for at, pair in moved.items()}
    else:
        report.reordered = [paths[at] for at in moved]
    return report
