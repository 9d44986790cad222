"""Pickles users' functions and arrays for a worker, with the rules that jax's own objects need."""

import collections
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
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any

import cloudpickle
import jax
import numpy as np
from jax.extend.core import Primitive

from shardcheck.meshes.devices import Devices, id_of

from ..compat.spellings import is_ref, new_ref
from .backends import compiles_only
from .pytrees import is_node_class, keeping_registration

_CACHED = type(functools.cache(abs))
_EFFECT: Any = pkgutil.resolve_name("jax._src.effects:Effect")
_SINGLETONS = ("AutoLayout", "AutoLayoutSingleton", "PRNGImpl", "UnspecifiedValue")


def _is_installed(function: Any) -> bool:
    home = sys.modules.get(function.__module__)
    return "-packages" in str(getattr(home, "__file__", "")) and vars(home).get(function.__qualname__) is function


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
    """Pickles an array as its global value and its sharding, which jax's own rule would forget.

    The value can be placed on a mesh of another size. shard_copies.py has the rule that keeps each device's own shard.
    """
    if array.is_deleted():
        raise ValueError("an array has been deleted or donated")
    sharding = array.sharding if len(array.sharding.device_set) > 1 or hasattr(array.sharding, "mesh") else None
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        impl = str(jax.random.key_impl(array))
        return _array, (np.asarray(jax.random.key_data(array)), impl, False, sharding)
    return _array, (np.asarray(array), None, array.weak_type, sharding)


def _keras_base(kind: type) -> type | None:
    """Returns the built-in base from which a Keras object must be rebuilt, or None for any other class.

    Keras's own rule saves a model as a file, which needs custom layers to be registered. Its tracked lists cannot be
    filled before their attributes are set.
    """
    if "keras" not in sys.modules:
        return None
    if kind.__module__.startswith("keras.") and issubclass(kind, list | dict | set):
        return next(base for base in (collections.OrderedDict, list, dict, set) if issubclass(kind, base))
    return object if any(base.__name__ == "KerasSaveable" for base in kind.__mro__) else None


def _new(kind: Any, base: Any) -> Any:
    return base.__new__(kind)


def _fill(instance: Any, state: tuple[Any, Any, dict[str, Any]]) -> None:
    base, items, attributes = state
    vars(instance).update(attributes)
    if base is not object:
        base.__init__(instance, items)


def _fill_jit(jitted: Any, state: tuple[Any, dict[str, Any]]) -> None:
    jitted.__setstate__(state[0])
    vars(jitted).update(state[1])


def _is_sentinel(value: Any) -> bool:
    """Whether a value has no state, so that only its identity matters."""
    kind = type(value)
    if kind.__base__ is not object or callable(value):
        return kind is object
    with contextlib.suppress(Exception):  # A proxy may raise anything.
        return not object.__getattribute__(value, "__dict__")
    return False


def _is_wrapper(value: Any) -> bool:
    """Whether this is a callable that pickle cannot find by name. Copying jax's closures would copy its caches."""
    if issubclass(type(value), types.FunctionType):
        return "<locals>" in value.__qualname__ and value.__globals__.get("__name__", "").startswith("jax.")
    return callable(value) and not issubclass(type(value), type | types.BuiltinFunctionType)


class _HomelessPrimitive(Exception):
    pass


def _is_singleton(value: Any) -> bool:
    """Whether jax compares this value by identity."""
    kind = type(value)
    return issubclass(kind, Primitive | _EFFECT) or kind.__name__ in _SINGLETONS


