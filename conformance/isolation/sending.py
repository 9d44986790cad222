"""Gets a user's function into a worker, once for all the calls that follow."""

from dataclasses import dataclass
from typing import Any

import jax

from ..compat.contexts import leave_global_mesh
from ..compat.pickling import Parcel, pack
from .worker import START_SECONDS, Worker


@dataclass
class Received:
    """In a worker: what it was last sent. The parcel can be opened again, for a copy."""

    parcel: Parcel | None = None
    value: Any = None


received = Received()


def _receive(parcel: Parcel, options: dict[str, Any]) -> str:
    """Returns what went wrong, if anything did."""
    for name, value in options.items():
        jax.config.update(name, value)
    try:
        received.value = parcel.open()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    received.parcel = parcel
    leave_global_mesh()
    return ""


def send(worker: Worker, value: Any, options: dict[str, Any], what: str, by_value: bool = False) -> None:
    """Puts `value` in `received`, under these jax options, in this child of the worker and in every later one.

    The user's own modules go by name, or else by value. `by_value` turns that order round.
    """
    worker.prepare = None
    problem = ""
    for copies_modules in (by_value, not by_value):
        try:
            parcel = pack(value, copies_modules, what)
        except TypeError as error:
            problem = problem or str(error)
            continue
        complaint = worker.call(_receive, parcel, options, timeout=START_SECONDS)
        if not complaint:
            worker.prepare = (_receive, (parcel, options))
            return
        problem = f"{what} cannot be loaded in the worker process ({complaint}): define it in an importable module"
    raise TypeError(problem)
