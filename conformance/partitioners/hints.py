"""What the numbers say about a wrong result."""

import math
from collections import defaultdict
from typing import Any

import numpy as np

from shardcheck.meshes import MeshSpec
from shardcheck.meshes.placement import Block

from ..comparing.shards import block_of
from ..comparing.tolerances import differs, widen


def _factor_hint(got: np.ndarray, want: np.ndarray, mesh: MeshSpec, tolerance: float) -> str:
    sizes = {f"the size of axis {name!r}": size for name, size in mesh.sizes.items()} | {"the device count": mesh.size}
    for what, size in sizes.items():
        for factor, name in ((size, what), (math.sqrt(size), f"the square root of {what}")) if size > 1 else ():
            for scale, way, guess in (
                (1 / factor, "large", "a psum too many"),
                (factor, "small", "a pmean for a psum"),
            ):
                if not differs(got * scale, want, tolerance).any():
                    return f"the result is {factor:.3g} times too {way}, {name}: {guess}, or a local size for a global?"
    return ""


def hint(array: Any, want: np.ndarray, mesh: MeshSpec, tolerance: float) -> str:
    if array.shape != want.shape or array.dtype != want.dtype:
        return ""
    want, slack = widen(want), tolerance * 4
    replicas: dict[Block, list[np.ndarray]] = defaultdict(list)
    for shard in array.addressable_shards:
        replicas[block_of(shard.index, want.shape)].append(widen(shard.data))
    cut = lambda block: tuple(slice(*edges) for edges in block)
    same = lambda a, b: not differs(np.asarray(a), np.asarray(b), slack).any()
    if not all(same(copies[0], copy) for copies in replicas.values() for copy in copies):
        distinct = lambda copies: {copy.tobytes(): copy for copy in copies}.values()
        for combine, words in (
            (np.sum, "sum to the right value: a psum"),
            (np.mean, "average to the right value: a pmean"),
            (np.max, "have the right value as their maximum: a pmax"),
        ):
            if all(same(combine(list(distinct(copies)), 0), want[cut(block)]) for block, copies in replicas.items()):
                return f"the replicas {words} is missing, or leaves out an axis"
        return "replicas of the same block disagree: the result is declared replicated, but is not"
    got = widen(array)
    if np.isfinite(want).all() and not np.isfinite(got).all():
        return "the result has NaN or infinity where the reference is finite"
    if len(replicas) > 1 and all(any(same(c[0], want[cut(other)]) for other in replicas) for c in replicas.values()):
        return "the blocks are right but permuted: is the shard index taken in the order of the spec's axes?"
    if factor := _factor_hint(got, want, mesh, slack):
        return factor
    inside = np.zeros(want.shape, bool)
    for block in replicas:
        inside[
            tuple(slice(a + 1, b - 1) if b - a < size else slice(None) for (a, b), size in zip(block, want.shape))
        ] = True
    if len(replicas) > 1 and inside.any() and same(got[inside], want[inside]):
        return "only the edges of the blocks are wrong: is the halo missing, or sent the wrong way?"
    return ""
