"""Captures the warnings that XLA logs while it compiles."""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator


def warnings_are_silenced() -> bool:
    return os.environ.get("TF_CPP_MIN_LOG_LEVEL", "0") not in ("0", "1")


def rematerialization_warnings(log: str) -> list[str]:
    return [line for line in log.splitlines() if "involuntary full rematerialization" in line.lower()]


@contextlib.contextmanager
def copy_of_stderr(into: list[str]) -> Iterator[None]:
    """Append to `into` a copy of all that is written to stderr meanwhile, including what XLA logs from C++.

    Another process does the copying, so that the final log lines survive an abort.
    """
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
