"""The contexts that decide what a step means, carried from a caller to a worker."""

import contextlib
import importlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from ..compat.spellings import current_legacy_mesh, current_mesh, typed_mesh_context

_FLAX_RULES = "flax.linen"


@dataclass(frozen=True)
class Contexts:
    mesh: Any
    legacy_mesh: Any
    flax_rules: Any
    keras_distribution: Any = None

    @classmethod
    def current(cls) -> Self:
        rules = sys.modules[_FLAX_RULES].get_logical_axis_rules() if _FLAX_RULES in sys.modules else ()
        keras = getattr(sys.modules.get("keras"), "distribution", None)
        return cls(current_mesh(), current_legacy_mesh(), rules, keras.distribution() if keras else None)

    @classmethod
    def of_meshes(cls) -> Self:
        """Returns only the mesh contexts, since no others matter once a step has been traced."""
        return cls(current_mesh(), current_legacy_mesh(), ())

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self.legacy_mesh is not None:
                stack.enter_context(self.legacy_mesh)
            if self.mesh is not None:
                stack.enter_context(typed_mesh_context(self.mesh))
            if self.flax_rules:
                stack.enter_context(importlib.import_module(_FLAX_RULES).logical_axis_rules(self.flax_rules))
            if self.keras_distribution is not None:
                stack.enter_context(self.keras_distribution.scope())
            yield


def no_mesh() -> contextlib.AbstractContextManager:
    """Returns a context in which the mesh of `jax.set_mesh` is unset."""
    return contextlib.nullcontext() if current_mesh() is None else typed_mesh_context(None)


def leave_global_mesh() -> None:
    """Unsets any global mesh. A module may call `jax.set_mesh` on import, which would shard the reference."""
    no_mesh().__enter__()
