"""One choice in a stack: a construct, a transform, the function in the middle, or how operands are passed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from shardcheck.meshes.placement import Spec

from .context import Context


@dataclass(frozen=True, eq=False)
class Layer:
    """The layers of one `kind` are one feature of jax, with different options.

    Attributes:
        text: An expression in `x`, `w` and the next function inwards, `f`. `Context.words` has its `$names`. The
            reference leaves out `<<this>>`, takes `<<not this||but this>>`, and drops a construct that has neither.
        fits: Whether it is valid in a context. Each condition is a rule of jax's types, a refusal that jax documents,
            or what keeps the reference equal.
        enter: The context of `f`.
        since: The first release that has its API.
        takes: `trees` if `x`, `w` and the result may be pytrees, `tuples` if only `x` and the result may be, and only
            of like arrays, and `refs` if they may hold refs too.
        may_close_over: `f` may use traced values from outside.
        is_transparent: It hands `x` to `f`, and the result back, so that the placement of both shows through it.
        places_result, places_operand: Where it promises that its result is, and the gradient of `x`.
    """

    name: str
    kind: str
    text: str
    fits: Callable[[Context], Any] = lambda context: True
    enter: Callable[[Context], Context] = lambda context: context
    since: str = "0"
    takes: Literal["arrays", "tuples", "trees", "refs"] = "arrays"
    may_close_over: bool = True
    is_transparent: bool = False
    places_result: Callable[[Context], Spec] | None = None
    places_operand: Callable[[Context], Spec] | None = None


def by_name(*layers: Layer) -> dict[str, Layer]:
    return {layer.name: layer for layer in layers}
