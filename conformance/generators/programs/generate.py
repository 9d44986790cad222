"""Builds programs that are valid by construction."""

import functools
import math
from dataclasses import replace
from unittest import SkipTest

from packaging.version import Version

from shardcheck.meshes import MeshSpec
from shardcheck.meshes.placement import Spec, divides, entry_of, ways

from .choices import Choices
from .model import Dtype, Input, Program, Shape, Step, Transform
from .ops import OPS, Op
from .ops.draw import Draw
from .reference import INVALID, MAX_ELEMENTS, Examples, apply_step, input_examples, result_shape
from .validity import suits

MODES = ("auto", "manual", "explicit", "mixed", "local", "local-explicit")
_DTYPES: tuple[Dtype, ...] = (
    *["float32"] * 12,  # type: ignore[arg-type]
    *("int32", "int32", "float64", "float64", "int64", "bfloat16", "float16", "int8", "uint8"),
)


class Builder:
    """Grows a graph step by step. Until `finish`, inputs are numbered -1, -2, ... and steps 0, 1, ..."""

    def __init__(self, choices: Choices, frame: Program, even: bool):
        self.choices, self.frame, self.even = choices, frame, even
        manual = {transform.axis for transform in frame.transforms}
        self.sizes = {name: size for name, size in frame.mesh.sizes.items() if name not in manual}
        self.takes_constraints = frame.mode != "manual" and not frame.local
        self.inputs: list[Input] = []
        self.steps: list[Step] = []
        self.values: dict[int, Examples] = {}

    def shape(self, rank: int) -> Shape:
        sizes = Draw(self.choices, (), self.sizes, self.even)
        shape = [sizes.size() for _ in range(rank)]
        while math.prod(shape) > (2000 if self.takes_constraints else 200) and max(shape) > 2:
            shape[shape.index(max(shape))] = 2
        return tuple(shape)

    def constraint(self, shape: Shape, percent: int) -> Spec | None:
        if self.takes_constraints and self.choices.chance(percent):
            return self.choices.spec(self.sizes, shape, self.even)
        return None

    def _input(self, shape: Shape, percent: int) -> Input:
        choices, frame = self.choices, self.frame
        if frame.local:
            shared = bool(self.inputs) and choices.chance(30)
            return Input(shape, placed=() if shared else frame.out or (), shared=shared)
        if frame.mode == "manual":
            return Input(shape, shared=choices.chance(40))
        if frame.explicit:  # jax rejects operands whose specs disagree, so most copy the first one's.
            follows = self.inputs and self.inputs[0].shape == shape and choices.chance(70)
            return Input(shape, self.inputs[0].spec if follows else self.constraint(shape, 40 if self.inputs else 100))
        spec = self.constraint(shape, percent)
        commit = choices.chance(80 if spec is None else 15)
        return Input(shape, spec, choices.spec(frame.mesh.sizes, frame.leading + shape, True) if commit else ())

    def add_input(self, shape: Shape, percent: int = 60) -> int:
        self.inputs.append(self._input(shape, percent))
        self.values[-len(self.inputs)] = input_examples(self.frame, len(self.inputs) - 1, self.inputs[-1])
        return -len(self.inputs)

    def add_step(self, op: Op, first: int, percent: int = 55) -> bool:
        draw = Draw(self.choices, self.values[first][0].shape, self.sizes, self.even)
        step, known_inputs = Step(op.name, (first,), op.draw(draw)), len(self.inputs)
        if any(math.prod(shape) > MAX_ELEMENTS for shape in draw.operands):
            return False
        for shape in draw.operands:
            alike = [number for number, examples in self.values.items() if examples[0].shape == shape]
            reuses = alike and self.choices.chance(50 if self.takes_constraints else 15)
            step = replace(step, args=(*step.args, self.choices.pick(alike) if reuses else self.add_input(shape)))
        try:
            examples = apply_step(self.frame, step, [self.values[number] for number in step.args])
        except INVALID:
            while len(self.inputs) > known_inputs:
                del self.values[-len(self.inputs)]
                self.inputs.pop()
            return False
        if self.frame.explicit:  # An unconstrained result shows the layout that its type gives it.
            percent = 25
        self.values[len(self.steps)] = examples
        spec = self.constraint(examples[0].shape, 100 if op.name == "constrain" else percent)
        self.steps.append(replace(step, spec=spec))
        return True

    def finish(self) -> Program:
        renumber = lambda number: -number - 1 if number < 0 else number + len(self.inputs)
        steps = tuple(replace(step, args=tuple(map(renumber, step.args))) for step in self.steps)
        transforms = tuple(
            replace(t, number=self.choices.integer(0, len(self.inputs) - 1)) if t.kind in ("grad", "jvp") else t
            for t in self.frame.transforms
        )
        program = replace(self.frame, inputs=tuple(self.inputs), steps=steps, transforms=transforms)
        if program.explicit:
            return replace(program, out=None)
        if program.local:
            return program
        shape, last = result_shape(program, self.values[len(steps) - 1][0].shape), steps[-1].spec
        if last is not None and not program.transforms and divides(program.mesh, shape, last):
            return replace(program, out=None)
        return replace(program, out=self.choices.spec(program.mesh.sizes, shape, even=True))


