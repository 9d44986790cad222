"""The code that a fuzzing worker runs. Before each costly stage, it asks the main process whether to go on."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from ..faults.known import Fault
from ..faults.matching import fitting
from ..faults.outcomes import Outcome, describe_error, outcome_of
from ..faults.triggers import traits_in
from ..generators.programs.model import Program
from ..generators.programs.reference import expected
from ..generators.programs.source import arguments_source, source_of
from ..generators.runner import Refused, Runner, loaded
from ..hlo.partitioned import can_stop_early, compile_if, opcodes_by_primitive
from ..jaxpr.reading import jaxpr_of
from ..judging.judge import check_collectives
from ..judging.refusals import NOT_IMPLEMENTED, is_refusal
from ..judging.shards import passes
from ..workers.backends import compiles_only
from ..workers.server import ask
from .mutation import other_data

# The `answer` of a program that passes.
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


def _stages(program: Program, runner: Runner, hanging: Sequence[Fault], reruns: int) -> str:
    traced = runner.trace()
    if program.mode == "manual":
        for fault in fitting(hanging, operations=traits_in(program, jaxpr_of(traced))):
            if not ask(MayHang(fault.name)):
                return AVOIDED
    compile_now = functools.partial(runner.compile, traced)
    if not compiles_only() and can_stop_early():
        compiled = compile_if(lambda text: _is_wanted(program, text), compile_now)
    else:
        compiled = compile_now()
    if compiled is None:
        return COMPILED
    runner.verify(traced, compiled, runner.args, runner.source.want)
    if compiles_only():
        return COMPILED
    for variation in other_data(program, reruns):
        ask(Rerunning(variation))
        runner.verify(traced, compiled, runner.evaluate(arguments_source(variation)), expected(variation))
    return CHECKED


def _is_wanted(program: Program, text: str) -> bool:
    return ask(Partitioned(opcodes_by_primitive(text))) or (program.local and not passes(check_collectives, text))


def try_sharded(program: Program, hanging: Sequence[Fault] = (), reruns: int = 0) -> Outcome:
    try:
        with loaded(source_of(program)) as runner:
            return Outcome("pass", answer=_stages(program, runner, hanging, reruns))
    except Refused as refusal:
        return Outcome("pass", str(refusal), answer=REFUSED)
    except Exception as error:
        # jax may reject a program with a clear error, unless only the batch dimension is sharded.
        if is_refusal(error, NOT_IMPLEMENTED) and not program.local:
            return Outcome("pass", describe_error(error), answer=REFUSED)
        return outcome_of(error)
