"""Pickles a jaxpr with its source lines and arrays, and without the Python that only a further transform would need."""

import enum
import functools
import re
from collections.abc import Sequence
from typing import IO, Any

import jax
import numpy as np

from ..compat.features import find
from ..jaxpr.reading import Equation, inner_jaxprs, is_call, name_of
from ..jaxpr.tracebacks import Traceback, frames_of, traceback_through
from .callbacks import Answers, do_nothing
from .pickling import LenientPickler
from .shard_copies import reduce_array

_core = find("jax._src.core")
_closed_call = find("jax.extend.core.primitives.closed_call_p", "jax._src.core.closed_call_p")
# These say how a process runs, reports or checks, and not what a program means.
_NOT_OF_THE_PROGRAM = re.compile(
    r"platform|backend|device|cache|dump|log_|logging|debug|explain|traceback|disable_|_no_|guard|check|leak|pgle|mock|"
    r"distributed|collectives_impl|async|cross_host|promotion|legacy_prng|error|warn|report|pprint|repro|profil|effort|"
    r"level|visible|raise|share_binary|socket|pjrt|plugin"
)


def program_options() -> dict[str, Any]:
    """Returns the jax options that may affect what a trace computes, including those of future releases."""
    names = [name for name in jax.config.values if name.startswith("jax_") and not _NOT_OF_THE_PROGRAM.search(name)]
    values = {name: getattr(jax.config, name, jax.config.values[name]) for name in names}
    return {name: value for name, value in values.items() if isinstance(value, enum.Enum | int | float | str | None)}


def _filled(kind: type, attributes: dict[str, Any]) -> Any:
    value: Any = object.__new__(kind)
    for name, attribute in attributes.items():
        object.__setattr__(value, name, attribute)
    return value


def _closed(jaxpr: Any) -> Any:
    return jaxpr if hasattr(jaxpr, "consts") else _core.ClosedJaxpr(jaxpr, ())


class TracePickler(LenientPickler):
    """Pickles jaxprs. Each callback is replaced by its stand-in from `callbacks`."""

    advice = "Unless one of your partition rules uses it, this is an internal error of shardcheck: please report it."

    def __init__(self, file: IO[bytes], callbacks: Sequence[tuple[Any, Answers]] = ()):
        super().__init__(file)
        self._answers = {id(callback): answers for callback, answers in callbacks}

    def _less_python(self, equation: Equation) -> tuple[Any, dict[str, Any]]:
        primitive, params = equation.primitive, dict(equation.params)
        if is_call(equation) and name_of(equation).startswith("custom_"):
            return _closed_call, {"call_jaxpr": _closed(inner_jaxprs(equation)[0])}
        if "policy" in params:
            params["policy"] = None
        if "computation" in params and "jaxpr" in params:
            params["computation"] = None
        if "callback" in params:
            params["callback"] = self._answers.get(id(params["callback"]), do_nothing)
        return primitive, params

    def reducer_override(self, value: Any) -> Any:
        kind: Any = type(value)
        if kind is _core.JaxprEqn:
            parts = value.invars, value.outvars, *self._less_python(value), value.effects, value.source_info, value.ctx
            return kind, parts
        if kind is Traceback:
            return traceback_through, (frames_of(value),)
        if kind is _core.JaxprEqnContext:  # Its constructor reads the context of the moment.
            names = set(getattr(kind, "__slots__", None) or vars(value)) - {"__weakref__"}
            return _filled, (kind, {name: getattr(value, name) for name in names if hasattr(value, name)})
        if kind.__name__ == "TypedNdArray" and hasattr(value, "aval"):  # Its own rule loses its type.
            return kind, (np.asarray(value), value.aval)
        if kind.__name__ in ("LiteralInt", "LiteralFloat", "LiteralComplex"):
            return kind, (kind.__base__(value), value.dtype)
        if kind.__module__.startswith("jaxlib") and kind.__name__ == "FftType":  # An enum that has no rule.
            return getattr, (kind, value.name)
        if kind.__name__ == "PositionalSharding":  # It has none either.
            return functools.partial(kind._remake, memory_kind=value.memory_kind), (value._devices, value._ids)
        if isinstance(value, jax.Array):
            return reduce_array(value)
        return super().reducer_override(value)
