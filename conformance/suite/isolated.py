"""`shardcheck.isolated`, which runs the examples of an ordinary Hypothesis test in a worker."""

import atexit
import functools
import inspect
from collections.abc import Callable
from typing import Any
from unittest import SkipTest

import hypothesis

from ..compat import configured
from ..faults.outcomes import Outcome, outcome_of
from ..workers.pickling import callers_options
from ..workers.sending import received, send
from ..workers.worker import Worker
from .dispatch import CASE_SECONDS
from .examples import Examples
from .variants import is_property


def _call(options: dict[str, Any], drawn: dict[str, Any]) -> Outcome:
    try:
        with configured(**options):
            received.value(**drawn)
    except BaseException as error:  # pytest's skip and fail are no `Exception`s.
        return outcome_of(error)
    return Outcome("pass")


@functools.cache
def _worker() -> Worker:
    """Return the worker for isolated tests. Cases have another one, so that a test's options cannot affect them."""
    worker = Worker(preload=[__package__])
    atexit.register(worker.close)
    return worker


@functools.lru_cache(maxsize=1)
def _worker_with(test: Callable) -> Worker:
    send(_worker(), test, "the test")
    return _worker()


def isolated(test: Callable | None = None, *, timeout: float = CASE_SECONDS) -> Any:
    """Run each example of a Hypothesis test in a worker process with 12 fake CPU devices.

    An abort or a hang then fails only that example, and Hypothesis can shrink it like any other failure. You can put
    this decorator above or below `@given`.

    Args:
        test: The test function. It is pickled with its arguments, so it cannot change the state of this process.
        timeout: The time limit in seconds for one example.

    Raises:
        AssertionError: The decorated test raises this when an example fails, raises, aborts or hangs.

    Example:
        >>> @given(strategies.programs())
        ... @shardcheck.isolated
        ... def test_program(program):
        ...     program.check()
    """
    if test is None:
        return functools.partial(isolated, timeout=timeout)
    given: Any = test
    function = given.hypothesis.inner_test if is_property(test) else test
    if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
        raise TypeError(f"the body of {function.__name__} would never run: write it without async and yield")

    @functools.wraps(function)
    def in_worker(*args: Any, **kwargs: Any) -> None:
        __tracebackhide__ = True
        drawn = inspect.signature(function).bind(*args, **kwargs).arguments
        call = functools.partial(_call, callers_options())
        outcome = Examples(_worker_with(function), call, timeout).outcome(drawn)
        if outcome.status == "skip":
            raise SkipTest(outcome.message)
        if outcome.failed:
            raise AssertionError(f"{outcome.status}: {outcome.message}\n{outcome.traceback}".rstrip())

    # A compile takes longer than Hypothesis's deadline, and `timeout` takes its place.
    result: Any = test if is_property(test) else in_worker
    settings = getattr(result, "_hypothesis_internal_use_settings", None)
    result._hypothesis_internal_use_settings = hypothesis.settings(settings, deadline=None)
    if is_property(test):
        given.hypothesis.inner_test = in_worker
    return result
