"""Pickles users' functions and arrays for a worker, with the rules that jax's own objects need."""

import contextlib
import functools
import io
import marshal
import os
import pickle
import pkgutil
import sys
import sysconfig
import threading
import types
import weakref
from dataclasses import dataclass
from typing import Any

import cloudpickle
import jax
import numpy as np
from jax.extend.core import Primitive

from shardcheck.meshes.devices import Devices, id_of

from .backends import compiles_only
from .spellings import is_ref, new_ref


def _device(number: int) -> Any:
    return Devices.current.with_ids([number])[0]


def rebuild_mesh(ids: np.ndarray, names: tuple[str, ...], options: dict[str, Any]) -> Any:
    numbers = ids.ravel()
    if compiles_only():  # The topology has the mesh's devices and no others.
        numbers = numbers.argsort().argsort()
    return jax.sharding.Mesh(np.array(Devices.current.with_ids(numbers.tolist())).reshape(ids.shape), names, **options)


def rebuild_abstract_mesh(data: bytes) -> Any:
    return pickle.loads(data)


def mesh_options(mesh: Any) -> dict[str, Any]:
    return {"axis_types": mesh.axis_types} if isinstance(getattr(mesh, "axis_types", None), tuple) else {}


def _array(values: Any, key_impl: Any, weak: bool, sharding: Any) -> Any:
    array = values.item() if weak and not values.ndim else values
    if key_impl:
        array = jax.random.wrap_key_data(values, impl=key_impl)
    return jax.device_put(array, sharding)


def _reduce_array(array: Any) -> tuple:
    """jax's own rule forgets where an array was placed."""
    if array.is_deleted():
        raise ValueError("an array has been deleted or donated")
    sharding = array.sharding if len(array.sharding.device_set) > 1 or hasattr(array.sharding, "mesh") else None
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        impl = str(jax.random.key_impl(array))
        return _array, (np.asarray(jax.random.key_data(array)), impl, False, sharding)
    return _array, (np.asarray(array), None, array.weak_type, sharding)


class _HomelessPrimitive(Exception):
    pass


def _import_names() -> dict[int, list[str]]:
    """What has to go by name, by id: a copied primitive has no rules, and jax's own wrappers hold caches."""
    names: dict[int, list[str]] = {}
    for home, module in list(sys.modules.items()):
        if home == "__main__":  # In the worker, that is another module.
            continue
        for name, value in list(getattr(module, "__dict__", {}).items()):
            is_wrapper = callable(value) and not issubclass(type(value), type | types.FunctionType)
            if issubclass(type(value), Primitive) or (is_wrapper and home.startswith("jax.")):
                names.setdefault(id(value), []).append(f"{home}:{name}")
    return names


def _first_importable(names: list[str]) -> Any:
    for name in names:
        with contextlib.suppress(ImportError, AttributeError):
            return pkgutil.resolve_name(name)
    raise ImportError(f"{names[0]} does not import")


class _Pickler(cloudpickle.Pickler):
    @functools.cached_property
    def _import_names(self) -> dict[int, list[str]]:
        return _import_names()

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        is_wrapper = callable(value) and not isinstance(value, type | types.FunctionType | types.BuiltinFunctionType)
        if (is_wrapper or isinstance(value, Primitive)) and id(value) in self._import_names:
            return _first_importable, (self._import_names[id(value)],)
        if isinstance(value, Primitive):
            raise _HomelessPrimitive(value.name)
        if kind.__name__ in ("ArrayMapping", "CompoundFactor") and isinstance(value, tuple):
            return kind, tuple(value)  # Their constructors take the items one by one, so the default would nest them.
        if isinstance(value, types.CodeType):  # cloudpickle would drop the file name, which reports need.
            return marshal.loads, (marshal.dumps(value),)
        if kind is jax.custom_vjp:  # On some releases its __new__ demands the function, so the default cannot load.
            return object.__new__, (kind,), vars(value)
        if kind is threading.local:  # Hypothesis's strategies have these two, and nothing in them that must travel.
            return kind, ()
        if kind is type(threading.RLock()):
            return threading.RLock, ()
        if kind is weakref.ref and value() is not None:  # A pmap has one to its function, beside a strong one.
            return weakref.ref, (value(),)
        if isinstance(value, jax.Device):
            return _device, (id_of(value),)
        if isinstance(value, jax.sharding.Mesh) and not value.empty:
            return rebuild_mesh, (np.vectorize(id_of)(value.devices), value.axis_names, mesh_options(value))
        if kind.__name__ == "AbstractMesh" and value.axis_names:  # So that moving.py can step in.
            return rebuild_abstract_mesh, (pickle.dumps(value),)
        if is_ref(value):
            return new_ref, (value[...],)
        if isinstance(value, jax.Array):
            return _reduce_array(value)
        return super().reducer_override(value)


@dataclass(frozen=True)
class Parcel:
    data: bytes
    import_path: list[str]
    folder: str

    def open(self) -> Any:
        """In a worker, which first takes on the sender's import path and folder."""
        sys.path[:] = self.import_path
        os.chdir(self.folder)
        return self.unpickle()

    def unpickle(self) -> Any:
        return pickle.loads(self.data)


def _authors_modules() -> list[Any]:
    installed = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    return [
        module
        for name, module in list(sys.modules.items())
        if isinstance(file := getattr(module, "__dict__", {}).get("__file__"), str)
        and not file.startswith(installed)
        and "site-packages" not in file
        and name == module.__name__
        and name.partition(".")[0] not in ("shardcheck", "jax", "jaxlib", "__main__")
        and name not in cloudpickle.list_registry_pickle_by_value()
    ]


def pack(value: Any, by_value: bool = False, what: str = "the op") -> Parcel:
    """`by_value` copies the author's own modules, for those that a worker cannot import."""
    modules = _authors_modules() if by_value else []
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        buffer = io.BytesIO()
        _Pickler(buffer).dump(value)
    except _HomelessPrimitive as error:
        raise TypeError(
            f"{what} cannot be sent to the worker process: the rules of its primitive '{error}' would be lost. "
            "Define the primitive at the top level of an importable module."
        ) from None
    except Exception as error:
        raise TypeError(
            f"{what} cannot be sent to the worker process ({type(error).__name__}: {error}). Define it at the top "
            "level of a module, or create locks, files and the like inside it rather than closing over them."
        ) from None
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)
    return Parcel(buffer.getvalue(), list(map(str, sys.path)), os.getcwd())


def callers_options() -> dict[str, Any]:
    """Those of this process's jax options that decide what a program means."""
    names = (
        *("jax_enable_x64", "jax_use_shardy_partitioner", "jax_threefry_partitionable", "jax_default_prng_impl"),
        *("jax_default_matmul_precision", "jax_remove_size_one_mesh_axis_from_type"),
    )
    return {name: getattr(jax.config, name) for name in names if hasattr(jax.config, name)}
