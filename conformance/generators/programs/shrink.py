"""Makes a failing program smaller. It works on the data, so a program that aborts shrinks like any other.

`size` is the order. A candidate is tried only if it is valid and strictly smaller, so shrinking ends. Each pass
lowers one entry of the size, and keeps those before it.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from shardcheck.meshes import MeshSpec
from shardcheck.meshes.placement import Spec, divides, used_axes, without_axis

from .model import Index, Input, Program, Step, with_item
from .reference import value_shapes
from .validity import is_valid

Pass = Callable[[Program], Iterator[Program]]


def _magnitude(value: Any) -> int:
    if isinstance(value, Index):
        return _magnitude(value.at) + value.traced + (value.dtype != "int32")
    if isinstance(value, tuple):
        return sum(map(_magnitude, value))
    return abs(value) if isinstance(value, int) else 0


def size(program: Program) -> tuple[int, ...]:
    specs = program.all_specs
    return (
        len(program.transforms),
        sum(name != "constrain" for name in program.ops),
        len(program.steps),
        bool(program.explicit) + program.local + sum(item.shared for item in program.inputs),
        (program.dtype != "float32") + program.x64 + bool(program.seed),
        program.mesh.size + len(program.mesh.names) + (not program.mesh.in_order),
        sum(len(used_axes(spec or ())) for spec in specs) + sum(spec is not None for spec in program.constraints),
        sum(_magnitude(value) for step in program.steps for value in step.params.values()),
        sum(math.prod(item.shape) for item in program.inputs),
    )


def _rebuilt(program: Program, values: list[Input | Step], result: int) -> Program:
    """Keeps what `result` needs, and numbers it inputs first."""
    live = {result}
    for number in range(result, -1, -1):
        if number in live:
            live.update(getattr(values[number], "args", ()))
    inputs = {n: value for n, value in enumerate(values) if n in live and isinstance(value, Input)}
    steps = {n: value for n, value in enumerate(values) if n in live and isinstance(value, Step)}
    new = {old: number for number, old in enumerate([*inputs, *steps])}
    return replace(
        program,
        inputs=tuple(inputs.values()),
        steps=tuple(replace(step, args=tuple(new[arg] for arg in step.args)) for step in steps.values()),
        transforms=tuple(
            replace(t, number=new.get(t.number, 0)) if t.kind in ("grad", "jvp") else t for t in program.transforms
        ),
    )


def _with_outputs(program: Program) -> Iterator[Program]:
    """Yields the program with several result specs, since the result's shape may no longer fit the old one."""
    yield replace(program, out=None)
    yield program
    yield replace(program, out=())


def fewer_transforms(program: Program) -> Iterator[Program]:
    for position in range(len(program.transforms)):
        less = replace(program, transforms=program.transforms[:position] + program.transforms[position + 1 :])
        if less.leading == program.leading:
            yield from _with_outputs(less)
            continue
        for dim in range(len(program.leading)):
            cut = lambda spec, dim=dim: spec[:dim] + spec[dim + 1 :]
            inputs = tuple(replace(item, placed=cut(item.placed)) for item in program.inputs)
            yield replace(less, inputs=inputs, out=None if program.explicit else cut(program.out or ()))


def fewer_steps(program: Program) -> Iterator[Program]:
    values: list[Input | Step] = [*program.inputs, *program.steps]
    shapes, first, last = value_shapes(program), len(program.inputs), len(values) - 1

    def changed(number: int, value: Input | Step) -> Program:
        return _rebuilt(program, [*values[:number], value, *values[number + 1 :]], last)

    for number in range(first, last):
        yield from _with_outputs(_rebuilt(program, values, number))
    for number in range(last - 1, first - 1, -1):
        yield changed(number, Input(shapes[number], values[number].spec))
        if program.local:
            yield changed(number, replace(program.inputs[0], shape=shapes[number]))
        if program.mode == "manual":
            yield changed(number, Input(shapes[number], shared=True))
    for number in range(first, last):
        if values[number].spec is None:  # The layout that propagation gave it may be what matters.
            for spec in _likely_specs(program, len(shapes[number])):
                yield changed(number, Input(shapes[number], spec))
    for number, step in enumerate(program.steps, first):
        for arg in step.args:
            if step.op != "constrain" and shapes[arg] == shapes[number]:
                yield changed(number, Step("constrain", (arg,), spec=step.spec))
        if step.op == "constrain" and step.spec is None and number < last:
            rewire = lambda s, old=number, new=step.args[0]: replace(
                s, args=tuple(new if a == old else a for a in s.args)
            )
            yield _rebuilt(program, [*program.inputs, *map(rewire, program.steps)], last)


def _likely_specs(program: Program, rank: int) -> list[Spec]:
    known = program.all_specs
    entries = dict.fromkeys(entry for spec in known for entry in spec or () if entry)
    whole = [spec for spec in known if spec and len(spec) == rank and used_axes(spec)]
    return list(dict.fromkeys([*whole, *((None,) * dim + (entry,) for entry in entries for dim in range(rank))]))[:10]


