"""Runs a property (a case with `@given`): searches for a failing example, and shrinks it."""

import contextlib
import functools
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import hypothesis
from hypothesis import HealthCheck
from hypothesis import strategies as st
from hypothesis.database import DirectoryBasedExampleDatabase
from msgspec.structs import replace

from shardcheck.meshes import MeshSpec

from ..errors import NothingTested
from ..faults.outcomes import Outcome, describe_error
from ..workers.worker import Worker
from .examples import Examples, draw_arguments, strategies_of
from .execution import execute
from .explicit import failing_explicit_example
from .variants import Variant

DEFAULT_EXAMPLES = 12
EXAMPLES_ON_SMALLER_MESHES = 300
FAILURES_FOLDER = Path(".hypothesis", "shardcheck")
MESH = "the mesh"  # No argument can have this name.
_SEARCHING = {hypothesis.Phase.reuse, hypothesis.Phase.generate}


@dataclass(frozen=True)
class Effort:
    """The `--examples` and `--seed` of `shardcheck run`. Without either, the search is the same every time."""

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


class _ExampleSearch:
    """The search for one variant. An example that hits a known fault is counted, and does not end the search."""

    def __init__(self, examples: Examples, variant: Variant, effort: Effort | None, known: Callable[[Outcome], str]):
        self.examples, self.variant, self.known = examples, variant, known
        self.test = variant.function()
        self.settings, self.seed = self.test._hypothesis_internal_use_settings, self.test._hypothesis_internal_use_seed
        if effort is not None:
            self.settings = effort.settings(self.test, self.settings)
            if self.seed is None or effort.seed is not None:
                self.seed = f"{variant.id}/{effort.seed or 0}"
        self.met: Counter[str] = Counter()
        self.not_failing: list[Outcome] = []
        self.failure: Outcome | None = None  # The latest. Hypothesis ends by running its smallest example again.
        self.failing_mesh: MeshSpec | None = None

    def run(self) -> None:
        self.failure = failing_explicit_example(self.test, self.settings, self._failure_of_explicit)
        if self.failure or not _SEARCHING.intersection(self.settings.phases):
            return
        self.failing_mesh = None
        self._search()
        # A spec means something else once its mesh has lost an axis, so shrinking alone seldom leaves a large mesh.
        while self.failing_mesh and self.failing_mesh.size > 2 and hypothesis.Phase.shrink in self.settings.phases:
            large = self.failing_mesh
            self._search(most_devices=large.size // 2 + 1)
            if self.failing_mesh is large:
                return

    def _failure_of_explicit(self, given: dict[str, Any]) -> Outcome | None:
        """Run one `@example`. Reject it if it is skipped or hits a known fault, as it then neither passes nor fails."""
        self.failure, self.failing_mesh, before = None, None, len(self.not_failing)
        with contextlib.suppress(hypothesis.errors.Unsatisfiable):
            self._search(given=given)
        if self.failure is None:
            hypothesis.assume(any(outcome.status == "pass" for outcome in self.not_failing[before:]))
        return self.failure

    def _search(self, given: dict[str, Any] | None = None, most_devices: int | None = None) -> None:
        options = self.variant.options()
        strategies = strategies_of(self.test) if given is None else {}
        if not self.variant.mesh:
            meshes = options.mesh_strategy.filter(options.where or bool)
            if most_devices:
                meshes = meshes.filter(lambda mesh: most_devices // 2 < MeshSpec.of(mesh).size <= most_devices)
            strategies = {MESH: meshes, **strategies}

        def search(data: st.DataObject) -> None:
            self._try({**draw_arguments(data, strategies), **(given or {})})

        try:
            self._with_settings(search, most_devices, is_explicit=given is not None)()
        except NothingTested:
            raise
        except Exception:
            if not self.failure:
                raise

    def _try(self, drawn: dict[str, Any]) -> None:
        outcome = self.examples.outcome(drawn)
        if not outcome.failed:
            self.not_failing.append(outcome)
        elif fault := self.known(outcome):
            self.met[fault] += 1
        elif self.failure is None or outcome.status == self.failure.status:  # No wrong value shrinks to an error.
            self.failure = outcome
            self.failing_mesh = MeshSpec.of(drawn[MESH]) if MESH in drawn else None
            raise _ExampleFailed

    def _with_settings(self, search: Any, most_devices: int | None, is_explicit: bool) -> Callable:
        # Each search keeps its own failures: Hypothesis deletes a saved one that it cannot draw again.
        search._hypothesis_internal_add_digest = f"{self.variant.id}{most_devices or ''}".encode()
        search = hypothesis.given(st.data())(search)
        if self.seed is not None:
            search = hypothesis.seed(self.seed)(search)
        quiet = {*self.settings.suppress_health_check, HealthCheck.too_slow, HealthCheck.nested_given}
        if most_devices or is_explicit:
            quiet.add(HealthCheck.filter_too_much)
        phases = {*self.settings.phases, hypothesis.Phase.generate} if is_explicit else set(self.settings.phases)
        # After the seed, which would otherwise turn the database off.
        return hypothesis.settings(
            self.settings,
            max_examples=EXAMPLES_ON_SMALLER_MESHES if most_devices else self.settings.max_examples,
            deadline=None,
            suppress_health_check=list(quiet),
            phases=phases - {hypothesis.Phase.explain},
            report_multiple_bugs=False,
            print_blob=False,
        )(search)

    def summary(self) -> Outcome:
        if self.failure:
            draws = "".join(f"\n  {label.removeprefix('draw ')}: {value}" for label, value in self.failure.example)
            if not draws:
                return self.failure
            return replace(self.failure, message=f"{self.failure.message}\nThe smallest failing example:{draws}")
        if passes := [outcome for outcome in self.not_failing if outcome.status == "pass"]:
            return Outcome("pass", example=passes[-1].example)
        if self.not_failing:
            return Outcome("skip", self.not_failing[0].message)
        if not self.met:
            return Outcome("skip", "its Hypothesis settings allow no example to run")
        return Outcome("skip", f"every example hit a known fault: {', '.join(self.met)}")


def run_property(
    worker: Worker, variant: Variant, timeout: float, effort: Effort | None, known: Callable[[Outcome], str]
) -> Outcome:
    """Search for a failing example of the variant. Without an `effort`, Hypothesis's own settings apply."""
    function = functools.partial(_execute_example, variant, tuple(map(str, sys.path)))
    search = _ExampleSearch(Examples(worker, function, timeout), variant, effort, known)
    try:
        search.run()
    except NothingTested:
        raise
    except Exception as error:
        return Outcome("error", describe_error(error), error_type=type(error).__name__)
    return replace(search.summary(), faults_met=dict(search.met))
