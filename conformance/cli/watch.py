"""`shardcheck watch`."""

import argparse
import contextlib
import importlib.util
import os
import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from shardcheck.meshes import parse_mesh

from ..checks.engine.allowing import Allowed
from ..checks.watch import summary
from ..checks.watch.baseline_run import needs_a_partner, run_baseline
from ..checks.watch.judging import CallJudge
from ..checks.watch.leftovers import guarded_folder
from ..checks.watch.orders import Orders
from ..checks.watch.program import Ending, run_program
from ..checks.watch.rows import FAMILY, Row, add_scripts, is_unchecked, read_accepted, results_of
from ..checks.watch.spool import Caught, Function, Spool
from ..errors import NothingTested, UsageError
from ..faults.outcomes import Outcome
from ..faults.results import Environment, Result, RunResults
from ..reports.review import Review
from ..reports.terminal import notices
from ..support.files import json_text, require_writable, write_each
from ..support.signals import how_it_ended, interrupt_once
from ..support.text import first_few
from . import options
from .settings import options_of

_OPS_BETWEEN_WORDS = 25


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "shardcheck watch [options] (SCRIPT | -m MODULE) [ARGS]"
    parser.allow_abbrev = False
    parser.add_argument("--devices", type=options.devices, metavar="N", help="give the program N fake CPU devices")
    parser.add_argument(
        "--audit", action="store_true", help="also audit the layout of each call, and fail on a finding"
    )
    parser.add_argument(
        "--meshes",
        type=options.mesh,
        nargs="*",
        action="extend",
        metavar="MESH",
        help="also compare on these meshes; with none given, shardcheck chooses some",
    )
    parser.add_argument(
        "--against",
        metavar="ARGS",
        help="run the program a second time, with these arguments in place of its own, and compare the two runs",
    )
    parser.add_argument(
        "--against-devices",
        type=options.devices,
        metavar="N",
        help="run the program a second time, on N devices, and compare the two runs",
    )
    parser.add_argument(
        "--only",
        action="append",
        default=[],
        metavar="PATTERN",
        help="check only the functions that match, such as 'train_*'",
    )
    parser.add_argument(
        "--first",
        type=options.count,
        default=1,
        metavar="N",
        help="check the first N calls of each function and signature (default: 1)",
    )
    parser.add_argument(
        "--seconds",
        type=options.seconds,
        metavar="S",
        help="stop the program after S seconds, and check the calls that it has made",
    )
    parser.add_argument(
        "--max-mib",
        type=options.count,
        default=1024,
        metavar="N",
        help="do not copy a call whose arguments or results exceed N MiB (default: 1024)",
    )
    parser.add_argument("--json", metavar="F", help="write the results to this file, for `diff` and `report`")
    options.add_accept(parser)
    parser.add_argument(
        "--allow",
        action="append",
        default=[],
        metavar="PATH[=KIND]",
        help="allow this result, source line or function to depend on the mesh, or to have an audit finding",
    )


def _is_mesh(word: str) -> bool:
    try:
        parse_mesh(word)
    except ValueError:
        return "=" in word  # It was meant as one, and argparse says what is wrong with it.
    return True


