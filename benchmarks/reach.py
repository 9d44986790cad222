"""Of the lines of jax's sharding code that its own sharding tests run, the share that a run of ours reaches.

    python benchmarks/reach.py JAX_TESTS [--keep FOLDER] [--missed] [-- ARGUMENTS OF shardcheck run]

JAX_TESTS is the `tests` folder of jax's source, at the installed release. It needs Python 3.12.
"""

import argparse
import ast
import linecache
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax

THEIR_TESTS = ("pjit_test.py", "shard_map_test.py", "custom_partitioning_test.py")
# Sharding code is every function of these files, and any other whose name has one of these words.
SHARDING_FILES = (
    *("pjit", "shard_map", "custom_partitioning", "named_sharding", "partition_spec", "sharding_impls", "mesh"),
    *("lax/parallel", "interpreters/pxla"),
)
SHARDING_WORDS = re.compile("shard|reduced|vma|vary|mesh|manual|spec")
SOURCE = Path(jax.__file__).parent / "_src"

# Every Python process loads this. Each line is written as it first runs, so that a fork or an abort loses none.
_RECORDER = """
import os, sys

def note(code, line, source=os.environ["REACH_SOURCE"], folder=os.environ["REACH_LINES"]):
    if code.co_filename.startswith(source):
        with open(os.path.join(folder, str(os.getpid())), "a") as log:
            print(code.co_filename[len(source) + 1 :], line, sep=":", file=log)
    return sys.monitoring.DISABLE

sys.monitoring.use_tool_id(sys.monitoring.COVERAGE_ID, "reach")
sys.monitoring.register_callback(sys.monitoring.COVERAGE_ID, sys.monitoring.events.LINE, note)
sys.monitoring.set_events(sys.monitoring.COVERAGE_ID, sys.monitoring.events.LINE)
"""


def record(folder: Path, *arguments: str) -> None:
    """Runs Python, and adds the lines of jax that it ran to the folder."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as code:
        Path(code, "sitecustomize.py").write_text(_RECORDER)
        variables = {"PYTHONPATH": code, "REACH_SOURCE": str(SOURCE), "REACH_LINES": str(folder.resolve())}
        done = subprocess.run(
            [sys.executable, *arguments], cwd=code, env=os.environ | variables, capture_output=True, text=True
        )
    print(*done.stdout.splitlines()[-1:])
    if done.returncode not in (0, 1):
        raise SystemExit(done.stdout + done.stderr)


def lines_in(folder: Path) -> set[str]:
    return {line for log in folder.iterdir() for line in log.read_text().split()}


def sharding_functions() -> Iterator[tuple[str, list[str]]]:
    """Each with the lines of its body, less those of the functions inside it."""
    for path in sorted(SOURCE.rglob("*.py")):
        file = path.relative_to(SOURCE).as_posix()
        if "test" in file or "pallas" in file:
            continue
        for node in ast.walk(ast.parse(path.read_text())):
            if not isinstance(node, ast.FunctionDef):
                continue
            if file.removesuffix(".py") in SHARDING_FILES or SHARDING_WORDS.search(node.name):
                numbers = set(range(node.body[0].lineno, (node.end_lineno or 0) + 1))
                for inner in ast.walk(node):
                    if isinstance(inner, ast.FunctionDef) and inner is not node:
                        numbers -= set(range(inner.lineno, (inner.end_lineno or 0) + 1))
                yield f"{file} {node.name}", [f"{file}:{number}" for number in sorted(numbers)]


def report(theirs: set[str], ours: set[str], shows_missed: bool) -> None:
    due = reached = never_entered = 0
    for function, lines in sharding_functions():
        tested = [line for line in lines if line in theirs]
        missed = [line.split(":") for line in tested if line not in ours]
        due, reached = due + len(tested), reached + len(tested) - len(missed)
        never_entered += bool(tested) and ours.isdisjoint(lines)
        if missed and shows_missed:
            print(function)
            for file, number in missed:
                print(f"{number:>8} {linecache.getline(str(SOURCE / file), int(number)).strip()}")
    if not due:
        raise SystemExit(f"jax's tests ran none of its sharding code: are they those of jax {jax.__version__}?")
    print(f"jax {jax.__version__}: {reached} of {due} lines, {reached / due:.1%}")
    print(f"{never_entered} of their functions are never entered")


def main(scratch: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tests", type=Path)
    parser.add_argument("--keep", type=Path, default=scratch, help="reuse jax's lines here, and add to ours")
    parser.add_argument("--missed", action="store_true", help="list the lines that only jax's tests run")
    parser.add_argument("run", nargs="*")
    arguments = parser.parse_args()
    theirs, ours = arguments.keep / "theirs", arguments.keep / "ours"
    if not theirs.exists():
        for name in THEIR_TESTS:  # Each asks for its own number of devices.
            record(theirs, "-m", "pytest", "-q", "-p", "no:cacheprovider", str(arguments.tests.resolve() / name))
    record(ours, "-m", "shardcheck", "run", *arguments.run)
    report(lines_in(theirs), lines_in(ours), arguments.missed)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
