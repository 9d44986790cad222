"""Stands in for a program's callbacks when its trace is run again, so that they do not run twice."""

import contextlib
import importlib
import pickle
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..jaxpr.reading import walk
from .pickling import Parcel

Arrays = list[np.ndarray]


def _gap(operands: Sequence[Any], others: Sequence[Any]) -> float:
    """Returns the largest difference, relative to its operand's largest value. Integers must be equal."""
    gaps = [0.0]
    for one, other in zip(operands, others, strict=True):
        if one.shape != other.shape or (one.dtype.kind in "biu" and not np.array_equal(one, other)):
            return np.inf
        one, other = (np.nan_to_num(values.astype(complex), posinf=1e300, neginf=-1e300) for values in (one, other))
        gaps.append(np.abs(one - other).max(initial=0) / (np.abs(other).max(initial=0) or 1))
    return max(gaps)


@dataclass(eq=False)
class Answers:
    """A stand-in for one callback, which replays the results that the real callback gave.

    A call returns the recorded result whose operands are nearest. While `tolerance` is set, operands that are further
    than that from all recorded ones are new. They go to the user's `function` if it was sent and `may_ask` is set.
    Otherwise `doubt` says why the result cannot be trusted, as it also does if the same operands had several results.
    """

    shapes: list[tuple[tuple[int, ...], Any]]
    function: Parcel | None = None
    given: list[tuple[Arrays, Arrays]] = field(default_factory=list)
    tolerance: float = np.inf
    may_ask: bool = False
    doubt: str = ""

    def __call__(self, *operands: Any) -> Arrays:
        question = [np.array(operand) for operand in operands]
        with _answering:
            gaps = [_gap(question, earlier) for earlier, _ in self.given]
            is_new = not gaps or (self.tolerance < np.inf and min(gaps) >= self.tolerance)
            if is_new and self.may_ask and self.function:
                answer = [np.array(value) for value in self.function.unpickle()(*operands)]
                self.given.append((question, answer))
                return answer
        if not gaps:
            self.doubt = "it needs the result of a callback, but none was recorded, and callbacks are not run again"
            return [np.zeros(*shape) for shape in self.shapes]
        if is_new:
            self.doubt = "a callback gets other operands on one device than it got in the program, and is not run again"
        least = min(gaps)
        nearest = [answer for gap, (_, answer) in zip(gaps, self.given) if gap == least]
        if len({pickle.dumps(answer) for answer in nearest}) > 1:
            self.doubt = "a callback gave several answers for the same operands, and is not run again"
        return nearest[0]


_answering = threading.Lock()  # Each device calls from its own thread.


def do_nothing(*_: Any, **__: Any) -> list:
    """Stands in for a callback that returns no value, such as one that prints or saves."""
    return []


def callbacks_in(jaxpr: Any) -> list[tuple[Any, Answers]]:
    """Returns each callback in a jaxpr that returns values, paired with an empty stand-in."""
    found = {}
    for *_, equation in walk(jaxpr):
        shapes = [(out.aval.shape, out.aval.dtype) for out in equation.outvars if hasattr(out.aval, "dtype")]
        if "callback" in equation.params and shapes:
            found[id(equation.params["callback"])] = equation.params["callback"], Answers(shapes)
    return list(found.values())


@contextlib.contextmanager
def heeding(answers: Sequence[Answers], tolerance: float, may_ask: bool) -> Iterator[None]:
    """Makes the stand-ins notice new operands, for a run that has no added noise. It clears their earlier doubts."""
    for stand_in in answers:
        stand_in.tolerance, stand_in.may_ask, stand_in.doubt = tolerance, may_ask, ""
    try:
        yield
    finally:
        for stand_in in answers:
            stand_in.tolerance, stand_in.may_ask = np.inf, False


# In a watched program: the callbacks of the calls that are being copied.
recording: list[tuple[Any, Answers]] = []


def record_answers() -> None:
    """Starts recording the results of the callbacks in `recording`.

    It patches two functions of jax, which works because jax looks them up at each call.
    """

    def keeping(run: Callable) -> Callable:
        def run_and_keep(*operands: Any, callback: Any, **params: Any) -> Any:
            listeners = [answers for known, answers in list(recording) if known == callback]
            question = [np.array(operand) for operand in operands] if listeners else []
            answer = run(*operands, callback=callback, **params)
            for answers in listeners:
                answers.given.append((question, [np.array(value) for value in answer]))
            return answer

        return run_and_keep

    module = importlib.import_module("jax._src.callback")
    for name in ("pure_callback_impl", "io_callback_impl"):
        setattr(module, name, keeping(getattr(module, name)))
