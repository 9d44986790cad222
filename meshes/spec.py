"""A device mesh as plain data."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from .devices import Devices, id_of

USUAL_NAMES = ("x", "y", "z", "w")


def shuffled_ids(count: int) -> tuple[int, ...]:
    """An order that is neither sorted nor, from three devices on, its own inverse."""
    return tuple(range(count))[1::2] + tuple(range(count))[::2]


@dataclass(frozen=True)
class MeshSpec:
    """Axis names, axis sizes, and the device ids in row-major order (default: 0, 1, 2, ...)."""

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
        """Describes a `jax.sharding.Mesh`."""
        if isinstance(mesh, MeshSpec):
            return mesh
        if not hasattr(mesh, "axis_names") or type(mesh).__name__ == "AbstractMesh":
            raise TypeError(
                f"a mesh must be a jax.sharding.Mesh or a MeshSpec, got {mesh!r:.80}: make one from text with "
                "shardcheck.meshes.parse_mesh('x=2,y=3'), or draw one with data.draw(strategies.meshes())"
            )
        return cls(mesh.axis_names, mesh.devices.shape, tuple(map(id_of, mesh.devices.flat)))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def sizes(self) -> dict[str, int]:
        return dict(zip(self.names, self.shape))

    @property
    def in_order(self) -> bool:
        return self.ids == tuple(range(self.size))

    @property
    def name(self) -> str:
        """The text that `parse_mesh` reads back: `3x4`, `3x2p`, `data=2,model=3`, `2x2@3,0,1,2`."""
        usual = self.names == USUAL_NAMES[: len(self.names)]
        axes = "x".join(map(str, self.shape)) if usual else ",".join(f"{n}={s}" for n, s in self.sizes.items())
        if self.in_order:
            return axes
        return axes + ("p" if self.ids == shuffled_ids(self.size) else "@" + ",".join(map(str, self.ids)))

    def build(self, **options: Any) -> Any:
        """The `jax.sharding.Mesh`, on this process's devices. `options` go to its constructor."""
        import jax

        grid = np.array(Devices.current.with_ids(self.ids)).reshape(self.shape)
        return jax.sharding.Mesh(grid, self.names, **options)
