"""Joins the description of each known fault with the record of where it has been seen."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from ..faults.expectations import matches
from ..faults.known import Fault, known_faults
from ..faults.occurrences import Occurrence, nearest, occurrences_of, releases_tried, shipped_occurrences
from ..faults.outcomes import KINDS
from .collect import collect
from .variants import Variant


def settings_of(fault: Fault) -> list[str]:
    """Return the targets on which the fault has been seen, such as `cpu` and `cpu, 2 processes`."""
    return sorted({occurrence.setting for occurrence in occurrences_of(fault)})


def _seen_on(fault: Fault, releases: Iterable[str]) -> list[Occurrence]:
    return [each for each in occurrences_of(fault) if set(releases) & set(shipped_occurrences().releases_with(each))]


def occurrences_on(fault: Fault, release: str) -> list[Occurrence]:
    """Return where the fault shows on this release, or on the nearest ones if it was not tested on this one."""
    return _seen_on(fault, nearest(releases_tried(fault), release))


def variants_showing(fault: Fault, release: str) -> list[tuple[Variant, str]]:
    """Return the variants that trigger the fault on `release`, or else on any release, each with its target.

    If the fault gives wrong values in some variants and errors in others, only the wrong values are returned.
    """
    occurrences = occurrences_on(fault, release) or occurrences_of(fault)
    if fault.kind == "wrong-value":
        occurrences = [each for each in occurrences if each.status == "fail"] or occurrences
    families = " or ".join({f"{occurrence.family}/" for occurrence in occurrences})
    measured = [variant for variant in collect(full=True, keyword=families).variants if not variant.beyond_default]
    return list(dict.fromkeys((v, s.setting) for s in occurrences for v in measured if matches(s.patterns, v.id)))


@dataclass
class Census:
    """The known faults, in the groups that are counted separately. Each group starts with its most harmful kind."""

    jax_bugs: list[Fault] = field(default_factory=list)
    library_bugs: list[Fault] = field(default_factory=list)
    limits: list[Fault] = field(default_factory=list)
    # Seen on a neighbouring release, and only on a target on which this release was not recorded.
    unconfirmed: list[Fault] = field(default_factory=list)


def recorded_around(release: str) -> tuple[str, ...]:
    """Return this release if it is recorded, and otherwise the recorded releases on either side of it."""
    return nearest(shipped_occurrences().releases, release)


def take_census(release: str | None) -> Census:
    """Group the known faults of one release, or of all releases if `release` is None."""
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
    """Count the faults. Faults that share a cause count as one."""
    return len({fault.same_cause_as or fault.name for fault in faults})
