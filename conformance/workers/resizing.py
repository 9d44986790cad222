"""In a copy of a user's process: gives its meshes other sizes, wherever they are held.

A mesh may be in a closure, a global, a cache, a sharding or a context. So each mesh object is rewritten in place, and
all that refer to it follow. That is safe only in a copy, which can then do nothing but trace.
"""

import gc
import math
import sys
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from .pickling import mesh_options

# Given a mesh's axis sizes, its new ones. None leaves it as it is.
Resize = Callable[[dict[str, int]], Mapping[str, int] | None]
_KINDS = tuple(getattr(jax.sharding, name) for name in ("Mesh", "AbstractMesh") if hasattr(jax.sharding, name))


def live_meshes() -> list[Any]:
    return [thing for thing in gc.get_objects() if type(thing) in _KINDS and thing.axis_names]


def _devices(count: int) -> list[Any]:
    """Returns `count` devices. They repeat if there are too few, which does not matter to a trace."""
    return (jax.devices() * count)[:count]


def _with_sizes(mesh: Any, sizes: Mapping[str, int]) -> Any:
    shape = [sizes[name] for name in mesh.axis_names]
    devices = np.array(_devices(math.prod(shape))).reshape(shape)
    if isinstance(mesh, jax.sharding.Mesh):
        return jax.sharding.Mesh(devices, mesh.axis_names, **mesh_options(mesh))
    if hasattr(mesh, "update"):
        return mesh.update(axis_sizes=tuple(shape))
    types = {"axis_types": mesh.axis_types} if hasattr(mesh, "axis_types") else {}
    return jax.sharding.Mesh(devices, mesh.axis_names, **types).abstract_mesh


def _hand_out_instead(kind: Any, stand_ins: Mapping[int, Any]) -> None:
    """Makes a mesh class return the rewritten meshes. Newer releases intern meshes, and compare them by identity."""
    make = kind.__new__
    if make is not object.__new__:
        kind.__new__ = lambda *args, **kwargs: stand_ins.get(id(made := make(*args, **kwargs)), made)


_kept_alive: list[Any] = []


def resize_meshes(meshes: list[Any], resize: Resize) -> None:
    pairs = [(mesh, _with_sizes(mesh, sizes)) for mesh in meshes if (sizes := resize(dict(mesh.shape)))]
    _kept_alive.extend(pairs)
    for mesh, resized in pairs:
        attributes = {name: value for name, value in vars(resized).items() if name != "abstract_mesh"}
        vars(mesh).clear()
        vars(mesh).update(attributes)
    for kind in _KINDS:
        _hand_out_instead(kind, {id(resized): mesh for mesh, resized in pairs})


def set_device_count(count: int) -> list[str]:
    """Makes `jax.devices` and similar functions report `count` devices to all code but jax's own.

    Returns a list, to which the name of such a function is appended whenever it is called.
    """
    devices, called = _devices(count), []

    def answering(name: str, answer: Any) -> Callable:
        def give_the_answer(*args: Any, **kwargs: Any) -> Any:
            called.append(f"jax.{name}()")
            return answer

        return give_the_answer

    answers = {"device_count": count, "local_device_count": count, "devices": devices, "local_devices": devices}
    real = {name: getattr(jax, name) for name in answers}
    for home, module in list(sys.modules.items()):
        members = getattr(module, "__dict__", {})
        for name, answer in answers.items():
            if members.get(name) is real[name] and not home.startswith("jax."):
                members[name] = answering(name, answer)
    return called
