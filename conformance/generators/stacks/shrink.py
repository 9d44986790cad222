"""Makes a failing stack smaller."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from .model import LAYERS, Stack, StackLevel

_PLAINEST = Stack(())


def _with_levels_changed(stack: Stack) -> Iterator[Stack]:
    for at in range(len(stack.levels)):
        yield replace(stack, levels=stack.levels[:at] + stack.levels[at + 1 :])
    for at, level in enumerate(stack.levels):
        first_of_kind = next(layer.name for layer in LAYERS.values() if layer.kind == level.layer.kind)
        for plainer in (StackLevel(level.name), StackLevel(first_of_kind, level.operands)):
            yield replace(stack, levels=(*stack.levels[:at], plainer, *stack.levels[at + 1 :]))


def _simpler(stack: Stack) -> Iterator[Stack]:
    """Yields simpler stacks. Each moves one choice towards the start of its table, so shrinking cannot cycle."""
    yield replace(stack, top=_PLAINEST.top)
    yield from _with_levels_changed(stack)
    for field in ("core", "option", "mesh", "types"):
        yield replace(stack, **{field: getattr(_PLAINEST, field)})
    if stack.top != _PLAINEST.top:
        yield replace(stack, top="grad")
    if stack.types in ("mixed", "mixed_tuple", "reduced_w", "reduced_both"):
        yield replace(stack, types="explicit")
    if stack.stage == "eager":
        yield replace(stack, stage="run")


def shrink_stack(stack: Stack, still_fails: Callable[[Stack], bool]) -> Stack:
    """Takes the first simpler stack that is valid and still fails, until there is none."""
    tried = {stack}
    while True:
        for candidate in _simpler(stack):
            if candidate not in tried and candidate.is_valid():
                tried.add(candidate)
                if still_fails(candidate):
                    stack = candidate
                    break
        else:
            return stack
