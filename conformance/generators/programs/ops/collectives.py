"""Collectives on the shards of a value that is otherwise left to the compiler."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .draw import Draw, Params
from .op import Array, Ints, Op, require


def _axis(d: Draw) -> Params:
    """A mesh axis that divides dimension 0, and its size."""
    axis = d.pick([name for name, size in d.sizes.items() if d.shape[0] % size == 0] or list(d.sizes))
    return {"mesh_axis": axis, "ways": d.sizes[axis]}


def _shift(d: Draw) -> Params:
    params = _axis(d)
    return {**params, "pairs": tuple(enumerate(d.shuffled(range(params["ways"]))))}


def _permute(blocks: Array, pairs: Sequence[Ints]) -> Array:
    require(all(sorted(side) == list(range(len(blocks))) for side in zip(*pairs)))
    return blocks[[source for source, _ in sorted(pairs, key=lambda pair: pair[1])]]


def _op(name: str, body: str, combine: Callable, draw: Callable = _axis, traits: str = "") -> Op:
    """`combine` maps the stack of all devices' shards to the stack of their results."""

    def reference(a: Array, mesh_axis: str, ways: int, **params: Any) -> Array:
        return np.concatenate(list(combine(np.stack(np.split(a, ways)), **params)))

    source = f"on_blocks(lambda block: {body}, {{mesh_axis}}, {{a}})"
    return Op(name, source, draw, reference, f"blocks gathers {traits}", weight=1)


# fmt: off
OPS = (
    _op("psum", "lax.psum(block, {mesh_axis})", lambda blocks: [blocks.sum(0)] * len(blocks), traits="sums"),
    _op("all_gather", "lax.all_gather(block, {mesh_axis}, tiled=True)",
        lambda blocks: [np.concatenate(blocks)] * len(blocks)),
    _op("ppermute", "lax.ppermute(block, {mesh_axis}, {pairs})", _permute, _shift),
    _op("axis_index", "block + lax.axis_index({mesh_axis}).astype({dtype})",
        lambda blocks: [block + number for number, block in enumerate(blocks)]),
)
# fmt: on
