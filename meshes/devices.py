"""Maps the device ids of a mesh to this process's jax devices."""

from collections.abc import Sequence
from typing import Any


class Devices:
    """The mapping for one process, where an id is a CPU device's own id. Other targets replace `Devices.current`."""

    current: "Devices"

    def with_ids(self, ids: Sequence[int]) -> list[Any]:
        import jax

        devices = sorted(jax.devices("cpu"), key=self.id_of)
        if max(ids) >= len(devices):
            raise RuntimeError(f"the mesh needs {max(ids) + 1} CPU devices, but jax has {len(devices)}")
        return [devices[number] for number in ids]

    def id_of(self, device: Any) -> int:
        return device.id


Devices.current = Devices()


def id_of(device: Any) -> int:
    return Devices.current.id_of(device)
