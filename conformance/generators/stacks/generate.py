"""Draws valid stacks, and changes one choice of a stack."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from packaging.version import Version

from ..programs.choices import Choices
from .constructs import CONSTRUCTS
from .context import Context
from .cores import CORES
from .idioms import IDIOMS
from .layer import Layer
from .model import LAYERS, MESHES, MOST_EAGER_LEVELS, OPTIONS, TYPES, Stack, StackLevel
from .operands import OPERANDS
from .tops import TOPS
from .transforms import TRANSFORMS

MOST_LEVELS = 4
# Tracing and lowering shows most faults of jax's Python, at a third of the cost of a run.
_STAGES = ("run",) * 3 + ("lowered",) * 14 + ("eager",) * 3


def kinds_of(layers: Iterable[Layer]) -> list[str]:
    return list(dict.fromkeys(layer.kind for layer in layers))


def _pick_by_kind(choices: Choices, layers: Sequence[Layer]) -> Layer:
    """Picks a kind and then a layer, so that a feature with many options is no likelier than one with few."""
    kind = choices.pick(kinds_of(layers))
    return choices.pick([layer for layer in layers if layer.kind == kind])


def random_level(choices: Choices, context: Context, layers: Iterable[Layer]) -> StackLevel | None:
    """Draws a level from these layers, or returns None if none is valid in this context."""
    fitting = [layer for layer in layers if layer.fits(context)]
    if not fitting:
        return None
    name = _pick_by_kind(choices, fitting).name
    forms = (
        [form for form in OPERANDS.values() if StackLevel(name, form.name).fits(context)] if choices.chance(40) else []
    )
    return StackLevel(name, _pick_by_kind(choices, forms).name if forms else "")


def random_setting(choices: Choices) -> Stack:
    """Draws a stack that has no levels yet."""
    stack = Stack(
        (),
        types=choices.pick([*TYPES, "auto", "auto", "explicit", "explicit", "auto_context", "mixed"]),
        mesh=choices.pick(MESHES) if choices.chance(20) else MESHES[0],
        stage=choices.pick(_STAGES),
        option=choices.pick(list(OPTIONS)) if choices.chance(10) else "",
    )
    return replace(stack, top=choices.pick([top for top in TOPS if replace(stack, top=top).is_valid()]))


def with_level(stack: Stack, choices: Choices, layers: Iterable[Layer]) -> Stack | None:
    """Adds one of these layers as the innermost level, or returns None if none is valid there."""
    *_, context = stack.contexts()
    level = random_level(choices, context, layers)
    return replace(stack, levels=(*stack.levels, level)) if level else None


def with_random_core(stack: Stack, choices: Choices) -> Stack:
    *_, context = stack.contexts()
    return replace(stack, core=choices.pick([name for name, core in CORES.items() if core.fits(context)]))


def random_stack(choices: Choices, most_levels: int = MOST_LEVELS) -> Stack:
    """Draws a stack with at least one construct if any fits. A third of its other levels are constructs too."""
    stack = random_setting(choices)
    depth = choices.integer(1, min(most_levels, MOST_EAGER_LEVELS) if stack.stage == "eager" else most_levels)
    construct_at = choices.integer(0, depth - 1)
    for position in range(depth):
        layers = CONSTRUCTS if position == construct_at or choices.chance(33) else TRANSFORMS
        stack = with_level(stack, choices, layers.values()) or stack
    return with_random_core(stack, choices)


def random_stack_for(release: str, choices: Choices, most_levels: int = MOST_LEVELS) -> Stack:
    """Draws a stack that uses only what this release of jax has. A third have an idiom as their core."""
    while True:
        stack = random_stack(choices, most_levels)
        if choices.chance(33):
            stack = replace(stack, core=choices.pick(list(IDIOMS)))
        if stack.is_valid() and Version(stack.first_release).release <= Version(release).release:
            return stack


def varied(stack: Stack, choices: Choices) -> Stack:
    """Returns the stack with one choice changed, or with one level added or removed. The result may be invalid."""
    levels, at = list(stack.levels), choices.integer(0, len(stack.levels))
    change = choices.pick(("level", "level", "level", "operands", "add", "drop", "core", "setting", "setting"))
    if change == "core":
        return replace(stack, core=choices.pick(list(CORES)))
    if change == "setting":
        field = choices.pick(("top", "top", "types", "types", "mesh", "stage", "option"))
        return replace(stack, **{field: getattr(random_setting(choices), field)})
    if change == "operands":
        levels[at : at + 1] = [StackLevel(level.name, choices.pick(["", *OPERANDS])) for level in levels[at : at + 1]]
    elif change == "drop":
        del levels[at : at + 1]
    else:
        is_added = change == "add" and len(levels) < MOST_LEVELS
        levels[at : at + (not is_added)] = [StackLevel(choices.pick(list(LAYERS)))]
    return replace(stack, levels=tuple(levels[:MOST_LEVELS]))
