"""Chooses the header of an outcome's reproducer, and the checks that the script needs."""

from collections.abc import Sequence

from ..generators.script import EVERY_CHECK, ScriptWriter, checks_for
from ..support.text import first_line
from ..workers.target import Target
from .known import Fault
from .occurrences import releases_of
from .outcomes import WHILE_JUDGED, Outcome
from .results import Environment


def writer_for(
    outcome: Outcome, environment: Environment, faults: Sequence[Fault] = (), is_for_them: bool = False
) -> ScriptWriter:
    """Return a script writer for this outcome, whose header names these known `faults`.

    With `is_for_them`, the script makes the checks that reveal those faults, even if this release passes.
    """
    versions = f"jax {environment.jax}, jaxlib {environment.jaxlib} ({environment.partitioner}, {environment.setting})"
    lines = [first_line(f"Seen on {versions}: {outcome.status}: {outcome.message}".removesuffix(": "), 140)]
    lines += [f"The known fault {fault.name} shows on jax {releases_of(fault)}." for fault in faults]
    kinds = [outcome.kind] if outcome.failed else []
    if is_for_them or outcome.failed:
        kinds += [fault.kind for fault in faults]
    checks = EVERY_CHECK if WHILE_JUDGED in outcome.facts else checks_for(*kinds)
    target = Target(environment.target, environment.processes)
    return ScriptWriter("\n".join(lines), checks, target, environment.asked_partitioner)
