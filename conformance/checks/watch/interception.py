"""Hooks into jax where it runs a compiled program, whichever transform or library has led there.

Every first call of a `jax.jit` reaches one Python function of jax's, with its jaxpr and its flat arguments. So do its
forms under `grad` and `vmap`, a pmap, and each eager op. An executable that was compiled ahead of time reaches another.
After that, jax sets up a fast path in C++ that bypasses Python. Here it gets that path only once the listener has seen
enough, and with a pytree node around the results that counts the calls.

The user's own objects are not wrapped, so that copies of them, and references taken earlier, are seen as well.

This module is imported as soon as jax is, which may be in the middle of importing another module of shardcheck. So it
imports those only when they are needed.
"""

import contextlib
import functools
import importlib
import os
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import jax
from jax._src import api_util, core, pjit, source_info_util, stages, traceback_util, tree_util
from jax._src.interpreters import pxla

Params = dict[str, Any]
JitCall = tuple[Params, Sequence[Any], Sequence[Any]]  # One call of a jit, with its arguments and its results.


class Observation(Protocol):
    """A listener's handle on one call, which is told how the call ends.

    Later calls take jax's fast path, unless the observation `wants_more`. `count` is called for each call on that path.
    """

    @property
    def wants_more(self) -> bool: ...

    def count(self) -> None: ...

    def returned(self, results: Sequence[Any]) -> None: ...

    def raised(self, error: Exception) -> None: ...


class Listener(Protocol):
    """Is told what jax runs. A `source` is jax's description of a function, like `step at train.py:12`."""

    def called(self, params: Params, arguments: Sequence[Any]) -> Observation | None:
        """A jit is about to run. Return an observation to be told how it ends."""

    def ran_shard_map(
        self, source: str, arguments: Sequence[Any], steps: list[JitCall], results: Sequence[Any]
    ) -> None:
        """A `shard_map` has run outside jit, where jax runs it as many small jitted `steps`."""

    def traced_ahead(self, jit: Sequence[Any], args: tuple, kwargs: dict[str, Any], jaxpr: Any) -> None:
        """A jitted function was traced by its `trace` or `lower`. `jit` has the arguments to rebuild it with."""

    def lowered(self, jaxpr: Any, params: Params) -> None:
        """A jaxpr that was traced ahead of time has been lowered."""

    def ran_unseen(self, name: str) -> None:
        """An executable for several devices, of which there is no trace, is about to run."""

    def refused(self, source: str, arguments: Any, error: Exception) -> None:
        """jax has raised while it traced or compiled a function, and there is no call to check."""


@dataclass
class _Thread(threading.local):
    """The state of the hooks in one thread.

    Attributes:
        is_listening: A listener is running, so calls are not observed.
        is_in_a_call: An observed call is running.
        latest: The observations of the call that has just returned.
        steps: The jitted calls so far of an eager `shard_map` that is running.
    """

    is_listening: bool = False
    is_in_a_call: bool = False
    latest: "_Several | None" = None
    steps: list[JitCall] | None = None


_thread = _Thread()
_makers: list[Callable[[], Listener | None]] = []
_made: list[Listener | None] = []
_making = threading.RLock()


def _listeners() -> list[Listener]:
    if len(_made) < len(_makers):
        from ...workers.callbacks import record_answers

        with _making:
            if not _made:
                record_answers()
            _made.extend([_tell(make) for make in _makers[len(_made) :]])
    return [listener for listener in _made if listener is not None]


def _tell(method: Callable, *arguments: Any) -> Any:
    """Call a listener's method, without observing what it computes itself."""
    _thread.is_listening = True
    try:
        return method(*arguments)
    finally:
        _thread.is_listening = False


def _observed(params: Params, arguments: Sequence[Any], run: Callable[[], Any], results_in: Callable) -> Any:
    """Run a call, and tell the listeners before and after it. `results_in` extracts the flat results from `run()`."""
    __tracebackhide__ = True
    if _thread.is_listening:
        return run()
    steps = _thread.steps
    observations = [_tell(each.called, params, arguments) for each in _listeners() if steps is None]
    observations = [observation for observation in observations if observation is not None]
    was_in_a_call, _thread.is_in_a_call = _thread.is_in_a_call, True
    try:
        returned = run()
    except Exception as error:
        for observation in observations:
            _tell(observation.raised, error)
        raise
    finally:
        _thread.is_in_a_call = was_in_a_call
    if steps is not None:
        steps.append((params, arguments, results_in(returned)))
    for observation in observations:
        _tell(observation.returned, results_in(returned))
    _thread.latest = _Several(observations) if observations else None
    return returned


