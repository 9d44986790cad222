"""The one place that decides whether a failure matches a known fault.

A fault fits a failure if the failure has the fault's *symptom*, and happened where the fault can occur. If there are
ops to look at, one of them must have one of the fault's *triggers*. Otherwise the id must be in the fault's *scope*.

A failed check is matched by its facts, and a hang by its status. Only an error or an abort is matched by its message,
which comes from jax or XLA. So rewording a message of shardcheck never changes which fault matches.
"""

import re
from collections.abc import Iterable, Sequence

from ..support.text import wildcard
from .expectations import matches
from .known import Fault, Traits
from .outcomes import Outcome

ANYTHING = "anything"  # A trait of every op, and so the trigger of a fault that its message alone identifies.
OF_A_STACK = "stacks"  # A trait of every stack: see stacks.py.
NO_OPS = (frozenset({ANYTHING}),)

_VARYING_WORDS = re.compile(r"varying|pvary|\{V:")
_LIBRARY_SCOPE = re.compile(r"library/(\w+)\[\*-(.*)")
_TELLING_LENGTH = 24  # Shorter symptoms, such as "AssertionError", fit too much.


def _signs_shown(fault: Fault, outcome: Outcome) -> list[str]:
    shown = outcome.facts if outcome.status == "fail" else outcome.message
    return [sign for status, sign in fault.symptoms if status == outcome.status and sign in shown]


def fitting(
    faults: Iterable[Fault],
    outcome: Outcome | None = None,
    *,
    operations: Sequence[Traits] | None = None,
    case_id: str | None = None,
) -> list[Fault]:
    """Return the faults that fit every argument that is given. `operations` has each op's traits: see traits.py."""

    def is_triggered(fault: Fault, operations: Sequence[Traits]) -> bool:
        return any(set(trigger.split()) <= traits for trigger in fault.trigger for traits in operations)

    return [
        fault
        for fault in faults
        if (outcome is None or _signs_shown(fault, outcome))
        and (operations is None or is_triggered(fault, operations))
        and (case_id is None or matches(fault.scope, case_id))
    ]


def first(faults: Iterable[Fault]) -> Fault | None:
    """Return the first of the faults, which is the one that a failure is attributed to."""
    return next(iter(faults), None)


def of_particular_ops(faults: Iterable[Fault]) -> list[Fault]:
    """Return the faults that need a particular op as evidence, because their message does not identify them."""
    return [fault for fault in faults if ANYTHING not in fault.trigger]


def _is_of_a_running_function(fault: Fault, raised: Outcome) -> bool:
    """Return whether the error was raised inside a jax function that the fault's scope names.

    The scope also says whether the function is called in a `shard_map` body, and that must agree too.
    """
    # jax may have cut the frames of `shard_map` out of the traceback.
    in_a_body = "shard_map" in raised.facts or bool(_VARYING_WORDS.search(raised.message))
    scopes = filter(None, map(_LIBRARY_SCOPE.fullmatch, fault.scope))
    patterns = tuple(scope[2].removesuffix("]") for scope in scopes if (scope[1] == "in_body") == in_a_body)
    return any(map(wildcard(patterns).fullmatch, raised.facts))


def _needs_a_stack(fault: Fault) -> bool:
    """Return whether only stacks trigger the fault. In other code, its message may come from a user's mistake."""
    has_other_cases = any(not pattern.startswith(("stacks/", "misuse/")) for pattern in fault.scope)
    return bool(fault.trigger) and not has_other_cases and all(OF_A_STACK in each.split() for each in fault.trigger)


def fault_while_tracing(faults: Iterable[Fault], raised: Outcome) -> Fault | None:
    """Return the fault behind an error that a user's call raised while it was traced, so with no ops to look at.

    Users' own mistakes give many of the same messages. So a message is enough by itself only if it is long and belongs
    to exactly one fault. `raised` comes from `sites.outcome_in_users_code`.
    """
    alike = [fault for fault in fitting(faults, raised) if not _needs_a_stack(fault)]
    for fault in alike:
        if ANYTHING in fault.trigger or _is_of_a_running_function(fault, raised):
            return fault
    if len(alike) != 1 or any(map(_LIBRARY_SCOPE.fullmatch, alike[0].scope)):
        return None
    return alike[0] if max(map(len, _signs_shown(alike[0], raised))) >= _TELLING_LENGTH else None