def framed(choices: Choices, frame: Program, mode: str, inner: int = 0) -> Program:
    """Puts a program without inputs or steps into one of the `MODES`. `inner` of its transforms go inside a body."""
    mesh, transforms = frame.mesh, frame.transforms
    if mode == "manual":
        return replace(frame, transforms=(*transforms[:inner], Transform("manual"), *transforms[inner:]))
    if mode.startswith("local"):
        batch = entry_of([name for name in mesh.names if mesh.sizes[name] > 1][:2] or mesh.names[:1])
        frame = replace(frame, transforms=(*transforms, Transform("vmap", 2 * ways(mesh, batch))))
        frame = replace(frame, local=True, out=(batch,))
    if mode == "mixed":
        return replace(frame, explicit=choices.shuffled(mesh.names)[: max(1, len(mesh.names) // 2)])
    return replace(frame, explicit=mesh.names) if mode.endswith("explicit") else frame


def _transforms(choices: Choices, mesh: MeshSpec, dtype: str, mode: str) -> tuple[Transform, ...]:
    kinds: list = ["remat", "vmap", "vmap", "scan"]
    if mode == "auto":
        kinds.append("shard_map")
    if dtype in ("float32", "float64"):
        kinds += ["grad"] * 4 + ["jvp"]
    counts = {"manual": (0, 0, 1, 1, 1, 1, 2, 2, 3), "local": (0, 0, 1), "local-explicit": (0, 0, 1)}
    transforms = []
    for _ in range(choices.pick(counts.get(mode, (0,) * 13 + (1,) * 6 + (2, 2, 3)))):
        kind = choices.pick(kinds)
        used_up = ("grad", "jvp") if kind in ("grad", "jvp") else ("shard_map",)
        if kind in used_up:
            kinds = [other for other in kinds if other not in used_up]
        size = choices.integer(2, 3) if kind in ("vmap", "scan") else 0
        transforms.append(Transform(kind, size, choices.pick(mesh.names) if kind == "shard_map" else ""))
    return tuple(transforms)


@functools.cache
def _released(release: str) -> list[Op]:
    return [op for op in OPS.values() if Version(op.since) <= Version(release)]


def _usable(frame: Program, release: str, calls_back: bool) -> list[Op]:
    """Lists each op as often as its weight says. In a body, half of the list is ops that only a body can have."""
    ops = [op for op in _released(release) if suits(op, frame) and (calls_back or not op.has("host"))]
    return [op for op in ops for _ in range(op.weight * (4 if op.has("body") else 1))]


def _random_frame(choices: Choices, mesh: MeshSpec | None, mode: str) -> Program:
    mesh = mesh or choices.mesh(12 if mode in ("auto", "explicit", "mixed") else 6)
    dtype = choices.pick(_DTYPES)
    x64 = dtype.endswith("64") or choices.chance(5)
    frame = Program(mesh, (), (), transforms=_transforms(choices, mesh, dtype, mode), dtype=dtype, x64=x64)
    return framed(choices, frame, mode, inner=choices.integer(0, len(frame.transforms)))


def pointed_program(choices: Choices, mode: str, release: str, calls_back: bool) -> Program | None:
    """Generates a program of one sharded op, often under a derivative. On Auto meshes it favours intricate ops."""
    mesh = choices.mesh(12 if mode == "auto" else 6, max_axes=3)
    transforms = choices.pick(((),) * 6 + ((Transform("grad"),),) * 5 + ((Transform("jvp"),),))
    frame = framed(choices, Program(mesh, (), (), transforms=transforms), mode, inner=choices.integer(0, 1))
    ops = _usable(frame, release, calls_back)
    op = max(choices.pick(ops), choices.pick(ops), key=lambda op: op.weight if mode == "auto" else 0)
    return _one_op(choices, frame, op, even=mode != "auto" or choices.chance(40), attempts=20)


def random_program(
    choices: Choices,
    mesh: MeshSpec | None = None,
    max_ops: int = 5,
    mode: str = "auto",
    release: str = "99",
    calls_back: bool = True,
) -> Program:
    """Generates a program from the ops that jax `release` has. It uses callbacks only if `calls_back` is true."""
    frame = _random_frame(choices, mesh, mode)
    builder = Builder(choices, frame, even=mode != "auto" or not choices.chance(55))
    usable = _usable(frame, release, calls_back)
    length = min(max_ops, choices.pick((1, 1, 2) if frame.local else (1, 1, 2, 2, 2, 3, 3, 4, max_ops)))

    opening = choices.pick(usable)
    shape = builder.shape(choices.pick([rank for rank in (1, 2, 2, 2, 3, 3, 3, 4) if rank in opening.ranks]))
    latest = builder.add_input(opening.shaped(shape) if opening.shaped else shape)
    if any(builder.add_step(opening, latest) for _ in range(3)):
        latest, length = 0, 1 if opening.has("inexact") else length
    while len(builder.steps) < length:
        rank, last = builder.values[latest][0].ndim, len(builder.steps) == length - 1
        options = [op for op in usable if rank in op.ranks and (last or not op.has("inexact"))]
        if not any(builder.add_step(choices.pick(options), latest) for _ in range(3)):
            builder.add_step(OPS["constrain"], latest)
        latest = len(builder.steps) - 1
    return builder.finish()


def _first_shape(builder: Builder, op: Op) -> Shape:
    choices, mesh = builder.choices, builder.frame.mesh
    shape = builder.shape(choices.pick([rank for rank in op.ranks if rank in (2, 3)]))
    if op.has("blocks"):
        return (choices.pick(mesh.shape) * choices.integer(1, 2), *shape[1:])
    return op.shaped(shape) if op.shaped else shape


def _one_op(choices: Choices, frame: Program, op: Op, even: bool, attempts: int) -> Program | None:
    fallback, mesh = None, frame.mesh
    for attempt in range(attempts):
        builder = Builder(choices, frame, even)
        shape = _first_shape(builder, op)
        if builder.add_step(op, builder.add_input(shape, 100), 100):
            fallback, spec = builder.finish(), builder.inputs[0].spec or ()
            splits = not divides(mesh, [1] * len(shape), spec) and divides(mesh, shape, spec) == even
            if splits or not builder.takes_constraints:
                break
        if fallback and attempt > 50:
            break
    return fallback


def with_one_op(choices: Choices, frame: Program, op: Op, even: bool = True) -> Program:
    """Generates a program of `op` alone.

    If the mode takes constraints, the operands and the result have them, and the first one really splits a dimension.
    """
    program = _one_op(choices, frame, op, even, attempts=1000)
    if program is None:
        raise SkipTest(f"no draw of {op.name} fits mesh {frame.mesh.name}")
    return program


def one_op_program(
    op: Op, mesh: MeshSpec, *, even: bool, grad: bool, dtype: Dtype = "float32", seed: int = 0
) -> Program:
    choices = Choices.seeded(op.name, mesh.name, even, grad, dtype, seed)
    transforms = (Transform("grad"),) if grad else ()
    frame = Program(mesh, (), (), transforms=transforms, dtype=dtype, x64=dtype.endswith("64"))
    return with_one_op(choices, frame, op, even)
