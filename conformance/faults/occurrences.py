"""Where the known faults show: cases/known/seen.json, which tools/record.py writes from real runs."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Sequence

import msgspec
from packaging.version import Version

from ..support.shipped import cases_folder
from .expectations import matches
from .known import Fault
from .results import family_of

PATH = cases_folder() / "known" / "seen.json"
REFUSED = "refused"  # Stands for both the fault and the status where jax raises a clear error that a case allows.
REFUSING_FAMILIES = ("explicit", "layers", "library", "modes")  # The families in which those errors are recorded.


class Occurrence(msgspec.Struct, array_like=True, frozen=True):
    """On the releases of `span`, the ids that match `patterns` fail with `status`. They are all of one family."""

    setting: str
    fault: str
    status: str
    span: str
    patterns: tuple[str, ...]

    @property
    def family(self) -> str:
        return family_of(self.patterns[0])


@functools.cache
def in_span(span: str, release: str) -> bool:
    """Return whether the release is in a span of versions, such as `0.4.30-0.6.2 0.9.2`."""
    ranges = [part.split("-") for part in span.split()]
    return any(Version(ends[0]) <= Version(release) <= Version(ends[-1]) for ends in ranges)


def nearest(releases: Sequence[str], release: str) -> tuple[str, ...]:
    """Return `release` if it is among the sorted `releases`, and otherwise the ones on either side of it."""
    before = [other for other in releases if Version(other) <= Version(release)][-1:]
    after = [other for other in releases if Version(other) >= Version(release)][:1]
    return tuple(dict.fromkeys(before + after))


class Seen(msgspec.Struct):
    """The contents of seen.json. `measured` gives the span of `releases` that was run, by setting and family."""

    releases: list[str] = []
    measured: dict[str, dict[str, str]] = {}
    occurrences: list[Occurrence] = []

    def releases_measured(self, setting: str, family: str) -> list[str]:
        span = self.measured.get(setting, {}).get(family, "")
        return [release for release in self.releases if in_span(span, release)]

    def releases_with(self, occurrence: Occurrence) -> list[str]:
        measured = self.releases_measured(occurrence.setting, occurrence.family)
        return [release for release in measured if in_span(occurrence.span, release)]

    def neighbours(self, setting: str, family: str, release: str) -> tuple[str, ...]:
        """Return the recorded releases whose outcomes apply to this release."""
        return nearest(self.releases_measured(setting, family), release)


@functools.cache
def shipped_occurrences() -> Seen:
    return msgspec.json.decode(PATH.read_bytes(), type=Seen)


@functools.cache
def _occurrences_in(family: str) -> list[Occurrence]:
    return [each for each in shipped_occurrences().occurrences if each.family == family]


def faults_seen_in(case_id: str) -> list[str]:
    """Return the names of the faults that this variant has triggered, on any release and target."""
    own_family = _occurrences_in(family_of(case_id))
    return sorted({occurrence.fault for occurrence in own_family if matches(occurrence.patterns, case_id)} - {REFUSED})


def occurrences_of(fault: Fault) -> list[Occurrence]:
    return [occurrence for occurrence in shipped_occurrences().occurrences if occurrence.fault == fault.name]


def releases_tried(fault: Fault) -> list[str]:
    """Return the releases on which the fault's families were run, in order."""
    seen = shipped_occurrences()
    tried = {release for each in occurrences_of(fault) for release in seen.releases_measured(each.setting, each.family)}
    return [release for release in seen.releases if release in tried]


def _limit(settings: set[str]) -> str | None:
    """Return a note on the targets that show a fault: empty if one CPU process does, and None if no target does."""
    if not settings:
        return None
    if "cpu" in settings:
        return ""
    ways = {"through the TPU compiler" if s.startswith("tpu") else "over several processes" for s in settings}
    return f" (seen only {' and '.join(sorted(ways))})"


@functools.cache
def releases_of(fault: Fault) -> str:
    """Describe the releases that have the fault, as in `0.4.30 to 0.5.2, 0.7.1`.

    A release on which the fault's families were not run does not interrupt a range.
    """
    settings: dict[str, set[str]] = defaultdict(set)
    for occurrence in occurrences_of(fault):
        for release in shipped_occurrences().releases_with(occurrence):
            settings[release].add(occurrence.setting)
    stretches = defaultdict(list)
    for limit, group in itertools.groupby(releases_tried(fault), lambda release: _limit(settings[release])):
        first, *rest = group
        if limit is not None:
            stretches[limit].append(f"{first} to {rest[-1]}" if rest else first)
    return "; ".join(", ".join(stretches[limit]) + limit for limit in sorted(stretches)) or fault.when_retried


def recorded_answer(setting: str, release: str, case_id: str) -> str:
    """Return `works` or `refused`, as recorded on or around this release, or an empty string if that is unknown."""
    seen, family = shipped_occurrences(), family_of(case_id)
    if family not in REFUSING_FAMILIES or setting != "cpu":
        return ""
    refusals = [each for each in _occurrences_in(family) if each.fault == REFUSED and matches(each.patterns, case_id)]
    around = seen.neighbours(setting, family, release)
    answers = {REFUSED if any(in_span(o.span, other) for o in refusals) else "works" for other in around}
    return answers.pop() if len(answers) == 1 else ""
