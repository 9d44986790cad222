"""Guesses the cause of a wrong result from its values. A cause is suggested only if the program has an op for it."""

import math
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import numpy as np

from shardcheck.meshes import MeshSpec
from shardcheck.meshes.placement import Block

from ...judging.judge import block_of
from ...judging.measures import roughly_equal, widen

_COMBINATIONS = (
    (np.sum, "sum to the right value: a psum"),
    (np.mean, "average to the right value: a pmean"),
    (np.max, "have the right value as their maximum: a pmax"),
)


def _cut(block: Block) -> tuple[slice, ...]:
    return tuple(slice(*edges) for edges in block)


def factor_between(got: np.ndarray, want: np.ndarray, mesh: MeshSpec, dtype: Any) -> str:
    """Describe a factor between two arrays that comes from the mesh, or return an empty string if there is none.

    An example is `4 times too large, the size of axis 'data'`.
    """
    sizes = {mesh.size: "the device count"}
    for size in mesh.shape:
        sizes[size] = f"the size of axis {' or '.join(repr(name) for name in mesh.names if mesh.sizes[name] == size)}"
    for size, what in sorted(sizes.items()):
        if size == 1 or not want.any():
            continue
        for factor, name in ((size, what), (math.sqrt(size), f"the square root of {what}")):
            if roughly_equal(got / factor, want, dtype):
                return f"{factor:.3g} times too large, {name}"
            if roughly_equal(got * factor, want, dtype):
                return f"{factor:.3g} times too small, {name}"
    return ""


def _about_replicas(replicas: dict[Block, list[np.ndarray]], want: np.ndarray, dtype: Any) -> str:
    """Return a hint if replicas disagree. It names the missing collective if one would give the correct value."""
    distinct = {block: list({copy.tobytes(): copy for copy in copies}.values()) for block, copies in replicas.items()}
    if all(len(copies) == 1 for copies in distinct.values()):
        return ""
    for combine, words in _COMBINATIONS:
        if all(roughly_equal(combine(copies, 0), want[_cut(block)], dtype) for block, copies in distinct.items()):
            return f"the replicas {words} is missing, or leaves out an axis"
    return "replicas of the same block disagree: the result is declared replicated, but is not"


def _with_suspects(finding: str, primitives: Collection[str] | None, suspects: dict[tuple[str, ...], str]) -> str:
    """Add to a finding the questions that fit the program's primitives, or all of them if those are unknown.

    `suspects` maps prefixes of primitive names to a question. Only a program with a `shard_map` fits.
    """
    questions = [
        question
        for starts, question in suspects.items()
        if primitives is None or ("shard_map" in primitives and any(name.startswith(starts) for name in primitives))
    ]
    return f"{finding}: {', or '.join(questions)}?" if questions else finding


def _about_blocks(
    blocks: list[Block], got: np.ndarray, want: np.ndarray, dtype: Any, primitives: Collection[str] | None
) -> str:
    """Return a hint if the shards repeat each other, are permuted, or are wrong only at their edges."""
    held = [got[_cut(block)] for block in blocks]
    if all(np.array_equal(want[_cut(block)], want[_cut(blocks[0])]) for block in blocks):
        return ""
    if all(np.array_equal(values, held[0]) for values in held):
        suspects = {
            ("random",): "do all devices use the same key",
            ("iota", "dynamic"): "is the block's offset missing",
        }
        if primitives and "axis_index" in primitives:  # The program does tell its devices apart.
            suspects = {}
        return _with_suspects("every block repeats the first", primitives, suspects)
    unmatched = [want[_cut(block)] for block in blocks]
    for values in held:
        match = next((at for at, due in enumerate(unmatched) if roughly_equal(values, due, dtype)), None)
        if match is not None:
            del unmatched[match]
    if not unmatched:
        suspects = {("axis_index",): "is the shard index taken in the order of the spec's axes"}
        return _with_suspects("the blocks are right but permuted", primitives, suspects)
    inside = np.zeros(want.shape, bool)
    for block in blocks:
        inner = [(a + 1, b - 1) if b - a < size else (a, b) for (a, b), size in zip(block, want.shape)]
        inside[_cut(tuple(inner))] = True
    if want[inside].any() and roughly_equal(got[inside], want[inside], dtype):
        suspects = {("ppermute", "conv_", "reduce_window"): "is the halo missing, or sent the wrong way"}
        return _with_suspects("only the edges of the blocks are wrong", primitives, suspects)
    return ""


def hint(array: Any, want: np.ndarray, mesh: MeshSpec, primitives: Collection[str] | None = None) -> str:
    """Return a guess at why `array` differs from `want`, or an empty string.

    `primitives` names the program's primitives. Pass None unless its jaxpr shows everything that it does.
    """
    dtype = want.dtype
    if (array.shape, array.dtype) != (want.shape, dtype):
        return ""
    replicas: dict[Block, list[np.ndarray]] = defaultdict(list)
    for shard in array.addressable_shards:
        if shard.data.shape != want[shard.index].shape:
            return ""
        replicas[block_of(shard.index, want.shape)].append(widen(shard.data))
    got, want = widen(array), widen(want)
    if words := _about_replicas(replicas, want, dtype):
        return words
    if np.isfinite(want).all() and not np.isfinite(got).all():
        return "the result has NaN or infinity where the reference is finite"
    if factor := factor_between(got, want, mesh, dtype):
        suspects = {
            ("psum", "reduce_scatter"): "a psum for a pmean or the reverse",
            ("div",): "a local size for a global one",
        }
        return _with_suspects(f"the result is {factor}", primitives, suspects)
    return _about_blocks(list(replicas), got, want, dtype, primitives) if len(replicas) > 1 else ""
