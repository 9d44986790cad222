"""Sends one call to a worker, and has it compared with its reference on one layout after another."""

import functools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, Self, TypeVar

from shardcheck.meshes import MeshSpec

from ...faults.excusing import Excuses
from ...faults.known import Fault
from ...faults.outcomes import Outcome, outcome_of, outcome_of_death
from ...faults.results import Environment
from ...workers.logs import is_runtime_error
from ...workers.sending import received, send
from ...workers.target import Target
from ...workers.worker import Cause, Worker, WorkerDied
from .comparison import LeafResult, Verdict
from .traced import TracedCall

Value = TypeVar("Value")
SLOW_FACTOR = 3  # How much longer a call may take at its second try, if it was busy when its time ran out.


@dataclass
class Comparison:
    """The result of checking one call on one layout.

    Attributes:
        leaves: The verdict on each result. It is empty after an error, an abort, a hang or a skip.
        hint: A guess at the cause of a wrong result.
        held_still: Some results were compared with the per-device random numbers held constant.
    """

    outcome: Outcome
    leaves: list[LeafResult] = field(default_factory=list)
    hint: str = ""
    held_still: bool = False

    @classmethod
    def of(cls, leaves: Sequence[LeafResult], hint: str = "") -> Self:
        errors = [leaf.error for leaf in leaves if leaf.verdict is Verdict.WRONG and leaf.error]
        return cls(outcome_of(errors[0]) if errors else Outcome("pass"), list(leaves), hint)

    def having(self, verdict: Verdict) -> list[LeafResult]:
        return [leaf for leaf in self.leaves if leaf.verdict is verdict]


class Front(Protocol):
    """The object in the worker that holds a check's call. Each kind of check defines what a layout is."""

    def compare(self, layout: Any) -> Comparison: ...

    def traced(self, layout: Any) -> TracedCall: ...


def _on_received(method: str, *arguments: Any) -> Any:
    return getattr(received.value, method)(*arguments)


def new_worker(devices: int, preload: str, runaway_bytes: float = math.inf) -> Worker:
    """Start a worker for one check. It is not recycled as it grows, since that would discard its reference."""
    return Worker(Target(devices=devices), preload=[preload], recycle_bytes=math.inf, runaway_bytes=runaway_bytes)


class Session:
    """A connection to a worker that holds `front(call)`.

    `what` names the call in error messages. `patience` is the time limit for one layout, in seconds.
    """

    def __init__(self, worker: Worker, call: Any, front: Callable[[Any], Front], what: str, **sending: Any):
        self.worker = worker
        self.patience = math.inf
        self.seconds_preparing = 0.0
        send(worker, call, what, wrap=front, **sending)

    @functools.cached_property
    def environment(self) -> Environment:
        return Environment.of(self.worker)

    @functools.cached_property
    def known_faults(self) -> list[Fault]:
        return Excuses(self.environment).live_faults

    def ask(self, method: Callable[..., Value], *arguments: Any, timeout: float | None = None) -> Value:
        """Call a method of the front in the worker, and return its result."""
        return self.worker.call(_on_received, method.__name__, *arguments, timeout=timeout or self.patience)

    def prepare(self, method: Callable[..., Value], *arguments: Any, timeout: float) -> Value:
        """Like `ask`, but add the time to `seconds_preparing`.

        This is for the work on one device, whose duration helps to tell a slow call from a hang.
        """
        started = time.monotonic()
        value = self.ask(method, *arguments, timeout=timeout)
        self.seconds_preparing += time.monotonic() - started
        return value

    def compare(self, layout: Any) -> Comparison:
        """Check the call on one layout. An abort or a hang is returned as a `Comparison` too."""
        comparison = self._compare(layout, self.patience)
        if Cause.STILL_BUSY in comparison.outcome.facts:  # Our flags make compiles quick, and can make code slow.
            self.worker.restart(flags=())
            comparison = self._compare(layout, SLOW_FACTOR * self.patience)
        return comparison

    def _compare(self, layout: Any, timeout: float) -> Comparison:
        try:
            comparison = self.ask(Front.compare, layout, timeout=timeout)
        except WorkerDied as death:
            return Comparison(outcome_of_death(death))
        if is_runtime_error(comparison.outcome.error_type):
            self.worker.make_sure_it_works()
        return comparison

    def mesh_of(self, layout: Any) -> MeshSpec:
        return self.worker.call(_mesh_of, layout, timeout=self.patience)


def traced(layout: Any) -> TracedCall:
    """In a worker, return the session's call as it is traced for this layout."""
    return received.value.traced(layout)


def _mesh_of(layout: Any) -> MeshSpec:
    return traced(layout).mesh_spec
