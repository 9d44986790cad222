"""`shardcheck diff`."""

import argparse

from ..errors import NothingTested, UsageError
from ..faults.results import read_results
from ..reports.review import Review, check_accepted
from ..reports.terminal import describe_changes
from . import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", metavar="OLD.json", help="the results to start from")
    parser.add_argument("new", metavar="NEW.json", help="the results to judge")
    options.add_accept(parser)


def execute(arguments: argparse.Namespace) -> int:
    old, new = read_results(arguments.old), read_results(arguments.new)
    if old.environment.setting != new.environment.setting:
        raise UsageError(
            f"{arguments.old} is for {old.environment.setting}, but {arguments.new} for {new.environment.setting}: "
            "compare runs for one target, or see them side by side with `shardcheck report`"
        )
    check_accepted(arguments.accept, [old, new])
    review = Review([old, new], accept=arguments.accept)
    print(describe_changes(review))
    if review.has_regression or review.cut_short:
        return 1
    ran = lambda run: {result.id for result in run.results if result.status != "skip"}
    if not ran(old) & ran(new):
        raise NothingTested("the two files have no case in common, so nothing was compared")
    return 0
