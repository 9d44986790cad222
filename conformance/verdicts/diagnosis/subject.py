"""What a diagnosis is made of."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from shardcheck.meshes import MeshSpec

from ...comparing.reference import Reference
from ...comparing.shards import is_key


def on_host(value: Any) -> Any:
    if is_key(value):
        bits: Any = np.asarray(jax.random.key_data(value))
        return jax.random.wrap_key_data(bits, impl=jax.random.key_impl(value))
    return np.asarray(value)


@dataclass
class Subject:
    """A function from arrays to a list of arrays, traced for its placed `arguments` under `context`."""

    jaxpr: Any
    arguments: Sequence[Any]
    mesh: Any
    context: Callable[[], Any] = contextlib.nullcontext

    @functools.cached_property
    def mesh_spec(self) -> MeshSpec:
        return MeshSpec.of(self.mesh)

    @functools.cached_property
    def values(self) -> list[Any]:
        return list(map(on_host, self.arguments))

    @functools.cached_property
    def reference(self) -> Reference:
        return Reference(self.jaxpr, self.values)


# Gives the subject in a worker. It is sent there, so it must pickle.
SubjectMaker = Callable[[], Subject]
