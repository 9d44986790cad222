"""`shardcheck repro`: prints a standalone script for a variant or a known fault."""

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

COMPARED = 40  # How many variants are candidates for the shortest script.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "case_id",
        metavar="CASE_ID|FAULT",
        help="the id of the variant to reproduce, such as 'rank/scalar[2-jit]', or the name of a known fault",
    )
    options.add_suites(parser)
    options.add_partitioner(parser)
    options.add_target(parser)


def _shortest_for(fault: Fault) -> tuple[Variant, Target]:
    """Return the variant that triggers the fault with the shortest script, on one CPU process if possible."""
    found = variants_showing(fault, jax.__version__)
    found = [pair for pair in found if pair[1] == "cpu"] or found
    if not found:
        raise NothingTested(
            f"no single case triggers {fault.name}, so it has no script: see `shardcheck faults {fault.name}`"
        )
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
    # Run the variant first, so that the script can say what happened and can hard-code a property's example.
    # A property normally skips the examples that hit a known fault, but here those are the ones that are wanted.
    excuse_known = not is_property(variant.function())
    run = Run([variant], target=target, partitioner=arguments.partitioner, excuse_known=excuse_known)
    list(run.start(jobs=1))
    print(run.script_for(variant, asked), end="")
    return 0
