"""One fuzzing run: it replays the saved findings, and then tries random programs and stacks on every worker."""

import itertools
import time
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..faults.excusing import Excuses
from ..faults.outcomes import Outcome, outcome_in, symptom
from ..faults.results import Environment, FuzzResults
from ..faults.stacks import outcome_of_stack
from ..generators.programs.model import Program
from ..generators.programs.ops import OPS
from ..generators.stacks.model import Stack
from ..workers.backends import FAST_FLAGS, IMPATIENT_FLAGS
from ..workers.pool import Pool
from ..workers.target import Target
from ..workers.worker import Worker
from . import trial
from .coverage import features
from .explorer import Explorer, Generation
from .findings import PROGRAM_SECONDS, Finding
from .subjects import ProgramFinding, StackFinding, saved_programs
from .triage import Triage
from .worth import Form, forms_of

RERUNS = 2
PROGRAMS_A_STACK = 2
HANGS_TRIED = 4  # With --include-known, how many programs may run that have the trigger of a known hang.


def worker_options(target: Target) -> dict[str, Any]:
    """Returns the options for a fuzzing worker.

    No program reuses another's executable, so a worker loses nothing by being replaced early, and memory stays level.
    """
    if not target.runs:  # The TPU compiler alone needs more memory than a CPU worker is allowed.
        return {"target": target, "preload": [trial.__name__]}
    return {
        "target": target,
        "flags": FAST_FLAGS + IMPATIENT_FLAGS if target.processes == 1 else FAST_FLAGS,
        "preload": [trial.__name__],
        "recycle_bytes": 400 * 2**20,
        "runaway_bytes": 2**30,
    }


@dataclass
class _Candidate:
    """A program to try, and what happened to it. `number` is None for a stack and for a saved finding."""

    program: Program | Stack
    number: int | None = None
    saved_as: Path | None = None
    partitioned: bool = False
    forms_run: list[Form] = field(default_factory=list)
    outcome: Outcome | None = None
    finding: Finding | None = None


