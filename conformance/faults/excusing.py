"""Says whether an outcome was expected, by users' expectations and by the known faults."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from packaging.specifiers import SpecifierSet

from ..workers.logs import is_runtime_error
from .expectations import Expectation, has_library, matches
from .known import ANYTHING, Fault, known_faults
from .occurrences import Neighbours, Occurrence, in_span, shipped_occurrences
from .outcomes import Outcome
from .results import Environment, family_of

# Picks, from faults that have a failure's symptom, one for which there is evidence.
Picker = Callable[[list[Fault]], Fault | None]


@dataclass(frozen=True)
class Verdict:
    """`cause` is what excuses a failure. With `expected` false, it is what says that a passing case should fail."""

    expected: bool
    cause: Fault | Expectation | None = None


def _is_shipped(case_id: str) -> bool:
    return family_of(case_id) in shipped_occurrences().measured.get("cpu", ())


class Judge:
    """For one environment. Without `excuse_known`, only the `expectations` excuse a failure."""

    def __init__(self, environment: Environment, expectations: Sequence[Expectation] = (), excuse_known: bool = True):
        self.environment = environment
        self._expectations = [entry for entry in expectations if entry.applies(environment)]
        usable = lambda fault: excuse_known and has_library(fault.library, environment)
        self._faults = {name: fault for name, fault in known_faults().items() if usable(fault)}
        self._neighbours = functools.cache(self._find_neighbours)
        self.occurrences = [
            occurrence
            for occurrence in shipped_occurrences().occurrences
            if occurrence.fault in self._faults and self._shows_on(occurrence, self._neighbours(occurrence.family))
        ]
        seen = {occurrence.fault for occurrence in self.occurrences}
        self.live_faults = [fault for name, fault in self._faults.items() if name in seen]

    def _find_neighbours(self, family: str) -> list[Neighbours]:
        """Where this setting was not measured on this release, every setting that is like it may speak for it."""
        seen, environment = shipped_occurrences(), self.environment
        own = seen.neighbours(environment.setting, family, environment.jax)
        if own.releases == (environment.jax,) or environment.setting == "cpu":
            return [own]
        family_of_setting = lambda setting: (setting.startswith("tpu"), "processes" in setting)
        alike = [s for s in seen.measured if s == "cpu" or family_of_setting(s) == family_of_setting(own.setting)]
        return [Neighbours(s, seen.neighbours(s, family, environment.jax).releases, False) for s in alike]

    @staticmethod
    def _shows_on(occurrence: Occurrence, neighbours: list[Neighbours]) -> list[str]:
        releases = [
            release for group in neighbours if group.setting == occurrence.setting for release in group.releases
        ]
        return [release for release in releases if in_span(occurrence.span, release)]

    def _recorded(self, case_id: str) -> list[Occurrence]:
        family = family_of(case_id)
        return [s for s in self.occurrences if s.family == family and matches(s.patterns, case_id)]

    def _is_measured(self, case_id: str) -> bool:
        return self._neighbours(family_of(case_id))[0].certain

    def verdict(
        self, case_id: str, outcome: Outcome, beyond_default: bool = False, pick: Picker | None = None
    ) -> Verdict:
        """`beyond_default`: only `--full` or `--mesh` runs the variant, so it was not measured.

        A failure that is not on record is known only if `pick` finds evidence for a fault. So is a wrong value that
        is on record only for another release or target. Without `pick`, a scope is enough for all but a wrong value.
        """
        if outcome.status == "skip":
            return Verdict(True)
        if outcome.status == "pass":
            cause = self._due(case_id, beyond_default)
            return Verdict(cause is None, cause)
        cause = self._excuse(case_id, outcome, beyond_default, pick)
        return Verdict(cause is not None, cause)

    def _due(self, case_id: str, beyond_default: bool) -> Fault | Expectation | None:
        for entry in self._expectations:
            # Patterns that were measured on the default variants say nothing certain about the others.
            unsure = beyond_default and entry.may_also and case_id not in entry.id
            if matches(entry.id, case_id) and entry.is_certain(self.environment) and not unsure:
                return entry
        if beyond_default or not self._is_measured(case_id):
            return None
        neighbours = self._neighbours(family_of(case_id))
        recorded = [occurrence for occurrence in self._recorded(case_id) if occurrence.status != "sometimes"]
        failing = {release for occurrence in recorded for release in self._shows_on(occurrence, neighbours)}
        return self._faults[recorded[0].fault] if failing == set(neighbours[0].releases) else None

    def _excuse(
        self, case_id: str, outcome: Outcome, beyond_default: bool, pick: Picker | None
    ) -> Fault | Expectation | None:
        for entry in self._expectations:
            covered = matches(entry.id, case_id) or (beyond_default and matches(entry.may_also, case_id))
            if covered and entry.explains(outcome):
                return entry
        on_record = [] if beyond_default else [s for s in self._recorded(case_id) if self._explains(s, outcome)]
        recorded = [self._faults[occurrence.fault] for occurrence in on_record]
        alike = [fault for fault in self.live_faults if fault.has_symptom(outcome)]
        # One run cannot have seen every id that a flaky fault touches.
        likely = recorded + [fault for fault in alike if fault.flaky and matches(fault.scope, case_id)]
        if likely and (not outcome.is_wrong_value or any(map(self._was_seen_here, on_record))):
            return likely[0]
        is_unmeasured = beyond_default or (_is_shipped(case_id) and not self._is_measured(case_id))
        candidates = list(dict.fromkeys(likely + alike)) if is_unmeasured else likely
        if pick and candidates:
            return pick(candidates)
        if outcome.is_wrong_value:
            return None
        return next((fault for fault in candidates if matches(fault.scope, case_id)), None)

    def _explains(self, occurrence: Occurrence, outcome: Outcome) -> bool:
        fault = self._faults[occurrence.fault]
        return fault.has_symptom(outcome) and (fault.varies or occurrence.status in (outcome.status, "sometimes"))

    def _was_seen_here(self, occurrence: Occurrence) -> bool:
        """On this very release and target."""
        releases = shipped_occurrences().releases_with(occurrence)
        return occurrence.setting == self.environment.setting and self.environment.jax in releases

    def fault_in_own_code(self, case_id: str, outcome: Outcome) -> Fault | None:
        """The fault that XLA's or an import's words identify in a user's code. It names a failure, and excuses none."""
        is_telling = outcome.status == "crash" or outcome.error_type == "ImportError"
        if _is_shipped(case_id) or not (is_telling or is_runtime_error(outcome.error_type)):
            return None
        return next((f for f in self.live_faults if ANYTHING in f.trigger and f.has_symptom(outcome)), None)

    def verdict_when_retried(self, case_id: str, first: Outcome) -> Verdict:
        """On a failure that a fresh worker did not repeat."""
        for fault in self._faults.values():
            in_range = fault.when_retried and SpecifierSet(fault.when_retried).contains(self.environment.jax, True)
            if in_range and fault.has_symptom(first) and matches(fault.scope, case_id):
                return Verdict(True, fault)
        return Verdict(False)
