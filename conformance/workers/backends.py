"""Starts jax on fake CPU devices, across processes or on the TPU compiler, and describes what it started."""

import functools
import itertools
import math
import os
import platform
from collections.abc import Iterable, Sequence
from typing import Any
from unittest import SkipTest

import jax
import jaxlib.version
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from shardcheck.meshes.devices import Devices

from ..compat.features import need, since
from .variables import COUNT_FLAG, less_device_count

# These cut the cost of code generation and leave partitioning alone. A release aborts on a flag that it lacks.
FAST_FLAGS = (
    "--xla_backend_optimization_level=0",
    "--xla_cpu_parallel_codegen_split_count=1",
    "--xla_cpu_use_fusion_emitters=false",
)
# Makes a collective that some devices never reach abort soon, instead of after 40 seconds.
IMPATIENT_FLAGS = (
    "--xla_cpu_collective_call_warn_stuck_timeout_seconds=1",
    "--xla_cpu_collective_call_terminate_timeout_seconds=2",
)
# Without the first, libtpu asks a cloud metadata server about the machine.
TPU_VARIABLES = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_ACCELERATOR_TYPE": "v5litepod-8",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    "TPU_LOG_DIR": "disabled",
}
NEEDS_VALUES = "it needs values, and programs for this target are only compiled"
LACKS_AN_OP = "the target's compiler lacks one of its ops, with or without sharding"


def _ask_for_fake_devices(count: int, extra_flags: Iterable[str]) -> None:
    kept = less_device_count()
    extras = [flag for flag in extra_flags if flag.partition("=")[0] not in kept]
    os.environ["XLA_FLAGS"] = " ".join([f"{COUNT_FLAG}={count}", *extras, kept]).strip()
    os.environ["JAX_PLATFORMS"] = "cpu"
    jax.config.update("jax_platforms", "cpu")
    if getattr(jax.config, "jax_num_cpu_devices", -1) not in (-1, count):  # It silently overrides XLA_FLAGS.
        jax.config.update("jax_num_cpu_devices", count)


def use_fake_devices(count: int, extra_flags: Iterable[str] = ()) -> None:
    """Starts the CPU backend with `count` devices. The user's XLA flags stay, and win over `extra_flags`."""
    _ask_for_fake_devices(count, extra_flags)
    devices = jax.devices()
    if len(devices) < count or devices[0].platform != "cpu":
        raise RuntimeError(
            f"jax has {len(devices)} {devices[0].platform} device(s), but should have {count} CPU devices: "
            "something started its backend first. Move any jax computation out of import time."
        )


class _RoundRobin(Devices):
    """Assigns device ids to the processes in turn, so that even a mesh of two devices spans two processes."""

    def __init__(self) -> None:
        by_process = [jax.local_devices(process_index=index) for index in range(jax.process_count())]
        in_turn = itertools.chain.from_iterable(zip(*by_process, strict=True))
        self._ids = {device.id: number for number, device in enumerate(in_turn)}

    def id_of(self, device: Any) -> int:
        return self._ids[device.id]


def can_join_processes() -> bool:
    return since("0.6.1")


def join_processes(port: int, count: int, index: int, local_devices: int, extra_flags: Iterable[str] = ()) -> None:
    """Starts this process as one of `count`, with gloo collectives and on loopback alone."""
    if not can_join_processes():
        raise RuntimeError(f"jax {jax.__version__} cannot keep gloo on loopback: --processes needs jax 0.6.1 or later")
    runtime = need("jax._src.lib._jax")
    # gloo listens on the address of the host's name, and jax has no public option for that.
    runtime.make_gloo_tcp_collectives = functools.partial(runtime.make_gloo_tcp_collectives, hostname="127.0.0.1")
    _ask_for_fake_devices(local_devices, extra_flags)
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, count, index, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    Devices.current = _RoundRobin()


def tpu_topology(generation: str, devices: int) -> tuple[str, dict[str, Any]]:
    """Returns the name and options of the smallest TPU topology with that many devices."""
    chips = -(-devices // 2) if generation in ("v2", "v3", "tpu7x") else devices
    rows = max(size for size in range(1, math.isqrt(chips) + 1) if chips % size == 0)
    name, options = f"{generation}:{rows}x{chips // rows}", {"chips_per_host_bounds": (1, 1, 1)}
    if generation in ("v4", "v5p"):
        return f"{name}x1", {**options, "chip_config_name": "megacore"}
    return f"{name}x1" if generation == "tpu7x" else name, options


class _Topologies(Devices):
    """Devices that can be compiled for, and never run. A topology must have exactly the devices of its mesh."""

    def __init__(self, generation: str):
        self.generation = generation
        self._devices = functools.cache(self._topology)

    def _topology(self, count: int) -> list[Any]:
        from jax.experimental import topologies

        name, options = tpu_topology(self.generation, count)
        return topologies.get_topology_desc(name, "tpu", **options).devices

    def with_ids(self, ids: Sequence[int]) -> list[Any]:
        devices = self._devices(len(ids))
        if len(devices) != len(ids) or max(ids) >= len(ids):
            raise SkipTest(f"no {self.generation} topology has exactly the devices of a mesh of {len(ids)}")
        return [devices[number] for number in ids]


def use_tpu_compiler(generation: str) -> None:
    if os.environ.get("TPU_SKIP_MDS_QUERY") != "1":
        raise RuntimeError("libtpu must not be loaded without TPU_SKIP_MDS_QUERY=1")
    Devices.current = _Topologies(generation)
    Devices.current.with_ids((0, 1))


def compiles_only() -> bool:
    return isinstance(Devices.current, _Topologies)


def ask_for_partitioner(name: str) -> None:
    """Selects Shardy or GSPMD. Some releases silently ignore this, so compare with `describe_release()`."""
    if hasattr(jax.config, "jax_use_shardy_partitioner"):
        jax.config.update("jax_use_shardy_partitioner", name == "shardy")


def describe_release() -> dict[str, Any]:
    mesh = Mesh(np.array(jax.local_devices()), ("x",))
    sharding = NamedSharding(mesh, PartitionSpec("x"))
    module = jax.jit(lambda x: x, out_shardings=sharding).lower(np.zeros(mesh.size, "float32")).as_text()
    return {
        "jax": jax.__version__,
        "jaxlib": jaxlib.version.__version__,
        "python": platform.python_version(),
        "devices": jax.device_count(),
        "partitioner": "shardy" if "sdy." in module else "gspmd",
    }
