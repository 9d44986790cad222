"""Measures or ends a process together with all its descendants."""

import contextlib
import os
import signal

import psutil


def _descendants(pid: int) -> list[psutil.Process]:
    try:
        return psutil.Process(pid).children(recursive=True)
    except psutil.Error:
        return []


def cpu_seconds(pid: int) -> float:
    """Returns the CPU time of a process and its descendants. A process that has just ended adds nothing."""
    total = 0.0
    for member in (pid, *(descendant.pid for descendant in _descendants(pid))):
        with contextlib.suppress(psutil.Error):
            total += sum(psutil.Process(member).cpu_times()[:4])
    return total


def end_with_descendants(pid: int) -> None:
    """Kills a process that leads its own group, and all its descendants."""
    for descendant in _descendants(pid):
        with contextlib.suppress(psutil.Error):
            descendant.kill()
    with contextlib.suppress(OSError):
        os.killpg(pid, signal.SIGKILL)
