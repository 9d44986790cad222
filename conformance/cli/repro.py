"""`shardcheck repro`."""

import argparse
import re
import sys

import jax

from ..errors import NothingTested
from ..faults.known import fault_named
from ..suite import Variant
from ..suite.catalogue import Entry
from ..suite.collect import find_variant
from ..suite.repro import reproducer
from ..suite.run import Run
from ..suite.variants import is_property
from ..workers.target import Target
from . import options

COMPARED = 40


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("case_id", metavar="CASE_ID|FAULT", help="family/name[variant], or a known fault's name")
    options.add_suites(parser)
    options.add_partitioner(parser)
    options.add_target(parser)


def _smallest_of(entry: Entry) -> tuple[Variant, Target]:
    found = entry.variants(jax.__version__)
    found = [pair for pair in found if pair[1] == "cpu"] or found
    if not found:
        raise NothingTested(f"no case shows {entry.fault.name} by itself: see `shardcheck faults {entry.fault.name}`")
    # The fuzzer's programs have been shrunk. Otherwise, the smallest mesh and then the shortest script.
    found.sort(key=lambda pair: (pair[0].family != "findings", pair[0].mesh.size if pair[0].mesh else 0))
    if found[0][0].family == "findings":
        found = [pair for pair in found if pair[0].family == "findings"]
    variant, setting = min(found[:COMPARED], key=lambda pair: len(reproducer(pair[0])))
    processes = re.search(r"(\d+) processes", setting)
    return variant, Target(setting.partition(",")[0], int(processes[1]) if processes else 1)


def execute(arguments: argparse.Namespace) -> int:
    asked = "" if "/" in arguments.case_id else arguments.case_id
    if not asked:
        variant, target = find_variant(arguments.case_id, arguments.suite), options.target_of(arguments)
    else:
        entry = Entry(fault_named(asked))
        variant, target = _smallest_of(entry)
        if not entry.occurrences_on(jax.__version__):
            print(
                f"jax {jax.__version__} does not have this fault: run the script on {entry.releases()}.",
                file=sys.stderr,
            )
    # It is run first, so that the script can say what was seen, and can have a property's example written in.
    # A property passes over the examples that meet a known fault, unless none is excused.
    run = Run(
        [variant], target=target, partitioner=arguments.partitioner, excuse_known=not is_property(variant.function())
    )
    list(run.start(jobs=1))
    print(run.script_for(variant, asked), end="")
    return 0
