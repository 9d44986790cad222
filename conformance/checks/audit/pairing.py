"""Guesses which results are the new value of which arguments."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from ...jaxpr.carrying import Carrying
from ...jaxpr.dataflow import Dependence, from_gradients
from ...jaxpr.reading import Place, name_of
from ..engine.paths import UPDATED, Keys
from .compiling import Compiled, Value

_LAYERS = ("dot_general", "conv_general_dilated", "ragged_dot_general")
# Each pair has the arguments that a result may be the new value of, and then that result.
Pairs = Sequence[tuple[list[Value], Value]]


def _subtrees(values: Sequence[Value]) -> dict[Keys, list[Value]]:
    trees: dict[Keys, list[Value]] = defaultdict(list)
    for value in values:
        for depth in range(1, len(value.keys) + 1):
            trees[value.keys[:depth]].append(value)
    return trees


def _form(root: Keys, leaves: list[Value]) -> tuple:
    return tuple((leaf.keys[len(root) :], leaf.shape, leaf.dtype) for leaf in leaves)


class _Lineage:
    """Tells a state's new value from a layer's activations, which also have the shape of what went in."""

    def __init__(self, jaxpr: Any):
        self._jaxpr, self._carried = jaxpr, Carrying(jaxpr).results
        self._from_gradient = from_gradients(jaxpr).results

    def _goes_through_a_layer(self, before: Value, after: Value) -> bool:
        marks = [position == before.position for position in range(len(self._jaxpr.in_avals))]
        reached = Dependence(self._jaxpr, lambda place: False, marks)

        def is_layer(place: Place) -> bool:
            return name_of(place[-1]) in _LAYERS and any(reached.operands_of(place))

        return Dependence(self._jaxpr, is_layer).results[after.position]

    def may_succeed(self, before: Value, after: Value) -> bool:
        """Return whether the result `after` can be the new value of the argument `before`."""
        has_its_name = before.keys[-1] == after.keys[-1] and not after.keys[-1].strip("[]").isdigit()
        if has_its_name or before.donated or self._from_gradient[after.position]:
            return True
        return before.position in self._carried[after.position] and not self._goes_through_a_layer(before, after)


def carried_state(step: Compiled, jaxpr: Any) -> Pairs:
    """Pair each result that is state with the arguments that it may be the new value of.

    The pairs are known for arguments that were changed in place. The rest are guessed from the pytrees and the `jaxpr`.
    """
    inputs, outputs, lineage = step.inputs, step.outputs, _Lineage(jaxpr)
    updated = {value.keys[:-1]: value for value in outputs if value.keys[-1] == UPDATED}
    pairs = [
        ([old], updated[old.keys]) for old in inputs if old.keys in updated and old.shape == updated[old.keys].shape
    ]
    others = [value for value in inputs if value.keys not in updated]
    for candidates, after in _guessed(others, [value for value in outputs if value.keys[-1] != UPDATED]):
        if kept := [before for before in candidates if lineage.may_succeed(before, after)]:
            pairs.append((kept, after))
    return pairs


def _guessed(inputs: Sequence[Value], outputs: Sequence[Value]) -> Iterator[tuple[list[Value], Value]]:
    """Pair subtrees of the same structure, shapes and dtypes, the outermost first and otherwise in order.

    A bare array could be the new value of any argument of its shape, so it is paired with all remaining candidates.
    """
    by_form: dict[tuple, list[list[Value]]] = defaultdict(list)
    for root, leaves in _subtrees(inputs).items():
        by_form[_form(root, leaves)].append(leaves)
    taken: set[Keys] = set()
    for root, leaves in sorted(_subtrees(outputs).items(), key=lambda item: (-len(item[1]), len(item[0]))):
        if any(leaf.keys in taken for leaf in leaves):
            continue
        free = [tree for tree in by_form[_form(root, leaves)] if not any(leaf.keys in taken for leaf in tree)]
        if free and root == leaves[0].keys:
            same_name = [tree[0] for tree in free if tree[0].keys[-1] == root[-1]]
            whole_arguments = [
                tree[0] for tree in free if len(tree[0].keys) == 1 + (tree[0].keys[0] in ("args", "kwargs"))
            ]
            if candidates := same_name + whole_arguments:
                yield candidates, leaves[0]
        elif free:
            taken.update(leaf.keys for leaf in (*free[0], *leaves))
            yield from (([before], after) for before, after in zip(free[0], leaves))
