"""`shardcheck run`: runs the selected cases and reports their results."""

import argparse
import contextlib
import os
import shlex
import time
from collections import Counter

from ..errors import NothingTested, UsageError
from ..faults.expectations import load_expectations
from ..faults.results import Environment, cause_of, family_of
from ..releases.matrix import RERUN_VARIABLE
from ..reports.changes import TITLES
from ..reports.junit import junit_xml
from ..reports.page import html_page
from ..reports.review import Review, check_accepted
from ..reports.terminal import describe_environment, describe_result, describe_versions, run_summary
from ..suite.properties import Effort
from ..suite.pytest_tests import PytestTests, require_paths
from ..suite.run import Run
from ..suite.variants import RUN_COMMAND
from ..support.files import json_text, require_writable, write_each
from ..support.signals import uninterrupted
from ..support.text import first_few
from ..workers.pytest_reporter import FAMILY
from . import options
from .console import Progress
from .selection import add_selection, select

SHOWN_PER_CAUSE = 3
WATCH_NEEDS_TESTS = "--watch checks the calls of your own tests: add --pytest PATH, or use `shardcheck watch`"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_selection(parser)
    options.add_pytest(parser)
    options.add_jobs(parser)
    options.add_partitioner(parser)
    options.add_target(parser)
    parser.add_argument(
        "--shard",
        type=options.shard,
        metavar="I/N",
        help="run only part I of N, as one job of a CI matrix (`shardcheck report` merges the parts)",
    )
    parser.add_argument("--fail-fast", action="store_true", help="stop at the first unexpected failure")
    parser.add_argument(
        "--expect",
        action="append",
        default=[],
        metavar="FILE",
        help="read more expected failures from this TOML file (can be repeated)",
    )
    options.add_accept(parser)
    parser.add_argument("--no-known", action="store_true", help="report the known faults as unexpected failures")
    parser.add_argument(
        "--strict", action="store_true", help="exit with status 1 if a variant passes that is expected to fail"
    )
    parser.add_argument(
        "--timeout",
        type=options.seconds,
        metavar="SECONDS",
        help="stop a variant after this many seconds (default: the case's own limit, or 60; 300 for a pytest test)",
    )
    parser.add_argument(
        "--examples",
        type=options.count,
        metavar="N",
        help="try this many examples in each Hypothesis case (default: 12)",
    )
    parser.add_argument(
        "--seed", type=int, metavar="S", help="draw the examples of Hypothesis cases from this random seed (default: 0)"
    )
    parser.add_argument("--json", metavar="FILE", help="write the results as JSON, for `diff` and `report`")
    parser.add_argument("--junit", metavar="FILE", help="write the results as JUnit XML")
    parser.add_argument("--html", metavar="FILE", help="write the results as a self-contained HTML page")


def _rerun_command(arguments: argparse.Namespace) -> list[str]:
    """Return the command that repeats this run, with every option that can change a result.

    Under `shardcheck releases`, the command runs on the same jax release.
    """
    words = shlex.split(os.environ.pop(RERUN_VARIABLE, "")) or list(RUN_COMMAND)
    for name in ("partitioner", "timeout", "examples", "seed"):
        if getattr(arguments, name) is not None:
            words += [f"--{name}", str(getattr(arguments, name))]
    if arguments.target != "cpu":
        words += ["--target", arguments.target]
    if arguments.processes != 1:
        words += ["--processes", str(arguments.processes)]
    if arguments.no_known:
        words.append("--no-known")
    return words


def _plan(arguments: argparse.Namespace) -> Run:
    """Check the options, and return the run that they describe."""
    require_writable(arguments.json, arguments.junit, arguments.html, sparing=arguments.expect + arguments.suite)
    require_paths(arguments.pytest)
    if arguments.watch and not arguments.pytest:
        raise UsageError(WATCH_NEEDS_TESTS)
    target, expectations = options.target_of(arguments), load_expectations(arguments.expect)
    check_accepted([entry for entry in arguments.accept if entry not in {own.fault for own in expectations}])
    selection = select(arguments, may_be_empty=bool(arguments.pytest))
    run = Run(selection.variants, expectations, target, arguments.shard, arguments.partitioner, arguments.timeout)
    run.effort, run.excuse_known = Effort(arguments.examples, arguments.seed), not arguments.no_known
    rerun = _rerun_command(arguments)
    run.rerun = [*rerun, *(word for path in arguments.suite for word in ("--suite", path))]
    if paths := [*arguments.pytest, *selection.plain_files]:
        run.pytest_tests = PytestTests(
            paths,
            arguments.keyword,
            arguments.timeout,
            selection.plain_files,
            arguments.partitioner,
            [*rerun, "--no-suite", "--watch"] if arguments.watch else [*rerun, "--no-suite"],
            arguments.watch,
        )
    if not run.variants and not run.pytest_tests:
        raise NothingTested(f"this shard is empty, as only {len(run.selected)} variants are selected: use fewer shards")
    return run


