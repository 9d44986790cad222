"""What several families share."""

import functools
import zlib

import numpy as np

from shardcheck.meshes import CATALOGUE
from shardcheck.suite import case

# For promises that hardly depend on the mesh. `where` lets --mesh add others.
on_two_meshes = functools.partial(case, meshes=["3p", "4x2"], where=lambda mesh: mesh.size > 1)
on_one_mesh = functools.partial(case, meshes=["3x2p"], where=lambda mesh: mesh.size > 1)
once = functools.partial(case, meshes=["1"], modes=["eager"])


def is_turn_of(mesh, label, meshes=CATALOGUE):
    """Deals labels out over the default meshes, whatever other labels there are. Any other mesh takes them all."""
    return mesh not in meshes or meshes[zlib.crc32(label.encode()) % len(meshes)] == mesh


def aligned(values):
    """A copy on a 64-byte boundary: only such memory is ever shared with a CPU device."""
    store = np.zeros(values.size + 16, values.dtype)
    start = -store.ctypes.data % 64 // values.itemsize
    store[start : start + values.size] = values.ravel()
    return store[start : start + values.size].reshape(values.shape)
