"""How many workers this machine, or the container on it, has room for."""

import math
import os
from pathlib import Path

import psutil

WORKER_BYTES = 2**30
MAX_JOBS = 256


def _numbers(file: Path) -> list[int]:
    """Reads the numbers in a cgroup file. There are none without a limit: the file is absent, or says `max` or -1."""
    try:
        words = file.read_text().split()
    except OSError:
        return []
    return [int(word) for word in words] if all(word.isdigit() for word in words) else []


def default_jobs(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    version_1 = _numbers(cgroup / "cpu/cpu.cfs_quota_us") + _numbers(cgroup / "cpu/cpu.cfs_period_us")
    for share in (_numbers(cgroup / "cpu.max"), version_1):
        if len(share) == 2:
            limits.append(math.ceil(share[0] / share[1]))
    memories = _numbers(cgroup / "memory.max") + _numbers(cgroup / "memory/memory.limit_in_bytes")
    limits += [memory // WORKER_BYTES for memory in (psutil.virtual_memory().total, *memories)]
    return max(1, min(*limits, MAX_JOBS))
