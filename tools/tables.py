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

from shardcheck.faults.known import Fault
from shardcheck.faults.occurrences import releases_of, shipped_occurrences
from shardcheck.faults.results import FOUND_AT_RUN_TIME
from shardcheck.suite.catalogue import count_causes, occurrences_on, take_census
from shardcheck.suite.collect import collect
from shardcheck.support.files import read_text, write_text

ROOT = Path(__file__).parents[1]
PAGES = ("README.md", "docs/commands.md", "docs/families.md", "docs/known-faults.md")
RELEASE = shipped_occurrences().releases[-1]
CENSUS = take_census(RELEASE)


def _faults(faults: list[Fault]) -> str:
    def row(fault: Fault) -> list[str]:
        words = fault.reason.replace("*", r"\*")
        if fault.same_cause_as:
            words += f" Counted with `{fault.same_cause_as}`."
        if fault.link:
            words += f" [Report]({fault.link})"
        return [f"`{fault.name}`", fault.kind, releases_of(fault), words]

    return table(["Name", "Kind", "Releases", "What happens"], map(row, faults))


def _families() -> str:
    variants = collect().variants
    counts = {**Counter(variant.family for variant in variants), FOUND_AT_RUN_TIME: "by release"}
    modules = {variant.family: variant.module for variant in variants}
    summary = lambda family: (importlib.import_module(modules[family]).__doc__ or "").partition("\n")[0]
    return table(["Family", "Variants", "What it covers"], ([f"`{f}`", counts[f], summary(f)] for f in sorted(counts)))


def _gives_wrong_values(fault: Fault) -> bool:
    """On this release: a fault can turn from a wrong value into an error."""
    statuses = {occurrence.status for occurrence in occurrences_on(fault, RELEASE)}
    return fault.kind == "wrong-value" and bool(statuses & {"fail", "sometimes"})


def _counts() -> str:
    variants = [variant for variant in collect().variants if variant.family != FOUND_AT_RUN_TIME]
    releases = shipped_occurrences().releases
    cases = len({variant.case for variant in variants})
    silent = list(filter(_gives_wrong_values, CENSUS.jax_bugs))
    return (
        f"- The default run has {len(variants):,} [variants](docs/terms.md) of {cases} cases, "
        "and several more variants for each public function of jax.\n"
        f"  Its results are recorded for {len(releases)} releases, from {releases[0]} to {releases[-1]}.\n"
        f"- shardcheck knows [{count_causes(CENSUS.jax_bugs)} bugs in jax {RELEASE}](docs/known-faults.md), each seen "
        f"on that release. {count_causes(silent)} of them silently give wrong values.\n"
        f"  It also knows {count_causes(CENSUS.library_bugs)} bugs in other libraries, and "
        f"{count_causes(CENSUS.limits)} limits and pitfalls."
    )


TABLES: dict[str, Callable[[], str]] = {
    "commands": commands,
    "settings": settings,
    "pytest": pytest_options,
    "counts": _counts,
    "families": _families,
    "bugs": lambda: _faults(CENSUS.jax_bugs),
    "libraries": lambda: _faults(CENSUS.library_bugs),
    "limits": lambda: _faults(CENSUS.limits),
    "unconfirmed": lambda: _faults(CENSUS.unconfirmed),
}


def refreshed(text: str) -> str:
    fill = lambda match: f"<!-- {match[1]} -->\n{TABLES[match[1]]()}\n<!-- end -->"
    return re.sub(r"<!-- (\w+) -->\n.*?<!-- end -->", fill, text, flags=re.DOTALL)


if __name__ == "__main__":
    for page in PAGES:
        write_text(ROOT / page, refreshed(read_text(ROOT / page)))