@dataclass
class Campaign:
    """One fuzzing run. Without `selective`, every program is compiled and run, and none is mutated or rerun."""

    folder: Path
    seed: int
    include_known: bool = False
    partitioner: str | None = None
    target: Target = field(default_factory=Target)
    selective: bool = True

    def __post_init__(self) -> None:
        self.saved = saved_programs(self.folder)
        self.started = time.monotonic()
        # These are consistent at any moment, so an interrupted run can still be reported.
        self.triage: Triage | None = None
        self.answers: Counter[str] = Counter()
        self.refusals: Counter[str] = Counter()
        self.no_longer_failing: list[Path] = []
        self.exercised = {key: Counter[str]() for key in ("ops", "modes", "transforms", "dtypes", "features")}
        self.stacks: Counter[str] = Counter()  # By their stage.
        self.peak_bytes = 0

    @property
    def findings(self) -> list[Finding]:
        return list(self.triage.findings) if self.triage else []

    def run(self, jobs: int, seconds: float | None, programs: int | None) -> Generator[Finding | None, None, None]:
        """Yields once after each program: its finding if that is the first with its cause, and otherwise None."""
        past = lambda grace: seconds is not None and time.monotonic() - self.started >= seconds + grace
        with Pool(jobs, partitioner=self.partitioner, **worker_options(self.target)) as pool:
            environment = Environment.of(pool.workers[0])
            triage = self.triage = Triage(Excuses(environment), self.folder, lambda: past(grace=10))
            alone = self.target == Target()  # With several processes, faults appear only at run time.
            explorer = Explorer(Generation(self.seed, environment.jax, calls_back=alone), self.selective and alone)
            replayed = (_Candidate(program, saved_as=path) for path, program in self.saved.items())
            explored = self._drawn(explorer, programs, with_stacks=alone)
            for items in (replayed, itertools.takewhile(lambda _: not past(0), explored)):
                for done in pool.map(lambda worker, item: self._try(worker, explorer, triage, item), items):
                    self._count(done)
                    self.peak_bytes = max(worker.peak_bytes for worker in pool.workers)
                    yield done.finding

    def _drawn(self, explorer: Explorer, count: int | None, with_stacks: bool) -> Iterator[_Candidate]:
        """Yields `count` programs, with stacks between them. The stacks do not count towards `count`."""
        for number, program in itertools.islice(explorer.programs(), count):
            yield _Candidate(program, number)
            if with_stacks and (number + 1) % PROGRAMS_A_STACK == 0:
                stack = explorer.generation.stack(number)
                yield _Candidate(stack if self.selective else stack.with_values())

    def _answer(self, explorer: Explorer, item: _Candidate, question: Any) -> bool:
        assert isinstance(item.program, Program)
        if isinstance(question, trial.Rerunning):
            item.program = question.program
            return True
        item.partitioned = isinstance(question, trial.Partitioned)
        if item.number is None:
            return True
        if isinstance(question, trial.MayHang):
            form: Form = (question.fault,)
            forms = [form]
            wanted = self.include_known and explorer.times_run(item.number, form) < HANGS_TRIED
        else:
            worth = forms_of(item.program, question.parts)
            forms, wanted = list(worth), bool(item.forms_run) or explorer.wants(item.number, worth)
        if wanted:
            item.forms_run += forms
        return wanted

    def _try(self, worker: Worker, explorer: Explorer, triage: Triage, item: _Candidate) -> _Candidate:
        finding: Finding
        if isinstance(item.program, Stack):
            finding = StackFinding(
                item.program, outcome_in(worker, outcome_of_stack, item.program, timeout=PROGRAM_SECONDS)
            )
        else:
            finding = self._try_program(worker, explorer, triage, item)
        item.outcome = finding.outcome
        if item.outcome.failed:
            finding.replayed, finding.reproducer = bool(item.saved_as), item.saved_as
            item.finding = triage.examine(worker, finding)
        return item

    def _try_program(self, worker: Worker, explorer: Explorer, triage: Triage, item: _Candidate) -> ProgramFinding:
        assert isinstance(item.program, Program)
        hanging = [fault for fault in triage.known if fault.hangs]
        arguments = item.program, hanging, RERUNS if self.selective and item.number is not None else 0
        answer = lambda question: self._answer(explorer, item, question)
        try:
            outcome = outcome_in(worker, trial.try_sharded, *arguments, timeout=PROGRAM_SECONDS, answer=answer)
        finally:
            if item.number is not None:
                explorer.settle(item.number, item.program, item.forms_run)
        needs_code = item.partitioned or outcome.status in ("fail", "timeout") or not self.selective
        return ProgramFinding(item.program, outcome, None, needs_code)

    def _count(self, item: _Candidate) -> None:
        outcome, program = item.outcome, item.program
        assert outcome is not None
        if item.saved_as:
            if outcome.status == "pass":
                self.no_longer_failing.append(item.saved_as)
            return
        if isinstance(program, Stack):
            self.stacks[program.stage if outcome.status in ("pass", "fail") else outcome.status] += 1
            return
        answer = trial.CHECKED if outcome.status == "fail" and self.target.runs else outcome.answer or outcome.status
        self.answers[answer] += 1
        if answer == trial.REFUSED:
            self.refusals[symptom(Outcome("error", outcome.message))] += 1
        if answer in (trial.CHECKED, trial.COMPILED):
            names: list[Iterable[str]] = [
                program.ops,
                [program.mode],
                program.kinds,
                [program.dtype],
                features(program),
            ]
            for counter, present in zip(self.exercised.values(), names):
                counter.update(set(present))

    def record(self, interrupted: bool) -> FuzzResults:
        assert self.triage is not None
        dismissals = list(self.triage.dismissals)
        return FuzzResults(
            environment=self.triage.environment,
            seed=self.seed,
            seconds=round(time.monotonic() - self.started, 1),
            interrupted=interrupted,
            programs=self.answers.total(),
            on_several_devices=self.answers[trial.CHECKED],
            only_compiled=self.answers[trial.COMPILED],
            refused=self.answers[trial.REFUSED],
            avoided=self.answers[trial.AVOIDED],
            stacks=self.stacks.total(),
            stacks_run=self.stacks["run"] + self.stacks["eager"],
            refusals=dict(self.refusals.most_common()),
            dismissed=dict(Counter(dismissal.reason for dismissal in dismissals)),
            dismissals=dismissals,
            replayed=len(self.saved),
            no_longer_failing=list(map(str, self.no_longer_failing)),
            exercised={key: dict(counter.most_common()) for key, counter in self.exercised.items()},
            ops_not_exercised=[name for name in OPS if name not in self.exercised["ops"]],
            worker_peak_bytes=self.peak_bytes,
            findings=[finding.record(self.triage.environment) for finding in self.findings],
        )
