"""Chooses the programs of a fuzzing run, and decides which of them are worth running.

Program `n` depends only on the results of programs up to `n - LAG`. So a run depends on its seed alone, and not on the
number of workers or their timing.
"""

import bisect
import itertools
import threading
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass

from packaging.version import Version

from ..generators.programs.choices import Choices
from ..generators.programs.generate import pointed_program, random_program
from ..generators.programs.model import Program
from ..generators.stacks.generate import random_stack_for
from ..generators.stacks.model import Stack
from .coverage import is_split
from .mutation import varied
from .worth import Form, Worth, kinds_of

LAG = 32
MODES = ("auto",) * 16 + ("manual",) * 5 + ("explicit", "mixed", "local", "local-explicit", "local-explicit")
POINTED_PERCENT = 65
VARIED_PERCENT = 10
STEADY_COMPILED_PERCENT = 15  # Of the programs whose kinds have used up their quota.
STEADY_RUN_PERCENT = 3  # Of the programs with no new form. Some faults show only at run time.


@dataclass(frozen=True)
class Generation:
    """Generates the programs and stacks of a fuzzing run, which depend on these fields alone."""

    seed: int
    release: str = "99"
    calls_back: bool = True

    def fresh(self, number: int) -> Program:
        choices = Choices.seeded(self.seed, number)
        mode = choices.pick(MODES) if Version(self.release) >= Version("0.8.0") else "auto"
        is_pointed = choices.chance(POINTED_PERCENT)
        while True:
            if is_pointed:
                program = pointed_program(choices, mode, self.release, self.calls_back)
            else:
                program = random_program(choices, mode=mode, release=self.release, calls_back=self.calls_back)
            if program and is_split(program):
                return program

    def stack(self, number: int) -> Stack:
        return random_stack_for(self.release, Choices.seeded(self.seed, number, "stack"))

    def worth_compiling(self) -> Iterator[Program]:
        """Yields the programs to compile. Generating one costs a twentieth of compiling it, so most are skipped."""
        taken: Counter[Hashable] = Counter()
        for number in itertools.count():
            program = self.fresh(number)
            kinds = kinds_of(program)
            is_due = any(taken[kind] < worth for kind, worth in kinds.items())
            if is_due or Choices.seeded(self.seed, number, "compile").chance(STEADY_COMPILED_PERCENT):
                taken.update(kinds.keys())
                yield program


class Explorer:
    """Selects and mutates programs, by what earlier ones compiled to. The threads of a fuzzing run share it.

    Without `selective`, every program is newly generated, compiled and run.
    """

    def __init__(self, generation: Generation, selective: bool = True):
        self.generation, self.selective = generation, selective
        self._progress = threading.Condition()
        self._settled = 0  # Every program below this number has been recorded in the two fields that follow.
        self._runs: dict[Form, list[int]] = defaultdict(list)
        self._parents: list[tuple[int, Program]] = []
        self._early: dict[int, tuple[Program, Iterable[Form]]] = {}

    def programs(self) -> Iterator[tuple[int, Program]]:
        """Yields numbered programs without end. Program `n` waits until program `n - LAG` has been settled."""
        generation = self.generation
        fresh = generation.worth_compiling() if self.selective else map(generation.fresh, itertools.count())
        for number in itertools.count():
            yield number, self._relative(number) or next(fresh)

    def _relative(self, number: int) -> Program | None:
        with self._progress:
            self._progress.wait_for(lambda: self._settled > number - LAG)
            parents = [parent for at, parent in self._parents if at <= number - LAG]
        choices = Choices.seeded(self.generation.seed, number, "vary")
        if self.selective and parents and choices.chance(VARIED_PERCENT):
            return varied(choices.pick(parents[-200:]), choices)
        return None

    def times_run(self, number: int, form: Form) -> int:
        with self._progress:
            return bisect.bisect_right(self._runs[form], number - LAG)

    def wants(self, number: int, forms: Worth) -> bool:
        if not self.selective or any(self.times_run(number, form) < worth for form, worth in forms.items()):
            return True
        return Choices.seeded(self.generation.seed, number, "run").chance(STEADY_RUN_PERCENT)

    def settle(self, number: int, program: Program, forms_run: Iterable[Form]) -> None:
        """Records which forms a program ran. The first program to reach a form becomes a parent for mutations."""
        with self._progress:
            self._early[number] = program, forms_run
            while self._settled in self._early:
                program, forms_run = self._early.pop(self._settled)
                if any(not self._runs[form] for form in forms_run):
                    self._parents.append((self._settled, program))
                for form in forms_run:
                    self._runs[form].append(self._settled)
                self._settled += 1
            self._progress.notify_all()
