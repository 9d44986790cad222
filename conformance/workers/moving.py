"""Opens a parcel with its meshes, and all that is placed on them, moved onto a mesh of other sizes."""

import io
import math
import pickle
from typing import Any

import numpy as np

from . import pickling
from .pickling import Parcel
from .resizing import Resize


class _Moving(pickle.Unpickler):
    def __init__(self, parcel: Parcel, resize: Resize):
        super().__init__(io.BytesIO(parcel.data))
        self._resize = resize

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if found is pickling.rebuild_mesh:
            return self._mesh
        return self._abstract_mesh if found is pickling.rebuild_abstract_mesh else found

    def _mesh(self, ids: np.ndarray, names: tuple[str, ...], options: dict[str, Any]) -> Any:
        sizes = self._resize(dict(zip(names, ids.shape)))
        if sizes is not None:
            ids = np.arange(math.prod(sizes.values())).reshape([sizes[name] for name in names])
        return pickling.rebuild_mesh(ids, names, options)

    def _abstract_mesh(self, data: bytes) -> Any:
        mesh = pickling.rebuild_abstract_mesh(data)
        sizes = self._resize(dict(mesh.shape))
        if sizes is None:
            return mesh
        ids = np.arange(math.prod(sizes.values())).reshape([sizes[name] for name in mesh.axis_names])
        return pickling.rebuild_mesh(ids, mesh.axis_names, pickling.mesh_options(mesh)).abstract_mesh


def open_moved(parcel: Parcel, resize: Resize) -> Any:
    return _Moving(parcel, resize).load()
