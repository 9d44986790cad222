"""The bugs that the default run and the fuzzer find for each CPU minute.

    python benchmarks/faults.py [RESULTS.json]

The two run at the same time, on a core each.
"""

import sys
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fuzz import campaign
from measuring import shardcheck

from shardcheck.faults.known import known_faults
from shardcheck.faults.results import Result, family_of, is_trial, read_results
from shardcheck.suite.catalogue import count_causes

PROGRAMS = 1000


def faults_in(results: Iterable[Result]) -> int:
    """Count the bugs behind these results. Names that share a cause count once."""
    met = [known_faults()[result.fault] for result in results if result.failed and result.fault in known_faults()]
    return count_causes(fault for fault in met if not fault.pitfall)


def show(name: str, faults: int, cpu: float) -> None:
    print(f"{name}: {faults} faults in {cpu:.0f} CPU s, {60 * faults / cpu:.1f} a minute")


def main(path: str) -> None:
    with ThreadPoolExecutor() as threads:
        ours = threads.submit(shardcheck, "run", "--jobs=1", f"--json={path}")
        fuzzed, fuzz_cpu = campaign(1, PROGRAMS)
        cpu = ours.result().cpu
    results = read_results(path).results
    trials = [result for result in results if is_trial(result.id)]
    share = sum(result.seconds or 0 for result in trials) / sum(result.seconds or 0 for result in results)
    show("the default run", faults_in(results), cpu)
    show(" and ".join(sorted({family_of(result.id) for result in trials})), faults_in(trials), share * cpu)
    show("the fuzzer", len(fuzzed.findings), fuzz_cpu)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1] if sys.argv[1:] else str(Path(folder, "results.json")))
