"""Decides which axes of a check's meshes are Auto, and which are Explicit."""

from dataclasses import dataclass, field
from typing import Any

from shardcheck.meshes import MeshSpec

from ...compat.spellings import build_mesh

Kinds = tuple[str, ...]


@dataclass(frozen=True)
class AxisKinds:
    """The axis types for the meshes of one `check`.

    Attributes:
        asked: The types from `axis_types=`: one for all axes, or one for each.
        own: The types of the meshes that the user gave as a `jax.sharding.Mesh`, which take precedence.
    """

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
