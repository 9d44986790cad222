"""Decides whether a result was expected, from the user's expectations and the known faults.

A failure is expected if one of these applies. They are tried in order.

1. A user's expectation has its id, its status and a part of its message.
2. It has the symptom of a fault that is recorded for this id, or of a flaky fault whose scope has this id.
   The record is that of this release and target, or else of the nearest ones that were recorded.
3. Nothing was recorded for the variant (a user's mesh, `--full`, another target), but the failure has the symptom of
   a fault of this release, and the caller finds evidence for that fault.

All wrong values have the same symptom. So step 2 accepts a wrong value only if it was recorded on exactly this release
and target, and any other wrong value needs the evidence of step 3. A pass is unexpected if a user's expectation, or
every record around this release, says that the variant should fail.

The invariant is that a new fault is never mistaken for a known one: in doubt, a failure is unexpected.
"""

import functools
import platform
from collections.abc import Callable, Sequence

import jax
import jaxlib.version
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from ..workers.logs import is_runtime_error
from .expectations import Expectation, has_library, matches
from .known import Fault, known_faults
from .matching import NO_OPS, first, fitting
from .occurrences import Occurrence, in_span, shipped_occurrences
from .results import Environment, Result, family_of

# Picks, from faults that have a failure's symptom, one for which there is evidence.
Picker = Callable[[list[Fault]], Fault | None]


def _is_shipped(case_id: str) -> bool:
    return family_of(case_id) in shipped_occurrences().measured.get("cpu", ())


def attribute_to(result: Result, cause: Fault | Expectation | None) -> Result:
    """Attribute the result to this cause, by copying the cause's name, reason and link into it."""
    if cause is not None:
        result.reason, result.link = cause.reason, cause.link
        result.fault = cause.name if isinstance(cause, Fault) else cause.fault
    if isinstance(cause, Fault):
        result.pitfall, result.workaround = cause.pitfall, cause.workaround
    return result


def faults_here() -> list[Fault]:
    """Return the known faults of this process's jax, for a caller that has no worker to ask."""
    partitioner = "shardy" if getattr(jax.config, "jax_use_shardy_partitioner", True) else "gspmd"
    versions = jax.__version__, jaxlib.version.__version__, platform.python_version()
    return Excuses(Environment(*versions, jax.device_count(), partitioner)).live_faults


