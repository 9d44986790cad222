"""Runs a user's Python a second time, in a forked copy of their process.

A copy has all the state of the process: its environment, flags, context variables, registrations and random state. Its
changes to memory are lost when it ends, and harmless.py keeps it from changing anything else.

A copy has none of XLA's threads, so it can trace, but a compile would wait for ever. It therefore asks the original
process to compute for it. Arrays that both have are passed by their `id`, which a fork leaves the same.
"""

import contextlib
import gc
import io
import os
import pickle
import random
import signal
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, Pipe
from typing import Any, TypeVar

import jax
import numpy as np

from ..compat.features import find
from ..errors import Inconclusive
from ..support.processes import cpu_seconds
from ..support.source_lines import line_that_raised
from ..support.text import first_line
from .contexts import no_mesh
from .harmless import change_nothing, detach_files
from .logs import authors_error
from .pickling import look_up_names, mesh_options, rebuild_mesh
from .trace_pickling import TracePickler

Value = TypeVar("Value")
IDLE_SECONDS = 10  # A copy that is idle for this long is waiting for a lock or a thread that the fork left behind.
MOST_CPU_SECONDS = 900


class SharingPickler(TracePickler):
    """The pickler of a copy. It writes an array that the original process has too as its id and its sharding.

    `shared` collects the ids of those arrays.
    """

    def __init__(self, file: Any, callbacks: Sequence[Any] = ()):
        super().__init__(file, callbacks)
        self.shared: set[int] = set()

    def persistent_id(self, value: Any) -> Any:
        if id(value) not in _link.arrays:
            return None
        self.shared.add(id(value))
        return id(value), getattr(value, "sharding", None)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, jax.sharding.Mesh) and len(set(value.devices.flat)) < value.size:  # See resizing.py.
            ids = np.arange(value.size).reshape(value.devices.shape)
            return rebuild_mesh, (ids, value.axis_names, mesh_options(value))
        return super().reducer_override(value)


def load_shared(data: bytes, array_for: Callable[[int, Any], Any]) -> Any:
    """Unpickles what a `SharingPickler` wrote. `array_for` returns the array for an id and a sharding."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, reference: Any) -> Any:
            return array_for(*reference)

    return Unpickler(io.BytesIO(data)).load()


@dataclass
class _Link:
    """In a copy: the connection to the original process, and the arrays that the two share."""

    connection: Any = None
    arrays: Mapping[int, Any] = field(default_factory=dict)


_link = _Link()


def _dumps(value: Any, pickler: type[TracePickler]) -> bytes:
    buffer = io.BytesIO()
    pickler(buffer).dump(value)
    return buffer.getvalue()


def _ending_of(work: Callable[[], Any]) -> tuple[str, Any]:
    try:
        return "value", work()
    except Inconclusive as error:
        return "error", str(error)
    except Exception as error:
        return "error", f"{first_line(authors_error(error), 300)}, at {line_that_raised(error)}"


def _value_of(kind: str, value: Any) -> Any:
    if kind == "error":
        raise Inconclusive(value)
    return value


def ask_the_process(function: Callable[..., Value], *arguments: Any) -> Value:
    """In a copy: calls `function` in the original process, and returns its result."""
    _link.connection.send(("question", _dumps((function, arguments), SharingPickler)))
    return _value_of(*pickle.loads(_link.connection.recv_bytes()))


def _evaluated(primitive: Any, operands: Sequence[Any], params: dict[str, Any]) -> Any:
    with no_mesh(), jax.ensure_compile_time_eval():
        return jax.device_get(primitive.bind(*jax.device_get(operands), **params))


def _compute_in_the_process() -> None:
    """Sends eager ops to the original process. A trace may run some, as under `jax.ensure_compile_time_eval`."""
    core = find("jax._src.core")

    def process_primitive(trace: Any, primitive: Any, operands: Sequence[Any], params: dict[str, Any]) -> Any:
        if primitive.name == "device_put":
            return list(operands)
        return ask_the_process(_evaluated, primitive, operands, params)

    core.EvalTrace.process_primitive = process_primitive
    core.trace_state_clean = lambda: False  # Or a jitted function would go straight to the compiler.


@contextlib.contextmanager
def _forked(work: Callable[[Connection], Any]) -> Iterator[tuple[int, Connection]]:
    """Runs `work` in a forked child. Yields the child's id, and the connection on which its result arrives."""
    ours, theirs = Pipe()
    draws = random.getstate()  # Python seeds a child anew.
    with warnings.catch_warnings(action="ignore"):  # jax and Python warn of the threads that are left behind.
        child = os.fork()
    if not child:
        try:
            ours.close()
            random.setstate(draws)
            signal.setitimer(signal.ITIMER_PROF, MOST_CPU_SECONDS)
            theirs.send(_ending_of(lambda: work(theirs)))
        finally:
            os._exit(0)
    theirs.close()
    try:
        with ours:
            yield child, ours
    except EOFError:
        raise Inconclusive("the copy of the process that traced it has died") from None
    finally:
        with contextlib.suppress(ChildProcessError):  # The program may reap all its children.
            os.waitpid(child, 0)


def _next_message(child: int, connection: Connection) -> tuple[str, Any]:
    used, since = 0.0, time.monotonic()
    while not connection.poll(1):
        if (now := cpu_seconds(child)) != used:  # It may fall when a process ends, which is progress too.
            used, since = now, time.monotonic()
        elif time.monotonic() - since > IDLE_SECONDS:
            raise Inconclusive("it waits for another thread, which a copy of the process does not have")
    return connection.recv()


def in_a_copy(work: Callable[[], Value], arrays: Mapping[int, Any]) -> Value:
    """Runs `work` in a copy of this process, and returns its result or raises `Inconclusive` with its error.

    `arrays` maps ids to the arrays that the copy shares with this process.
    """

    def start(connection: Connection) -> Value:
        gc.disable()  # Only the original process may run finalizers.
        change_nothing(keeping=connection.fileno())
        _link.connection, _link.arrays = connection, arrays
        _compute_in_the_process()
        return work()

    def answer(question: bytes) -> Any:
        function, arguments = load_shared(question, lambda number, _: arrays[number])
        return function(*arguments)

    look_up_names()
    try:
        with _forked(start) as (child, connection):
            try:
                while (message := _next_message(child, connection))[0] == "question":
                    connection.send_bytes(_dumps(_ending_of(lambda: answer(message[1])), TracePickler))
            finally:
                for kill in (os.kill, os.killpg):  # It may not have made its group yet.
                    with contextlib.suppress(ProcessLookupError):
                        kill(child, signal.SIGKILL)
    except OSError as error:
        raise Inconclusive(f"the process could not be copied ({error.strerror})") from None
    return _value_of(*message)


def in_a_further_copy(work: Callable[[], Value]) -> Value:
    """In a copy: runs `work` in a second fork, so that this copy stays unchanged for the next call."""

    def start(connection: Connection) -> Value:
        detach_files([connection.fileno(), _link.connection.fileno()])
        return work()

    with _forked(start) as (_, connection):
        return _value_of(*connection.recv())


def arrays_to_share(arguments: Any) -> dict[int, Any]:
    """Returns, by id, every live jax array and the NumPy arrays among these arguments."""
    leaves = [leaf for leaf in jax.tree.leaves(arguments) if hasattr(leaf, "__array_interface__")]
    return {id(array): array for array in (*jax.live_arrays(), *leaves)}
