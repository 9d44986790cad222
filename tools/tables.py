"""Writes the tables in the docs that follow from the cases, the known faults and the parsers.

    python tools/tables.py

A table stands between `<!-- NAME -->` and `<!-- end -->`.
"""

import importlib
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from reference import commands, pytest_options, settings, table

from shardcheck.running.catalogue import Entry
from shardcheck.running.collect import collect
from shardcheck.support.files import read_text, write_text
from shardcheck.verdicts.faults import known_faults
from shardcheck.verdicts.occurrences import shipped_occurrences
from shardcheck.verdicts.outcomes import KINDS
from shardcheck.verdicts.results import FOUND_AT_RUN_TIME

ROOT = Path(__file__).parents[1]
PAGES = ("README.md", "docs/commands.md", "docs/families.md", "docs/known-faults.md")
RELEASE = shipped_occurrences().releases[-1]


def _live(pitfalls: bool) -> list[Entry]:
    entries = [Entry(fault) for fault in known_faults().values() if fault.pitfall == pitfalls]
    live = [entry for entry in entries if entry.occurrences_on(RELEASE)]
    return sorted(live, key=lambda entry: (KINDS.index(entry.fault.kind), entry.fault.name))


def _faults(pitfalls: bool) -> str:
    def row(entry: Entry) -> list[str]:
        fault = entry.fault
        words = fault.reason.replace("*", r"\*") + (f" [Report]({fault.link})" if fault.link else "")
        return [f"`{fault.name}`", fault.kind, entry.releases(), words]

    return table(["Name", "Kind", "Releases", "What happens"], map(row, _live(pitfalls)))


def _families() -> str:
    variants = collect().variants
    counts = {**Counter(variant.family for variant in variants), FOUND_AT_RUN_TIME: "by release"}
    modules = {variant.family: variant.module for variant in variants}
    summary = lambda family: (importlib.import_module(modules[family]).__doc__ or "").partition("\n")[0]
    return table(["Family", "Variants", "What it covers"], ([f"`{f}`", counts[f], summary(f)] for f in sorted(counts)))


def _counts() -> str:
    variants = [variant for variant in collect().variants if variant.family != FOUND_AT_RUN_TIME]
    faults = _live(pitfalls=False)
    releases = shipped_occurrences().releases
    silent = sum(entry.fault.kind == "wrong-value" for entry in faults)
    tpu_alone = sum(all(s.setting.startswith("tpu") for s in entry.occurrences_on(RELEASE)) for entry in faults)
    return (
        f"- The default run has {len(variants):,} variants of {len({variant.case for variant in variants})} cases, "
        "and several more for each public function of jax.\n"
        f"  It is recorded on {len(releases)} releases from {releases[0]} to {releases[-1]}.\n"
        f"- It knows [{len(faults)} faults in jax {RELEASE}](docs/known-faults.md) and the libraries on it, of which "
        f"{silent} are silent wrong values.\n"
        f"  {tpu_alone} were seen only through the TPU compiler. "
        f"{len(_live(pitfalls=True))} pitfalls, which break no promise, are counted apart."
    )


TABLES: dict[str, Callable[[], str]] = {
    "commands": commands,
    "settings": settings,
    "pytest": pytest_options,
    "counts": _counts,
    "families": _families,
    "faults": lambda: _faults(pitfalls=False),
    "pitfalls": lambda: _faults(pitfalls=True),
}


def refreshed(text: str) -> str:
    fill = lambda match: f"<!-- {match[1]} -->\n{TABLES[match[1]]()}\n<!-- end -->"
    return re.sub(r"<!-- (\w+) -->\n.*?<!-- end -->", fill, text, flags=re.DOTALL)


if __name__ == "__main__":
    for page in PAGES:
        write_text(ROOT / page, refreshed(read_text(ROOT / page)))
