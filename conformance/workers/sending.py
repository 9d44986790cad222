"""Gets a user's function into a worker, once for all the calls that follow."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import jax

from .contexts import leave_global_mesh
from .pickling import callers_options, pack
from .worker import START_SECONDS, Worker


class Openable(Protocol):
    def open(self) -> Any: ...


@dataclass(frozen=True)
class Packed:
    """A value that is already pickled, with the jax options of that moment. `send` accepts it in place of a value."""

    name: str
    parcel: Openable
    options: dict[str, Any]


@dataclass
class Received:
    """In a worker: the value that it was last sent. Opening the parcel again gives a fresh copy."""

    parcel: Any = None
    value: Any = None


received = Received()


def _receive(parcel: Openable, options: dict[str, Any], wrap: Callable | None) -> str:
    """Opens a parcel in the worker. Returns the error as text, or an empty string."""
    for name, value in options.items():
        if name in jax.config.values and jax.config.values[name] != value:  # A library may have options of its own.
            jax.config.update(name, value)
    try:
        value = parcel.open()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    received.parcel = parcel
    received.value = wrap(value) if wrap else value
    leave_global_mesh()
    return ""


def send(
    worker: Worker,
    value: Any,
    what: str,
    options: dict[str, Any] | None = None,
    wrap: Callable | None = None,
    by_value: bool = False,
) -> None:
    """Puts `value`, or `wrap(value)`, in `received`, in this child of the worker and in every later one.

    The worker adopts this process's jax options, and then `options`. The user's own modules are sent by name, and if
    that fails, by value. `by_value` reverses that order.
    """
    worker.prepare = None
    is_packed = isinstance(value, Packed)
    options = (value.options if is_packed else callers_options()) | (options or {})
    problem = ""
    for copies_modules in (True,) if is_packed else (by_value, not by_value):
        try:
            parcel = value.parcel if is_packed else pack(value, copies_modules, what)
        except TypeError as error:
            problem = problem or str(error)
            continue
        complaint = worker.call(_receive, parcel, options, wrap, timeout=START_SECONDS)
        if not complaint:
            worker.prepare = (_receive, (parcel, options, wrap))
            return
        problem = f"{what} cannot be loaded in the worker process ({complaint}): define it in an importable module"
    raise TypeError(problem)
