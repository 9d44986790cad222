"""What a fuzzing worker runs. It asks its owner before each costly stage."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from ..faults.known import Fault
from ..faults.outcomes import Outcome, outcome_of, outcome_of_call
from ..faults.triggers import traits_in
from ..generators.programs.execute import Loaded, Refused, check_op_by_op, check_unsharded, loaded
from ..generators.programs.model import Program
from ..hlo.partitioned import can_stop_early, compile_if, opcodes_by_primitive
from ..jaxpr.reading import jaxpr_of
from ..workers.backends import compiles_only
from ..workers.server import ask
from .mutation import other_data

# The `answer` of a trial that passes.
CHECKED, COMPILED, AVOIDED, REFUSED = "checked", "compiled", "avoided", "refused"


@dataclass(frozen=True)
class Partitioned:
    """Asks whether to generate code and run. `parts` gives the opcodes that each primitive has become."""

    parts: dict[str, frozenset[str]]


@dataclass(frozen=True)
class MayHang:
    """Asks whether to go on with a program that has the trigger of this fault."""

    fault: str


@dataclass(frozen=True)
class Rerunning:
    """Says that the compiled code now runs as this program, on other data and indices."""

    program: Program


def _stages(ready: Loaded, hanging: Sequence[Fault], reruns: int) -> str:
    program, traced = ready.program, ready.trace_or_refuse()
    for fault in hanging if program.mode == "manual" else ():
        if fault.is_triggered_by(traits_in(program, jaxpr_of(traced)).values()) and not ask(MayHang(fault.name)):
            return AVOIDED
    compile_now = functools.partial(ready.compile, traced)
    if not compiles_only() and can_stop_early():
        compiled = compile_if(lambda text: _is_wanted(program, text), compile_now)
    else:
        compiled = compile_now()
    if compiled is None:
        return COMPILED
    ready.verify(compiled, program)
    if compiles_only():
        return COMPILED
    for variation in other_data(program, reruns):
        ask(Rerunning(variation))
        ready.verify(compiled, variation)
    return CHECKED


def _is_wanted(program: Program, text: str) -> bool:
    parts = opcodes_by_primitive(text)
    communicates = any(f" {prefix}" in text for prefix in ("all-", "collective-", "reduce-scatter"))
    return ask(Partitioned(parts)) or (program.local and communicates)


def try_sharded(program: Program, hanging: Sequence[Fault] = (), reruns: int = 0) -> Outcome:
    try:
        with loaded(program) as ready:
            return Outcome("pass", answer=_stages(ready, hanging, reruns))
    except Refused as refusal:
        return Outcome("pass", str(refusal), answer=REFUSED)
    except Exception as error:
        outcome = outcome_of(error)
        # A refusal in so many words is no fault, unless only the batch dim is sharded.
        if isinstance(error, NotImplementedError) and str(error).strip() and not program.local:
            return Outcome("pass", outcome.message, answer=REFUSED)
        return outcome


def try_unsharded(program: Program) -> Outcome:
    return outcome_of_call(check_unsharded, program)


def try_op_by_op(program: Program) -> Outcome:
    return outcome_of_call(check_op_by_op, program)
