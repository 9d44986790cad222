"""Joins what is written about each known fault with where it has been seen."""

import functools
from dataclasses import dataclass

from ..suite import Variant
from ..verdicts.expectations import matches
from ..verdicts.faults import Fault
from ..verdicts.occurrences import Occurrence, nearest, releases_of, releases_tried, shipped_occurrences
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

    def variants(self, release: str) -> list[tuple[Variant, str]]:
        """Each with its setting. Those that fail on `release`, or if none does, on any."""
        occurrences = self.occurrences_on(release) or self.occurrences
        families = " or ".join({f"{occurrence.family}/" for occurrence in occurrences})
        measured = [variant for variant in collect(full=True, keyword=families).variants if not variant.beyond_default]
        return list(dict.fromkeys((v, s.setting) for s in occurrences for v in measured if matches(s.patterns, v.id)))
