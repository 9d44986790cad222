"""Faults for the CPU time, with and without `--run-all`; programs against the naive loop; and memory.

python benchmarks/fuzz.py [PROGRAMS [SEED...]]
"""

import importlib
import math
import statistics
import sys
import tempfile
from pathlib import Path

from measuring import cpu_seconds_of, shardcheck

from shardcheck.faults.outcomes import outcome_in, outcome_of_call
from shardcheck.faults.results import FindingRecord, FuzzResults, read_any_results
from shardcheck.fuzzing.explorer import Generation
from shardcheck.generators.programs.model import Program
from shardcheck.generators.programs.source import source_of
from shardcheck.generators.runner import loaded
from shardcheck.workers.worker import Worker

NAIVE_PROGRAMS = 100


def check_naively(program: Program) -> None:
    """At XLA's default flags, with a second jit for the reference."""
    with loaded(source_of(program)) as runner:
        traced = runner.trace()
        runner.verify(traced, runner.compile(traced), runner.args, want=None)


def naive_loop(seed: int) -> None:
    check = importlib.import_module("fuzz").check_naively  # A worker cannot import __main__.
    with Worker(flags=()) as worker:
        for number in range(NAIVE_PROGRAMS):
            outcome_in(worker, outcome_of_call, check, Generation(seed).fresh(number), timeout=10)


def campaign(seed: int, programs: int, *options: str) -> tuple[FuzzResults, float]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "results.json")
        common = f"--seed={seed}", f"--programs={programs}", "--jobs=1", f"--out={folder}", f"--json={path}"
        cost = shardcheck("fuzz", "--include-known", *common, *options)
        results = read_any_results(path)
    assert isinstance(results, FuzzResults)
    return results, cost.cpu


def wrong_values(findings: list[FindingRecord]) -> list[FindingRecord]:
    return [finding for finding in findings if finding.kind == "wrong-value"]


def seconds_to_match(ours: list[FindingRecord], theirs: list[FindingRecord]) -> float:
    times = [0, *sorted(finding.found_after_cpu_seconds for finding in ours)]
    return times[len(theirs)] if len(theirs) < len(times) else math.inf


def compare(seed: int, programs: int) -> tuple[float, float, float]:
    """The shares of the time that the same counts of faults and of wrong values take, and the gain in programs."""
    (plain, plain_cpu), (ours, cpu) = campaign(seed, programs, "--run-all"), campaign(seed, programs)
    faults = seconds_to_match(ours.findings, plain.findings) / plain_cpu
    wrong = seconds_to_match(wrong_values(ours.findings), wrong_values(plain.findings)) / plain_cpu
    gain = ours.programs / cpu / (NAIVE_PROGRAMS / cpu_seconds_of(lambda: naive_loop(seed)))
    runs = {"--run-all": (plain, plain_cpu), "default": (ours, cpu), "a tenth": campaign(seed, programs // 10)}
    for name, (results, seconds) in runs.items():
        print(
            f"seed {seed}, {name}: {results.programs} programs ({results.on_several_devices} run) "
            f"in {seconds:.0f} CPU s, {len(results.findings)} faults, "
            f"{len(wrong_values(results.findings))} wrong values, peak {results.worker_peak_bytes / 2**20:.0f} MiB",
            flush=True,
        )
    print(f"seed {seed}: as many faults in {faults:.2f} of the time, wrong values in {wrong:.2f}; {gain:.1f}x naive")
    return faults, wrong, gain


if __name__ == "__main__":
    count, *seeds = list(map(int, sys.argv[1:])) or [2000]
    faults, wrong, gain = map(statistics.median, zip(*(compare(seed, count) for seed in seeds or (1, 2, 3))))
    print(f"median: as many faults in {faults:.2f} of the time, wrong values in {wrong:.2f}; {gain:.1f}x naive")
