"""`shardcheck list`: prints the selected cases, with what each one checks."""

import argparse
import itertools

from ..support.text import first_few
from .selection import add_selection, select


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_selection(parser)
    parser.add_argument(
        "--variants", action="store_true", help="print the id of every variant, one per line, instead of the cases"
    )


def execute(arguments: argparse.Namespace) -> int:
    variants = select(arguments).variants
    if arguments.variants:
        print("\n".join(variant.id for variant in variants))
        return 0
    for _, group in itertools.groupby(variants, lambda variant: variant.case):
        own = list(group)
        print(f"{first_few([variant.id for variant in own])}\n    {own[0].promise()}")
    return 0