@functools.lru_cache(maxsize=1)
def _import_names(module_count: int) -> dict[int, list[str]]:
    """Maps the id of each object that must be pickled by name to its importable names.

    A copied primitive would have no rules, and a copied sentinel would be a different object. The search is repeated
    whenever the number of modules changes.
    """
    names: dict[int, list[str]] = {}
    for home, module in list(sys.modules.items()):
        if home == "__main__":  # In the worker, that is another module.
            continue
        members = getattr(module, "__dict__", {})
        is_installed = "-packages" in str(members.get("__file__"))
        for name, value in list(members.items()):
            is_librarys = (home.startswith("jax.") and _is_wrapper(value)) or (is_installed and _is_sentinel(value))
            if _is_singleton(value) or is_librarys:
                names.setdefault(id(value), []).append(f"{home}:{name}")
    # Another library may hold one of jax's too, and importing that would run its code.
    return {key: sorted(found, key=lambda name: not name.startswith("jax.")) for key, found in names.items()}


def look_up_names() -> None:
    """Fills the cache of names before a fork, so that the copies of the process do not each have to."""
    _import_names(len(sys.modules))


def _names_of(value: Any) -> list[str]:
    """Returns the importable names of a value. They are verified, because another object can reuse an id."""
    found = []
    for name in _import_names(len(sys.modules)).get(id(value), ()):
        home, _, attribute = name.partition(":")
        if getattr(sys.modules.get(home), "__dict__", {}).get(attribute) is value:
            found.append(name)
    return found


def _first_importable(names: list[str]) -> Any:
    for name in names:
        with contextlib.suppress(ImportError, AttributeError):
            return pkgutil.resolve_name(name)
    raise ImportError(f"{names[0]} does not import")


class Pickler(cloudpickle.Pickler):
    advice = (
        "Define it at the top level of a module, or create locks, files and the like inside it rather than closing "
        "over them."
    )

    def __init__(self, file: IO[bytes]):
        super().__init__(file, protocol=5)  # Arrays then go straight to the file, with no copy in memory.

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        may_go_by_name = _is_wrapper(value) or _is_singleton(value) or _is_sentinel(value)
        if may_go_by_name and (names := _names_of(value)):
            return _first_importable, (names,)
        if isinstance(value, Primitive):
            raise _HomelessPrimitive(value.name)
        if kind.__name__ in ("ArrayMapping", "CompoundFactor") and isinstance(value, tuple):
            return kind, tuple(value)  # Their constructors take the items one by one, so the default would nest them.
        if isinstance(value, types.CodeType):  # cloudpickle would drop the file name, which reports need.
            return marshal.loads, (marshal.dumps(value),)
        if kind is jax.custom_vjp:  # On some releases its __new__ demands the function, so the default cannot load.
            return object.__new__, (kind,), vars(value)
        if kind is threading.local:  # Hypothesis's strategies hold this and an RLock, with no state to keep.
            return kind, ()
        if kind is type(threading.RLock()):
            return threading.RLock, ()
        if kind is _CACHED and not _is_installed(value):  # Its name would mean something else in a worker.
            return functools.cache, (value.__wrapped__,)
        if kind is weakref.ref and value() is not None:  # A pmap has one to its function, beside a strong one.
            return weakref.ref, (value(),)
        if isinstance(value, jax.Device):
            return _device, (id_of(value),)
        if isinstance(value, jax.sharding.Mesh) and not value.empty:
            return rebuild_mesh, (np.vectorize(id_of)(value.devices), value.axis_names, mesh_options(value))
        if kind.__name__ == "AbstractMesh" and value.axis_names:  # So that moving.py can step in.
            return rebuild_abstract_mesh, (pickle.dumps(value),)
        if base := _keras_base(kind):
            items = None if base is object else base(value)
            return _new, (kind, base), (base, items, vars(value)), None, None, _fill
        if kind.__name__ == "PjitFunction":  # Its own rule drops the attributes that `trace` needs.
            kept = {name: member for name, member in vars(value).items() if name not in ("lower", "eval_shape")}
            return _new, (kind, kind), (value.__getstate__(), kept), None, None, _fill_jit
        if is_ref(value):
            return new_ref, (value[...],)
        if isinstance(value, jax.Array):
            return _reduce_array(value)
        reduced = super().reducer_override(value)
        is_copied_class = isinstance(value, type) and isinstance(reduced, tuple) and len(reduced) == 6
        return keeping_registration(value, reduced) if is_copied_class and is_node_class(value) else reduced


