"""Tells XLA's faults from the op's: a reshard can fail with no op involved."""

import math
from collections.abc import Iterator

from shardcheck.meshes.placement import Spec, all_specs, show_spec, used_axes, ways

from ..isolation.worker import Worker
from ..programs.execute import check_program
from ..programs.model import Input, Program, Step
from ..verdicts.outcomes import Outcome, outcome_of_call, symptom
from .layouts import Layout

MOST_RESHARDS = 250


def _reshards(layout: Layout, thorough: bool) -> Iterator[tuple[Spec, Spec]]:
    """From the arguments to the results; then, as the op may ask for any layout, to and from all others."""
    sources = [spec for spec in layout.specs if used_axes(spec)]
    targets = [spec for spec in layout.out_specs or () if used_axes(spec)]
    yield from ((a, b) for a in sources for b in (*targets, *sources) if len(a) == len(b) and a != b)
    if thorough and len(layout.mesh.names) <= 3:
        for spec in (*sources, *targets):
            for other in all_specs(layout.mesh.names, len(spec)):
                yield (spec, other) if spec in sources else (other, spec)


def failing_reshard(worker: Worker, layout: Layout, failure: Outcome) -> str:
    """Describes a bare reshard that fails in the same way, if there is one."""
    inside_xla = bool(symptom(failure)) and ".cc" in failure.message
    if not inside_xla and failure.status != "fail":
        return ""
    for source, target in list(dict.fromkeys(_reshards(layout, inside_xla)))[:MOST_RESHARDS]:
        shape = tuple(2 * math.lcm(ways(layout.mesh, a), ways(layout.mesh, b)) for a, b in zip(source, target))
        if math.prod(shape) > 20_000:
            continue
        steps = (Step("increment", spec=source), Step("constrain", (1,), spec=target))
        program = Program(layout.mesh, (Input(shape),), steps, out=None)
        outcome = worker.outcome(outcome_of_call, check_program, program)
        if (outcome.status, symptom(outcome)) == (failure.status, symptom(failure)):
            move = f"going from {show_spec(source)} to {show_spec(target)}"
            return f"on mesh {layout.mesh.sizes}, {move} fails without the op"
    return ""
