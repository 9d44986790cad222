"""`shardcheck faults`."""

import argparse
import textwrap

import jax

from ..running.catalogue import Entry
from ..support.text import table
from ..verdicts.faults import fault_named, known_faults
from ..verdicts.outcomes import KINDS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME", help="describe this fault in full")
    parser.add_argument("--all", action="store_true", help="list those of other releases too")


def _in_full(entry: Entry) -> str:
    fault = entry.fault
    fields = {
        "kind": f"{fault.kind}; a pitfall, which breaks no promise" if fault.pitfall else fault.kind,
        "what happens": fault.reason,
        "workaround": fault.workaround,
        "releases": entry.releases(),
        "targets": "; ".join(entry.settings),
        "library": fault.library,
        "report": fault.link or "none known",
        "script": f"shardcheck repro {fault.name}" if entry.occurrences else "",
    }
    lines = [textwrap.fill(f"{name}: {text}", 110, subsequent_indent="    ") for name, text in fields.items() if text]
    ids = dict.fromkeys(variant.id for variant, _ in entry.variants(jax.__version__))
    return "\n".join([fault.name, *lines, "ids:", *(f"    {case_id}" for case_id in ids)])


def _listing(title: str, entries: list[Entry]) -> str:
    entries = sorted(entries, key=lambda entry: (KINDS.index(entry.fault.kind), entry.fault.name))
    rows = [[entry.fault.name, entry.fault.kind, entry.releases()] for entry in entries]
    return f"{title}: {len(rows)}\n{table([['name', 'kind', 'releases'], *rows])}"


def execute(arguments: argparse.Namespace) -> int:
    if arguments.name:
        print(_in_full(Entry(fault_named(arguments.name))))
        return 0
    entries = [Entry(fault) for fault in known_faults().values()]
    where = "any release" if arguments.all else f"jax {jax.__version__}"
    if not arguments.all:
        entries = [entry for entry in entries if entry.occurrences_on(jax.__version__)]
    print(_listing(f"Faults of {where}", [entry for entry in entries if not entry.fault.pitfall]), end="\n\n")
    print(_listing("Pitfalls, which break no promise", [entry for entry in entries if entry.fault.pitfall]))
    print("\n`shardcheck faults NAME` gives one in full, with its ids, report and workaround.")
    return 0
