"""Keeps a class registered as a pytree when it is pickled by value, which makes a new class that jax does not know."""

import dataclasses
import functools
import gc
from collections.abc import Callable
from typing import Any

import jax

from ..compat.features import find


def is_node_class(kind: type) -> bool:
    registry: Any = jax.tree_util.default_registry
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):  # Any named tuple is one, unregistered.
        return False
    if hasattr(registry, "is_node"):
        return registry.is_node(kind)
    return kind in find("jax._src.tree_util._registry")


def _as_dataclass(kind: Any) -> Callable[[type], Any] | None:
    """Flattens an instance that holds a marker in each field, to see which fields are data."""
    probe, markers = object.__new__(kind), {}
    for field in dataclasses.fields(kind):
        markers[field.name] = object()
        object.__setattr__(probe, field.name, markers[field.name])
    try:
        children, static = jax.tree_util.default_registry.flatten_one_level(probe)
    except Exception:  # It has a flatten of its own, which is found another way.
        return None
    names = {id(marker): name for name, marker in markers.items()}
    parts: list[Any] = [
        [names.get(id(value)) for value in part] for part in (children, static) if isinstance(part, list | tuple)
    ]
    if len(parts) < 2 or None in parts[0] + parts[1]:
        return None
    return functools.partial(jax.tree_util.register_dataclass, data_fields=parts[0], meta_fields=parts[1])


def _registered_functions(kind: type) -> tuple[Callable, Callable]:
    if entries := find("jax._src.tree_util._registry"):
        return entries[kind].to_iter, entries[kind].from_iter
    held = gc.get_referents(jax.tree_util.default_registry)  # Each class, and then its functions.
    after = held[next(at for at, thing in enumerate(held) if thing is kind) :]
    flatten, unflatten = [thing for thing in after if thing is not kind][:2]
    return flatten, unflatten


def _registration(kind: type) -> Callable[[type], Any]:
    if hasattr(kind, "tree_unflatten") and hasattr(kind, "tree_flatten_with_keys"):
        return jax.tree_util.register_pytree_with_keys_class
    if dataclasses.is_dataclass(kind) and (as_dataclass := _as_dataclass(kind)):
        return as_dataclass
    flatten, unflatten = _registered_functions(kind)
    return functools.partial(jax.tree_util.register_pytree_node, flatten_func=flatten, unflatten_func=unflatten)


def _fill(kind: type, parts: tuple[Callable, Any, Callable[[type], Any]]) -> None:
    fill, state, register = parts
    fill(kind, state)
    if not is_node_class(kind):
        register(kind)


def _with_fields(make: Callable, *arguments: Any, fields: dict[str, dict[str, Any]]) -> type:
    metaclass, name, bases, members, *rest = arguments
    declared = {name: dataclasses.field(default=None, metadata=metadata) for name, metadata in fields.items()}
    members = {**members, **declared, "__annotations__": dict.fromkeys(fields, Any)}
    return make(metaclass, name, bases, members, *rest)


def keeping_registration(kind: type, reduced: tuple) -> tuple:
    """Extends cloudpickle's rule for a class, `reduced`, so that the copy is registered as a pytree too.

    That rule makes an empty class and then fills it. A base class or a metaclass may register the empty class, as
    Flax's and Equinox's do, so a dataclass is given its fields from the start.
    """
    make, arguments, state, _, _, fill = reduced
    if dataclasses.is_dataclass(kind) and any(map(dataclasses.is_dataclass, kind.__bases__)):
        own = [field for field in dataclasses.fields(kind) if field.name in vars(kind).get("__annotations__", ())]
        make = functools.partial(_with_fields, make, fields={field.name: dict(field.metadata) for field in own})
    return make, arguments, (fill, state, _registration(kind)), None, None, _fill
