"""Starts the jax backend in a fresh worker, and tests whether it still works."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from . import backends
from .target import Target


def boot(target: Target, flags: Sequence[str], partitioner: str | None, port: int, index: int) -> None:
    # With a persistent cache, a faulty op can be handed the executable of a correct one.
    jax.config.update("jax_enable_compilation_cache", False)
    if partitioner:
        backends.ask_for_partitioner(partitioner)
    if target.processes > 1:
        backends.join_processes(port, target.processes, index, target.local_devices, flags)
    else:
        backends.use_fake_devices(target.devices, flags)
    if not target.runs:
        backends.use_tpu_compiler(target.generation)


_total: Any = jax.jit(lambda x: x.sum())


def use_every_device() -> None:
    mesh = Mesh(np.array(jax.devices()), ("x",))
    rows = jax.device_put(np.ones(mesh.size, "float32"), NamedSharding(mesh, PartitionSpec("x")))
    _total(rows).block_until_ready()
