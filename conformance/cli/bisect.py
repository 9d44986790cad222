"""`shardcheck bisect`."""

import argparse
import functools
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from textwrap import shorten

from packaging.version import Version

from ..errors import NothingTested, UsageError
from ..faults.results import read_results
from ..releases.bisection import BAD, GOOD, UNTESTABLE, all_changes, first_change
from ..releases.environments import child_variables, environment_for
from ..releases.index import published_between
from ..releases.matrix import run_command_in
from ..releases.naming import Release, parse_release
from ..suite.collect import find_variant
from ..suite.pytest_tests import require_paths
from ..suite.repro import reproducer
from ..suite.variants import is_property
from ..workers.commands import run_command
from ..workers.pytest_reporter import FAMILY
from . import options

_SCRIPT_VERDICTS: dict[int | None, str] = {0: GOOD, 77: UNTESTABLE, 125: UNTESTABLE}
_RUN_VERDICTS: dict[int | None, str] = {0: GOOD, 2: UNTESTABLE, 3: UNTESTABLE}


@dataclass(frozen=True)
class _Probe:
    """What is run on each release: a script, or else `shardcheck run` with these options."""

    script: Path | None = None
    run_options: Sequence[str] = ()

    def run_in(self, python: Path, timeout: float, variables: Mapping[str, str]) -> tuple[str, str]:
        """Runs with this Python, and returns the verdict and a summary of what happened."""
        if self.script:
            run = run_command([python, self.script.resolve()], timeout, variables)
            return _SCRIPT_VERDICTS.get(run.status, BAD), run.summary()
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "results.json")
            run = run_command(run_command_in(python, [*self.run_options, f"--json={path}"]), timeout, variables)
            failures = [result for result in read_results(path).results if result.failed] if path.exists() else []
        seen = f"{failures[0].status}, {shorten(failures[0].message, 200)}" if failures else run.summary()
        return _RUN_VERDICTS.get(run.status, BAD), seen


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "target",
        metavar="CASE_ID|SCRIPT.py",
        help="the case, pytest test or script to run on each release; a script exits 0 if the release is good, "
        "and 77 or 125 if it cannot be tested",
    )
    parser.add_argument("--good", required=True, metavar="VERSION", help="a release on which the case or script passes")
    parser.add_argument(
        "--bad",
        required=True,
        metavar="VERSION",
        help="a release on which it fails, such as `latest`; to find a fix, give one that is older than --good",
    )
    parser.add_argument(
        "--scan",
        action="store_true",
        help="test every release in the range instead of bisecting, for a fault that comes and goes",
    )
    parser.add_argument(
        "--timeout",
        type=options.seconds,
        default=120,
        metavar="SECONDS",
        help="count a release as bad if its run takes longer than this (default: %(default)s)",
    )
    options.add_suites(parser)
    parser.add_argument("--pytest", action="append", metavar="PATH", help=argparse.SUPPRESS)  # The id names its file.
    options.add_environment_options(parser)


def _version(text: str) -> Version:
    version = parse_release(text).version
    if version is None:
        raise UsageError(f"bisect searches published releases, and {text!r} is not one: give a version or `latest`")
    return version


def _probe(arguments: argparse.Namespace, folder: str) -> _Probe:
    target = arguments.target
    if target.startswith(f"{FAMILY}/") and not Path(target).is_file():
        test = target.partition("/")[2]
        require_paths([test])
        return _Probe(run_options=["--no-suite", f"--pytest={test}", "-k", ""])
    if target.endswith(".py"):
        if not Path(target).is_file():
            raise UsageError(f"there is no script {target}")
        return _Probe(Path(target))
    variant = find_variant(target, arguments.suite)
    if is_property(variant.function()):  # Each release has its own failing example.
        return _Probe(run_options=["-k", variant.id, "--no-known", *(f"--suite={path}" for path in arguments.suite)])
    path = Path(folder, "case.py")
    path.write_text(reproducer(variant), encoding="utf-8")
    return _Probe(path)


def execute(arguments: argparse.Namespace) -> int:
    with tempfile.TemporaryDirectory() as folder, child_variables() as variables:
        probe = _probe(arguments, folder)
        good, bad = _version(arguments.good), _version(arguments.bad)
        if good == bad:
            raise UsageError(f"--good and --bad are both {good}: give two different releases")

        @functools.cache
        def verdict_on(version: Version) -> str:
            try:
                python = environment_for(Release.of(version), arguments.extras, arguments.python)
            except NothingTested as error:
                if version in (good, bad):
                    raise
                print(f"{version!s:10} {UNTESTABLE}: {error}")
                return UNTESTABLE
            verdict, seen = probe.run_in(python, arguments.timeout, variables)
            print(f"{version!s:10} {verdict}" if verdict == GOOD else f"{version!s:10} {verdict}: {seen}")
            return verdict

        for version, due in ((good, GOOD), (bad, BAD)):
            if verdict_on(version) != due and not arguments.scan:
                raise UsageError(
                    f"{version} was given as {due}, but is {verdict_on(version)}: choose another release, or use --scan"
                )
        versions = published_between(min(good, bad), max(good, bad))
        changes = all_changes(versions, verdict_on) if arguments.scan else [first_change(versions, verdict_on)]
        if all(verdict_on(version) == UNTESTABLE for version in (versions if arguments.scan else [good])):
            raise NothingTested("no release in the range could be tested")
        for last, *unknown, first in changes:
            doubt = f", or one of the untestable {', '.join(map(str, unknown))}" if unknown else ""
            print(
                f"The first {verdict_on(first)} release is {first}{doubt} (the last {verdict_on(last)} one is {last})."
            )
        if not changes:
            print("Every release that could be tested in this range gives the same result.")
    return 0
