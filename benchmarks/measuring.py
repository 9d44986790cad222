"""What the benchmarks share: CPU time of whole process trees, and the share of it spent inside jax."""

import contextlib
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

# Every Python process loads this. On each tick it gives the CPU time since the last one to jax if a frame of jax
# is on the stack, so a call from the harness straight into jaxlib counts against the harness.
_SAMPLER = """
import os, signal, sys, time

def start():
    log = os.open(os.path.join(os.environ["SAMPLES"], str(os.getpid())), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    last = time.process_time()

    def tick(_, frame):
        nonlocal last
        while frame and not any(part in frame.f_code.co_filename for part in ("/jax/", "/jaxlib/", "/keras/")):
            frame = frame.f_back
        now = time.process_time()
        if frame:
            os.write(log, b"%f\\n" % (now - last))
        last = now

    signal.signal(signal.SIGPROF, tick)
    signal.setitimer(signal.ITIMER_PROF, 0.005, 0.005)

start()
os.register_at_fork(after_in_child=start)
import atexit
atexit.register(signal.setitimer, signal.ITIMER_PROF, 0)
"""


@dataclass(frozen=True)
class Cost:
    wall: float
    cpu: float
    inside_jax: float


def children_cpu() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def cpu_seconds_of(work: Callable[[], object]) -> float:
    """In this process, and in those that `work` starts and ends."""
    before = time.process_time() + children_cpu()
    work()
    return time.process_time() + children_cpu() - before


@contextlib.contextmanager
def variables_for(commit: str) -> Iterator[dict[str, str]]:
    """Under these, Python imports shardcheck as it was at that commit."""
    with tempfile.TemporaryDirectory() as folder:
        for source, home in (("conformance", ""), ("cases", "cases/"), ("meshes", "meshes/")):
            command = ["git", "archive", f"--prefix=shardcheck/{home}", f"{commit}:{source}"]
            archive = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, check=True).stdout
            subprocess.run(["tar", "x", "-C", folder], input=archive, check=True)
        yield {**os.environ, "PYTHONPATH": folder}


def shardcheck(*arguments: str, sample: bool = False) -> Cost:
    """Several threads may call this at once: each gets the cost of its own command."""
    with (
        tempfile.TemporaryDirectory() as code,
        tempfile.TemporaryDirectory() as samples,
        tempfile.TemporaryFile("w+") as output,
    ):
        Path(code, "sitecustomize.py").write_text(_SAMPLER)
        variables = {**os.environ, "SAMPLES": samples, "PYTHONPATH": code} if sample else None
        started = time.monotonic()
        command = [sys.executable, "-m", "shardcheck", *arguments]
        process = subprocess.Popen(command, env=variables, stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode not in (0, 1):
            output.seek(0)
            raise SystemExit(output.read())
        inside_jax = sum(float(word) for file in Path(samples).iterdir() for word in file.read_text().split())
        return Cost(time.monotonic() - started, usage.ru_utime + usage.ru_stime, inside_jax)
