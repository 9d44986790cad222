"""Runs variants on a pool of workers, and builds the results."""

import functools
import hashlib
import time
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field, replace

import msgspec

from shardcheck.meshes.catalogue import devices_needed

from ..errors import NothingTested, UsageError
from ..faults.excusing import Judge, Verdict
from ..faults.expectations import Expectation
from ..faults.known import Fault, known_faults
from ..faults.occurrences import faults_seen_in, recorded_answer, where_it_shows
from ..faults.outcomes import Outcome
from ..faults.results import LIBRARIES, Environment, Picture, Result, RunResults, Shard
from ..support.text import first_line
from ..workers.pool import Pool
from ..workers.target import Target
from ..workers.worker import Worker
from . import Suite, Variant
from .dispatch import Dispatcher, target_for
from .properties import Effort
from .pytest_tests import PytestTests
from .repro import reproducer
from .surface import names_not_listed
from .variants import RUN_COMMAND

_LIBRARY_FAMILIES = [name.partition("-")[0] for name in LIBRARIES]


def _judged(result: Result, verdict: Verdict) -> Result:
    result.expected, cause = verdict.expected, verdict.cause
    if cause is not None:
        result.reason, result.link = cause.reason, cause.link
        result.fault = cause.name if isinstance(cause, Fault) else cause.fault
    if isinstance(cause, Fault):
        result.pitfall, result.workaround = cause.pitfall, cause.workaround
    return result


def _outcome(result: Result) -> Outcome:
    return Outcome(result.status, result.message, error_type=result.error_type)


def _named(result: Result, judge: Judge) -> Result:
    if result.standing == "unexpected" and (fault := judge.fault_in_own_code(result.id, _outcome(result))):
        return _judged(result, Verdict(False, fault))
    return result


def what_was_seen(environment: Environment, status: str, message: str) -> str:
    versions = f"jax {environment.jax}, jaxlib {environment.jaxlib} ({environment.partitioner}, {environment.setting})"
    return f"Seen on {versions}: {status}: {first_line(message, 200)}".removesuffix(": ")


