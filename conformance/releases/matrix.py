"""Runs the suite in a release's environment."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from ..errors import NothingTested, UsageError
from ..faults.results import RunResults, read_results
from ..workers.commands import started
from .environments import child_variables

RERUN_VARIABLE = "SHARDCHECK_RERUN"  # Replaces `shardcheck run` in the commands that a run prints.


def run_command_in(python: Path, options: Sequence[str]) -> list[str]:
    # -P keeps the current folder off sys.path, where a user's own jax checkout would shadow the release.
    return [str(python), "-P", "-m", "shardcheck", "run", *options]


def run_suite(python: Path, options: Sequence[str], results: Path, rerun: Sequence[str]) -> RunResults:
    """Runs the suite with another Python, and returns its results. They go to `results`, with a log beside them."""
    fresh, log_path = results.with_name(f".{results.name}.{os.getpid()}"), results.with_suffix(".log")
    with child_variables() as variables, log_path.open("w") as log:
        variables[RERUN_VARIABLE] = shlex.join(rerun)
        try:
            with started(run_command_in(python, [*options, "--json", str(fresh)]), log, variables) as process:
                status = process.wait()
        finally:
            if written := fresh.exists():
                fresh.replace(results)
    if not written or status not in (0, 1):
        last_line = log_path.read_text(errors="replace").strip().rpartition("\n")[2].removeprefix("shardcheck: ")
        broken = "" if status == 2 else " If its environment is damaged, run `shardcheck releases --clear-cache`."
        raise (UsageError if status == 2 else NothingTested)(f"the run ended with status {status}: {last_line}{broken}")
    return read_results(results)