@dataclass(eq=False)
class _Several:
    """The observations of one call, as a pytree node that counts a call each time that jax builds its results."""

    observations: list[Observation] = field(default_factory=list)

    def count(self, results: Any) -> Any:
        for observation in self.observations:
            observation.count()
        return results


def _call_of_jit(original: Callable, /, *arguments: Any, **params: Any) -> Any:
    __tracebackhide__ = True
    return _observed(params, arguments, lambda: original(*arguments, **params), lambda returned: returned[0])


def _call_of_executable(original: Callable, executable: Any, *arguments: Any) -> Any:
    __tracebackhide__ = True
    params = getattr(executable, "shardcheck_params", None)
    if params is None or any(isinstance(argument, core.Tracer) for argument in arguments):
        _thread.latest = None
        return original(executable, *arguments)
    own = arguments[len(arguments) - len(params["in_shardings"]) :]  # Some releases pass constants first.
    return _observed(params, own, lambda: original(executable, *arguments), list)


def _execution(original: Callable, runner: Any, *arguments: Any) -> Any:
    """Run an executable, and tell the listeners if it uses several devices and no other hook has seen the call."""
    __tracebackhide__ = True
    if not (_thread.is_listening or _thread.is_in_a_call) and len(runner.xla_executable.local_devices()) > 1:
        for listener in _listeners():
            _tell(listener.ran_unseen, runner.name)
    return original(runner, *arguments)


def _fast_path(original: Callable, executable: Any, results_tree: Any, *rest: Any) -> Any:
    """Deny jax its C++ fast path while more calls must be seen. After that, make the path count its calls."""
    latest = _thread.latest
    if _thread.steps is not None or _thread.is_listening:
        return None
    if latest is not None:
        if any(observation.wants_more for observation in latest.observations):
            return None
        results_tree = tree_util.dispatch_registry.flatten(latest)[1].compose(results_tree)
    return original(executable, results_tree, *rest)


def _reporting_refusal(source: Callable[[], str], arguments: Any, run: Callable[[], Any]) -> Any:
    """Return `run()`, and tell the listeners if it raises outside any trace."""
    __tracebackhide__ = True
    try:
        return run()
    except Exception as error:
        if core.trace_state_clean() and _thread.steps is None and not _thread.is_listening:
            for listener in _listeners():
                _tell(listener.refused, source(), arguments, error)
        raise


def _source_of(function: Any) -> str:
    return api_util.fun_sourceinfo(function) or getattr(function, "__name__", "function")


def _tracing(original: Callable, *parts: Any) -> Any:
    """Trace a jitted function, and tell the listeners about an error, or about a trace that is made ahead of time.

    The last two `parts` are the call's `args` and `kwargs`.
    """
    __tracebackhide__ = True
    function = parts[0] if callable(parts[0]) else parts[0].fun
    inferred = _reporting_refusal(lambda: _source_of(function), parts[-2:], lambda: original(*parts))
    if (
        sys._getframe(2).f_code.co_name in ("trace", "jit_trace")
        and core.trace_state_clean()
        and not _thread.is_listening
    ):
        params = inferred[0].params if hasattr(inferred[0], "params") else inferred[1]
        for listener in _listeners():
            _tell(listener.traced_ahead, parts[:-2], *parts[-2:], params["jaxpr"])
    return inferred


def _lowering(original: Callable, traced: Any, *args: Any, **kwargs: Any) -> Any:
    """Lower a traced function, and attach its parameters to the result for `_compiling`."""
    __tracebackhide__ = True
    from ...jaxpr.staging import params_of

    lowered = _reporting_refusal(lambda: traced.fun_name, (), lambda: original(traced, *args, **kwargs))
    with contextlib.suppress(AttributeError):  # Its calls are then reported as unseen.
        if "jaxpr" in (params := params_of(traced)):  # An old pmap has other parameters.
            lowered._lowering.shardcheck_params = params
            for listener in () if _thread.is_listening else _listeners():
                _tell(listener.lowered, traced.jaxpr, params)
    return lowered


