"""The options with which `run` and `list` select cases."""

import argparse
import sys

from ..errors import NothingTested
from ..suite.cases import NO_VARIANTS
from ..suite.collect import Collection, collect
from ..suite.quick import quick_sample
from ..support.keywords import parse_keywords
from . import options


def add_selection(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-k",
        dest="keyword",
        default="",
        metavar="EXPR",
        help="select the variants whose ids contain these words, which you can combine with and, or, not",
    )
    options.add_meshes(parser)
    extent = parser.add_mutually_exclusive_group()
    extent.add_argument(
        "--quick", action="store_true", help="select only a fixed sample of every family, about one variant in 16"
    )
    extent.add_argument("--full", action="store_true", help="also select the exhaustive and the slow variants")
    options.add_suites(parser)
    options.add_no_suite(parser)


def select(arguments: argparse.Namespace, may_be_empty: bool = False) -> Collection:
    """Collect the variants that the options select. Raise `NothingTested` if there are none, unless `may_be_empty`."""
    matches = parse_keywords(arguments.keyword)
    found = collect(arguments.mesh or (), arguments.full, arguments.suite, not arguments.no_suite, arguments.keyword)
    usual, spare = ([variant for variant in each if matches(variant.id)] for each in (found.variants, found.spare))
    # A variant that the default run leaves out still runs if -k has its whole id, or selects only such variants.
    found.variants = usual + [variant for variant in spare if not usual or variant.id in arguments.keyword]
    if arguments.quick:
        found.variants = quick_sample(found.variants)
    for name in found.idle:
        print(f"Warning: {name} {NO_VARIANTS}.", file=sys.stderr)
    for file in found.plain_files:
        print(
            f"{file} also has ordinary pytest tests. `shardcheck run` gives them ids that start with pytest/.",
            file=sys.stderr,
        )
    if not found.variants and not may_be_empty and not found.plain_files:
        if arguments.no_suite and not arguments.suite:
            raise NothingTested("--no-suite leaves nothing to run: add --suite or --pytest")
        raise NothingTested(f"-k {arguments.keyword!r} selects no case: run `shardcheck list` to see the ids")
    return found
