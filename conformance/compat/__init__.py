"""What differs between jax's releases."""

from .features import configured, find, library, need, since, skip_before
from .spellings import axis_types, def_partition, inside_manual, mesh_context, reshard, shard_map, typed_mesh_context

__all__ = [
    "axis_types",
    "configured",
    "def_partition",
    "find",
    "inside_manual",
    "library",
    "mesh_context",
    "need",
    "reshard",
    "shard_map",
    "since",
    "skip_before",
    "typed_mesh_context",
]
