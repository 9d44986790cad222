"""Writes a drawn value or a parameter as Python source, for messages and reproducers."""

from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec

from shardcheck.meshes import MeshSpec


def as_source(value: Any) -> str:
    """Return Python source for the value. Other types fall back on `repr`, which may not be valid source."""
    listed = lambda items: ", ".join(map(as_source, items))
    if isinstance(value, PartitionSpec):
        return f"P({listed(value)})"
    if value is PartitionSpec.UNCONSTRAINED:
        return "P.UNCONSTRAINED"
    if isinstance(value, MeshSpec):
        return f"MeshSpec({value.names}, {value.shape}, {value.ids})"
    if isinstance(value, jax.sharding.Mesh):
        return f"{as_source(MeshSpec.of(value))}.build()"
    if isinstance(value, jax.ShapeDtypeStruct):
        return f"jax.ShapeDtypeStruct({value.shape}, {str(value.dtype)!r})"
    if isinstance(value, np.ndarray | np.generic):
        return f"np.array({as_source(value.tolist())}, {str(value.dtype)!r})"
    if isinstance(value, float) and not np.isfinite(value):
        return f"float({str(value)!r})"
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return f"{type(value).__name__}({listed(value)})"
    if isinstance(value, tuple):
        return f"({listed(value)},)" if len(value) == 1 else f"({listed(value)})"
    if isinstance(value, list):
        return f"[{listed(value)}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{as_source(key)}: {as_source(item)}" for key, item in value.items()) + "}"
    if callable(value) and "<" not in getattr(value, "__qualname__", "<"):
        return f"pkgutil.resolve_name({f'{value.__module__}:{value.__qualname__}'!r})"
    return repr(value)
