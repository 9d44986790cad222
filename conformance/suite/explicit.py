"""Has Hypothesis itself run a case's `@example`s, so that they mean what they mean on a plain test."""

import inspect
from collections.abc import Callable
from typing import Any

import hypothesis

from ..faults.outcomes import Outcome, outcome_of
from .examples import strategies_of
from .variants import as_written


class _Failed(Exception):
    """Stands for a failure in the worker that no `.xfail(raises=...)` names."""


class _Died(BaseException):
    """No `.xfail()` covers an abort or a hang."""


def _error_like(outcome: Outcome, examples: list[Any]) -> BaseException:
    """Return an exception that stands for the worker's failure, of the closest class that an `.xfail()` names."""
    if outcome.status in ("crash", "timeout"):
        return _Died()
    expected: dict[str, type[BaseException]] = {}
    for example in examples:
        kinds = example.raises if isinstance(example.raises, tuple) else (example.raises,)
        expected |= {kind.__qualname__: kind for kind in kinds if kind not in (None, BaseException)}
    kind = next((expected[name] for name in outcome.facts if name in expected), _Failed)
    return kind.__new__(kind)


def failing_explicit_example(
    test: Any, settings: hypothesis.settings, failure_of: Callable[[dict[str, Any]], Outcome | None]
) -> Outcome | None:
    """Return the outcome of the first `@example` that fails, if any. `failure_of` runs one example, or rejects it."""
    examples = getattr(test, "hypothesis_explicit_examples", [])
    if not examples or hypothesis.Phase.explicit not in settings.phases:
        return None
    strategies, raised = strategies_of(test), list[tuple[BaseException, Outcome]]()

    # Positional examples fill the parameters from the right, so the stand-in has all but `self` and `on`.
    parameters = list(inspect.signature(as_written(test)).parameters.values())[2:]
    signature = inspect.Signature([p.replace(default=p.empty) for p in parameters])

    def stand_in(*args: Any, **kwargs: Any) -> None:
        arguments = dict(zip(signature.parameters, args)) | kwargs
        if failure := failure_of({name: arguments[name] for name in strategies}):
            raised.append((_error_like(failure, examples), failure))
            raise raised[-1][0]

    stand_in.__signature__ = signature  # type: ignore[attr-defined]
    plain: Any = hypothesis.given(**strategies)(stand_in)
    plain.hypothesis_explicit_examples = examples
    only_explicit = hypothesis.settings(
        settings,
        phases=[hypothesis.Phase.explicit],
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    others = [
        p.name for p in parameters if p.name not in strategies and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]
    try:
        only_explicit(plain)(**dict.fromkeys(others))
    except BaseException as error:
        if raised and error is raised[-1][0]:
            return raised[-1][1]
        if isinstance(error, AssertionError):  # Hypothesis says that an `.xfail()` did not fail.
            return outcome_of(error)
        raise
    return None
