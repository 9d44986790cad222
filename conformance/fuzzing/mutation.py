"""Mutates a program into similar ones."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ..generators.programs.choices import Choices
from ..generators.programs.model import Index, Program, Transform, with_item
from ..generators.programs.ops import OPS
from ..generators.programs.ops.draw import Draw
from ..generators.programs.reference import value_shapes
from ..generators.programs.validity import is_valid


def _moved(index: Any, choices: Choices) -> Any:
    if not isinstance(index, Index) or not index.traced:
        return index
    move = lambda at: max(min(at, 0), at + choices.integer(-2, 3))  # No new negatives: not every op takes them.
    return replace(index, at=tuple(map(move, index.at)) if isinstance(index.at, tuple) else move(index.at))


def other_data(program: Program, count: int) -> Iterator[Program]:
    """Yields up to `count` copies of a program with other data and indices. They compile to the same code."""
    for seed in range(program.seed + 1, program.seed + 1 + count):
        choices = Choices.seeded("data", seed, program)
        moved = lambda step, choices=choices: {name: _moved(value, choices) for name, value in step.params.items()}
        steps = tuple(replace(step, params=moved(step)) for step in program.steps)
        candidates = replace(program, seed=seed, steps=steps), replace(program, seed=seed)
        yield from [candidate for candidate in candidates if is_valid(candidate)][:1]


def _other_spec(program: Program, choices: Choices) -> Program:
    shapes, count = value_shapes(program), len(program.inputs)
    number = choices.integer(0, len(shapes) - 1)
    spec = choices.spec(program.mesh.sizes, shapes[number], even=bool(program.explicit))
    if number < count:
        return replace(program, inputs=with_item(program.inputs, number, replace(program.inputs[number], spec=spec)))
    step = replace(program.steps[number - count], spec=spec)
    return replace(program, steps=with_item(program.steps, number - count, step))


def _other_params(program: Program, choices: Choices) -> Program:
    position = choices.integer(0, len(program.steps) - 1)
    step = program.steps[position]
    draw = Draw(choices, value_shapes(program)[step.args[0]], program.mesh.sizes, even=bool(program.explicit))
    params, inputs = OPS[step.op].draw(draw), program.inputs
    for number, shape in zip(step.args[1:], draw.operands):
        if number < len(inputs):
            inputs = with_item(inputs, number, replace(inputs[number], shape=shape, placed=()))
    steps = with_item(program.steps, position, replace(step, params=params))
    return replace(program, inputs=inputs, steps=steps, out=program.out and ())


def _differentiated(program: Program, choices: Choices) -> Program:
    transforms = (*program.transforms, Transform("grad", choices.integer(0, len(program.inputs) - 1)))
    return replace(program, transforms=transforms, out=None if program.explicit else ())


def varied(program: Program, choices: Choices) -> Program | None:
    """Returns a valid program that differs in one spec, in one op's parameters, or by a gradient, or else None."""
    for _ in range(10):
        change = choices.pick((_other_spec, _other_spec, _other_params, _other_params, _differentiated))
        relative = change(program, choices)
        if relative != program and is_valid(relative):
            return relative
    return None