class Excuses:
    """The failures that are expected in one environment. Without `excuse_known`, only the `expectations` count."""

    def __init__(self, environment: Environment, expectations: Sequence[Expectation] = (), excuse_known: bool = True):
        self.environment = environment
        self._expectations = [entry for entry in expectations if entry.applies(environment)]
        usable = [fault for fault in known_faults().values() if has_library(fault.library, environment)]
        self._faults = {fault.name: fault for fault in usable} if excuse_known else {}
        self._stand_ins = functools.cache(self._find_stand_ins)
        every = shipped_occurrences().occurrences
        self._occurrences = [each for each in every if each.fault in self._faults and self._shows_on(each)]
        seen = {occurrence.fault for occurrence in self._occurrences}
        self.live_faults = [fault for name, fault in self._faults.items() if name in seen]

    def _find_stand_ins(self, family: str) -> dict[str, tuple[str, ...]]:
        """Return the recorded releases whose outcomes apply to this release, by setting (target and process count).

        If this setting was not recorded on this release, the records of every similar setting apply too.
        """
        seen, own, release = shipped_occurrences(), self.environment.setting, self.environment.jax
        if own == "cpu" or seen.neighbours(own, family, release) == (release,):
            return {own: seen.neighbours(own, family, release)}
        kind_of_setting = lambda setting: (setting.startswith("tpu"), "processes" in setting)
        alike = [other for other in seen.measured if other == "cpu" or kind_of_setting(other) == kind_of_setting(own)]
        return {setting: seen.neighbours(setting, family, release) for setting in alike}

    def _shows_on(self, occurrence: Occurrence) -> list[str]:
        releases = self._stand_ins(occurrence.family).get(occurrence.setting, ())
        return [release for release in releases if in_span(occurrence.span, release)]

    def _recorded(self, case_id: str) -> list[Occurrence]:
        family = family_of(case_id)
        return [each for each in self._occurrences if each.family == family and matches(each.patterns, case_id)]

    def _is_measured(self, case_id: str) -> bool:
        """Return whether this setting is recorded on this release. For one CPU process, an earlier release will do."""
        releases = self._stand_ins(family_of(case_id)).get(self.environment.setting, ())
        if self.environment.setting != "cpu":
            return releases == (self.environment.jax,)
        return any(Version(release) <= Version(self.environment.jax) for release in releases)

    def judge(self, result: Result, beyond_default: bool = False, pick: Picker | None = None) -> Result:
        """Record in the result whether it was expected, and why.

        `beyond_default` means that only `--full` or `--mesh` runs the variant. Without `pick`, being in a fault's scope
        is enough evidence for any failure except a wrong value.
        """
        if result.status == "skip":
            return result
        cause = self._excuse(result, beyond_default, pick) if result.failed else self._due(result.id, beyond_default)
        result.expected = result.failed == (cause is not None)
        return attribute_to(result, cause or self._fault_in_own_code(result))

    def judge_as_unrepeated(self, result: Result) -> Result:
        """Record whether a failure was expected, given that it did not happen again in a fresh worker."""
        faults = [fault for fault in self._faults.values() if fault.when_retried]
        in_range = [fault for fault in faults if SpecifierSet(fault.when_retried).contains(self.environment.jax, True)]
        cause = first(fitting(in_range, result, case_id=result.id))
        result.expected = cause is not None
        return attribute_to(result, cause)

    def _due(self, case_id: str, beyond_default: bool) -> Fault | Expectation | None:
        """Return the expectation or the fault that says that this variant should fail, if there is one."""
        for entry in self._expectations:
            # Patterns that were measured on the default variants say nothing certain about the others.
            unsure = beyond_default and entry.may_also and case_id not in entry.id
            if matches(entry.id, case_id) and entry.is_certain(self.environment) and not unsure:
                return entry
        if beyond_default or not self._is_measured(case_id):
            return None
        recorded = [occurrence for occurrence in self._recorded(case_id) if occurrence.status != "sometimes"]
        failing = {release for occurrence in recorded for release in self._shows_on(occurrence)}
        around = self._stand_ins(family_of(case_id))[self.environment.setting]
        return self._faults[recorded[0].fault] if failing == set(around) else None

    def _excuse(self, result: Result, beyond_default: bool, pick: Picker | None) -> Fault | Expectation | None:
        """Return the expectation or the fault that explains this failure, by the steps in the module's docstring."""
        for entry in self._expectations:
            covered = matches(entry.id, result.id) or (beyond_default and matches(entry.may_also, result.id))
            if covered and entry.explains(result):
                return entry
        on_record = [] if beyond_default else [each for each in self._recorded(result.id) if self._fits(each, result)]
        # One run cannot have seen every id that a flaky fault touches.
        flaky = [fault for fault in fitting(self.live_faults, result, case_id=result.id) if fault.flaky]
        candidates = [self._faults[occurrence.fault] for occurrence in on_record] + flaky
        if candidates and (not result.is_wrong_value or any(map(self._was_seen_here, on_record))):
            return candidates[0]
        if beyond_default or (_is_shipped(result.id) and not self._is_measured(result.id)):
            candidates = list(dict.fromkeys(candidates + fitting(self.live_faults, result)))
        if pick and candidates:
            return pick(candidates)
        return None if result.is_wrong_value else first(fitting(candidates, case_id=result.id))

    def _fits(self, occurrence: Occurrence, result: Result) -> bool:
        fault = self._faults[occurrence.fault]
        return bool(fitting([fault], result)) and (fault.varies or occurrence.status in (result.status, "sometimes"))

    def _was_seen_here(self, occurrence: Occurrence) -> bool:
        """Return whether the occurrence was recorded on exactly this release and target."""
        releases = shipped_occurrences().releases_with(occurrence)
        return occurrence.setting == self.environment.setting and self.environment.jax in releases

    def _fault_in_own_code(self, result: Result) -> Fault | None:
        """Return the fault that a message from XLA or from an import identifies in a user's own test.

        The failure is labelled with that fault, but it stays unexpected.
        """
        is_telling = result.status == "crash" or result.error_type == "ImportError"
        if _is_shipped(result.id) or not (is_telling or is_runtime_error(result.error_type)):
            return None
        return first(fitting(self.live_faults, result, operations=NO_OPS))
