"""What a worker's programs are compiled for, and whether they run."""

import importlib.util
import platform
import sys
from dataclasses import dataclass

from shardcheck.meshes.catalogue import DEFAULT_DEVICES

from ..errors import NothingTested, UsageError

TPU_GENERATIONS = ("v2", "v3", "v4", "v5e", "v5p", "v6e", "tpu7x")
MAX_PROCESSES = 12


@dataclass(frozen=True)
class Target:
    """What programs are compiled for. `platform` is `cpu` or `tpu:GENERATION`, and `devices` counts all processes."""

    platform: str = "cpu"
    processes: int = 1
    devices: int = DEFAULT_DEVICES

    def __post_init__(self) -> None:
        if self.platform not in ("cpu", *(f"tpu:{generation}" for generation in TPU_GENERATIONS)):
            raise UsageError(
                f"there is no target {self.platform!r}: use cpu, or tpu: and one of {', '.join(TPU_GENERATIONS)}"
            )
        if not 1 <= self.processes <= MAX_PROCESSES:
            raise UsageError(f"{self.processes} processes cannot be started: use from 1 to {MAX_PROCESSES}")
        if self.processes > 1 and not self.runs:
            raise UsageError("programs for a TPU are compiled and never run: drop --processes, or --target")

    @classmethod
    def of_setting(cls, setting: str) -> "Target":
        """Parses the key of a target in the records of known faults, which `Environment.setting` makes."""
        platform, _, processes = setting.partition(", ")
        return cls(platform, int(processes.partition(" ")[0] or 1))

    @property
    def runs(self) -> bool:
        return self.platform == "cpu"

    @property
    def generation(self) -> str:
        return self.platform.partition(":")[2]

    @property
    def local_devices(self) -> int:
        return -(-self.devices // self.processes)

    def require_installed(self) -> None:
        if self.runs or importlib.util.find_spec("libtpu"):
            return
        if (sys.platform, platform.machine()) != ("linux", "x86_64"):
            raise NothingTested("the TPU compiler exists for Linux on x86-64 alone: use such a machine or container")
        raise NothingTested("the TPU compiler is not installed: install shardcheck's extra [tpu], or 'jax[tpu]'")
