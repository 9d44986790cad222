"""Reads the output of jax and XLA: their logs, the final log lines of an abort, and the text of errors."""

import re
import traceback

import jax

from .backends import LACKS_AN_OP, NEEDS_VALUES, compiles_only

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
    """Returns the log lines that explain why a process ended: the first fatal line, or else the last three."""
    lines = [line for line in log.splitlines() if line.strip()]
    fatal = [line for line in lines if _FATAL_LINE.search(line)]
    spoken = [line for line in lines if not re.match(r"\s*@ |\*\*\* |[WI]\d{4} ", line)]
    return "\n".join(_LOG_PREFIX.sub("", line)[:1000] for line in fatal[:1] or spoken[-3:])


def is_runtime_error(error_type: str) -> bool:
    return bool(re.search("(Jax|Xla)RuntimeError", error_type))


def is_deadlock(message: str) -> bool:
    """Whether an abort came from a deadlock. XLA aborts a collective that some devices never reach."""
    return "Termination timeout" in message


def why_beyond_target(error: BaseException) -> str:
    """Returns a reason to skip if this error means that the case cannot run on this target, or else nothing."""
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
    """Describes an error in the user's code. One from a callback arrives as text inside a runtime error."""
    text = str(error).partition("Suspected Python Code Location")[0]
    frames = list(re.finditer(r'^ *File "(.+)", line (\d+).*\n(?:    .*\n)*', text, re.MULTILINE))
    if "Traceback (most recent call last)" not in text or not frames:
        return f"{type(error).__name__}: {text.strip()[:2000]}"
    own = [frame for frame in frames if not re.search(r"[/\\](jax|jaxlib|shardcheck|conformance)[/\\]|<", frame[1])]
    words = text[frames[-1].end() :].strip()[:2000]
    return f"{words}\nraised at {own[-1][1]}:{own[-1][2]}" if own else words
