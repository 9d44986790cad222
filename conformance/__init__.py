"""Checks that sharding changes where values live, exactly as asked, and never what they are."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import strategies
    from .checks.audit.audit import audit
    from .checks.audit.on_mesh import audit_on_mesh
    from .checks.audit.state import assert_state_follows
    from .checks.ops.check import check
    from .checks.steps.matching import assert_matches_unsharded
    from .checks.steps.meshes import assert_same_on_meshes
    from .judging.shards import assert_sharded
    from .suite import Suite, case
    from .suite.isolated import isolated

__version__ = "0.2.0"
__all__ = [
    "Suite",
    "assert_matches_unsharded",
    "assert_same_on_meshes",
    "assert_sharded",
    "assert_state_follows",
    "audit",
    "audit_on_mesh",
    "case",
    "check",
    "isolated",
    "strategies",
]

_HOMES = {
    "Suite": ".suite",
    "assert_matches_unsharded": ".checks.steps.matching",
    "assert_same_on_meshes": ".checks.steps.meshes",
    "assert_sharded": ".judging.shards",
    "assert_state_follows": ".checks.audit.state",
    "audit": ".checks.audit.audit",
    "audit_on_mesh": ".checks.audit.on_mesh",
    "case": ".suite",
    "check": ".checks.ops.check",
    "isolated": ".suite.isolated",
}


def __getattr__(name: str) -> Any:
    # Lazy, because users set XLA_FLAGS after importing us and the pytest plugin loads in every project.
    if name == "strategies":
        return importlib.import_module(".strategies", __name__)
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name], __name__), name)
    raise AttributeError(f"module 'shardcheck' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
