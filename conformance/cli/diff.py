"""`shardcheck diff`: compare two results files, and fail if the second is worse."""

import argparse

from ..errors import NothingTested, UsageError
from ..faults.results import read_results
from ..reports.review import Review, check_accepted
from ..reports.terminal import describe_changes
from . import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "old", metavar="OLD.json", help="the results file to compare with, such as that of your current jax"
    )
    parser.add_argument("new", metavar="NEW.json", help="the results file to check for regressions")
    options.add_accept(parser)


def execute(arguments: argparse.Namespace) -> int:
    old, new = read_results(arguments.old), read_results(arguments.new)
    if old.environment.setting != new.environment.setting:
        raise UsageError(
            f"{arguments.old} is for {old.environment.setting}, but {arguments.new} is for {new.environment.setting}: "
            "compare runs for one target, or see them side by side with `shardcheck report`"
        )
    check_accepted(arguments.accept, [old, new])
    review = Review([old, new], accept=arguments.accept)
    print(describe_changes(review))
    if review.has_regression or review.cut_short:
        return 1
    if not review.comparisons[0].compared:
        raise NothingTested("no variant ran in both files, so nothing was compared: select the same cases in both runs")
    return 0
