"""`shardcheck repro`."""

import argparse
import sys

import jax

from ..errors import NothingTested
from ..faults.known import Fault, fault_named
from ..faults.occurrences import releases_of
from ..generators.script import ScriptWriter, checks_for
from ..suite.catalogue import occurrences_on, variants_showing
from ..suite.collect import find_variant
from ..suite.repro import reproducer
from ..suite.run import Run
from ..suite.variants import Variant, is_property
from ..workers.target import Target
from . import options

COMPARED = 40


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("case_id", metavar="CASE_ID|FAULT", help="family/name[variant], or a known fault's name")
    options.add_suites(parser)
    options.add_partitioner(parser)
    options.add_target(parser)


def _shortest_for(fault: Fault) -> tuple[Variant, Target]:
    """Of the variants that show it, the one with the shortest script. One CPU process is preferred."""
    found = variants_showing(fault, jax.__version__)
    found = [pair for pair in found if pair[1] == "cpu"] or found
    if not found:
        raise NothingTested(f"no case shows {fault.name} by itself: see `shardcheck faults {fault.name}`")
    # The fuzzer's programs have been shrunk, and a small mesh gives short values.
    found.sort(key=lambda pair: (pair[0].family != "findings", pair[0].mesh.size if pair[0].mesh else 0))
    writer = ScriptWriter("", checks_for(fault.kind))
    variant, setting = min(found[:COMPARED], key=lambda pair: reproducer(pair[0], writer).count("\n"))
    return variant, Target.of_setting(setting)


def execute(arguments: argparse.Namespace) -> int:
    asked = "" if "/" in arguments.case_id else arguments.case_id
    if not asked:
        variant, target = find_variant(arguments.case_id, arguments.suite), options.target_of(arguments)
    else:
        variant, target = _shortest_for(fault := fault_named(asked))
        if not occurrences_on(fault, jax.__version__):
            advice = f"run the script on {releases_of(fault)}"
            print(f"jax {jax.__version__} does not have this fault: {advice}.", file=sys.stderr)
    # It is run first, so that the script can say what was seen, and can have a property's example written in.
    # A property passes over the examples that meet a known fault, unless none is excused.
    excuse_known = not is_property(variant.function())
    run = Run([variant], target=target, partitioner=arguments.partitioner, excuse_known=excuse_known)
    list(run.start(jobs=1))
    print(run.script_for(variant, asked), end="")
    return 0
