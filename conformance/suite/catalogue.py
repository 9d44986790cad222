"""Joins what is written about each known fault with where it has been seen."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field

from ..faults.expectations import matches
from ..faults.known import Fault, known_faults
from ..faults.occurrences import Occurrence, nearest, releases_of, releases_tried, shipped_occurrences
from ..faults.outcomes import KINDS
from . import Variant
from .collect import collect


@dataclass(frozen=True)
class Entry:
    fault: Fault

    @functools.cached_property
    def occurrences(self) -> list[Occurrence]:
        return [occurrence for occurrence in shipped_occurrences().occurrences if occurrence.fault == self.fault.name]

    @property
    def settings(self) -> list[str]:
        return sorted({occurrence.setting for occurrence in self.occurrences})

    def releases(self) -> str:
        return releases_of(self.fault)

    def occurrences_on(self, release: str) -> list[Occurrence]:
        """On a release where it was not looked for, those of its neighbours."""
        around = set(nearest(releases_tried(self.fault), release))
        return [s for s in self.occurrences if around.intersection(shipped_occurrences().releases_with(s))]

    def was_seen_on(self, release: str) -> bool:
        return any(release in shipped_occurrences().releases_with(occurrence) for occurrence in self.occurrences)

    def variants(self, release: str) -> list[tuple[Variant, str]]:
        """Each with its setting. Those that fail on `release`, or if none does, on any."""
        occurrences = self.occurrences_on(release) or self.occurrences
        families = " or ".join({f"{occurrence.family}/" for occurrence in occurrences})
        measured = [variant for variant in collect(full=True, keyword=families).variants if not variant.beyond_default]
        return list(dict.fromkeys((v, s.setting) for s in occurrences for v in measured if matches(s.patterns, v.id)))


@dataclass
class Census:
    """The known faults in groups that are counted apart. Each group has its most harmful kind first."""

    jax_bugs: list[Entry] = field(default_factory=list)
    library_bugs: list[Entry] = field(default_factory=list)
    limits: list[Entry] = field(default_factory=list)
    # Seen on a release beside this one, on a target where this one was not run.
    unconfirmed: list[Entry] = field(default_factory=list)


def recorded_around(release: str) -> tuple[str, ...]:
    """The recorded releases that stand for this one: itself, or else its neighbours."""
    return nearest(shipped_occurrences().releases, release)


def take_census(release: str | None) -> Census:
    """Of one release, or with None of them all."""
    census = Census()
    for fault in sorted(known_faults().values(), key=lambda fault: (KINDS.index(fault.kind), fault.name)):
        entry = Entry(fault)
        if release and not entry.occurrences_on(release):
            continue
        if release and not any(map(entry.was_seen_on, recorded_around(release))):
            census.unconfirmed.append(entry)
        elif fault.pitfall:
            census.limits.append(entry)
        elif fault.library:
            census.library_bugs.append(entry)
        else:
            census.jax_bugs.append(entry)
    return census


def count_causes(entries: Iterable[Entry]) -> int:
    """Names that share a cause count once."""
    return len({entry.fault.same_cause_as or entry.fault.name for entry in entries})
