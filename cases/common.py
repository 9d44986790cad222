"""Helpers that several families share."""

import functools
import zlib

import numpy as np

from shardcheck.meshes import CATALOGUE
from shardcheck.suite import case, several_devices

# For promises that hardly depend on the mesh. `where` lets --mesh add others.
on_two_meshes = functools.partial(case, meshes=["3p", "4x2"], where=several_devices)
on_one_mesh = functools.partial(case, meshes=["3x2p"], where=several_devices)
on_three_devices = functools.partial(case, modes=["jit"], meshes=["3p"], where=several_devices)
once = functools.partial(case, meshes=["1"], modes=["eager"])


def two_axes(mesh):
    return len(mesh.names) == 2


def is_turn_of(mesh, label, meshes=CATALOGUE):
    """Return whether this mesh runs this label. Each label has one default mesh, and any other mesh runs them all."""
    return mesh not in meshes or meshes[zlib.crc32(label.encode()) % len(meshes)] == mesh


def aligned(values):
    """Return a copy on a 64-byte boundary, since a CPU device only ever shares memory that is aligned like that."""
    store = np.zeros(values.size + 16, values.dtype)
    start = -store.ctypes.data % 64 // values.itemsize
    store[start : start + values.size] = values.ravel()
    return store[start : start + values.size].reshape(values.shape)
