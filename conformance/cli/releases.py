"""`shardcheck releases`."""

import argparse
import sys
from pathlib import Path

from ..errors import NothingTested, UsageError
from ..faults.expectations import load_expectations
from ..faults.results import RunResults
from ..releases import environments, naming
from ..releases.matrix import run_suite
from ..releases.pythons import chosen_python
from ..reports.review import Review, check_accepted
from ..suite.pytest_tests import require_paths
from ..support.files import make_folder, require_writable
from ..support.text import table
from . import options, run
from .parser import Parser
from .report import add_outputs, publish


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "shardcheck releases VERSION... [options] [-- OPTIONS OF run]"
    parser.add_argument(
        "versions",
        nargs="*",
        metavar="VERSION",
        help="the releases to test, in order; each is a version such as 0.10.2, `latest`, `nightly`, a wheel, "
        "or 'jax @ URL + jaxlib @ URL'",
    )
    parser.add_argument(
        "--out",
        default="shardcheck-results",
        metavar="DIR",
        help="write each release's results file and log to this folder (default: %(default)s)",
    )
    add_outputs(parser)
    options.add_environment_options(parser)
    options.add_pytest(parser)
    options.add_no_suite(parser)
    parser.add_argument("--show-cache", action="store_true", help="list the cached virtual environments")
    parser.add_argument("--clear-cache", action="store_true", help="delete the cached virtual environments")


def split(words: list[str]) -> tuple[list[str], list[str]]:
    """Splits a command line at `--`, into the options of `releases` and those that are passed on to `run`."""
    end = words.index("--") if "--" in words else len(words)
    return words[:end], words[end + 1 :]


def _manage_cache(clear: bool) -> None:
    folders = environments.cached_environments()
    size = lambda folder: sum(path.lstat().st_size for path in folder.rglob("*")) // 2**20
    state = lambda folder: "ready" if environments.is_ready(folder) else "half-built"
    rows = [[folder.name, f"{size(folder)} MiB", state(folder)] for folder in folders]
    for folder in folders if clear else ():
        environments.remove_environment(folder)
    heading = f"{len(folders)} environment(s) in {environments.cache_folder()}"
    if clear:
        heading = f"Removed {heading}"
    print(f"{heading}\n{table(rows, [1])}".strip())


def _run_options(arguments: argparse.Namespace) -> list[str]:
    """Returns the options for `run`. An option on either side of the `--` overrides the settings."""
    words = [f"--pytest={path}" for path in arguments.pytest]
    if "pytest" in arguments.from_settings and any(word.startswith("--pytest") for word in arguments.passed_on):
        words = []
    if arguments.no_suite:
        words.append("--no-suite")
    if arguments.watch:
        words.append("--watch")
    return [*words, *arguments.passed_on]


def _checked_input(arguments: argparse.Namespace) -> argparse.Namespace:
    """Validates the input before any environment is built, and returns the parsed options of `run`."""
    parser = Parser(prog="shardcheck run")
    run.add_arguments(parser)
    passed_on = parser.parse_args(_run_options(arguments))
    if passed_on.json or passed_on.html or passed_on.junit:
        raise UsageError(
            "--json, --html and --junit cannot come after the --, because each release would overwrite the file: "
            "use --out, --html or --markdown before the --"
        )
    options.target_of(passed_on)
    require_paths(passed_on.pytest)
    if passed_on.watch and not passed_on.pytest:
        raise UsageError(run.WATCH_NEEDS_TESTS)
    own_faults = {entry.fault for entry in load_expectations(passed_on.expect)}
    check_accepted([entry for entry in arguments.accept if entry not in own_faults])
    if arguments.python:
        chosen_python(arguments.python)
    for text in arguments.versions:
        naming.check_release_text(text)
    make_folder(arguments.out)
    require_writable(arguments.html, arguments.markdown)
    return passed_on


def _rerun_command(text: str, release: naming.Release, arguments: argparse.Namespace) -> list[str]:
    """Returns the start of the command that runs one failure again on this release.

    The command has its own output folder. Otherwise its one result would replace the results of the whole run.
    """
    words = ["shardcheck", "releases", release.name if release.version else text]
    words += [f"--with={extra}" for extra in arguments.extras]
    if arguments.python:
        words.append(f"--python={arguments.python}")
    return [*words, f"--out={Path(arguments.out, 'again')}", "--"]


def _run_on(text: str, release: naming.Release, arguments: argparse.Namespace, extras: list[str]) -> RunResults:
    python = environments.environment_for(release, extras, arguments.python)
    path = Path(arguments.out, f"{release.name}.json")
    print(f"Running on {release.name}; its output goes to {path.with_suffix('.log')}", file=sys.stderr)
    results = run_suite(python, _run_options(arguments), path, _rerun_command(text, release, arguments))
    results.label = release.name
    return results


def execute(arguments: argparse.Namespace) -> int:
    if arguments.show_cache or arguments.clear_cache:
        _manage_cache(arguments.clear_cache)
    if not arguments.versions:
        if arguments.show_cache or arguments.clear_cache:
            return 0
        raise UsageError("name at least one release, as in `shardcheck releases 0.10.2 latest`")
    passed_on, status = _checked_input(arguments), 0
    extras = arguments.extras if passed_on.target == "cpu" else [*arguments.extras, "jax[tpu]"]
    runs: dict[str, RunResults] = {}
    try:
        for text in arguments.versions:
            try:
                release = naming.parse_release(text)
                if release.name not in runs:
                    runs[release.name] = _run_on(text, release, arguments, extras)
            except (UsageError, NothingTested) as error:
                print(f"shardcheck: {text}: {error}", file=sys.stderr)
                status = max(status, 2 if isinstance(error, UsageError) else 3)
    finally:  # An interrupted command still reports the releases that it has finished.
        review = Review(list(runs.values()), accept=arguments.accept)
        if runs:
            publish(review, arguments)
    fixed = any(result.standing == "fixed" for results in runs.values() for result in results.results)
    return max(status, int(review.needs_a_look or (passed_on.strict and fixed)))
