"""Reads what jax and XLA say: logs, last words, and the text of errors."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Iterator

import jax

from .backends import LACKS_AN_OP, NEEDS_VALUES, compiles_only

# In a shard_map's body: axes of which only some vary, axes out of order, and one key for every device's own data.
DELIBERATE_REFUSALS = (
    "can only accept axis_name which",
    "raise_on_ppermute_sort_diff",
    "If your key is less varying",
    "`vma` on `jax.ShapeDtypeStruct` must not be `None`",
)
_NAMES_THE_LAYOUT = re.compile(
    r"should be replicated|cannot be sharded|Cannot apply \w+ over sharded|sharded ref \(array reference\) can only"
    r"|requires all mesh axes to be Manual|Incompatible types for broadcasting"
    r"|does not evenly divide the dimension size (?!1\b)"  # A dim of size 1 is the function's own, made to broadcast.
)
_FATAL_LINE = re.compile(r"^F\d{4} |: F |Check failed|LLVM ERROR|what\(\):|Fatal Python error")
_LOG_PREFIX = re.compile(r"^(F\d{4} [\d:.]+ +\d+ |[\d-]+ [\d:.]+: F )(\S*/)?")
_INSIDE_JAX = re.compile(r"[/\\]jax[/\\](_src|experimental)[/\\]")
_BEYOND_A_COMPILER = {
    r"(?i)compile.?only|not addressable|non-addressable|attribute 'local_devices'": NEEDS_VALUES,
    "not found for platform tpu": LACKS_AN_OP,
}
_BEYOND_PROCESSES = {
    "spans non-addressable": "it reads a whole array in one",
    "non-trivial shardings for numpy inputs": "it has jit split a host value",
    "which represents addressable devices": "it moves an array of one process onto the mesh",
}


def last_words(log: str) -> str:
    lines = [line for line in log.splitlines() if line.strip()]
    fatal = [line for line in lines if _FATAL_LINE.search(line)]
    spoken = [line for line in lines if not re.match(r"\s*@ |\*\*\* |[WI]\d{4} ", line)]
    return "\n".join(_LOG_PREFIX.sub("", line)[:1000] for line in fatal[:1] or spoken[-3:])


def is_runtime_error(error_type: str) -> bool:
    return bool(re.search("(Jax|Xla)RuntimeError", error_type))


def is_deadlock(message: str) -> bool:
    """XLA ends a collective that some devices never reach with an abort."""
    return "Termination timeout" in message


def is_uneven_block_refusal(message: str) -> bool:
    return bool(re.search(r"shard_map.*not evenly divisible", message, re.DOTALL))


def is_deliberate_refusal(message: str) -> bool:
    return any(words in message for words in DELIBERATE_REFUSALS)


def is_explicit_refusal(error_type: str, message: str) -> bool:
    """On Explicit axes jax will not guess a layout, and says so with several kinds of error."""
    return "ShardingTypeError" in error_type or bool(re.search(r"out_sharding|[Ss]pecify the output sharding", message))


def is_refusal_of_layout(error: Exception) -> bool:
    """Whether jax says that a function cannot take its caller's Explicit layout."""
    return is_explicit_refusal(type(error).__name__, str(error)) or bool(_NAMES_THE_LAYOUT.search(str(error)))


def why_beyond_target(error: BaseException) -> str:
    """For the errors with which jax says that a case cannot be run on this target at all."""
    reasons = {}
    if compiles_only():
        reasons = _BEYOND_A_COMPILER
    elif jax.process_count() > 1:
        reasons = {key: f"it makes no sense over several processes: {why}" for key, why in _BEYOND_PROCESSES.items()}
    return next((reason for pattern, reason in reasons.items() if re.search(pattern, str(error))), "")


def raised_by_jax(error: BaseException, frames: traceback.StackSummary) -> bool:
    if not frames or _INSIDE_JAX.search(frames[-1].filename):
        return bool(frames)
    # jax may have cut its own frames out of the traceback. It then ends in a call, not in what raises.
    filtered = "JAX has removed its internal frames" in f"{error.__cause__}{getattr(error, '__notes__', '')}"
    return filtered and not (frames[-1].line or "").startswith(("assert", "raise"))


def authors_error(error: BaseException) -> str:
    """An exception in a callback arrives as text, inside a runtime error."""
    text = str(error).partition("Suspected Python Code Location")[0]
    frames = list(re.finditer(r'^ *File "(.+)", line (\d+).*\n(?:    .*\n)*', text, re.MULTILINE))
    if "Traceback (most recent call last)" not in text or not frames:
        return f"{type(error).__name__}: {text.strip()[:2000]}"
    own = [frame for frame in frames if not re.search(r"[/\\](jax|jaxlib|shardcheck|conformance)[/\\]|<", frame[1])]
    words = text[frames[-1].end() :].strip()[:2000]
    return f"{words}\nraised at {own[-1][1]}:{own[-1][2]}" if own else words


def warnings_are_silenced() -> bool:
    return os.environ.get("TF_CPP_MIN_LOG_LEVEL", "0") not in ("0", "1")


def rematerialization_warnings(log: str) -> list[str]:
    return [line for line in log.splitlines() if "involuntary full rematerialization" in line.lower()]


@contextlib.contextmanager
def copy_of_stderr(into: list[str]) -> Iterator[None]:
    """XLA logs from C++. Another process does the copying, so that its last words survive an abort."""
    sys.stderr.flush()
    original = os.dup(2)
    with tempfile.NamedTemporaryFile("r", errors="replace") as copy:
        with subprocess.Popen(["tee", copy.name], stdin=subprocess.PIPE, stdout=original) as tee:
            assert tee.stdin is not None
            os.dup2(tee.stdin.fileno(), 2)
            try:
                yield
            finally:
                os.dup2(original, 2)
                os.close(original)
        into.append(copy.read())
