"""Runs a stack, and decides whether its failure is a known fault.

A stack is described as one op. Its words are `stacks`, the name and kind of each level, and:

- `top:NAME`, `core:NAME`, `passing:NAME`, `types:NAME`, its stage, and its option.
- `typed-rows` if an Explicit axis splits the rows at some depth, `reduced` if `w` is reduced at one, and `manual`.
- `reverse`, `forward` and `batched` for what the core is under, and `size-1-axis`.
- `at:FUNCTION` for the function of jax's that raised.
"""

from collections.abc import Sequence
from dataclasses import replace

import jax

from ..compat.features import configured
from ..generators.runner import FailsUnsharded
from ..generators.stacks.check import check_stack
from ..generators.stacks.model import Stack
from ..workers.backends import compiles_only
from ..workers.worker import Worker
from .known import Fault, Traits
from .matching import ANYTHING, OF_A_STACK, first, fitting
from .outcomes import Outcome, outcome_in, outcome_of
from .sites import last_line_in_jax
from .traits import words_that_hold


def outcome_of_stack(stack: Stack) -> Outcome:
    """Check the stack in this process. The site of an error is the line in jax that raised it."""
    if compiles_only() or jax.process_count() > 1:
        return Outcome("skip", "stacks run only on a single CPU process")
    try:
        with configured(jax_traceback_filtering="off"):
            check_stack(stack)
    except FailsUnsharded as cause:
        return Outcome("skip", f"the stack gives {cause} even without its sharding constructs")
    except Exception as error:
        outcome = outcome_of(error)
        outcome.site = last_line_in_jax(error) if outcome.status == "error" else ""
        return outcome
    return Outcome("pass")


def stack_traits(stack: Stack, outcome: Outcome) -> Traits:
    contexts = list(stack.contexts())
    words = {ANYTHING, OF_A_STACK, stack.stage, stack.option, *contexts[-1].derivatives}
    words |= {f"top:{stack.top}", f"core:{stack.core}", f"types:{stack.types}", f"at:{outcome.site.split(' in ')[-1]}"}
    for level in stack.levels:
        words |= {level.name, level.layer.kind, f"passing:{level.operands}"}
    words |= words_that_hold(
        typed_rows=any(context.split for context in contexts),
        reduced=any(context.weights == "reduced" for context in contexts),
        manual=contexts[-1].manual,
        batched=contexts[-1].batched,
        size_1_axis=1 in stack.mesh.shape,
    )
    return frozenset(words)


def fault_in_stack(worker: Worker, stack: Stack, outcome: Outcome, alike: Sequence[Fault]) -> Fault | None:
    """Return the first fault in `alike` that the stack triggers. All of them have the outcome's symptom.

    All wrong values have the same symptom, so a wrong value must also go away when the levels that the fault's triggers
    name are removed.
    """
    fault = first(fitting(alike, operations=[stack_traits(stack, outcome)]))
    if fault is None or not outcome.is_wrong_value:
        return fault
    named = {word for trigger in fault.trigger if OF_A_STACK in trigger.split() for word in trigger.split()}
    rest = replace(stack, levels=tuple(level for level in stack.levels if not named & {level.name, level.layer.kind}))
    if rest == stack or not rest.is_valid():
        return None
    return fault if outcome_in(worker, outcome_of_stack, rest).status == "pass" else None
