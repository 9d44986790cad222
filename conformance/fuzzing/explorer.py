"""Chooses a campaign's programs, and which of them are worth running.

Program `n` is decided from what programs up to `n - LAG` have shown, and from nothing later. So a campaign depends
on its seed alone, and not on its workers or their timing.
"""

import bisect
import itertools
import threading
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from ..programs.choices import Choices
from ..programs.generate import random_program
from ..programs.model import Program
from .coverage import is_split
from .mutation import varied

LAG = 32
MODES = ("auto",) * 13 + ("manual",) * 4 + ("explicit", "mixed", "local", "local-explicit")
STEADY_PERCENT = 5  # Of the programs with nothing new. Some faults show only at run time.
VARIED_PERCENT = 25
# Opcodes by which a device works out its own place, or gets its neighbours' edges. Wrong values come from these.
_POSITIONAL = frozenset({"collective-permute", "dynamic-slice", "dynamic-update-slice", "all-to-all", "select"})
_TELLING = _POSITIONAL | {"all-reduce", "all-gather", "concatenate", "pad", "slice", "conditional", "while"}
# A primitive in a mode, with the telling opcodes that it has become.
Form = tuple[Hashable, ...]


@dataclass(frozen=True)
class Generation:
    """What a campaign's programs depend on."""

    seed: int
    release: str = "99"
    calls_back: bool = True

    def fresh(self, number: int) -> Program:
        mode = Choices.seeded(self.seed, number, "mode").pick(MODES if _has_modes(self.release) else ("auto",))
        for attempt in itertools.count():
            choices = Choices.seeded(self.seed, number, attempt)
            program = random_program(choices, mode=mode, release=self.release, calls_back=self.calls_back)
            if is_split(program):
                break
        return program


def _has_modes(release: str) -> bool:
    return [int(part) for part in release.split(".")[:2]] >= [0, 8]


def forms_of(program: Program, parts: dict[str, frozenset[str]]) -> dict[Form, int]:
    """Each form, with how often it is worth running."""
    context, forms = (program.mode == "manual", "grad" in program.kinds), {}
    for primitive, opcodes in parts.items():
        if len(opcodes) > 1 and (telling := opcodes & _TELLING):
            forms[primitive, *context, telling] = 1 + len(telling & _POSITIONAL)
    return forms


class Explorer:
    """Shared by the campaign's threads. Without `selective`, every program is fresh, and is run."""

    def __init__(self, generation: Generation, selective: bool = True):
        self.generation, self.selective = generation, selective
        self._progress = threading.Condition()
        self._settled = 0  # Every program below this number has been recorded in the two fields that follow.
        self._runs: dict[Form, list[int]] = defaultdict(list)
        self._parents: list[tuple[int, Program]] = []
        self._early: dict[int, tuple[Program, Iterable[Form], bool]] = {}

    def program(self, number: int) -> Program:
        with self._progress:
            self._progress.wait_for(lambda: self._settled > number - LAG)
            parents = [parent for at, parent in self._parents if at <= number - LAG]
        choices = Choices.seeded(self.generation.seed, number, "vary")
        if self.selective and parents and choices.chance(VARIED_PERCENT):
            return varied(choices.pick(parents[-200:]), choices) or self.generation.fresh(number)
        return self.generation.fresh(number)

    def times_run(self, number: int, form: Form) -> int:
        with self._progress:
            return bisect.bisect_right(self._runs[form], number - LAG)

    def wants(self, number: int, forms: dict[Form, int]) -> bool:
        if not self.selective or any(self.times_run(number, form) < worth for form, worth in forms.items()):
            return True
        return Choices.seeded(self.generation.seed, number, "run").chance(STEADY_PERCENT)

    def settle(self, number: int, program: Program, forms_run: Iterable[Form], passed: bool) -> None:
        """A program that was the first to pass in a positional form becomes a parent."""
        with self._progress:
            self._early[number] = program, forms_run, passed
            while self._settled in self._early:
                program, forms_run, passed = self._early.pop(self._settled)
                if passed and any(not self._runs[form] and _POSITIONAL & form[-1] for form in forms_run):  # type: ignore[operator]
                    self._parents.append((self._settled, program))
                for form in forms_run:
                    self._runs[form].append(self._settled)
                self._settled += 1
            self._progress.notify_all()
