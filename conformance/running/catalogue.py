"""Joins what is written about each known fault with where it has been seen."""

import functools
from dataclasses import dataclass

from ..suite import Variant
from ..verdicts.expectations import matches
from ..verdicts.faults import Fault
from ..verdicts.sightings import Sighting, nearest, releases_of, releases_tried, shipped_sightings
from .collect import collect


@dataclass(frozen=True)
class Entry:
    fault: Fault

    @functools.cached_property
    def sightings(self) -> list[Sighting]:
        return [sighting for sighting in shipped_sightings().sightings if sighting.fault == self.fault.name]

    @property
    def settings(self) -> list[str]:
        return sorted({sighting.setting for sighting in self.sightings})

    def releases(self) -> str:
        return releases_of(self.fault)

    def sightings_on(self, release: str) -> list[Sighting]:
        """On a release where it was not looked for, those of its neighbours."""
        around = set(nearest(releases_tried(self.fault), release))
        return [s for s in self.sightings if around.intersection(shipped_sightings().releases_with(s))]

    def variants(self, release: str) -> list[tuple[Variant, str]]:
        """Each with its setting. Those that fail on `release`, or if none does, on any."""
        measured = [variant for variant in collect(full=True).variants if not variant.beyond_default]
        sightings = self.sightings_on(release) or self.sightings
        return list(dict.fromkeys((v, s.setting) for s in sightings for v in measured if matches(s.patterns, v.id)))
