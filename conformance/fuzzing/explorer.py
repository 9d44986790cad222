"""Chooses a campaign's programs, and which of them are worth running.

Program `n` is decided from what programs up to `n - LAG` have shown, and from nothing later. So a campaign depends
on its seed alone, and not on its workers or their timing.
"""

import bisect
import threading
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from packaging.version import Version

from ..programs.choices import Choices
from ..programs.generate import pointed_program, random_program
from ..programs.model import Program
from ..programs.ops import OPS
from .coverage import is_split
from .mutation import varied

LAG = 32
MODES = ("auto",) * 16 + ("manual",) * 5 + ("explicit", "mixed", "local", "local-explicit", "local-explicit")
POINTED_PERCENT = 65
VARIED_PERCENT = 15
STEADY_PERCENT = 3  # Of the programs with nothing new. Some faults show only at run time.
_COMMUNICATION = frozenset({"collective-permute", "all-to-all", "all-reduce", "all-gather"})
# Opcodes for which the partitioner has to work out edges, offsets or groups, with how often a form that has one is
# worth running. Wrong values come from these.
_WORTH = {
    **dict.fromkeys(("convolution", "select-and-scatter", "reduce-window", "dot", "pad", "dynamic-update-slice"), 5),
    **dict.fromkeys(("slice", "fft"), 3),
    **dict.fromkeys(("gather", "scatter", "sort", "reverse", "concatenate", "reduce", "while", "custom-call"), 1),
}
_SHAPING = (
    *("conv_", "dot", "pad", "slice", "dynamic_", "reduce", "select_and", "gather", "scatter", "sort", "top_k", "rev"),
    *("fft", "concatenate", "stack", "split", "reshape", "tile", "arg", "cum", "while", "cond"),
)
# What the partitioner has made of one primitive, or in a body, one op under one set of transforms.
Form = tuple[Hashable, ...]


@dataclass(frozen=True)
class Generation:
    """What a campaign's programs depend on."""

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


def forms_of(program: Program, parts: dict[str, frozenset[str]]) -> dict[Form, int]:
    """Each form, with how often it is worth running."""
    if program.mode == "manual":  # There the partitioner does nothing, and jax's own rules do it all.
        derivative = tuple(kind for kind in program.kinds if kind in ("grad", "jvp"))
        shares = any(item.shared for item in program.inputs)
        return {(name, derivative, shares): 1 for name in program.ops if OPS[name].has("body")}
    forms: dict[Form, int] = {}
    for primitive, opcodes in parts.items():
        worth = max(_WORTH.get(opcode, 0) for opcode in opcodes)
        # Other primitives only carry a neighbour's reshard.
        if worth and primitive.startswith(_SHAPING) and opcodes & {*_COMMUNICATION, "dynamic-slice", "fft"}:
            forms[primitive, "grad" in program.kinds, opcodes & _COMMUNICATION] = worth
    return forms


class Explorer:
    """Shared by the campaign's threads. Without `selective`, every program is fresh, and is run."""

    def __init__(self, generation: Generation, selective: bool = True):
        self.generation, self.selective = generation, selective
        self._progress = threading.Condition()
        self._settled = 0  # Every program below this number has been recorded in the two fields that follow.
        self._runs: dict[Form, list[int]] = defaultdict(list)
        self._parents: list[tuple[int, Program]] = []
        self._early: dict[int, tuple[Program, Iterable[Form]]] = {}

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

    def settle(self, number: int, program: Program, forms_run: Iterable[Form]) -> None:
        """The first program to reach a form becomes a parent."""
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
