"""Joins what is written about each known fault with where it has been seen."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from ..faults.expectations import matches
from ..faults.known import Fault, known_faults
from ..faults.occurrences import Occurrence, nearest, occurrences_of, releases_tried, shipped_occurrences
from ..faults.outcomes import KINDS
from .collect import collect
from .variants import Variant


def settings_of(fault: Fault) -> list[str]:
    return sorted({occurrence.setting for occurrence in occurrences_of(fault)})


def _seen_on(fault: Fault, releases: Iterable[str]) -> list[Occurrence]:
    return [each for each in occurrences_of(fault) if set(releases) & set(shipped_occurrences().releases_with(each))]


def occurrences_on(fault: Fault, release: str) -> list[Occurrence]:
    """On a release where it was not looked for, those of its neighbours."""
    return _seen_on(fault, nearest(releases_tried(fault), release))


def variants_showing(fault: Fault, release: str) -> list[tuple[Variant, str]]:
    """Each with its setting. Those that fail on `release`, or if none does, on any.

    A wrong value that is an error in some programs is shown by those that give the wrong value.
    """
    occurrences = occurrences_on(fault, release) or occurrences_of(fault)
    if fault.kind == "wrong-value":
        occurrences = [each for each in occurrences if each.status == "fail"] or occurrences
    families = " or ".join({f"{occurrence.family}/" for occurrence in occurrences})
    measured = [variant for variant in collect(full=True, keyword=families).variants if not variant.beyond_default]
    return list(dict.fromkeys((v, s.setting) for s in occurrences for v in measured if matches(s.patterns, v.id)))


@dataclass
class Census:
    """The known faults in groups that are counted apart. Each group has its most harmful kind first."""

    jax_bugs: list[Fault] = field(default_factory=list)
    library_bugs: list[Fault] = field(default_factory=list)
    limits: list[Fault] = field(default_factory=list)
    # Seen on a release beside this one, on a target where this one was not run.
    unconfirmed: list[Fault] = field(default_factory=list)


def recorded_around(release: str) -> tuple[str, ...]:
    """The recorded releases that stand for this one: itself, or else its neighbours."""
    return nearest(shipped_occurrences().releases, release)


def take_census(release: str | None) -> Census:
    """Of one release, or with None of them all."""
    census = Census()
    for fault in sorted(known_faults().values(), key=lambda fault: (KINDS.index(fault.kind), fault.name)):
        if release and not occurrences_on(fault, release):
            continue
        if release and not _seen_on(fault, recorded_around(release)):
            census.unconfirmed.append(fault)
        elif fault.pitfall:
            census.limits.append(fault)
        elif fault.library:
            census.library_bugs.append(fault)
        else:
            census.jax_bugs.append(fault)
    return census


def count_causes(faults: Iterable[Fault]) -> int:
    """Names that share a cause count once."""
    return len({fault.same_cause_as or fault.name for fault in faults})
