"""Checks that sharding changes where values live, exactly as asked, and never what they are."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import strategies as strategies
    from .checks.audit.audit import audit as audit
    from .checks.audit.on_mesh import audit_on_mesh as audit_on_mesh
    from .checks.audit.report import Audit as Audit
    from .checks.audit.report import AuditFinding as AuditFinding
    from .checks.audit.state import assert_state_follows as assert_state_follows
    from .checks.engine.layouts import Layout as Layout
    from .checks.ops.check import check as check
    from .checks.ops.summary import Summary as Summary
    from .checks.steps.match import Match as Match
    from .checks.steps.matching import assert_matches_unsharded as assert_matches_unsharded
    from .checks.steps.meshes import assert_same_on_meshes as assert_same_on_meshes
    from .errors import Inconclusive as Inconclusive
    from .hlo.collectives import Collective as Collective
    from .judging.shards import assert_sharded as assert_sharded
    from .suite import Suite as Suite
    from .suite import case as case
    from .suite.isolated import isolated as isolated

__version__ = "0.2.0"

_NAMES_BY_MODULE = {
    ".checks.audit.audit": ["audit"],
    ".checks.audit.on_mesh": ["audit_on_mesh"],
    ".checks.audit.report": ["Audit", "AuditFinding"],
    ".checks.audit.state": ["assert_state_follows"],
    ".checks.engine.layouts": ["Layout"],
    ".checks.ops.check": ["check"],
    ".checks.ops.summary": ["Summary"],
    ".checks.steps.match": ["Match"],
    ".checks.steps.matching": ["assert_matches_unsharded"],
    ".checks.steps.meshes": ["assert_same_on_meshes"],
    ".errors": ["Inconclusive"],
    ".hlo.collectives": ["Collective"],
    ".judging.shards": ["assert_sharded"],
    ".suite": ["Suite", "case"],
    ".suite.isolated": ["isolated"],
}
_HOMES = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}
__all__ = [*sorted(_HOMES), "strategies"]


def __getattr__(name: str) -> Any:
    # Lazy, because users set XLA_FLAGS after importing us and the pytest plugin loads in every project.
    if name == "strategies":
        return importlib.import_module(".strategies", __name__)
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name], __name__), name)
    raise AttributeError(f"module 'shardcheck' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
