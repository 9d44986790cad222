"""`shardcheck watch`."""

import argparse
import importlib.util
import shlex
import signal
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from shardcheck.meshes import parse_mesh

from ..errors import NothingTested, UsageError
from ..reports.review import Review, check_accepted
from ..reports.terminal import notices
from ..support.files import json_text, require_writable, write_each
from ..support.signals import interrupt_once
from ..verdicts.results import Result, RunResults
from ..watching import summary
from ..watching.judging import FAMILY, CallJudge
from ..watching.program import Ending, run_program, variables_for
from ..watching.spool import Spool
from . import options

_TAKING_A_VALUE = ("--devices", "--first", "--seconds", "--json", "--accept", "--max-mib")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "shardcheck watch [options] (SCRIPT | -m MODULE) [ARGS]"
    parser.allow_abbrev = False
    parser.add_argument("--devices", type=options.devices, metavar="N", help="give the program N fake CPU devices")
    parser.add_argument("--audit", action="store_true", help="audit each call's layout too; a finding is a failure")
    parser.add_argument(
        "--meshes", type=options.mesh, nargs="*", action="extend", metavar="MESH", help="compare on other meshes too"
    )
    parser.add_argument("--first", type=options.count, default=1, metavar="N", help="calls to check for each signature")
    parser.add_argument("--seconds", type=options.seconds, metavar="S", help="end the program after this long")
    parser.add_argument("--max-mib", type=options.count, default=1024, metavar="N", help="the largest call to copy")
    parser.add_argument("--json", metavar="F", help="write the results, for `diff` and `report`")
    options.add_accept(parser)


def _is_mesh(word: str) -> bool:
    try:
        parse_mesh(word)
    except ValueError:
        return "=" in word  # It was meant as one, and argparse says what is wrong with it.
    return True


def split(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Our options, and the program's command line."""
    at, in_meshes = 0, False
    while at < len(words) and words[at] not in ("-m", "--"):
        if not words[at].startswith("-") and not (in_meshes and _is_mesh(words[at])):
            break
        in_meshes = words[at] == "--meshes" or (in_meshes and not words[at].startswith("-"))
        at += 2 if words[at] in _TAKING_A_VALUE else 1
    return list(words[:at]), list(words[at + 1 if words[at : at + 1] == ["--"] else at :])


def _require_program(words: Sequence[str]) -> None:
    if not words or words == ["-m"]:
        raise UsageError("name the program, as in `shardcheck watch --devices 8 train.py` or `-m package.train`")
    if words[0] != "-m" and not Path(words[0]).exists():
        raise UsageError(f"there is no script {words[0]}: give its path with no `python` before it, or -m MODULE")
    if words[0] == "-m":
        package = words[1].partition(".")[0]
        if not Path(package).is_dir() and not Path(f"{package}.py").is_file() and not importlib.util.find_spec(package):
            raise UsageError(f"there is no module {words[1]}: install it, or run from its folder")


def _judge_all(judge: CallJudge, spool: Spool) -> bool:
    """Returns whether it got through."""
    pending, caught = spool.take(), None
    interrupt_once()  # One Ctrl-C has perhaps ended the program. Another ends the checks.
    try:
        for caught in pending:
            judge.judge(caught)
    except KeyboardInterrupt:
        for left in filter(None, [caught, *pending]):
            judge.leave_unchecked(left, "the checks were interrupted")
        return False
    return True


def _program_result(ending: Ending, command: str) -> Result:
    result = Result(f"{FAMILY}/program", "pass", True, "")
    if ending.failed:
        how = signal.Signals(-ending.status).name if ending.status < 0 else f"exit status {ending.status}"
        result.status = "crash" if ending.status < 0 else "error"
        result.expected, result.message, result.command = False, f"The program itself failed, with {how}.", command
    return result


def execute(arguments: argparse.Namespace) -> int:
    _require_program(arguments.passed_on)
    require_writable(arguments.json, sparing=arguments.passed_on[:1])
    check_accepted(arguments.accept)
    command = shlex.join(["shardcheck", *arguments.argv])
    with tempfile.TemporaryDirectory() as folder, CallJudge(arguments.audit, arguments.meshes) as judge:
        spool = Spool(folder)
        variables = variables_for(folder, arguments.devices, arguments.first, arguments.max_mib * 2**20)
        ending = run_program(arguments.passed_on, variables, arguments.seconds)
        complete = _judge_all(judge, spool)
        environment = judge.environment(arguments.devices or 1)
    rows, program = list(judge.rows.values()), _program_result(ending, command)
    record = RunResults(environment=environment, complete=complete, results=summary.results_of(rows, command))
    is_checked = any(result.status != "skip" for result in record.results)
    if is_checked or program.failed:
        record.results.append(program)
    unwritten = write_each({arguments.json: lambda: json_text(record)})
    review = Review([record], accept=arguments.accept)

    parts = [*summary.notes(rows), *summary.reports(rows), program.message, *notices(review)]
    if ending.out_of_time:
        parts.append(f"The program was ended after {arguments.seconds:g} s.")
    if rows:
        parts.append(summary.table_of([summary.table_row(row, spool.counts[row.function.number]) for row in rows]))
    print("".join(f"\n{part}\n" for part in parts if part), end="", file=sys.stderr)  # stdout is the program's.
    if unwritten:
        raise unwritten
    if any(results for _, results in review.unexpected):
        return 1
    if ending.interrupted or not complete:
        return 130
    if not is_checked:
        nothing = summary.NOTHING_SHARDED.format(option="--devices")
        raise NothingTested("no call could be checked, for the reasons above" if rows else nothing)
    return 0
