"""The same programs the naive way and ours, then a second worker, then memory over ten times the programs.

python benchmarks/fuzz.py [PROGRAMS]
"""

import importlib
import json
import sys
import tempfile
import time
from pathlib import Path

from measuring import children_cpu, shardcheck

from shardcheck.comparing.shards import check_array
from shardcheck.compat import configured
from shardcheck.fuzzing import trial
from shardcheck.fuzzing.campaign import WORKER_OPTIONS, nth_program
from shardcheck.isolation.pool import Pool
from shardcheck.programs.execute import load, tolerance_of
from shardcheck.programs.model import Program
from shardcheck.verdicts.outcomes import Outcome, outcome_of_call

SEED = 7


def check_naively(program: Program) -> None:
    with configured(jax_enable_x64=program.x64):
        names = load(program)
        want = names["unsharded"]()
        check_array(names["sharded"](), want, program.mesh, program.result_spec, tolerance_of(program, want))


def try_naively(program: Program) -> Outcome:
    return outcome_of_call(check_naively, program)


def measure(count: int, naive: bool, jobs: int = 1) -> tuple[float, float, list[str]]:
    """Wall and CPU seconds, with generation and start-up, and each program's verdict."""
    attempt = importlib.import_module("fuzz").try_naively if naive else trial.try_sharded
    wall, cpu = time.monotonic(), children_cpu() + time.process_time()
    with Pool(jobs, **{**WORKER_OPTIONS, "fast": not naive}) as pool:
        programs = (nth_program(SEED, number, []) for number in range(count))
        verdicts = list(pool.map(lambda worker, program: worker.outcome(attempt, program).status, programs))
    return time.monotonic() - wall, children_cpu() + time.process_time() - cpu, verdicts


def peak_mib(count: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        shardcheck("fuzz", "--programs", str(count), "--seed", str(SEED), "--out", folder, "--json", f"{folder}/r.json")
        return json.loads(Path(folder, "r.json").read_text())["worker_peak_bytes"] / 2**20


if __name__ == "__main__":
    count = int(sys.argv[1]) if len(sys.argv) > 1 else 400
    (_, naive_cpu, naive), (wall, cpu, ours) = measure(count, naive=True), measure(count, naive=False)
    print(f"programs per CPU second: naive {count / naive_cpu:.1f}, ours {count / cpu:.1f}, {naive_cpu / cpu:.2f}x")
    failing = lambda verdicts: {(n, status) for n, status in enumerate(verdicts) if status in ("fail", "crash")}
    print(f"wrong values and aborts: naive {len(failing(naive))}, ours misses {len(failing(naive) - failing(ours))}")
    print(f"a second worker: {wall / measure(count, naive=False, jobs=2)[0]:.2f}x")
    print(
        f"peak memory of a worker: {peak_mib(count):.0f} MiB, and {peak_mib(10 * count):.0f} MiB with 10x the programs"
    )
