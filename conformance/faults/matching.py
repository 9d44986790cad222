"""The one place that tells whether a failure is a known fault.

A fault fits a failure if it has the *symptom*, and if the failure happened where the fault can be. That place is an op
with one of its *triggers*, where there are ops to look at, and otherwise an id in its *scope*.

A symptom is typed wherever the failure is our own finding: a failed check has facts, and a hang has only its status.
Only an error or an abort is told by its words, which are jax's or XLA's. So our own messages are free to change.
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
    """Those that fit all that is given, in their order. `operations` has the traits of each op: see traits.py."""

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
    """The first fault that fits a failure takes it."""
    return next(iter(faults), None)


def of_particular_ops(faults: Iterable[Fault]) -> list[Fault]:
    """Those that need more evidence than their message."""
    return [fault for fault in faults if ANYTHING not in fault.trigger]


def _is_of_a_running_function(fault: Fault, raised: Outcome) -> bool:
    """The scope of a fault in one of jax's functions names that function, and where it is called."""
    # jax may have cut the frames of `shard_map` out of the traceback.
    in_a_body = "shard_map" in raised.facts or bool(_VARYING_WORDS.search(raised.message))
    scopes = filter(None, map(_LIBRARY_SCOPE.fullmatch, fault.scope))
    patterns = tuple(scope[2].removesuffix("]") for scope in scopes if (scope[1] == "in_body") == in_a_body)
    return any(map(wildcard(patterns).fullmatch, raised.facts))


def _needs_a_stack(fault: Fault) -> bool:
    """Then nothing tells it from a mistake with the same message in other code."""
    has_other_cases = any(not pattern.startswith(("stacks/", "misuse/")) for pattern in fault.scope)
    return bool(fault.trigger) and not has_other_cases and all(OF_A_STACK in each.split() for each in fault.trigger)


def fault_while_tracing(faults: Iterable[Fault], raised: Outcome) -> Fault | None:
    """For an error in a user's call, before there were ops to look at. See `sites.outcome_in_users_code`.

    Users' own mistakes share many of the faults' messages, so a message alone must be long, and that of just one.
    """
    alike = [fault for fault in fitting(faults, raised) if not _needs_a_stack(fault)]
    for fault in alike:
        if ANYTHING in fault.trigger or _is_of_a_running_function(fault, raised):
            return fault
    if len(alike) != 1 or any(map(_LIBRARY_SCOPE.fullmatch, alike[0].scope)):
        return None
    return alike[0] if max(map(len, _signs_shown(alike[0], raised))) >= _TELLING_LENGTH else None
