"""Runs a case that is under `@given`: searches for a failing example, and shrinks it."""

import functools
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import hypothesis
from hypothesis import strategies as st
from hypothesis.database import DirectoryBasedExampleDatabase

from shardcheck.meshes import MeshSpec

from ..errors import NothingTested
from ..isolation.worker import Worker
from ..verdicts.faults import Fault
from ..verdicts.outcomes import Outcome, describe_error
from .examples import draw_arguments, strategies_of, try_example
from .execution import execute
from .variants import Variant

DEFAULT_EXAMPLES = 12
FAILURES_FOLDER = Path(".hypothesis", "shardcheck")
MESH = "the mesh"  # No argument can have this name.


@dataclass(frozen=True)
class Effort:
    """How `shardcheck run` searches. With neither field, the search is the same every time."""

    examples: int | None = None
    seed: int | None = None

    def settings(self, test: Any, own: hypothesis.settings) -> hypothesis.settings:
        has_own = getattr(test, "_hypothesis_internal_settings_applied", False)
        examples = self.examples or (own.max_examples if has_own else DEFAULT_EXAMPLES)
        keeps_failures = self != Effort() or FAILURES_FOLDER.is_dir()
        database = DirectoryBasedExampleDatabase(FAILURES_FOLDER) if keeps_failures else None
        return hypothesis.settings(own, max_examples=examples, derandomize=False, database=database)


class _ExampleFailed(Exception):
    pass


def _execute_example(variant: Variant, import_path: tuple[str, ...], drawn: dict[str, Any]) -> Outcome:
    mesh = MeshSpec.of(drawn.pop(MESH)) if MESH in drawn else None
    return execute(variant, import_path, mesh, drawn)


def _with_settings(search: Callable, variant: Variant, test: Any, effort: Effort | None) -> Callable:
    settings = test._hypothesis_internal_use_settings
    seed = test._hypothesis_internal_use_seed
    if effort is not None:
        settings = effort.settings(test, settings)
        seed = f"{variant.id}/{effort.seed or 0}" if seed is None or effort.seed is not None else seed
    search._hypothesis_internal_add_digest = variant.id.encode()  # type: ignore[attr-defined]
    search = hypothesis.given(st.data())(search)
    if seed is not None:
        search = hypothesis.seed(seed)(search)
    # After the seed, which would otherwise turn the database off.
    quiet = [*settings.suppress_health_check, hypothesis.HealthCheck.too_slow, hypothesis.HealthCheck.nested_given]
    phases = [phase for phase in settings.phases if phase is not hypothesis.Phase.explain]
    return hypothesis.settings(
        settings,
        deadline=None,
        suppress_health_check=quiet,
        phases=phases,
        report_multiple_bugs=False,
        print_blob=False,
    )(search)


def run_property(
    worker: Worker, variant: Variant, timeout: float, effort: Effort | None, known: Callable[[Outcome], Fault | None]
) -> Outcome:
    """Without an `effort`, Hypothesis's own settings apply. An example that meets a `known` fault is only counted."""
    test, options = variant.function(), variant.options()
    meshes = {} if variant.mesh else {MESH: options.mesh_strategy.filter(options.where or bool)}
    function = functools.partial(_execute_example, variant, tuple(map(str, sys.path)))
    met: Counter[str] = Counter()
    outcomes: list[Outcome] = []

    def try_arguments(drawn: dict[str, Any]) -> None:
        outcome = try_example(worker, function, drawn, timeout)
        if outcome.failed and (fault := known(outcome)):
            met[fault.name] += 1
            return
        outcomes.append(outcome)
        if outcome.failed:
            raise _ExampleFailed

    def search(data: st.DataObject) -> None:
        try_arguments(draw_arguments(data, {**meshes, **strategies_of(test)}))

    def with_example(example: Any) -> Callable:
        given = example.kwargs or dict(zip(strategies_of(test), example.args))
        return lambda data: try_arguments({**draw_arguments(data, meshes), **given})

    try:
        for example in getattr(test, "hypothesis_explicit_examples", ()):
            _with_settings(with_example(example), variant, test, effort)()
        _with_settings(search, variant, test, effort)()
    except NothingTested:
        raise
    except Exception as error:
        if not any(outcome.failed for outcome in outcomes):
            return Outcome("error", describe_error(error), type(error).__name__)
    return replace(_summary(outcomes, met), faults_met=dict(met))


def _summary(outcomes: list[Outcome], met: Counter[str]) -> Outcome:
    if failures := [outcome for outcome in outcomes if outcome.failed]:
        shrunk = failures[-1]  # Hypothesis ends by running its smallest example again.
        draws = "".join(f"\n  {label.removeprefix('draw ')}: {value}" for label, value in shrunk.example)
        return replace(shrunk, message=f"{shrunk.message}\nThe smallest failing example:{draws}")
    if passes := [outcome for outcome in outcomes if outcome.status == "pass"]:
        return Outcome("pass", example=passes[-1].example)
    return Outcome("skip", outcomes[0].message if outcomes else f"every example met a known fault: {', '.join(met)}")
