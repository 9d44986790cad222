"""`shardcheck.assert_same_on_meshes`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from shardcheck.meshes.spec import MeshSpec, listed_meshes

from ...errors import Inconclusive, UsageError
from ...support.text import warn
from ...workers.sending import Packed
from ...workers.worker import Worker
from ..engine.allowing import Allowed
from ..engine.call import Call, call_and_options
from ..engine.paths import is_below
from .choosing import MOST_DEVICES
from .match import Match, prepare_reference, with_retries, worker_for_steps
from .matching import Matching
from .memory import require_room_for
from .retracing import retraces_of
from .tracing import traced_step


def traced_for_meshes(call: Call, meshes: Sequence[MeshSpec], allowed: Allowed) -> Packed:
    """Trace a call for its own mesh and for the others, after checking that each allowed path names a result."""
    trace = traced_step(call)
    paths = trace.out_paths
    for place, _ in allowed.rules:
        is_path = ":" not in place and not place.endswith(".py") and place != call.name
        if is_path and not any(is_below(path, place) for path in paths):
            raise UsageError(f"allow= has {place!r}, but the results are {', '.join(paths[:12])}")
    trace.retraces = retraces_of(call, trace, allowed, meshes, may_ask=True)
    return trace.packed()


def same_in(worker: Worker, trace: Packed, allowed: Allowed) -> Match:
    """Run the comparison of `assert_same_on_meshes` in this worker."""
    __tracebackhide__ = True
    matching = Matching(worker, trace)
    across = matching.across(allowed, prepare_reference(matching.session))
    if across is None:
        raise Inconclusive(f"{trace.name} has no mesh with named axes to vary: use a NamedSharding")
    return across.match(on_other_meshes=True)


def assert_same_on_meshes(step: Callable, /, *args: Any, meshes: Any = None, allow: Any = None, **kwargs: Any) -> Match:
    """Assert that `step(*args, **kwargs)` gives on its own mesh, and on others, what it gives on one device.

    This finds mistakes in your own `shard_map`, and you need not write a reference. The step is traced again for each
    mesh. That happens in a forked copy of your process, so it does not change your program's state.

    Args:
        step: Any function that works under `jax.jit`, whether it is jitted or not.
        *args, **kwargs: The step's arguments, as for `assert_matches_unsharded`. A keyword `meshes` or `allow` goes to
            the step if the step requires it, or if its value is an array.
        meshes: The other meshes to try, such as `["data=2,model=4"]`. They must have the step's own axis names. By
            default, shardcheck chooses a few that divide the shapes and each split a single axis.
        allow: The results or source lines that are meant to depend on the mesh, such as `["out[1]"]`. A path covers
            everything below it, and `*` matches anything.

    Returns:
        A `Match`, whose text names the meshes. Its `unclear` lists the inconclusive results, which also cause a
        warning.

    Raises:
        AssertionError: A result depends on the mesh. The message names the axis, the first value that depends on it,
            and that value's source line.
        Inconclusive: The step has no sharding, it cannot be moved to another mesh, or no other mesh fits it.
        TypeError, ValueError: The step cannot be traced or sent to the worker process, or is too large to run.

    Example:
        >>> with jax.set_mesh(mesh):
        ...     shardcheck.assert_same_on_meshes(train_step, params, batch)
    """
    __tracebackhide__ = True
    call, (meshes, allow) = call_and_options(step, args, kwargs, meshes=meshes, allow=allow)
    chosen, allowed = [] if meshes is None else list(map(MeshSpec.of, listed_meshes(meshes))), Allowed.of(allow)
    require_room_for(call)
    trace = traced_for_meshes(call, chosen, allowed)
    with worker_for_steps(max(jax.device_count(), MOST_DEVICES, *(mesh.size for mesh in chosen))) as worker:
        match = with_retries(lambda: same_in(worker, trace, allowed))
    if not match.leaves:
        raise Inconclusive(match.text or "allow= leaves no result to compare")
    if match.has_notes:
        warn(match.text)
    return match
