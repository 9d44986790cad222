"""`shardcheck faults`: lists the known faults, or describes one of them."""

import argparse
import textwrap

import jax

from ..faults.known import Fault, fault_named
from ..faults.occurrences import occurrences_of, releases_of
from ..suite.catalogue import count_causes, recorded_around, settings_of, take_census, variants_showing
from ..support.text import table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "name",
        nargs="?",
        metavar="NAME",
        help="describe this fault in detail (default: list the faults of the installed jax)",
    )
    parser.add_argument("--all", action="store_true", help="list the faults of all recorded jax releases")


def _in_full(fault: Fault) -> str:
    fields = {
        "kind": f"{fault.kind}; a limit or pitfall, and not counted as a bug" if fault.pitfall else fault.kind,
        "what happens": fault.reason,
        "same cause as": fault.same_cause_as,
        "workaround": fault.workaround,
        "releases": releases_of(fault),
        "targets": "; ".join(settings_of(fault)),
        "library": fault.library,
        "report": fault.link or "none known",
        "script": f"shardcheck repro {fault.name}" if occurrences_of(fault) else "",
    }
    lines = [textwrap.fill(f"{name}: {text}", 110, subsequent_indent="    ") for name, text in fields.items() if text]
    ids = dict.fromkeys(variant.id for variant, _ in variants_showing(fault, jax.__version__))
    return "\n".join([fault.name, *lines, "ids:", *(f"    {case_id}" for case_id in ids)])


def _listing(title: str, faults: list[Fault]) -> str:
    rows = [[fault.name, fault.kind, releases_of(fault)] for fault in faults]
    causes = count_causes(faults)
    heading = f"{title}: {causes}" + (f", under {len(rows)} names" if causes != len(rows) else "")
    return f"{heading}\n{table([['name', 'kind', 'releases'], *rows])}" if rows else heading


def execute(arguments: argparse.Namespace) -> int:
    if arguments.name:
        print(_in_full(fault_named(arguments.name)))
        return 0
    release = jax.__version__
    census, recorded = take_census(None if arguments.all else release), " or ".join(recorded_around(release))
    if not arguments.all and recorded != release:
        print(f"shardcheck has no record of jax {release}, so these are the faults of jax {recorded}.\n")
    groups = {
        "Bugs in jax, on any release" if arguments.all else f"Bugs seen in jax {recorded}": census.jax_bugs,
        "Bugs in other libraries": census.library_bugs,
        "Limits and pitfalls": census.limits,
    }
    if census.unconfirmed:
        groups[f"Seen on other releases, and not tested on {recorded}"] = census.unconfirmed
    for title, faults in groups.items():
        print(_listing(title, faults), end="\n\n")
    print("Run `shardcheck faults NAME` to see a fault's workaround, its bug report and the ids that trigger it.")
    return 0
