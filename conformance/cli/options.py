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
        raise argparse.ArgumentTypeError(f"{text[:40]!r} is not a whole number from 1 to {most}")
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
    parser.add_argument("--jobs", type=jobs, metavar="N", help="workers (default: what fits)")


def jobs_of(arguments: argparse.Namespace) -> int:
    return arguments.jobs or max(1, default_jobs() // arguments.processes)


def add_partitioner(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--partitioner", choices=("shardy", "gspmd"), help="default: the release's own")


def add_meshes(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--mesh", type=mesh, action="append", metavar="x=2,y=3", help="use these meshes instead (up to 256 devices)"
    )


def add_suites(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--suite", action="append", default=[], metavar="PATH", help="add your own Suite file, or a folder of them"
    )


def add_no_suite(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--no-suite", action="store_true", help="leave out the cases that come with shardcheck")


def add_pytest(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--pytest", action="append", default=[], metavar="PATH", help="add your ordinary pytest tests")
    parser.add_argument("--watch", action="store_true", help="check the sharded calls that those tests make, too")


def add_accept(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--accept",
        action="append",
        default=[],
        metavar="FAULT|PATTERN",
        help="do not fail for this fault, or these ids",
    )


def add_target(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--processes", type=count, default=1, metavar="N", help="spread each mesh over N processes")
    parser.add_argument("--target", default="cpu", metavar="cpu|tpu:GENERATION", help="a TPU is compiled for, not run")


def target_of(arguments: argparse.Namespace) -> Target:
    return Target(arguments.target, arguments.processes)


def extra(text: str) -> str:
    try:
        return parse_extra(text)
    except UsageError as error:
        raise argparse.ArgumentTypeError(str(error).removeprefix("--with ")) from None


def add_environment_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--python", metavar="PYTHON", help="a path or a version (default: one that the release supports)"
    )
    parser.add_argument(
        "--with",
        dest="extras",
        type=extra,
        action="append",
        default=[],
        metavar="REQUIREMENT",
        help="also install this, such as optax, or `.` for your project as it is now",
    )