def _compiling(original: Callable, lowered: Any, *args: Any, **kwargs: Any) -> Any:
    """Compile a lowered function, and attach its trace to the executable, with the arguments' final shardings."""
    __tracebackhide__ = True
    params = getattr(lowered._lowering, "shardcheck_params", None)
    if params is None:
        return original(lowered, *args, **kwargs)
    compiled = _reporting_refusal(lambda: params["name"], (), lambda: original(lowered, *args, **kwargs))
    with contextlib.suppress(AttributeError):  # Its calls are then reported as unseen.
        executable = compiled._executable
        homes = dict(zip(sorted(executable._kept_var_idx), executable._in_shardings))
        constants = len(getattr(lowered._lowering, "const_args", ()))
        fixed = [homes.get(constants + position, given) for position, given in enumerate(params["in_shardings"])]
        # Only compiling ahead of time may choose a memory layout. The arrays of a call already have the chosen one.
        orders = {
            side: tuple(None if "Auto" in type(order).__name__ else order for order in params[side])
            for side in ("in_layouts", "out_layouts")
        }
        executable.shardcheck_params = {**params, **orders, "in_shardings": tuple(fixed)}
    return compiled


def _eager_shard_map(original: Callable, trace: Any, primitive: Any, body: Any, arguments: Any, **params: Any) -> Any:
    """Run a `shard_map` outside jit, and report the small jitted calls that it makes as one call."""
    __tracebackhide__ = True
    run = functools.partial(original, trace, primitive, body, arguments, **params)
    if _thread.steps is not None or _thread.is_listening:
        return run()
    debug_info = params.get("debug_info") or getattr(body, "debug_info", None)
    source = getattr(debug_info, "func_src_info", None) or _source_of(getattr(body, "f", body))
    steps: list[JitCall] = []

    def run_and_keep_steps() -> Any:
        __tracebackhide__ = True
        _thread.steps = steps
        try:
            return list(returned) if isinstance(returned := run(), map) else returned
        finally:
            _thread.steps = None

    results = _reporting_refusal(lambda: source, arguments, run_and_keep_steps)
    for listener in _listeners():
        _tell(listener.ran_shard_map, source, arguments, steps, list(results))
    return results


def _replace(owner: Any, name: str, replacement: Callable) -> None:
    """Patch a function of `owner`. `replacement` gets the original function as its first argument."""
    original = getattr(owner, name)

    @functools.wraps(original, updated=())
    def replaced(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return replacement(original, *args, **kwargs)

    setattr(owner, name, replaced)


def listen(make_listener: Callable[[], Listener | None]) -> None:
    """Add a listener for the rest of this process's life. It is made when there is first something to tell it."""
    _makers.append(make_listener)
    if len(_makers) > 1:
        return
    for module in (source_info_util, traceback_util):  # jax's messages then skip our frames, as they do its own.
        module.register_exclusion(os.path.abspath(__file__))
    jax.tree_util.register_pytree_node(_Several, lambda node: ([0], node), lambda node, results: node.count(*results))
    # Our other modules import this. It adds to the key of jax's caches, so a later import would trace functions again.
    importlib.import_module("jax.extend")
    if not hasattr(jax, "shard_map"):
        importlib.import_module("jax.experimental.shard_map")  # This gives `EvalTrace` its method.
    _replace(pjit, "_pjit_call_impl_python", _call_of_jit)
    _replace(pjit, "_infer_params", _tracing)
    _replace(stages.Traced, "lower", _lowering)
    _replace(stages.Lowered, "compile", _compiling)
    _replace(pxla.MeshExecutable, "call", _call_of_executable)
    _replace(pxla.ExecuteReplicated, "__call__", _execution)
    _replace(pxla, "MeshExecutableFastpathData", _fast_path)
    _replace(core.EvalTrace, "process_shard_map", _eager_shard_map)