@dataclass
class Run:
    """`selected` is the whole selection; with `shard`, only every Nth of it runs here, and pytest in the first."""

    selected: Sequence[Variant]
    expectations: Sequence[Expectation] = ()
    target: Target = field(default_factory=Target)
    shard: tuple[int, int] | None = None
    partitioner: str | None = None
    timeout: float | None = None
    effort: Effort = field(default_factory=Effort)
    excuse_known: bool = True
    pytest_tests: PytestTests | None = None
    rerun: Sequence[str] = RUN_COMMAND  # With the options that this run was given.

    # What the run has learnt so far. It is whole at any moment, so an interrupted run can be reported.
    environment: Environment | None = None
    results: dict[str, Result] = field(default_factory=dict)
    examples: dict[str, list[tuple[str, str]]] = field(default_factory=dict)
    new_names: list[str] = field(default_factory=list)
    peak_bytes: int = 0
    complete: bool = False

    @property
    def variants(self) -> Sequence[Variant]:
        index, count = self.shard or (1, 1)
        return self.selected[index - 1 :: count]

    def start(self, jobs: int) -> Generator[Result, None, None]:
        # Mesh by mesh, eager ops find their executables cached. Libraries come last: each worker imports them anew.
        place = lambda v: (v.family if v.family in _LIBRARY_FAMILIES else "", v.mesh.name if v.mesh else "")
        order = sorted(self.variants, key=place)
        target = replace(self.target, devices=devices_needed([v.mesh for v in self.selected if v.mesh]))
        groups: dict[Target, list[Variant]] = {target: []}
        for variant in order:
            groups.setdefault(target_for(variant, target), []).append(variant)
        for own_target, variants in groups.items():
            count = max(1, min(jobs if own_target == target else 1, len(variants)))
            with Pool(count, target=own_target, partitioner=self.partitioner, preload=[Suite.__module__]) as pool:
                if own_target == target:
                    self.environment = Environment.of(pool.workers[0])
                    self.new_names = pool.workers[0].call(names_not_listed)
                    judge = Judge(self.environment, self.expectations, self.excuse_known)
                rule = functools.partial(self._result, Dispatcher(judge, self.timeout, self.effort))
                for result in pool.map(rule, variants, batch=1 + min(40, len(variants) // (100 * count))):
                    self.results[result.id] = _named(result, judge)
                    self.peak_bytes = max(self.peak_bytes, *(worker.peak_bytes for worker in pool.workers))
                    yield result
        if self.pytest_tests and (self.shard or (1, 1))[0] == 1:
            yield from self._run_tests(self.pytest_tests, judge)
        self.complete = True

    def _run_tests(self, tests: PytestTests, judge: Judge) -> Iterator[Result]:
        for result in tests.results():
            if not result.reason:
                _judged(result, judge.verdict(result.id, _outcome(result)))
            self.results[result.id] = _named(result, judge)
            yield result
        named, saw = judge.environment, tests.saw
        if saw is None:
            return
        if (saw.jax, saw.jaxlib) != (named.jax, named.jaxlib):
            raise NothingTested(
                f"your tests ran on jax {saw.jax} and jaxlib {saw.jaxlib}, but should run on {named.jax} and "
                f"{named.jaxlib}: take the other copy out of the current folder, or out of pytest's pythonpath"
            )
        if self.partitioner not in (None, saw.partitioner):
            raise UsageError(
                f"your tests chose the {saw.partitioner} partitioner themselves: drop --partitioner, or their setting"
            )
        if not self.selected:
            self.environment = msgspec.structs.replace(named, devices=saw.devices, partitioner=saw.partitioner)

    def _result(self, dispatcher: Dispatcher, worker: Worker, variant: Variant) -> Result:
        started = time.monotonic()
        ruling = dispatcher.rule(worker, variant)
        outcome, seconds = ruling.outcome, round(time.monotonic() - started, 3)
        result = Result(variant.id, outcome.status, True, outcome.message, seconds, outcome.error_type)  # type: ignore[arg-type]
        result.refusals, result.answer, result.faults_met = outcome.refusals, outcome.answer, outcome.faults_met
        self.examples[variant.id] = outcome.example
        if outcome.failed:
            result.command, result.example = variant.command(self.rerun), outcome.example
            result.site = outcome.site
            result.picture = msgspec.convert(outcome.picture, Picture | None)
        if outcome.status == "error" and not ruling.verdict.expected:
            result.traceback = outcome.traceback
        if first := ruling.in_a_used_worker:
            result.in_a_used_worker = f"{first.status}: {first.message}"
        return _judged(result, ruling.verdict)

    def changed_answers(self) -> dict[str, list[str]]:
        """By jax's answer now, the ids to which the recorded release gives the other one."""
        assert self.environment is not None
        changed: dict[str, list[str]] = {}
        for variant in self.variants:
            answer = self.results[variant.id].answer if variant.id in self.results else ""
            if answer and not variant.beyond_default:
                recorded = recorded_answer(self.environment.setting, self.environment.jax, variant.id)
                if recorded not in ("", answer):
                    changed.setdefault(answer, []).append(variant.id)
        return changed

    def script_for(self, variant: Variant, fault: str = "") -> str:
        """Its head names the `fault` that was asked for, or else the one that the run met.

        If the variant passed, it names those that the script shows on other releases.
        """
        assert self.environment is not None
        result = self.results[variant.id]
        seen = what_was_seen(self.environment, result.status, result.message)
        names = [fault or result.fault] if fault or result.failed else faults_seen_in(variant.id)
        for name in filter(known_faults().__contains__, names):
            seen += f"\n{where_it_shows(known_faults()[name])}"
        return reproducer(variant, seen, self.partitioner, target_for(variant, self.target), self.examples[variant.id])

    def record(self, with_reproducers: bool) -> RunResults:
        assert self.environment is not None
        done = [variant for variant in self.variants if variant.id in self.results]
        # Reproducers share most of their text, so each paragraph is stored once and a result lists its own.
        paragraphs: dict[str, int] = {}
        for variant in done:
            if with_reproducers and self.results[variant.id].failed:
                try:
                    parts = self.script_for(variant).split("\n\n")
                except UsageError as error:
                    parts = [f"# {first_line(str(error))}"]
                self.results[variant.id].script = [paragraphs.setdefault(part, len(paragraphs)) for part in parts]
        ordered = {variant.id: self.results[variant.id] for variant in done} | self.results
        digest = hashlib.sha256("\n".join(variant.id for variant in self.selected).encode()).hexdigest()[:16]
        return RunResults(
            environment=self.environment,
            complete=self.complete,
            shard=Shard(*self.shard, digest) if self.shard else None,
            worker_peak_bytes=self.peak_bytes,
            promises={case: variant.promise() for case, variant in {v.case: v for v in done}.items()},
            results=list(ordered.values()),
            script_paragraphs=list(paragraphs),
            values_checked=self.target.runs,
            tests_saw=(self.pytest_tests and self.pytest_tests.saw) or msgspec.UNSET,
        )
