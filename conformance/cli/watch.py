"""`shardcheck watch`."""

import argparse
import contextlib
import importlib.util
import os
import shlex
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from shardcheck.meshes import parse_mesh

from ..checks.engine.allowing import Allowed
from ..checks.watch import summary
from ..checks.watch.judging import CallJudge
from ..checks.watch.leftovers import GRACE_SECONDS, end_processes, guarded_folder
from ..checks.watch.orders import Orders
from ..checks.watch.program import Ending, run_program, variables_for
from ..checks.watch.rows import FAMILY, is_unchecked, read_accepted, results_of
from ..checks.watch.spool import Caught, Spool
from ..errors import NothingTested, UsageError
from ..faults.outcomes import Outcome
from ..faults.results import Result, RunResults
from ..reports.review import Review
from ..reports.terminal import notices
from ..support.files import json_text, require_writable, write_each
from ..support.signals import interrupt_once
from . import options

_TAKING_A_VALUE = ("--devices", "--first", "--seconds", "--json", "--accept", "--allow", "--max-mib", "--only")
_OPS_BETWEEN_WORDS = 25


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "shardcheck watch [options] (SCRIPT | -m MODULE) [ARGS]"
    parser.allow_abbrev = False
    parser.add_argument("--devices", type=options.devices, metavar="N", help="give the program N fake CPU devices")
    parser.add_argument("--audit", action="store_true", help="audit each call's layout too; a finding is a failure")
    parser.add_argument(
        "--meshes", type=options.mesh, nargs="*", action="extend", metavar="MESH", help="compare on other meshes too"
    )
    parser.add_argument(
        "--only", action="append", default=[], metavar="PATTERN", help="check just these functions, such as 'train_*'"
    )
    parser.add_argument("--first", type=options.count, default=1, metavar="N", help="calls to check for each signature")
    parser.add_argument("--seconds", type=options.seconds, metavar="S", help="end the program after this long")
    parser.add_argument("--max-mib", type=options.count, default=1024, metavar="N", help="the largest call to copy")
    parser.add_argument("--json", metavar="F", help="write the results, for `diff` and `report`")
    options.add_accept(parser)
    parser.add_argument(
        "--allow",
        action="append",
        default=[],
        metavar="PATH[=KIND]",
        help="a result, source line or function where a dependence on the mesh, or an audit's finding, is intended",
    )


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
    """The user's functions come before jax's own ops. Returns whether it got through."""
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


def _program_result(ending: Ending, command: str) -> Result:
    result = Result.of(f"{FAMILY}/program", Outcome("pass"))
    if ending.failed:
        how = signal.Signals(-ending.status).name if ending.status < 0 else f"exit status {ending.status}"
        result.status = "crash" if ending.status < 0 else "error"
        result.expected, result.message, result.command = False, f"The program itself failed, with {how}.", command
    return result


def _about_left_out(calls: Sequence[Caught]) -> str:
    names = list(dict.fromkeys(c.function.name for c in calls if c.is_left_out and not c.function.is_op))
    more = f" and {len(names) - 20} more" if len(names) > 20 else ""
    return f"--only left out {', '.join(names[:20])}{more}." if names else ""


def execute(arguments: argparse.Namespace) -> int:
    _require_program(arguments.passed_on)
    require_writable(arguments.json, sparing=arguments.passed_on[:1])
    accepted, allowed = read_accepted(arguments.accept), Allowed.of(arguments.allow)
    command = shlex.join(["shardcheck", *arguments.argv])
    with guarded_folder() as folder, CallJudge(folder, arguments.audit, arguments.meshes, allowed, _tell) as judge:
        spool = Spool(folder)
        orders = Orders(
            folder,
            arguments.first,
            arguments.max_mib * 2**20,
            arguments.only,
            arguments.allow,
            meshes=arguments.meshes and [mesh.name for mesh in arguments.meshes],
            owner=os.getpid() if arguments.seconds else 0,
            prefix=sys.prefix,
        )
        ending = run_program(arguments.passed_on, variables_for(orders, arguments.devices), arguments.seconds, _tell)
        end_processes(folder, GRACE_SECONDS, sparing_daemons=not ending.out_of_time and not ending.signals)
        calls = spool.take()
        complete = _judge_all(judge, [caught for caught in calls if not caught.is_left_out])
        environment, counts, is_whole = judge.environment(arguments.devices or 1), spool.calls(), spool.is_whole
    rows, program = list(judge.rows.values()), _program_result(ending, command)
    results = [result for _, result in results_of(rows, command)]
    has_checked = any(row.checked for row in rows)
    if has_checked or program.failed:
        results.append(program)
    record = RunResults(environment=environment, complete=complete and is_whole, results=results)
    unwritten = write_each({arguments.json: lambda: json_text(record)})
    review = Review([record], accept=accepted, unchecked=filter(is_unchecked, results))

    parts = [*(summary.about_gaps(row) for row in rows if row.gaps), program.message, *notices(review)]
    parts += [
        _about_left_out(calls),
        f"The program was ended after {arguments.seconds:g} s." if ending.out_of_time else "",
    ]
    if cells := summary.cells_of(rows, counts):
        parts.append(summary.table_of(cells))
    _tell("".join(f"\n{part}\n" for part in parts if part).removesuffix("\n"))
    if unwritten:
        raise unwritten
    if any(unexpected for _, unexpected in review.unexpected):
        return 1
    if ending.signals or not complete:
        return 130
    if not is_whole:
        raise NothingTested(summary.LOST_CALLS)
    if review.unchecked:
        raise NothingTested(summary.how_to_accept([result.id for result in review.unchecked], "--accept"))
    if not has_checked and cells:
        raise NothingTested("no call was checked, for the reasons above")
    if not has_checked and any(caught.is_left_out for caught in calls):
        raise NothingTested("--only matches no function")
    if not has_checked:
        raise NothingTested(summary.NOTHING_SHARDED.format(option="--devices"))
    return 0