def split(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Split the arguments into shardcheck's own options and the program's command line."""
    add_arguments(parser := argparse.ArgumentParser())
    taking_one_value = {f"--{name}" for name, action in options_of(parser).items() if action.nargs is None}
    at, in_meshes = 0, False
    while at < len(words) and words[at] not in ("-m", "--"):
        if not words[at].startswith("-") and not (in_meshes and _is_mesh(words[at])):
            break
        in_meshes = words[at] == "--meshes" or (in_meshes and not words[at].startswith("-"))
        at += 2 if words[at] in taking_one_value else 1
    ours = list(words[:at])
    while "--against" in ours[:-1]:  # Its value may start with a dash, which argparse would take for an option.
        start = ours.index("--against")
        ours[start : start + 2] = [f"--against={ours[start + 1]}"]
    return ours, list(words[at + 1 if words[at : at + 1] == ["--"] else at :])


def _baselines_command(arguments: argparse.Namespace) -> list[str] | None:
    """Return the arguments of `python` for the second run, or None if no second run is asked for."""
    words = list(arguments.passed_on)
    if arguments.against is None:
        return None if arguments.against_devices is None else words
    try:
        return words[: 2 if words[0] == "-m" else 1] + shlex.split(arguments.against)
    except ValueError as error:
        raise UsageError(f"--against cannot be split into arguments ({error}): quote them as for a shell") from None


def _require_program(words: Sequence[str]) -> None:
    if not words or words == ["-m"]:
        raise UsageError("name the program, as in `shardcheck watch --devices 8 train.py` or `-m package.train`")
    if words[0] != "-m" and not Path(words[0]).exists():
        raise UsageError(f"there is no script {words[0]}: give its path with no `python` before it, or -m MODULE")
    if words[0] == "-m":
        package = words[1].partition(".")[0]
        if not Path(package).is_dir() and not Path(f"{package}.py").is_file() and not importlib.util.find_spec(package):
            raise UsageError(f"there is no module {words[1]}: install it, or run from its folder")


def _tell(text: str) -> None:
    with contextlib.suppress(OSError):  # The terminal may be gone, and the results are still to be written.
        print(text, file=sys.stderr, flush=True)  # stdout is the program's.


def _judge_and_tell(judge: CallJudge, caught: Caught, told: set[str]) -> None:
    rows = judge.judge(caught)
    for row in filter(summary.has_verdict, rows):
        verdict = summary.verdict_of(row)
        if not caught.function.is_op or verdict != "right":
            _tell(f"  {row.name}: {verdict}")
        for text in summary.new_accounts(row, told):
            _tell(f"\n{text}\n")


def _judge_all(judge: CallJudge, calls: Sequence[Caught]) -> bool:
    """Check all calls, the user's functions before jax's own ops. Return False if Ctrl-C interrupted that."""
    pending = sorted(calls, key=lambda caught: caught.function.is_op)
    told: set[str] = set()
    done = 0
    interrupt_once()  # One Ctrl-C has perhaps ended the program. Another ends the checks.
    try:
        for done, caught in enumerate(pending):
            function = caught.function
            if not function.is_op:
                _tell(f"checking {done + 1} of {len(pending)}: {function.name}, {function.short_file}:{function.line}")
            elif done % _OPS_BETWEEN_WORDS == 0 or not pending[done - 1].function.is_op:
                _tell(f"checking {done + 1} of {len(pending)}: ops outside jit")
            _judge_and_tell(judge, caught, told)
    except KeyboardInterrupt:
        for caught in pending[done:]:
            judge.row(caught.function).not_checked.append("the checks were interrupted")
        untold = [text for row in judge.rows.values() for text in summary.new_accounts(row, told)]
        _tell("".join(f"\n{text}\n" for text in untold))
        return False
    return True


def _program_result(ending: Ending, command: str, name: str = "program") -> Result:
    result = Result.of(f"{FAMILY}/{name}", Outcome("pass"))
    if ending.failed:
        how = how_it_ended(ending.status)
        result.status = "crash" if ending.status < 0 else "error"
        result.expected, result.message, result.command = False, f"The {name} itself failed, with {how}.", command
    return result


def _about_left_out(calls: Sequence[Caught]) -> str:
    names = list(dict.fromkeys(c.function.name for c in calls if c.is_left_out and not c.function.is_op))
    return f"--only left out {first_few(names, 20)}." if names else ""


@dataclass
class _Watched:
    """The outcome of running a program and checking its calls.

    Attributes:
        baseline: How the second run ended, if there was one.
        counts: How often each function was called.
        complete: The checks were not interrupted.
        is_whole: No call was missed.
        layouts_differ: Some call is sharded differently in the two runs.
    """

    ending: Ending
    baseline: Ending | None
    calls: list[Caught]
    counts: Mapping[Function, int]
    rows: list[Row]
    environment: Environment
    complete: bool
    is_whole: bool
    layouts_differ: bool


def _run_and_judge(arguments: argparse.Namespace) -> _Watched:
    """Run the program, and its baseline if one is asked for, and then check the calls that were caught."""
    allowed, second = Allowed.of(arguments.allow), _baselines_command(arguments)
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(guarded_folder())
        spool, baseline = Spool(folder), None
        orders = Orders(
            folder,
            arguments.first,
            arguments.max_mib * 2**20,
            arguments.only,
            arguments.allow,
            meshes=arguments.meshes and [mesh.name for mesh in arguments.meshes],
            owner=os.getpid() if arguments.seconds else 0,
            prefix=sys.prefix,
            counts_all=second is not None,
        )
        ending = run_program(arguments.passed_on, orders, arguments.devices, arguments.seconds, _tell)
        calls = spool.take()
        if second is not None and not ending.signals and any(map(needs_a_partner, calls)):
            orders = replace(orders, folder=stack.enter_context(guarded_folder()))
            devices = arguments.against_devices or arguments.devices
            baseline = run_baseline(second, orders, calls, devices, arguments.seconds, _tell)
        judge = stack.enter_context(CallJudge(folder, arguments.audit, arguments.meshes, allowed, _tell))
        if baseline:
            judge.compare_with(baseline)
        complete = _judge_all(judge, [caught for caught in calls if not caught.is_left_out])
        rows, environment = list(judge.rows.values()), judge.environment(arguments.devices or 1)
        second_ending = baseline.ending if baseline else None
        return _Watched(
            ending,
            second_ending,
            calls,
            spool.calls(),
            rows,
            environment,
            complete,
            spool.is_whole,
            judge.layouts_differ,
        )


def execute(arguments: argparse.Namespace) -> int:
    """Watch the program, write and print the results, and return the exit status."""
    _require_program(arguments.passed_on)
    require_writable(arguments.json, sparing=arguments.passed_on[:1])
    accepted, command = read_accepted(arguments.accept), shlex.join(["shardcheck", *arguments.argv])
    watched = _run_and_judge(arguments)
    rows, calls, ending = watched.rows, watched.calls, watched.ending
    programs = [_program_result(ending, command)]
    if watched.baseline:
        programs.append(_program_result(watched.baseline, command, "baseline"))
    results_by_row = results_of(rows, command)
    results = [result for _, result in results_by_row]
    has_checked = any(row.checked for row in rows)
    results += [program for program in programs if has_checked or program.failed]
    record = RunResults(
        environment=watched.environment,
        complete=watched.complete and watched.is_whole,
        results=results,
        script_paragraphs=add_scripts(results_by_row),
    )
    unwritten = write_each({arguments.json: lambda: json_text(record)})
    review = Review([record], accept=accepted, unchecked=filter(is_unchecked, results))

    parts = [*(summary.about_gaps(row) for row in rows if row.gaps), *(program.message for program in programs)]
    parts += [
        *notices(review),
        _about_left_out(calls),
        f"The program was stopped after {arguments.seconds:g} s." if ending.out_of_time else "",
    ]
    if cells := summary.cells_of(rows, watched.counts):
        parts.append(summary.table_of(cells))
    _tell("".join(f"\n{part}\n" for part in parts if part).removesuffix("\n"))
    if unwritten:
        raise unwritten
    if any(unexpected for _, unexpected in review.unexpected):
        return 1
    if ending.signals or (watched.baseline and watched.baseline.signals) or not watched.complete:
        return 130
    if not watched.is_whole:
        raise NothingTested(summary.LOST_CALLS)
    if review.unchecked:
        raise NothingTested(summary.how_to_accept([result.id for result in review.unchecked], "--accept"))
    if not has_checked and cells:
        raise NothingTested("no call was checked, for the reasons above")
    if not has_checked and any(caught.is_left_out for caught in calls):
        raise NothingTested("--only matches no function")
    if not has_checked:
        raise NothingTested(summary.NOTHING_SHARDED.format(option="--devices"))
    was_asked = _baselines_command(arguments) is not None
    lacks_a_partner = any(row.gaps for row in rows if row.check in ("against", "arguments"))  # And that was accepted.
    if was_asked and not watched.layouts_differ and not lacks_a_partner:
        raise NothingTested(summary.SAME_LAYOUT)
    return 0
