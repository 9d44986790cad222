"""The worker's side of `assert_matches_unsharded`."""

import functools
import math
import re
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil

from shardcheck.meshes import MeshSpec

from ..comparing.shards import is_key
from ..comparing.tolerances import is_float, widen
from ..compat.jaxprs import donated_arguments, jaxpr_of, meshes_in, size_in_bytes, walk
from ..compat.logs import authors_error
from ..compat.spellings import key_like
from ..errors import UsageError
from ..support.text import first_line, show_bytes
from ..verdicts.diagnosis.subject import Subject
from ..verdicts.outcomes import Outcome, outcome_of
from .calls import Keys, arrays_in, received

_NEVER_NEGATIVE = re.compile(r"\b(nu|v|v_row|v_col|var|variance|sum_of_squares)\b")


@dataclass(frozen=True)
class Leaf:
    path: str
    standing: str
    share: float
    detail: str


@dataclass
class Compared(Outcome):
    leaves: list[Leaf] = field(default_factory=list)


def require_room(needed: int, what: str) -> None:
    if needed > (available := psutil.virtual_memory().available):
        raise UsageError(
            f"the step is too large to run here: {what} would take {show_bytes(needed)}, and {show_bytes(available)} "
            "are free. Use fewer layers or a smaller batch on the same mesh; shardcheck.audit needs no memory."
        )


def _made_up(keys: Keys, leaf: Any, rng: np.random.Generator, bound: int) -> Any:
    """Floats are scaled as weights are. Integers stay below every dim, so that they are valid indices."""
    if is_key(leaf):
        return key_like(leaf)
    if not is_float(leaf.dtype):
        return (rng.integers(0, bound, leaf.shape) if leaf.shape else np.array(1)).astype(leaf.dtype)
    values = np.asarray(rng.standard_normal(leaf.shape) / math.sqrt(leaf.shape[-2] if len(leaf.shape) > 1 else 1))
    return (np.abs(values) if _NEVER_NEGATIVE.search("".join(keys)) else values).astype(leaf.dtype)


def _arguments() -> list[Any]:
    inputs, rng = received[0].inputs, np.random.default_rng(0)
    bound = min((size for _, leaf in inputs for size in leaf.shape if size > 1), default=2)
    arguments = []
    for keys, leaf in inputs:
        if isinstance(leaf, jax.ShapeDtypeStruct):
            values = _made_up(keys, leaf, rng, bound)
            leaf = values if leaf.sharding is None else jax.device_put(values, leaf.sharding)
        arguments.append(leaf)
    return arguments


@functools.cache
def _traced() -> tuple[Any, list[Any]]:
    call, arguments = received[0], _arguments()
    try:
        with call.contexts.entered():
            return jax.jit(call.flat).trace(*arguments), arguments
    except Exception as error:
        raise UsageError(
            f"the step cannot be traced ({first_line(authors_error(error), 400)}): it must work under jax.jit with "
            "these arguments. Give what is no array as a Python value, and move printing and saving out of it."
        ) from None


@functools.cache
def subject() -> Subject:
    (traced, arguments), contexts = _traced(), received[0].contexts
    jaxpr = jaxpr_of(traced)
    meshes = [getattr(getattr(value, "sharding", None), "mesh", None) for value in (*arguments, *jaxpr.consts)]
    inside = meshes_in(jaxpr)
    meshes += [*inside, contexts.mesh, contexts.legacy_mesh] if inside else []
    mesh = next((mesh for mesh in meshes if isinstance(mesh, jax.sharding.Mesh) and mesh.size > 1), None)
    if mesh is None:
        raise UsageError(
            "nothing in this step is on a mesh of several devices, so there is nothing to compare: pass arguments "
            "placed with a NamedSharding, or shapes with one, or put a constraint in the step"
        )
    if not jaxpr.out_avals:
        raise UsageError("the step returns no array and changes none in place, so there is nothing to compare")
    return Subject(jaxpr, arguments, mesh, contexts.entered)


def run_on_one_device() -> MeshSpec:
    sizes = [size_in_bytes(variable) for *_, equation in walk(subject().jaxpr) for variable in equation.outvars]
    require_room(max(sizes, default=0), "its largest value")
    try:
        values = subject().reference.values
    except Exception as error:
        raise UsageError(
            f"the step fails on one device, so sharding is not the cause: {authors_error(error)}"
        ) from None
    floats = [value for value in values if is_float(value.dtype) and value.size] or values
    if not any(np.isfinite(widen(value)).any() for value in floats):
        raise UsageError("on one device the step gives only NaN, infinity or nothing: pass data on which it is defined")
    return subject().mesh_spec


def _run_as_given() -> list[Any]:
    call, (traced, arguments) = received[0], _traced()
    donated = donated_arguments(subject().jaxpr)
    fresh = lambda array: jax.device_put(jnp.copy(array), array.sharding) if isinstance(array, jax.Array) else array
    arguments = [fresh(array) if position in donated else array for position, array in enumerate(arguments)]
    with call.contexts.entered():
        if call.has_own_jit:
            args, kwargs = call.with_arrays(arguments)
            return [leaf for _, leaf in arrays_in("out", call.step(*args, **kwargs))]
        return traced.lower().compile()(*arguments)


def run_sharded() -> Outcome:
    reference = subject().reference
    try:
        results = jax.block_until_ready(_run_as_given())
    except Exception as error:
        return outcome_of(error)
    leaves, first_error = [], None
    for number, (keys, result) in enumerate(zip(received[0].out_keys, results, strict=True)):
        comparison = reference.compare(number, result)
        leaves.append(Leaf("".join(keys), comparison.standing, comparison.share, str(comparison.error or "")))
        first_error = first_error or comparison.error
    outcome = outcome_of(first_error) if first_error else Outcome("pass")
    return Compared(outcome.status, outcome.message, outcome.error_type, leaves=leaves)
