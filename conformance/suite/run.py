"""Runs variants on a pool of workers, and builds the results."""

import functools
import hashlib
import time
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field, replace

import msgspec

from shardcheck.meshes.catalogue import devices_needed

from ..errors import NothingTested, UsageError
from ..faults.excusing import Excuses
from ..faults.expectations import Expectation
from ..faults.known import known_faults
from ..faults.occurrences import faults_seen_in, recorded_answer
from ..faults.results import LIBRARIES, Environment, Result, RunResults, Shard, paragraph_numbers
from ..faults.scripts import writer_for
from ..support.text import first_line
from ..workers.pool import Pool
from ..workers.target import Target
from ..workers.worker import Worker
from .dispatch import Dispatcher, target_for
from .properties import Effort
from .pytest_tests import PytestTests
from .repro import reproducer
from .surface import names_not_listed
from .variants import RUN_COMMAND, Variant

_LIBRARY_FAMILIES = [name.partition("-")[0] for name in LIBRARIES]


@dataclass
class Run:
    """One run of the suite.

    `selected` is the whole selection. With `shard`, only every Nth variant runs here, and the pytest tests run in the
    first shard.
    """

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

    # What the run has found so far. These fields are always consistent, so an interrupted run can be reported.
    environment: Environment | None = None
    results: dict[str, Result] = field(default_factory=dict)
    new_names: list[str] = field(default_factory=list)
    peak_bytes: int = 0
    complete: bool = False

    @property
    def variants(self) -> Sequence[Variant]:
        index, count = self.shard or (1, 1)
        return self.selected[index - 1 :: count]

    def start(self, jobs: int) -> Generator[Result, None, None]:
        """Run the variants on `jobs` workers and then the pytest tests, and yield each result as it arrives."""
        # Mesh by mesh, eager ops find their executables cached. Libraries come last: each worker imports them anew.
        place = lambda v: (v.family if v.family in _LIBRARY_FAMILIES else "", v.mesh.name if v.mesh else "")
        order = sorted(self.variants, key=place)
        target = replace(self.target, devices=devices_needed([v.mesh for v in self.selected if v.mesh]))
        groups: dict[Target, list[Variant]] = {target: []}
        for variant in order:
            groups.setdefault(target_for(variant, target), []).append(variant)
        for own_target, variants in groups.items():
            count = max(1, min(jobs if own_target == target else 1, len(variants)))
            with Pool(count, target=own_target, partitioner=self.partitioner, preload=[__package__]) as pool:
                if own_target == target:
                    self.environment = Environment.of(pool.workers[0])
                    self.new_names = pool.workers[0].call(names_not_listed)
                    excuses = Excuses(self.environment, self.expectations, self.excuse_known)
                rule = functools.partial(self._result, Dispatcher(excuses, self.timeout, self.effort))
                for result in pool.map(rule, variants, batch=1 + min(40, len(variants) // (100 * count))):
                    self.results[result.id] = result
                    self.peak_bytes = max(self.peak_bytes, *(worker.peak_bytes for worker in pool.workers))
                    yield result
        if self.pytest_tests and (self.shard or (1, 1))[0] == 1:
            yield from self._run_tests(self.pytest_tests, excuses)
        self.complete = True

    def _run_tests(self, tests: PytestTests, excuses: Excuses) -> Iterator[Result]:
        for result in tests.results():
            self.results[result.id] = result if result.reason else excuses.judge(result)
            yield result
        named, saw = excuses.environment, tests.saw
        if saw is None:
            return
        if (saw.jax, saw.jaxlib) != (named.jax, named.jaxlib):
            raise NothingTested(
                f"your tests ran on jax {saw.jax} and jaxlib {saw.jaxlib}, but should run on {named.jax} and "
                f"{named.jaxlib}: remove the other copy of jax from the current folder or from pytest's pythonpath"
            )
        if self.partitioner not in (None, saw.partitioner):
            raise UsageError(
                f"your tests chose the {saw.partitioner} partitioner themselves: remove --partitioner or their setting"
            )
        if not self.selected:
            self.environment = msgspec.structs.replace(named, devices=saw.devices, partitioner=saw.partitioner)

    def _result(self, dispatcher: Dispatcher, worker: Worker, variant: Variant) -> Result:
        started = time.monotonic()
        result = dispatcher.result_of(worker, variant)
        result.seconds = round(time.monotonic() - started, 3)
        result.command = variant.command(self.rerun) if result.failed else ""
        if result.status != "error" or result.expected:
            result.traceback = ""
        return result

    def changed_answers(self) -> dict[str, list[str]]:
        """Return the ids that now work but were recorded as refused, and the reverse, keyed by the new answer."""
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
        """Return the reproducer of a variant that has run.

        The script's header names `fault`, or else the fault that the variant hit. If the variant passed, the header
        names the faults that the script triggers on other releases.
        """
        assert self.environment is not None
        result = self.results[variant.id]
        names = [fault or result.fault] if fault or result.failed else faults_seen_in(variant.id)
        faults = [known_faults()[name] for name in names if name in known_faults()]
        writer = writer_for(result, self.environment, faults, is_for_them=bool(fault))
        return reproducer(variant, replace(writer, target=target_for(variant, self.target)), result.example)

    def record(self, with_reproducers: bool) -> RunResults:
        """Return the results so far, in the form of a results file."""
        assert self.environment is not None
        done = [variant for variant in self.variants if variant.id in self.results]
        paragraphs: dict[str, int] = {}
        for variant in done:
            if with_reproducers and self.results[variant.id].failed:
                try:
                    script = self.script_for(variant)
                except UsageError as error:
                    script = f"# {first_line(str(error))}"
                self.results[variant.id].script = paragraph_numbers(script, paragraphs)
        ordered = {variant.id: self.results[variant.id] for variant in done} | self.results
        digest = hashlib.sha256("\n".join(variant.id for variant in self.selected).encode()).hexdigest()[:16]
        return RunResults(
            environment=self.environment,
            complete=self.complete,
            shard=Shard(*self.shard, digest) if self.shard else None,
            worker_peak_bytes=self.peak_bytes,
            promises={case: variant.promise() for case, variant in {v.case: v for v in done}.items()},
            results=[each if each.failed else msgspec.structs.replace(each, example=[]) for each in ordered.values()],
            script_paragraphs=list(paragraphs),
            values_checked=self.target.runs,
            tests_saw=(self.pytest_tests and self.pytest_tests.saw) or msgspec.UNSET,
        )
