"""An error that jax raised in a user's call before there was a trace, and the known fault that it may be."""

import platform
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import jax
import jaxlib.version

from ..support.source_lines import line_that_raised
from ..support.text import wildcard
from .excusing import Judge
from .known import ANYTHING, Fault
from .outcomes import Outcome, outcome_of
from .results import Environment
from .sites import public_functions_in

_SHARDING_WORDS = re.compile(r"(?i)shard|mesh|PartitionSpec|\bP\(|axis name|manual ax|varying|pvary|\{V:")
_VARYING_WORDS = re.compile(r"varying|pvary|\{V:")
_LIBRARY_SCOPE = re.compile(r"library/(\w+)\[\*-(.*)")
_TELLING_LENGTH = 24  # Shorter symptoms, such as "AssertionError", fit too much.


@dataclass(frozen=True)
class Raised:
    """`line` is the user's, with its code. `functions` are jax's that were running, such as `numpy_polyval`."""

    outcome: Outcome
    line: str
    functions: list[str]

    @classmethod
    def of(cls, error: BaseException) -> Self:
        return cls(outcome_of(error), line_that_raised(error), public_functions_in(error))

    @property
    def is_about_sharding(self) -> bool:
        return "shard_map" in self.functions or bool(_SHARDING_WORDS.search(self.outcome.message))


def faults_here() -> list[Fault]:
    """Those of this process's jax, which has no worker to ask."""
    partitioner = "shardy" if getattr(jax.config, "jax_use_shardy_partitioner", True) else "gspmd"
    versions = jax.__version__, jaxlib.version.__version__, platform.python_version()
    return Judge(Environment(*versions, jax.device_count(), partitioner)).live_faults


def _is_of_a_running_function(fault: Fault, raised: Raised) -> bool:
    """The scope of a fault in one of jax's functions names that function, and where it is called."""
    # jax may have cut the frames of `shard_map` out of the traceback.
    in_a_body = "shard_map" in raised.functions or bool(_VARYING_WORDS.search(raised.outcome.message))
    scopes = filter(None, map(_LIBRARY_SCOPE.fullmatch, fault.scope))
    patterns = tuple(scope[2].removesuffix("]") for scope in scopes if (scope[1] == "in_body") == in_a_body)
    return any(map(wildcard(patterns).fullmatch, raised.functions))


def known_fault_behind(raised: Raised, faults: Sequence[Fault]) -> Fault | None:
    """Users' own mistakes share many of the faults' messages, so a message alone must be that of just one."""
    alike = [fault for fault in faults if fault.has_symptom(raised.outcome)]
    for fault in alike:
        if ANYTHING in fault.trigger or _is_of_a_running_function(fault, raised):
            return fault
    if len(alike) != 1 or any(map(_LIBRARY_SCOPE.fullmatch, alike[0].scope)):
        return None
    is_telling = any(
        len(words) >= _TELLING_LENGTH and words in raised.outcome.message for _, words in alike[0].symptoms
    )
    return alike[0] if is_telling else None


def about_known_fault(raised: Raised, faults: Sequence[Fault]) -> str:
    """Empty if it is none."""
    fault = known_fault_behind(raised, faults)
    if fault is None:
        return ""
    return f"The message is that of jax's known fault {fault.name}. {fault.reason} {fault.workaround}".strip()
