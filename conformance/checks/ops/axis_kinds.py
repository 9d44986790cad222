"""Which axes of a check's meshes are Auto, and which Explicit."""

from dataclasses import dataclass, field
from typing import Any

from shardcheck.meshes import MeshSpec

from ...compat.spellings import build_mesh

Kinds = tuple[str, ...]


@dataclass(frozen=True)
class AxisKinds:
    """`asked` has one kind for all axes, or one for each. `own` is what the author's `jax.sharding.Mesh`es have."""

    asked: Kinds = ("Auto",)
    own: dict[MeshSpec, Kinds] = field(default_factory=dict)

    def of(self, mesh: MeshSpec) -> Kinds:
        if mesh in self.own:
            return self.own[mesh]
        for other, kinds in self.own.items():
            if mesh.size == 1 and mesh.names == other.names:  # It stands for that mesh on one device.
                return kinds
        return self.asked * len(mesh.names) if len(self.asked) == 1 else self.asked

    @property
    def any_explicit(self) -> bool:
        return any("Explicit" in kinds for kinds in (self.asked, *self.own.values()))

    def build(self, mesh: MeshSpec) -> Any:
        kinds = self.of(mesh)
        return build_mesh(mesh, kinds if "Explicit" in kinds else ())
