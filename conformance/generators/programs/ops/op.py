"""One entry of the table of ops."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..model import Shape
from .draw import Draw, Params, nothing

Array = np.ndarray
Ints = Sequence[int]
ANY_RANK = (0, 1, 2, 3, 4)
MATRICES = (2, 3, 4)


def require(condition: Any) -> None:
    if not condition:
        raise ValueError("the parameters do not fit the operands")


@dataclass(frozen=True)
class Op:
    """An op that generated programs can use.

    `source` is a jax expression over the operands `{a}`, `{b}`, `{c}`, ... and the parameters that `draw` gives.

    It may use `{dtype}`, and `{lead}` for the `:, ` that precede dimension `{axis}`. An op with several results picks
    one by a parameter. NumPy computes the correct result with `reference`, else the text `plain`, else `source` itself.
    Bad parameters raise `ValueError` there. `traits` is made of these words:

    - `sums`: accumulates, so 16-bit floats would round.
    - `casts`: the result is cast to the program's dtype. `retypes`: it is constrained in a dtype of its own first.
    - `floats`: takes floating dtypes only. `small`: takes values from 0 to 100 only.
    - `inexact`: rounds, so it must come last. `opaque`: NumPy gives its shape, and one device its values.
    - `flat`: has no derivative. `forward-only`, `reverse-only`: has one kind. `unbatched`: jax cannot vmap it.
    - `gathers`: may communicate even between examples of a batch. `host`: calls back into Python.
    - `blocks`: makes a `shard_map` of its own. `body`: lives in one; see body.py.
    """

    name: str
    source: str
    draw: Callable[[Draw], Params] = nothing
    reference: Callable[..., Array] | None = None
    traits: str = ""
    ranks: tuple[int, ...] = (1, 2, 3, 4)
    weight: int = 2
    plain: str = ""
    # Ops that lower to the same instruction share a kind, and so its faults. Default: the name. "": too plain to blame.
    kind: str | None = None
    since: str = "0"  # The first jax that has it.
    derivative_since: str = "0"  # The first jax that can differentiate it, also under vmap, on one device.
    shaped: Callable[[Shape], Shape] | None = None  # Turns any shape into one that suits the first operand.
    marks: Callable[..., set[str]] | None = None  # Words for triggers, from operands and parameters: see traits.py.
    fits: Callable[..., bool] | None = None  # For what `plain` would accept and jax would not.

    def has(self, trait: str) -> bool:
        return trait in self.traits.split()
