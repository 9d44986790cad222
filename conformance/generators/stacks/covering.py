"""Lists the pairs of choices that the suite's stacks must cover, and searches for few stacks that cover them all."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from ..programs.choices import Choices
from .constructs import CONSTRUCTS
from .generate import kinds_of, random_setting, varied, with_level, with_random_core
from .idioms import IDIOMS
from .model import LAYERS, MESHES, STAGES, Stack, StackLevel
from .operands import OPERANDS
from .source import result_specs
from .transforms import TRANSFORMS

Pair = tuple[str, ...]
Triple = tuple[str, str, str]  # Three kinds, from the outside in.
_CLIMBING_STEPS = 400
_DRAWS_FOR_A_TRIPLE = 300
_SHARD_MAPS = [kind for kind in kinds_of(CONSTRUCTS.values()) if kind.endswith("shard_map")]


def _construct_and_transform(outer: StackLevel, inner: StackLevel) -> Pair | None:
    """For a construct and a transform, returns the construct's kind, the transform's name, and how they nest."""
    if outer.name in CONSTRUCTS and inner.name in TRANSFORMS:
        return outer.layer.kind, inner.name, "inside"
    if outer.name in TRANSFORMS and inner.name in CONSTRUCTS:
        return inner.layer.kind, outer.name, "around"
    return None


def _traced_pairs(stack: Stack) -> Iterator[Pair]:
    mesh, core = stack.mesh.name, f"core {stack.core}"
    forms = [OPERANDS[level.operands] for level in stack.levels if level.operands]
    yield from itertools.combinations((core, stack.top, stack.types, mesh), 2)
    for form in forms:
        yield from ((f"passing {form.name}", other) for other in (stack.top, stack.types))
        yield f"passing {form.kind}", mesh
    for level in stack.levels:
        yield from ((level.name, setting) for setting in (stack.top, stack.types))
        others = (core, mesh, stack.option, *(form.kind for form in forms))
        yield from (("any", level.layer.kind, other) for other in others)
    for outer, inner in itertools.combinations(stack.levels, 2):
        yield from (("with", outer.name, inner.layer.kind), ("with", inner.name, outer.layer.kind))


def _central_pairs(stack: Stack) -> Iterator[Pair]:
    """Yields the pairs that must also be covered under a gradient, since most faults need one."""
    is_old = stack.types == "auto"  # The only types that older releases have.
    yield "core", stack.core, stack.types
    for level in stack.levels:
        yield "passing", level.operands, level.layer.kind
        if level.name in CONSTRUCTS and is_old:
            yield from (("auto", level.layer.kind, other) for other in (f"core {stack.core}", level.operands))
    for outer, inner in itertools.pairwise(stack.levels):
        yield "next", outer.layer.kind, inner.layer.kind
    for outer, inner in itertools.combinations(stack.levels, 2):
        if outer.operands == "unused_call" and inner.name in CONSTRUCTS:  # Its rules then get symbolic zeros.
            yield "unused", inner.name
        if meeting := _construct_and_transform(outer, inner):
            yield "meets", *meeting
            if is_old:
                yield "auto", *meeting


def _run_pairs(stack: Stack) -> Iterator[Pair]:
    yield from (("run", stack.core), ("run", stack.mesh.name, stack.types))
    if stack.types.startswith("reduced"):
        yield "run", stack.core, stack.types
    for level in stack.levels:
        yield "run", level.name
        if level.name in CONSTRUCTS:
            yield from (("run", level.layer.kind, other) for other in (level.operands, stack.types))
    for outer, inner in itertools.combinations(stack.levels, 2):
        if (outer.name in CONSTRUCTS) != (inner.name in CONSTRUCTS):
            yield "run", *sorted([outer.layer.kind, inner.layer.kind])


def _placed_pairs(stack: Stack) -> Iterator[Pair]:
    """Each construct that says where a result on Auto axes is, and each transform that this shows through."""
    if stack.outside().auto and result_specs(stack)[0] is not None:
        edge = next(at for at, level in enumerate(stack.levels) if not level.layer.is_transparent)
        yield "run", "placed", stack.levels[edge].name, stack.types
        yield from (("run", "placed", level.name, stack.top) for level in stack.levels[:edge])


def _eager_pairs(stack: Stack) -> Iterator[Pair]:
    yield "eager", stack.top, stack.types
    for level in stack.levels:
        yield from (("eager", level.layer.kind), ("eager", level.operands))
        if level.name in CONSTRUCTS:
            yield "eager", level.layer.kind, stack.top
    if stack.levels and stack.levels[0].layer.kind in _SHARD_MAPS and stack.top == "forward":  # It has its own tracer.
        inner = [level.layer.kind for level in stack.levels[1:]]
        yield from (("eager", "body", kind) for kind in inner)
        if not inner and stack.levels[0].name == "shard_map" and stack.types == "auto":
            yield "eager", "body", f"core {stack.core}"


def pairs_in(stack: Stack) -> set[Pair]:
    """Returns the pairs that a stack covers. docs/families.md describes which choices must be combined."""
    pairs, central = set(_traced_pairs(stack)), set(_central_pairs(stack))
    if stack.stage != "lowered":
        pairs.update(_placed_pairs(stack), [("run", stack.top, stack.types)])
        central.update(_run_pairs(stack))
    pairs |= central
    if "grad" in stack.top:
        pairs.update((*pair, "under grad") for pair in central)
    if stack.stage == "eager":
        pairs.update(_eager_pairs(stack))
    return pairs


def _cost(stack: Stack) -> float:
    """Estimates a stack's relative running time. Each derivative doubles the program."""
    *_, innermost = stack.contexts()
    size = 3 + 2 ** len(innermost.derivatives) * (1 + len(stack.levels) / 4)
    return size * {"lowered": 1, "run": 3.5, "eager": 8}[stack.stage]


