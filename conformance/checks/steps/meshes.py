"""`shardcheck.assert_same_on_meshes`."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from shardcheck.meshes.spec import MeshSpec, listed_meshes

from ...support.text import warn
from ..engine.call import call_and_options
from .across import MOST_DEVICES, same_in
from .match import Match, with_retries, worker_for_steps
from .memory import require_room_for


def assert_same_on_meshes(step: Callable, /, *args: Any, meshes: Any = None, allow: Any = None, **kwargs: Any) -> Match:
    """Asserts that `step(*args, **kwargs)` gives on its own mesh, and on others, what it gives on one device.

    This finds mistakes in your own `shard_map`, with no reference to write. The step is copied to a worker process and
    moved there, with its closures and its mesh in context.

    Args:
        step: Any function that works under `jax.jit`, jitted or not.
        *args, **kwargs: As for `assert_matches_unsharded`. If the step requires a keyword `meshes` or `allow`, or the
            value is an array, that goes to the step too.
        meshes: A list such as `["data=2,model=4"]`, with the step's own axis names. By default a few that divide the
            shapes and vary each axis alone.
        allow: Paths of results that are meant to differ, such as `"out[1]"`. A path covers all below it, and `*`
            matches anything.

    Returns:
        A `Match`, which names the meshes. Its `unclear` names the results that could not be told; these also warn.

    Raises:
        AssertionError: A result depends on the mesh. The message names the axis, the first such value and its line.
        Inconclusive: The step has no sharding or cannot be moved, or no other mesh fits it.
        TypeError, ValueError: The step cannot be sent or traced.

    Example:
        >>> with jax.set_mesh(mesh):
        ...     shardcheck.assert_same_on_meshes(train_step, params, batch)
    """
    __tracebackhide__ = True
    call, (meshes, allow) = call_and_options(step, args, kwargs, meshes=meshes, allow=allow)
    chosen = None if meshes is None else list(map(MeshSpec.of, listed_meshes(meshes)))
    require_room_for(call)
    with worker_for_steps(max(jax.device_count(), MOST_DEVICES, *(mesh.size for mesh in chosen or ()))) as worker:
        allowed = [allow] if isinstance(allow, str) else list(allow or ())
        match, warnings = with_retries(functools.partial(same_in, worker, call, chosen, allowed))
    for text in warnings:
        warn(text)
    return match
