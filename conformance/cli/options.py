"""Argument types and options that several commands share."""

import argparse
import re

from shardcheck.meshes import MeshSpec, parse_mesh
from shardcheck.meshes.spec import MAX_DEVICES

from ..errors import UsageError
from ..releases.naming import parse_extra
from ..support.quotas import MAX_JOBS, default_jobs
from ..workers.target import Target

MAX_COUNT = 10**9
MAX_SECONDS = 10**7


def count(text: str, most: int = MAX_COUNT) -> int:
    if not re.fullmatch(r"[0-9]{1,12}", text) or not 1 <= int(text) <= most:
        raise argparse.ArgumentTypeError(f"{text[:40]!r} is not an integer from 1 to {most}")
    return int(text)


def jobs(text: str) -> int:
    return count(text, MAX_JOBS)


def devices(text: str) -> int:
    return count(text, MAX_DEVICES)


def seconds(text: str) -> float:
    try:
        if 0 < float(text) <= MAX_SECONDS:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0, and at most {MAX_SECONDS}")


def mesh(text: str) -> MeshSpec:
    try:
        return parse_mesh(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,5})/([0-9]{1,5})", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not I/N with I from 1 to N, as in 2/4")
    return int(match[1]), int(match[2])


def add_jobs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--jobs", type=jobs, metavar="N", help="run N workers at once (default: as many as cores and memory allow)"
    )


def jobs_of(arguments: argparse.Namespace) -> int:
    return arguments.jobs or max(1, default_jobs() // arguments.processes)


def add_partitioner(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--partitioner", choices=("shardy", "gspmd"), help="use this partitioner (default: the one that jax chooses)"
    )


def add_meshes(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--mesh",
        type=mesh,
        action="append",
        metavar="x=2,y=3",
        help="use this mesh in place of the built-in ones; can be repeated (at most 256 devices)",
    )


def add_suites(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--suite",
        action="append",
        default=[],
        metavar="PATH",
        help="add the cases in your own Suite file, or in a folder of such files",
    )


def add_no_suite(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--no-suite", action="store_true", help="skip the cases that come with shardcheck")


def add_pytest(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--pytest", action="append", default=[], metavar="PATH", help="also run your ordinary pytest tests at this path"
    )
    parser.add_argument(
        "--watch", action="store_true", help="also check the sharded calls that the tests of --pytest make"
    )


def add_accept(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--accept",
        action="append",
        default=[],
        metavar="FAULT|PATTERN",
        help="do not fail because of this known fault, or of the ids that match this pattern",
    )


def add_target(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--processes", type=count, default=1, metavar="N", help="spread each mesh over N processes (default: 1)"
    )
    parser.add_argument(
        "--target",
        default="cpu",
        metavar="cpu|tpu:GENERATION",
        help="compile for this target; programs for a TPU are not run (default: cpu)",
    )


def target_of(arguments: argparse.Namespace) -> Target:
    return Target(arguments.target, arguments.processes)


def extra(text: str) -> str:
    try:
        return parse_extra(text)
    except UsageError as error:
        raise argparse.ArgumentTypeError(str(error).removeprefix("--with ")) from None


def add_environment_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--python",
        metavar="PYTHON",
        help="use this Python, given as a path or a version (default: one that the jax release supports)",
    )
    parser.add_argument(
        "--with",
        dest="extras",
        type=extra,
        action="append",
        default=[],
        metavar="REQUIREMENT",
        help="also install this requirement, such as optax, or `.` for your own project",
    )
