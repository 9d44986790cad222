"""The findings for the two things that the fuzzer generates: programs of ops, and stacks of transforms."""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import msgspec

from ..errors import UsageError
from ..faults.known import Fault
from ..faults.matching import fitting
from ..faults.outcomes import Outcome, outcome_in, outcome_of_call
from ..faults.stacks import fault_in_stack, outcome_of_stack
from ..faults.triggers import triggered
from ..generators.programs.execute import check_op_by_op, check_unsharded
from ..generators.programs.model import Program
from ..generators.programs.ops import OPS
from ..generators.programs.shrink import EVERYTHING, STRUCTURE, GiveUp, shrink
from ..generators.programs.source import source_of
from ..generators.programs.validity import is_valid
from ..generators.script import ScriptWriter
from ..generators.stacks.check import check_unsharded_stack
from ..generators.stacks.model import Stack
from ..generators.stacks.shrink import shrink_stack
from ..generators.stacks.source import stack_script
from ..support.files import read_json
from ..support.text import first_line
from ..workers.worker import Worker
from . import trial
from .findings import PROGRAM_SECONDS, SUFFIX, Finding, Outline


class ProgramFinding(Finding[Program]):
    def outline(self) -> Outline:
        return Outline(self.program.ops, self.program.kinds, self.program.mode)

    def as_json(self) -> dict[str, Any]:
        return self.program.to_json()

    def written_by(self, writer: ScriptWriter) -> str:
        return writer.write(source_of(self.program))

    def outcome_of(self, worker: Worker, program: Program) -> Outcome:
        answer = lambda question: self.needs_code
        return outcome_in(worker, trial.try_sharded, program, timeout=PROGRAM_SECONDS / 3, answer=answer)

    def fault_among(self, worker: Worker, live: Sequence[Fault]) -> Fault | None:
        return triggered(worker, self.program, self.outcome, live, fitting(live, self.outcome))

    def shrink(self, still_fails: Callable[[Program], bool], in_detail: bool) -> None:
        shrink(self.program, still_fails, EVERYTHING if in_detail else STRUCTURE)

    def doubt(self, worker: Worker) -> str:
        if outcome_in(worker, outcome_of_call, check_unsharded, self.program, timeout=PROGRAM_SECONDS).failed:
            return "also fails on one device"
        rests_on_one_device = self.kind == "wrong-value" and self.program.differentiates
        if rests_on_one_device and outcome_in(worker, outcome_of_call, check_op_by_op, self.program).failed:
            return "gives two answers on one device"
        return ""

    @property
    def instructions(self) -> frozenset[str]:
        """The kinds of op in the program, except those that are too simple to cause a fault."""
        kinds = (name if OPS[name].kind is None else OPS[name].kind for name in self.program.ops)
        return frozenset(filter(None, kinds))

    def is_made_like(self, other: Self) -> bool:
        if (self.program.mode == "manual") != (other.program.mode == "manual"):
            return False
        ours, theirs = self.instructions, other.instructions
        return ours == theirs or bool(ours and theirs and (ours < theirs or theirs < ours))


class StackFinding(Finding[Stack]):
    def outline(self) -> Outline:
        stack = self.program
        return Outline([*(level.name for level in stack.levels), stack.core], [stack.top], stack.types)

    def as_json(self) -> dict[str, Any]:
        return {"stack": str(self.program)}

    def written_by(self, writer: ScriptWriter) -> str:
        return stack_script(self.program, writer)

    def outcome_of(self, worker: Worker, program: Stack) -> Outcome:
        return outcome_in(worker, outcome_of_stack, program, timeout=PROGRAM_SECONDS)

    def fault_among(self, worker: Worker, live: Sequence[Fault]) -> Fault | None:
        return fault_in_stack(worker, self.program, self.outcome, fitting(live, self.outcome))

    def shrink(self, still_fails: Callable[[Stack], bool], in_detail: bool) -> None:
        if not in_detail:  # A stack has no sizes or data, so the first round leaves nothing to shrink.
            with contextlib.suppress(GiveUp):
                shrink_stack(self.program, still_fails)

    def doubt(self, worker: Worker) -> str:
        """Tries the stack unsharded if the worker died. Otherwise `check_stack` has already done that."""
        if self.outcome.status in ("crash", "timeout"):
            control = outcome_in(worker, outcome_of_call, check_unsharded_stack, self.program, timeout=PROGRAM_SECONDS)
            return "also fails on one device" if control.failed else ""
        return ""

    def is_made_like(self, other: Self) -> bool:
        kinds = lambda stack: {level.layer.kind for level in stack.levels} or {stack.types}
        return kinds(self.program) == kinds(other.program)


class _Saved(msgspec.Struct):
    program: dict[str, Any]


def _drawn_from(saved: dict[str, Any]) -> Program | Stack:
    if "stack" in saved:
        return Stack.parse(str(saved["stack"]))
    program = Program.from_json(saved)
    if not is_valid(program):
        raise ValueError("its ops, shapes and specs are inconsistent")
    return program


def saved_programs(folder: Path) -> dict[Path, Program | Stack]:
    """Maps each saved finding's script to its program."""
    programs = {}
    for path in sorted(folder.resolve().glob(f"*{SUFFIX}")):
        document = read_json(path, "finding")
        try:
            program = _drawn_from(msgspec.convert(document, _Saved).program)
        except (ValueError, msgspec.ValidationError, RecursionError) as error:
            problem, advice = first_line(str(error), 200), "restore it, or move it out of the folder"
            raise UsageError(f"{path} does not hold a valid program ({problem}): {advice}") from None
        programs[path.with_name(path.name.removesuffix(SUFFIX) + ".py")] = program
    return programs
