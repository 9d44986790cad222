"""In a watched process, traces a call for other meshes, even if it was compiled ahead of time."""

import weakref
from typing import Any

import jax

from shardcheck.meshes import parse_mesh

from ...jaxpr.manual import regions_in
from ...jaxpr.staging import Params, argument_names, result_names
from ..engine.allowing import Allowed
from ..engine.call import Call
from ..engine.trace import Trace
from ..steps.retracing import Retraces, retraces_of
from .callers import python_call
from .orders import Orders

_NO_PYTHON = (
    "its Python function is not available, as under jax.vjp or jax.jvp outside jit. "
    "Put the whole step under one jax.jit"
)
_made_ahead: weakref.WeakKeyDictionary[Any, Retraces | None] = weakref.WeakKeyDictionary()  # By the jaxpr.


def may_need_retraces(jaxpr: Any, orders: Orders) -> bool:
    """Return whether a call has a manual region or `--meshes` is given. A baseline run is never traced again."""
    return orders.wanted is None and (orders.meshes is not None or bool(regions_in(jaxpr)))


def _retraces(call: Call | None, trace: Trace, orders: Orders) -> Retraces | None:
    meshes = None if orders.meshes is None else list(map(parse_mesh, orders.meshes))
    return retraces_of(call or _NO_PYTHON, trace, Allowed.of(orders.allow), meshes)


def retrace_ahead(name: str, call: Call, params: Params, orders: Orders) -> None:
    """Trace a call for other meshes while it is lowered, since its contexts may be gone when it is called."""
    shapes = [leaf for _, leaf in call.inputs]
    if len(shapes) != len(avals := params["jaxpr"].in_avals):
        shapes = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]
    trace = Trace(name, params, shapes, argument_names(params), result_names(params))
    _made_ahead[params["jaxpr"]] = _retraces(call, trace, orders)


def retraces_for(trace: Trace, params: Params, orders: Orders) -> Retraces | None:
    """Trace the current call for other meshes, or return the traces that were made when it was lowered."""
    found = python_call()
    if found is None and params["jaxpr"] in _made_ahead:
        return _made_ahead[params["jaxpr"]]
    return _retraces(found and Call(*found), trace, orders)
