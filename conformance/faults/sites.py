"""Finds the line in jax, or in a library built on jax, that caused an error."""

import re
import traceback

from ..support.source_lines import line_that_raised
from .known import Fault
from .outcomes import Outcome, describe_error, outcome_of

_SHARDING_WORDS = re.compile(r"(?i)shard|mesh|PartitionSpec|\bP\(|axis name|manual ax|varying|pvary|\{V:")
_PACKAGE_FILE = re.compile(r"[/\\]((?:jax|flax|equinox|keras|optax)[/\\].*)")
# Code that combines primitives for a user, as opposed to the machinery that runs and checks them.
_COMBINING = re.compile(
    r"jax/_src/(numpy|scipy|nn|image|ops|third_party|tpu|random|prng|pallas|checkify|ffi|lax/(other|special|linalg))"
    r"|jax/experimental/(sparse|ode)|(?!jax/)"
)
# These hand their caller's operands on, so an error in them is the caller's.
_PASSING_ON = re.compile(
    r"jax/_src/numpy/(ufuncs|ufunc_api|array_methods|util|vectorize)|keras/src/(ops|backend|utils)/"
)
_TRANSFORMING = re.compile(r"batch|jvp|transpose_")
_RULE_FILES = re.compile(r"jax/_src/(lax|state)/")
_CHECKING = re.compile(r"abstract_eval|(shape|dtype|sharding|vma)_rule")


def _is_cause(file: str, function: str) -> bool:
    if _CHECKING.search(function) or _PASSING_ON.match(file) or function == "where":
        return False
    return bool(_COMBINING.match(file) or (_RULE_FILES.match(file) and _TRANSFORMING.search(function)))


def _frames_in_packages(error: BaseException) -> list[tuple[str, int, str]]:
    """Return the traceback's frames in jax and its libraries. jax's traceback filtering must be off."""
    return [
        (found[1].replace("\\", "/"), line, frame.f_code.co_name)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if (found := _PACKAGE_FILE.search(frame.f_code.co_filename.rpartition("site-packages")[2]))
    ]


def last_line_in_jax(error: BaseException) -> str:
    """Return the innermost line in jax or its libraries, such as `jax/_src/core.py:12 in bind`."""
    frames = _frames_in_packages(error)
    return "{}:{} in {}".format(*frames[-1]) if frames else ""


def site_of(error: BaseException) -> str:
    """Return the line of a library function that caused the error, in the form that `last_line_in_jax` uses."""
    frames = _frames_in_packages(error)
    causes = [frame for frame in frames if _is_cause(frame[0], frame[2])] or frames
    return "{}:{} in {}".format(*causes[-1]) if causes else ""


def _running_functions(error: BaseException) -> list[str]:
    """Return the jax functions in the traceback, spelled as in `library` ids, and `shard_map` if it is there."""
    names = []
    hidden = error.__cause__ if type(error.__cause__).__name__ == "UnfilteredStackTrace" else error
    for frame, _ in traceback.walk_tb(hidden.__traceback__ if hidden else None):
        found = re.search(r"/jax/(?:_src|experimental)/(.*)\.py$", frame.f_code.co_filename)
        if found and found[1] == "shard_map":
            names.append("shard_map")
        elif found:
            parts, function = found[1].split("/"), frame.f_code.co_name.lstrip("_")
            names += [f"{parts[0]}_{function}", "_".join([*parts, function])]
    return names


def outcome_in_users_code(error: BaseException) -> Outcome:
    """Return the outcome of an error in a user's code.

    Its site is the user's line, and its facts include the jax functions that were running, such as `numpy_polyval`.
    """
    outcome = outcome_of(error)
    outcome.site = line_that_raised(error)
    outcome.facts += _running_functions(error)
    return outcome


def is_about_sharding(error: BaseException) -> bool:
    return "shard_map" in _running_functions(error) or bool(_SHARDING_WORDS.search(describe_error(error)))


def about_known_fault(fault: Fault | None) -> str:
    """Describe a fault that matches a failure by its message alone. Return an empty string if there is no fault."""
    if fault is None:
        return ""
    return f"The message matches jax's known fault {fault.name}. {fault.reason} {fault.workaround}".strip()