def _relaxed(program: Program, axis: str | None, only: int | None = None) -> Program:
    """Takes `axis` out of the specs, or with None drops them. `only` picks one spec by its position."""
    positions = itertools.count()

    def change(spec: Spec | None) -> Spec | None:
        if only not in (next(positions), None) or spec is None:
            return spec
        return without_axis(spec, axis) if axis else None

    inputs = tuple(replace(item, spec=change(item.spec), placed=change(item.placed) or ()) for item in program.inputs)
    steps = tuple(replace(step, spec=change(step.spec)) for step in program.steps)
    is_free = program.out is None and (steps[-1].spec is not None or bool(program.explicit))
    return replace(program, inputs=inputs, steps=steps, out=None if is_free else change(program.out) or ())


def fewer_constraints(program: Program) -> Iterator[Program]:
    for position in range(2 * len(program.inputs) + len(program.steps) + 1):
        yield from (_relaxed(program, axis, position) for axis in (None, *program.mesh.names))


def _on_axes(value: Any, kept: dict[str, int]) -> Any:
    """Takes the other axes out of a tuple of axis names."""
    is_axes = isinstance(value, tuple) and all(isinstance(item, str) for item in value)
    return tuple(axis for axis in value if axis in kept) if is_axes else value


def smaller_mesh(program: Program) -> Iterator[Program]:
    def on(sizes: dict[str, int], base: Program) -> Program:
        steps = tuple(replace(s, params={k: _on_axes(v, sizes) for k, v in s.params.items()}) for s in base.steps)
        mesh = MeshSpec(tuple(sizes), tuple(sizes.values()))
        return replace(base, mesh=mesh, steps=steps, explicit=_on_axes(base.explicit, sizes))

    sizes = program.mesh.sizes
    yield on(sizes, program)
    for axis, ways_now in sizes.items():
        if len(sizes) > 1 and all(transform.axis != axis for transform in program.transforms):
            unused = _relaxed(program, axis)
            yield on({name: ways for name, ways in sizes.items() if name != axis}, unused)
        for smaller in range(2, min(ways_now, 4)):
            yield on({**sizes, axis: smaller}, program)


def plainer_types(program: Program) -> Iterator[Program]:
    yield replace(program, dtype="float32", x64=False)
    yield replace(program, dtype="float32")
    yield replace(program, seed=0)


def plainer_mode(program: Program) -> Iterator[Program]:
    yield from _with_outputs(replace(program, explicit=(), local=False))
    yield replace(program, explicit=(), out=program.inputs[0].placed)
    for number, item in enumerate(program.inputs):
        yield replace(program, inputs=with_item(program.inputs, number, replace(item, shared=False)))


def _smaller(value: Any) -> Iterator[Any]:
    if isinstance(value, Index):
        yield replace(value, dtype="int32")
        yield replace(value, traced=False)
        yield from (replace(value, at=at) for at in _smaller(value.at))
    elif isinstance(value, bool):
        yield False
    elif isinstance(value, int):
        yield from (less for less in dict.fromkeys((0, 1, value // 2)) if abs(less) < abs(value))
    elif isinstance(value, tuple):
        if value and all(isinstance(item, int) for item in value):
            yield from ((fill,) * len(value) for fill in (0, 1) if fill * len(value) < sum(map(abs, value)))
        for position, item in enumerate(value):
            yield from (with_item(value, position, less) for less in _smaller(item))


def smaller_params(program: Program) -> Iterator[Program]:
    for position, step in enumerate(program.steps):
        for name, value in step.params.items():
            for less in _smaller(value):
                simpler = replace(step, params={**step.params, name: less})
                yield replace(program, steps=with_item(program.steps, position, simpler))


def smaller_shapes(program: Program) -> Iterator[Program]:
    dims = [(number, dim) for number, item in enumerate(program.inputs) for dim in range(len(item.shape))]
    size_of = lambda place: program.inputs[place[0]].shape[place[1]]
    for place in dims:
        length = size_of(place)
        partners = [other for other in dims if other[0] > place[0] and size_of(other) == length]
        for less in sorted({1, 2, 3, length // 2} & set(range(1, length))):
            for group in ([place], *([place, other] for other in partners)):
                inputs = program.inputs
                for number, dim in group:
                    inputs = with_item(
                        inputs, number, replace(inputs[number], shape=with_item(inputs[number].shape, dim, less))
                    )
                yield _still_dividing(replace(program, inputs=inputs))


def _still_dividing(program: Program) -> Program:
    fits = lambda item: divides(program.mesh, program.full_shape(item), item.placed)
    return replace(program, inputs=tuple(item if fits(item) else replace(item, placed=()) for item in program.inputs))


STRUCTURE: tuple[Pass, ...] = (fewer_transforms, fewer_steps)
EVERYTHING: tuple[Pass, ...] = (
    *STRUCTURE,
    plainer_mode,
    plainer_types,
    smaller_mesh,
    fewer_constraints,
    smaller_params,
    smaller_shapes,
)


class GiveUp(Exception):
    """Raised by `still_fails` to end shrinking with the best program so far."""


def shrink(program: Program, still_fails: Callable[[Program], bool], passes: tuple[Pass, ...] = EVERYTHING) -> Program:
    passing: set[str] = set()

    def improves(candidate: Program) -> bool:
        if size(candidate) >= size(program) or repr(candidate) in passing or not is_valid(candidate):
            return False
        passing.add(repr(candidate))
        return still_fails(candidate)

    with contextlib.suppress(GiveUp):
        before = None
        while before != program:
            before = program
            for candidates in passes:
                position = 0
                while position < len(options := list(candidates(program))):
                    if improves(options[position]):
                        program = options[position]
                    else:
                        position += 1
    return program