def _header(run: Run, environment: Environment) -> str:
    """Say what is about to run. The user's tests choose their own devices, so the footer reports those."""
    lines = []
    if run.variants:
        lines.append(f"Running {len(run.variants)} variants on {describe_environment(environment)}")
    if run.pytest_tests:
        lines.append(f"Running the tests in {', '.join(run.pytest_tests.paths)} on {describe_versions(environment)}")
    return "\n".join(lines)


def _footer(run: Run, environment: Environment) -> list[str]:
    lines = [describe_environment(environment)] if run.variants else []
    tests = run.pytest_tests
    if tests and tests.saw:
        lines.append(f"Your tests saw {describe_environment(tests.saw)}")
    elif tests and any(family_of(case_id) == FAMILY for case_id in run.results):
        lines.append(f"The devices that your tests used could not be determined: {tests.why_unseen}")
    return lines


def _run_and_show(run: Run, arguments: argparse.Namespace, progress: Progress, shown: Counter[str]) -> None:
    """Run the variants, and print the first few unexpected results of each cause as they arrive."""
    tally: Counter[str] = Counter()
    with contextlib.closing(run.start(options.jobs_of(arguments))) as results:
        for result in results:
            if not tally and run.environment:
                progress.say(_header(run, run.environment))
            tally[result.standing] += 1
            if not result.expected:
                shown[cause := cause_of(result)] += 1
                if shown[cause] <= SHOWN_PER_CAUSE:
                    progress.say(describe_result(result))
            counts = f"{tally['known']} known, {tally['unexpected']} unexpected"
            progress.show(f"{tally.total()}/{max(len(run.variants), tally.total())}: {counts}")
            if arguments.fail_fast and tally["unexpected"]:
                break


def execute(arguments: argparse.Namespace) -> int:
    """Run the suite, write the result files, print the summary, and return the exit status."""
    run, progress, started, interrupted = _plan(arguments), Progress(), time.monotonic(), False
    shown: Counter[str] = Counter()
    try:
        _run_and_show(run, arguments, progress, shown)
    except KeyboardInterrupt:
        if not run.environment:
            raise
        interrupted = True
    finally:
        if run.environment:
            with uninterrupted():
                record = run.record(with_reproducers=bool(arguments.json or arguments.html))
                unwritten = write_each(
                    {
                        arguments.json: lambda: json_text(record),
                        arguments.junit: lambda: junit_xml(record, arguments.strict),
                        arguments.html: lambda: html_page(Review([record])),
                    }
                )

    tally = Counter(result.standing for result in record.results)
    lines = [f"... and {n - SHOWN_PER_CAUSE} more of {cause}" for cause, n in shown.items() if n > SHOWN_PER_CAUSE]
    for answer, ids in run.changed_answers().items():
        lines.append(f"{TITLES[f'now-{answer}']}, unlike on the recorded release: {first_few(ids)}")
    if run.new_names:
        lines.append(f"This release has new sharding APIs that no case covers yet: {', '.join(run.new_names)}")
    lines += ["", run_summary(record), "", *_footer(run, record.environment)]
    ending = (
        f"{tally.total()} of {max(len(run.variants), tally.total())} variants ran in {time.monotonic() - started:.0f} s"
    )
    progress.say("\n".join([*lines, f"Interrupted: {ending}" if interrupted else ending]))
    if unwritten:
        raise unwritten
    if interrupted:
        return 130
    if Review([record], accept=arguments.accept).unexpected[0][1] or (arguments.strict and tally["fixed"]):
        return 1
    if tally["skip"] == tally.total():
        raise NothingTested(
            "every selected case was skipped, for the reasons above" if tally else "no test was selected"
        )
    return 0
