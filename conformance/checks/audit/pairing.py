"""Guesses which results are the new value of which arguments."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from ..engine.paths import UPDATED, Keys
from .compiling import Value

# A result, after the arguments whose new value it may be.
Pairs = Sequence[tuple[list[Value], Value]]


def _subtrees(values: Sequence[Value]) -> dict[Keys, list[Value]]:
    trees: dict[Keys, list[Value]] = defaultdict(list)
    for value in values:
        for depth in range(1, len(value.keys) + 1):
            trees[value.keys[:depth]].append(value)
    return trees


def _form(root: Keys, leaves: list[Value]) -> tuple:
    return tuple((leaf.keys[len(root) :], leaf.shape, leaf.dtype) for leaf in leaves)


def carried_state(inputs: Sequence[Value], outputs: Sequence[Value]) -> Iterator[tuple[list[Value], Value]]:
    """What was changed in place is known. The rest is guessed."""
    updated = {value.keys[:-1]: value for value in outputs if value.keys[-1] == UPDATED}
    for before in inputs:
        if before.keys in updated and before.shape == updated[before.keys].shape:
            yield [before], updated[before.keys]
    others = [value for value in inputs if value.keys not in updated]
    yield from _guessed(others, [value for value in outputs if value.keys[-1] != UPDATED])


def _guessed(inputs: Sequence[Value], outputs: Sequence[Value]) -> Iterator[tuple[list[Value], Value]]:
    """Pairs subtrees of the same structure, shapes and dtypes, the outermost first and otherwise in order.

    A bare array could be the successor of any argument of its shape, so it comes with all that are left.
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
            whole_arguments = [tree[0] for tree in free if len(tree[0].keys) == 2]
            if candidates := same_name + whole_arguments:
                yield candidates, leaves[0]
        elif free:
            taken.update(leaf.keys for leaf in (*free[0], *leaves))
            yield from (([before], after) for before, after in zip(free[0], leaves))
