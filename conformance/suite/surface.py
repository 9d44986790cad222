"""Compares jax's public sharding names and arguments with the list in cases/known/surface.toml."""

import importlib
import inspect
import re

from ..compat import find, since
from ..support.files import read_toml
from ..support.shipped import cases_folder

FIRST_LISTED_RELEASE = "0.12.1"  # Older releases have names that are gone, and were never listed.
# In each module, the names that concern sharding.
_MODULES = {
    "jax": r"(?i)shard|mesh|device_(put|get)|make_array|callback|pcast|to_host|(^|_)ref$|^([ps]map|P|freeze|typeof)$",
    "jax.lax": r"^p(?!ad|ow|ol|op|lat)\w+(?<!_p)$|^(ragged_)?all_\w+(?<!_p)$|^axis_\w+(?<!_p)$|^with_sharding",
    "jax.debug": "sharding|callback",
    "jax.sharding": "",
    "jax.ref": "",
    "jax.experimental.layout": "",
    "jax.experimental.mesh_utils": "^create",
    "jax.experimental.multihost_utils": "",
    "jax.experimental.custom_partitioning": "",
    "jax.experimental.colocated_python": "^colocated",
}
_FUNCTIONS = ("jax.jit", "jax.device_put", "jax.pmap", "jax.shard_map", "jax.vmap", "jax.export.export")


def _is_own(module: str, value: object) -> bool:
    """Return whether the value belongs to the module's own API, since some modules expose what they import."""
    if inspect.ismodule(value):
        return False
    return not module.endswith("multihost_utils") or getattr(value, "__module__", "") == module


def sharding_names() -> list[str]:
    names = []
    for module, pattern in _MODULES.items():
        members = vars(importlib.import_module(module)).items()
        wanted = lambda name, pattern=pattern: not name.startswith("_") and re.search(pattern, name)
        names += [f"{module}.{name}" for name, value in members if wanted(name) and _is_own(module, value)]
    for path in _FUNCTIONS:
        arguments = list(inspect.signature(function).parameters)[1:] if (function := find(path)) else []
        names += [f"{path}({name})" for name in arguments if not name.startswith("_")]
    return sorted(names)


def listed_names() -> dict[str, dict[str, str]]:
    """Read surface.toml. `cases` maps each name to its case, and `reasons` says why the other names have none."""
    return read_toml(cases_folder() / "known" / "surface.toml")


def names_not_listed() -> list[str]:
    if not since(FIRST_LISTED_RELEASE):
        return []
    listed = listed_names()
    return [name for name in sharding_names() if name not in listed["cases"] and name not in listed["reasons"]]