def _stage_for(pair: Pair) -> str:
    return pair[0] if pair[0] in STAGES else "lowered"


def _improved(stack: Stack, pair: Pair, left: set[Pair], choices: Choices) -> Stack:
    """Changes one choice at a time, and keeps a change if the stack has `pair` and is worth no less for its cost."""
    # A run is paid for mostly by the pairs that no cheaper stack can cover.
    due = left if stack.stage == "lowered" else {other for other in left if _stage_for(other) == stack.stage}

    def worth(candidate: Stack) -> float:
        pairs = pairs_in(candidate)
        return (len(pairs & due) + len(pairs & left) / 20) / _cost(candidate) if pair in pairs else 0

    best = worth(stack)
    for _ in range(_CLIMBING_STEPS):
        other = varied(stack, choices)
        if other.stage == stack.stage and other.is_valid() and (value := worth(other)) >= best:
            stack, best = other, value
    return stack


def covering(wanted: dict[Pair, Stack], choices: Choices) -> Iterator[Stack]:
    """Stacks that together have all the `wanted` pairs, each of which comes with a stack that has it.

    It is greedy: for the first pair that is left, it improves that pair's own stack by hill climbing. The costly
    stages go first, since a stack that is run also covers all that it would cover if it were only lowered.
    """
    left = set(wanted)
    for pair in sorted(choices.shuffled(sorted(wanted)), key=lambda pair: -STAGES.index(_stage_for(pair))):
        if pair in left:
            stack = _improved(replace(wanted[pair], stage=_stage_for(pair)), pair, left, choices)
            left -= pairs_in(stack)
            yield stack


def idiom_stacks() -> Iterator[Stack]:
    """Each idiom under a gradient, in the three places where its types say something about sharding."""
    places = ("explicit", ()), ("explicit", (StackLevel("vmap_rows"),)), ("auto", (StackLevel("shard_map"),))
    for idiom, (types, levels) in itertools.product(IDIOMS, places):
        stack = Stack(levels, idiom, "grad", types, stage="lowered")
        if stack.is_valid():
            yield stack


def triples_among(stacks: Iterable[Stack]) -> Iterator[Triple]:
    """Each construct with two transforms, in every order whose pairs can nest. The `stacks` show which can."""
    kinds = ([level.layer.kind for level in stack.levels] for stack in stacks)
    nesting = {pair for each in kinds for pair in itertools.combinations(each, 2)}
    transforms = kinds_of(TRANSFORMS.values())
    for construct, outer, inner in itertools.product(kinds_of(CONSTRUCTS.values()), transforms, transforms):
        for triple in ((construct, outer, inner), (outer, construct, inner), (outer, inner, construct)):
            if nesting.issuperset(itertools.combinations(triple, 2)):
                yield triple


def _with_kinds(kinds: Sequence[str], choices: Choices) -> Stack | None:
    stack: Stack | None = replace(
        random_setting(choices), mesh=MESHES[0], stage="run" if choices.chance(10) else "lowered"
    )
    for kind in kinds:
        stack = stack and with_level(stack, choices, [layer for layer in LAYERS.values() if layer.kind == kind])
    return stack and with_random_core(stack, choices)


def stack_with(triple: Triple) -> Stack | None:
    """Returns a stack with these three kinds, and seeded other choices, or None if none is found.

    A construct that needs a `shard_map` body gets a `shard_map` around it.
    """
    choices = Choices.seeded(*triple)
    for draw in range(_DRAWS_FOR_A_TRIPLE):
        kinds = list(triple)
        if draw > _DRAWS_FOR_A_TRIPLE // 5:
            kinds.insert(choices.integer(0, 2), choices.pick(_SHARD_MAPS))
        if stack := _with_kinds(kinds, choices):
            return stack
    return None
