"""A device mesh as plain data, and the conversion from every form in which a user can give a mesh."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from .devices import Devices, id_of

USUAL_NAMES = ("x", "y", "z", "w")
MAX_DEVICES = 256
_MESH = re.compile(r"(?P<axes>.*?[0-9])(?:(?P<shuffled>p)|@(?P<ids>[0-9]{1,9}(?:,[0-9]{1,9})*))?")
_NAMED_AXIS = re.compile(r"([A-Za-z_][A-Za-z0-9_]*)=([0-9]{1,9})")


def shuffled_ids(count: int) -> tuple[int, ...]:
    """Return a fixed order of devices that is not sorted. From three devices on, it is not its own inverse either."""
    return tuple(range(count))[1::2] + tuple(range(count))[::2]


@dataclass(frozen=True)
class MeshSpec:
    """A description of a device mesh that needs no jax devices.

    Attributes:
        names: The name of each axis.
        shape: The size of each axis.
        ids: The device ids in row-major order. The default is 0, 1, 2, ...
    """

    names: tuple[str, ...]
    shape: tuple[int, ...]
    ids: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if len(self.names) != len(self.shape) or len(set(self.names)) != len(self.names):
            raise ValueError(f"a mesh needs one distinct name for each axis, got {self.names} for {self.shape}")
        if min(self.shape, default=0) < 1:
            raise ValueError(f"a mesh needs at least one axis, each of size 1 or more, got {self.shape}")
        ids = tuple(self.ids) or tuple(range(self.size))
        if len(set(ids)) != len(ids) or len(ids) != self.size:
            raise ValueError(f"a mesh of shape {self.shape} needs {self.size} distinct device ids, got {ids}")
        for field, value in (("names", self.names), ("shape", self.shape), ("ids", ids)):
            object.__setattr__(self, field, tuple(value))

    @classmethod
    def of(cls, mesh: Any) -> MeshSpec:
        """Convert a `Mesh`, an `AbstractMesh`, a `MeshSpec`, a dict of axis sizes or a string for `parse_mesh`."""
        if isinstance(mesh, MeshSpec):
            return mesh
        if isinstance(mesh, str):
            return parse_mesh(mesh)
        sizes = mesh if isinstance(mesh, Mapping) else getattr(mesh, "shape", None)
        if not isinstance(sizes, Mapping):
            raise TypeError(
                f"a mesh must be a jax.sharding.Mesh, a MeshSpec or a string such as 'x=2,y=3', got {mesh!r:.80}: pass "
                "one of those, or draw one with data.draw(strategies.meshes())"
            )
        if sizes is mesh or type(mesh).__name__ == "AbstractMesh":
            return parse_mesh(",".join(f"{name}={size}" for name, size in sizes.items()))
        return cls(mesh.axis_names, mesh.devices.shape, tuple(map(id_of, mesh.devices.flat)))

    @property
    def axis_names(self) -> tuple[str, ...]:
        """The names of the axes, as on a `jax.sharding.Mesh`."""
        return self.names

    @property
    def device_ids(self) -> np.ndarray:
        """The device ids as an array of the mesh's shape, as on a `jax.sharding.Mesh`."""
        return np.reshape(self.ids, self.shape)

    @property
    def size(self) -> int:
        """The number of devices."""
        return math.prod(self.shape)

    @property
    def sizes(self) -> dict[str, int]:
        """The size of each axis, by name."""
        return dict(zip(self.names, self.shape))

    @property
    def in_order(self) -> bool:
        """Whether the device ids are 0, 1, 2, ..."""
        return self.ids == tuple(range(self.size))

    @property
    def name(self) -> str:
        """The mesh as a string for `parse_mesh`, such as `3x4`, `3x2p`, `data=2,model=3` or `2x2@3,0,1,2`."""
        usual = self.names == USUAL_NAMES[: len(self.names)]
        axes = "x".join(map(str, self.shape)) if usual else ",".join(f"{n}={s}" for n, s in self.sizes.items())
        if self.in_order:
            return axes
        return axes + ("p" if self.ids == shuffled_ids(self.size) else "@" + ",".join(map(str, self.ids)))

    def build(self, **options: Any) -> Any:
        """Return the `jax.sharding.Mesh` on this process's devices. `options` are passed to its constructor."""
        import jax

        grid = np.reshape(Devices.current.with_ids(self.ids), self.shape)
        return jax.sharding.Mesh(grid, self.names, **options)


def parse_mesh(text: str) -> MeshSpec:
    """Parse a mesh such as `data=2,model=3`, or `2x3`, whose axes are named `x`, `y`, `z` and `w`.

    Add `p` at the end to shuffle the devices in a fixed way, or a list such as `@3,0,1,2` to give their order.

    Raises:
        ValueError: The string is malformed, or the mesh needs more than 256 devices.
    """
    malformed = ValueError(f"mesh {text!r} is malformed: write NAME=SIZE for each axis, as in x=2,y=3")
    whole = _MESH.fullmatch(re.sub(r"\s*([,=])\s*", r"\1", text.strip()))
    if not whole:
        raise malformed
    if re.fullmatch(r"[0-9]{1,9}(x[0-9]{1,9}){0,3}", whole["axes"]):
        axes = list(zip(USUAL_NAMES, whole["axes"].split("x")))
    else:
        matches = [_NAMED_AXIS.fullmatch(part) for part in whole["axes"].split(",")]
        if not all(matches):
            raise malformed
        axes = [(match[1], match[2]) for match in matches if match]
    shape = tuple(int(size) for _, size in axes)
    ids = tuple(map(int, whole["ids"].split(","))) if whole["ids"] else ()
    needed = max(math.prod(shape), max(ids, default=0) + 1)
    if needed > MAX_DEVICES:
        raise ValueError(f"mesh {text!r} needs {needed} devices: use at most {MAX_DEVICES}")
    try:
        return MeshSpec(tuple(name for name, _ in axes), shape, shuffled_ids(needed) if whole["shuffled"] else ids)
    except ValueError as error:
        raise ValueError(f"mesh {text!r}: {error}") from None


def listed_meshes(meshes: Any) -> list[Any]:
    """Return a `meshes=` argument as a list. The argument can be None, one mesh, or any collection of meshes."""
    if meshes is None:
        return []
    is_one = isinstance(meshes, str | Mapping) or not hasattr(meshes, "__iter__")
    return [meshes] if is_one else list(meshes)