class LeftBehind:
    """Stands for an object that cannot be pickled, such as an open file, in a step that may well never use it."""

    def __init__(self, kind: str):
        self._kind = kind

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise TypeError(f"it uses a {self._kind}, which cannot be copied to another process")


class LenientPickler(Pickler):
    """A pickler for values that were not designed to be sent. What cannot be pickled fails only if it is used."""

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is type(threading.Lock()):
            return threading.Lock, ()
        if isinstance(value, io.IOBase) and not isinstance(value, io.BytesIO | io.StringIO) and _is_written_to(value):
            return open, (os.devnull, "w" if isinstance(value, io.TextIOBase) else "wb")
        reduced = super().reducer_override(value)
        has_rule = isinstance(value, type | types.FunctionType) or kind in self.dispatch_table
        if reduced is not NotImplemented or has_rule:
            return reduced
        try:
            reduced = value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
            if isinstance(reduced, str):  # A name, which must lead back to it.
                pickle.dumps(value)
            return reduced
        except (TypeError, RuntimeError, NotImplementedError, pickle.PicklingError):
            return LeftBehind, (kind.__name__,)


def _is_written_to(file: io.IOBase) -> bool:
    return file.closed or file.writable()


@dataclass(frozen=True)
class Parcel:
    data: bytes
    import_path: list[str]
    folder: str

    def open(self) -> Any:
        """Unpickles the value in a worker, after adopting the sender's import path and working directory."""
        sys.path[:] = self.import_path
        os.chdir(self.folder)
        return self.unpickle()

    def unpickle(self) -> Any:
        return pickle.loads(self.data)


@functools.lru_cache(maxsize=1)
def _authors_modules(module_count: int) -> list[Any]:
    installed = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    return [
        module
        for name, module in list(sys.modules.items())
        if isinstance(file := getattr(module, "__dict__", {}).get("__file__"), str)
        and not file.startswith(installed)
        and "site-packages" not in file
        and name == module.__name__
        and name.partition(".")[0] not in ("shardcheck", "jax", "jaxlib", "__main__")
    ]


def dump(value: Any, pickler: Pickler, by_value: bool, what: str) -> None:
    """Pickles a value, and with `by_value` also copies the user's own modules instead of naming them.

    Raises `TypeError` if the value cannot be sent. An `OSError` from the file propagates.
    """
    registered = cloudpickle.list_registry_pickle_by_value()
    candidates = _authors_modules(len(sys.modules)) if by_value else []
    modules = [m for m in candidates if m.__name__ not in registered and sys.modules.get(m.__name__) is m]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        pickler.dump(value)
    except _HomelessPrimitive as error:
        raise TypeError(
            f"{what} cannot be sent to the worker process: the rules of its primitive '{error}' would be lost. "
            "Define the primitive at the top level of an importable module."
        ) from None
    except OSError:
        raise
    except Exception as error:
        raise TypeError(
            f"{what} cannot be sent to the worker process ({type(error).__name__}: {error}). {pickler.advice}"
        ) from None
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def import_path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path]


def pack(value: Any, by_value: bool = False, what: str = "the op", pickler: Callable[..., Pickler] = Pickler) -> Parcel:
    buffer = io.BytesIO()
    dump(value, pickler(buffer), by_value, what)
    return Parcel(buffer.getvalue(), import_path(), os.getcwd())


def callers_options() -> dict[str, Any]:
    """Returns the jax options of this process that affect what a program computes."""
    names = (
        *("jax_enable_x64", "jax_use_shardy_partitioner", "jax_threefry_partitionable", "jax_default_prng_impl"),
        *("jax_default_matmul_precision", "jax_remove_size_one_mesh_axis_from_type"),
    )
    return {name: getattr(jax.config, name) for name in names if hasattr(jax.config, name)}
