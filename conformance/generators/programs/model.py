"""A sharded program as plain data."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self

import msgspec

from shardcheck.meshes import MeshSpec, parse_mesh

Shape = tuple[Annotated[int, msgspec.Meta(ge=1, le=2**20)], ...]
Spec = tuple[str | tuple[str, ...] | None, ...]
Number = Annotated[int, msgspec.Meta(ge=0, le=1024)]
Dtype = Literal["float32", "float64", "bfloat16", "float16", "int32", "int64", "int8", "uint8"]
LIFTS = ("vmap", "scan", "shard_map", "manual")


@dataclass(frozen=True)
class Index:
    """An index operand: a constant of the program, or an argument of it when `traced`."""

    at: int | tuple[int, ...]
    dtype: Literal["int8", "int16", "int32", "int64", "uint8", "uint32"] = "int32"
    traced: bool = False


@dataclass(frozen=True)
class Input:
    """An input array. It is committed as `placed`, which must divide its shape, and then constrained to `spec`.

    `spec` need not divide the shape. A `shared` input is the same for every example and device, so no lift gives it a
    leading dimension.
    """

    shape: Shape
    spec: Spec | None = None
    placed: Spec = ()
    shared: bool = False


@dataclass(frozen=True)
class Step:
    """An op on earlier values, which are numbered inputs first. Its result is constrained to `spec`."""

    op: str
    args: tuple[Number, ...] = (0,)
    params: dict[str, Any] = field(default_factory=dict)
    spec: Spec | None = None


@dataclass(frozen=True)
class Transform:
    """A transform around a program's ops. `grad` and `jvp` differentiate with respect to input `number`.

    The `LIFTS` map over a new leading dimension of the inputs. For `vmap` and `scan`, that dimension has size `number`.
    `shard_map` is manual on `axis` alone, with `check_vma=False`. `manual` is `shard_map` on every axis, with
    `check_vma=True`.
    """

    kind: Literal["grad", "jvp", "remat", "vmap", "scan", "shard_map", "manual"]
    number: Number = 0
    axis: str = ""


@dataclass(frozen=True)
class Program:
    """A graph of ops with its mesh, sharding constraints and transforms.

    The last value is the result. It is pinned to `out`, or with `out=None` left to its own constraint or its type. The
    mesh axes in `explicit` are Explicit, and the others Auto. A `local` program is sharded on its batch dimension
    alone, so it must not communicate, and jax must not reject it. `seed` chooses the data.
    """

    mesh: MeshSpec
    inputs: tuple[Input, ...]
    steps: tuple[Step, ...]
    out: Spec | None = ()
    transforms: tuple[Transform, ...] = ()  # Innermost first.
    dtype: Dtype = "float32"
    x64: bool = False
    explicit: tuple[str, ...] = ()
    local: bool = False
    seed: Number = 0

    @property
    def ops(self) -> list[str]:
        return [step.op for step in self.steps]

    @property
    def kinds(self) -> list[str]:
        return [transform.kind for transform in self.transforms]

    @property
    def differentiates(self) -> bool:
        return "grad" in self.kinds or "jvp" in self.kinds

    @property
    def mode(self) -> str:
        if "manual" in self.kinds:
            return "manual"
        if self.explicit:
            return "explicit" if len(self.explicit) == len(self.mesh.names) else "mixed"
        return "auto"

    def size_of(self, lift: Transform) -> int:
        if lift.kind == "manual":
            return self.mesh.size
        return self.mesh.sizes[lift.axis] if lift.kind == "shard_map" else lift.number

    @property
    def lifts(self) -> list[Transform]:
        """The transforms that add a leading dimension, outermost first, which is the order of those dimensions."""
        return [transform for transform in reversed(self.transforms) if transform.kind in LIFTS]

    @property
    def leading(self) -> Shape:
        return tuple(map(self.size_of, self.lifts))

    def full_shape(self, item: Input) -> Shape:
        return item.shape if item.shared else self.leading + item.shape

    @property
    def constraints(self) -> list[Spec | None]:
        """The constraint on each value, or None where there is none."""
        return [value.spec for value in self.inputs] + [step.spec for step in self.steps]

    @property
    def all_specs(self) -> list[Spec | None]:
        """Every spec in the program: the constraints, the result's, and those of the committed inputs."""
        return [*self.constraints, self.out, *(item.placed for item in self.inputs)]

    @property
    def result_spec(self) -> Spec:
        return (self.constraints[-1] or ()) if self.out is None else self.out

    @property
    def traced_indices(self) -> list[Index]:
        params = [value for step in self.steps for value in step.params.values()]
        return [value for value in params if isinstance(value, Index) and value.traced]

    def to_json(self) -> dict[str, Any]:
        return {**dataclasses.asdict(self), "mesh": self.mesh.name}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        """Reads what `to_json` wrote. Raises `ValueError` unless all that can reach generated source is plain data."""
        mesh = dataclasses.asdict(parse_mesh(msgspec.convert(data.get("mesh"), str)))
        program = msgspec.convert({**data, "mesh": mesh}, cls)
        steps = [
            dataclasses.replace(step, params={name: _parameter(value) for name, value in step.params.items()})
            for step in program.steps
        ]
        return dataclasses.replace(program, steps=tuple(steps))


def with_item(items: tuple, position: int, item: Any) -> tuple:
    return (*items[:position], item, *items[position + 1 :])


def _parameter(value: Any) -> Any:
    if isinstance(value, dict):
        return msgspec.convert(value, Index)
    if isinstance(value, list | tuple):
        return tuple(map(_parameter, value))
    return msgspec.convert(value, Annotated[int, msgspec.Meta(ge=-(2**15), le=2**15)] | bool | str | None)
