"""Records where the known faults show, in cases/known/seen.json, from results of `shardcheck run --json`.

    python tools/record.py RESULTS.json...

Each file replaces what is recorded for its own release, target and ids, and leaves the rest. So a changed family
needs only that family run again. A failure is recorded only if a fault in faults.toml has its symptom, and its trigger
or its case. The others are listed: confirm each with `shardcheck repro`, describe it, and record again.
"""

import functools
import itertools
import json
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

import msgspec
from packaging.version import Version

from shardcheck.compat.features import NotInstalled
from shardcheck.faults.excusing import Excuses
from shardcheck.faults.expectations import matches
from shardcheck.faults.known import Fault, Traits, known_faults
from shardcheck.faults.matching import first, fitting
from shardcheck.faults.occurrences import (
    PATH,
    REFUSED,
    REFUSING_FAMILIES,
    Occurrence,
    Seen,
    nearest,
    shipped_occurrences,
)
from shardcheck.faults.results import FOUND_AT_RUN_TIME, Result, RunResults, case_of, family_of, read_results
from shardcheck.faults.stacks import stack_traits
from shardcheck.faults.triggers import program_traits
from shardcheck.suite.collect import collect
from shardcheck.suite.dispatch import UNREPEATED
from shardcheck.suite.variants import Variant, is_property
from shardcheck.support.files import write_text
from shardcheck.workers.backends import use_fake_devices


@functools.cache
def _traits_of_program(variant: Variant) -> list[Traits] | None:
    program = variant.program()
    return None if program is None else program_traits(program)


def _traits(variant: Variant, result: Result) -> list[Traits] | None:
    stack = variant.stack()
    return [stack_traits(stack, result)] if stack else _traits_of_program(variant)


def fault_behind(variant: Variant, result: Result) -> Fault | None:
    """The first that has the failure's symptom, and whose trigger is in the program or whose scope has the case.

    A program may hold two triggers, so the fault that the run named is tried before the others.
    """
    if variant.family == "workarounds":  # One that fails is wrong advice, and must not be excused by its own fault.
        return None
    faults = sorted(known_faults().values(), key=lambda fault: fault.name != result.fault)
    alike = [fault for fault in fitting(faults, result) if not fault.when_retried]
    operations = _traits(variant, result) if alike else None
    return first(fitting(alike, case_id=result.id) if operations is None else fitting(alike, operations=operations))


def patterns_for(ids: set[str], siblings: Sequence[str]) -> Iterator[str]:
    """Covers some ids of one case with patterns that match none of its other ids, widest first."""
    if family_of(min(ids)) in (FOUND_AT_RUN_TIME, "stacks"):  # A pattern might match an id that comes later.
        yield from sorted(ids)
        return
    left, others = set(ids), [other for other in siblings if other not in ids]
    while left:
        lowest = min(left)
        case, tag = lowest[:-1].split("[")
        mesh, *rest = tag.split("-")
        wider = [case, *(f"{case}[*-{'-'.join(rest[at:])}]" for at in reversed(range(len(rest)))), f"{case}[{mesh}-*"]
        wider += [f"{case}[*-{'-'.join(rest[:at])}-*" for at in range(1, len(rest))]
        fitting = [pattern for pattern in wider if not any(matches(pattern, other) for other in others)]
        covers = {pattern: {case_id for case_id in left if matches(pattern, case_id)} for pattern in fitting}
        best = max(covers, key=lambda pattern: len(covers[pattern]), default=lowest)
        if len(covers.get(best, ())) <= 1:
            best, covers = lowest, {lowest: {lowest}}
        left -= covers[best]
        yield best


def span_of(chosen: Iterable[str], among: Sequence[str]) -> str:
    stretches = [list(group) for inside, group in itertools.groupby(among, set(chosen).__contains__) if inside]
    return " ".join(group[0] if len(group) == 1 else f"{group[0]}-{group[-1]}" for group in stretches)


class Ledger:
    """What seen.json says, one id and release at a time."""

    def __init__(self, seen: Seen, variants: Sequence[Variant], spare: Iterable[Variant] = ()):
        self.spare = {variant.id for variant in spare}
        self.variants = {variant.id: variant for variant in variants if not variant.beyond_default}
        self.known_ids = {variant.id for variant in variants}
        self.ids_of_case: dict[str, list[str]] = defaultdict(list)
        for case_id in self.variants:
            self.ids_of_case[case_of(case_id)].append(case_id)
        # By setting and family, the releases that were run.
        self.measured: dict[tuple[str, str], set[str]] = defaultdict(set)
        # By setting and id, then by release: the fault and the status.
        self.failures: dict[tuple[str, str], dict[str, tuple[str, str]]] = defaultdict(dict)
        for setting, families in seen.measured.items():
            for family in families:
                self.measured[setting, family] = set(seen.releases_measured(setting, family))
        for occurrence in seen.occurrences:
            fault = known_faults().get(occurrence.fault)
            if fault is None and occurrence.fault != REFUSED:
                continue
            status = "sometimes" if fault and fault.flaky else occurrence.status
            entries = dict.fromkeys(seen.releases_with(occurrence), (occurrence.fault, status))
            for pattern in occurrence.patterns:
                for case_id in self._ids_matching(pattern):
                    self.failures[occurrence.setting, case_id].update(entries)

    def _ids_matching(self, pattern: str) -> list[str]:
        if family_of(pattern) == FOUND_AT_RUN_TIME:
            return [pattern]
        if pattern in self.variants:
            return [pattern]
        return [case_id for case_id in self.ids_of_case[case_of(pattern)] if matches(pattern, case_id)]

    def _variant(self, case_id: str) -> Variant | None:
        """For a function that this release lacks, another variant of its case stands in."""
        siblings = self.ids_of_case[case_of(case_id)]
        if case_id in self.known_ids or family_of(case_id) != FOUND_AT_RUN_TIME or not siblings:
            return self.variants.get(case_id)
        return self.variants[siblings[0]]

    def _families_run_whole(self, ran: set[str]) -> set[str]:
        usual = [each for each in self.variants.values() if not each.full_only and each.id not in self.spare]
        missing = Counter(variant.family for variant in usual if variant.id not in ran)
        # An older release has fewer functions, but never so few as a selection leaves.
        missing[FOUND_AT_RUN_TIME] -= sum(variant.family == FOUND_AT_RUN_TIME for variant in usual) // 3
        return {family for family in map(family_of, ran) if missing[family] <= 0}

    def _start_from_neighbours(self, setting: str, family: str, release: str) -> None:
        """A default run leaves out the cases under `--full`, which must not be recorded as mended for that."""
        measured = self.measured[setting, family]
        neighbours = nearest(sorted(measured, key=Version), release)
        for variant in self.variants.values():
            if variant.family != family or not variant.full_only:
                continue
            recorded = self.failures[setting, variant.id]
            for neighbour in neighbours:
                if neighbour in recorded:
                    recorded[release] = recorded[neighbour]
        measured.add(release)

    def add(self, run: RunResults) -> list[Result]:
        """Returns the failures that no fault describes."""
        setting, release, undescribed = run.environment.setting, run.environment.jax, []
        results = [result for result in run.results if self._variant(result.id)]
        ran = {result.id for result in results if NotInstalled.__name__ not in result.facts}
        for family in self._families_run_whole(ran):
            self._start_from_neighbours(setting, family, release)
        for result in results:
            if result.id not in ran or release not in self.measured[setting, family_of(result.id)]:
                continue
            recorded = self.failures[setting, result.id]
            if release in recorded and recorded[release][1] != "sometimes":  # One pass does not clear a flaky fault.
                del recorded[release]
            variant = self._variant(result.id)
            assert variant is not None
            if result.answer == REFUSED and setting == "cpu" and variant.family in REFUSING_FAMILIES:
                recorded[release] = REFUSED, REFUSED
            if not result.failed:
                continue
            if UNREPEATED in result.facts:  # What a fresh worker does not repeat belongs to no id.
                if not Excuses(run.environment).judge_as_unrepeated(result).expected:
                    undescribed.append(result)
                continue
            fault = fault_behind(variant, result)
            if fault is None:
                undescribed.append(result)
            elif not is_property(variant.function()):  # Its examples are judged one by one.
                recorded[release] = fault.name, "sometimes" if fault.flaky else result.status
        return undescribed

    def seen(self) -> Seen:
        releases = sorted(set().union(*self.measured.values()), key=Version)
        seen = Seen(releases)
        for (setting, family), measured in sorted(self.measured.items()):
            if measured:
                seen.measured.setdefault(setting, {})[family] = span_of(measured, releases)
        groups: dict[tuple[str, ...], dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
        for (setting, case_id), by_release in self.failures.items():
            among = sorted(self.measured[setting, family_of(case_id)], key=Version)
            for entry in set(by_release.values()):
                showing = [release for release in among if by_release.get(release) == entry]
                if entry[1] == "sometimes":  # Where a flaky fault did not show between two that have it, that was luck.
                    showing = among[among.index(showing[0]) : among.index(showing[-1]) + 1]
                groups[setting, *entry, span_of(showing, among), family_of(case_id)][case_of(case_id)].add(case_id)
        for (setting, fault, status, span, _), cases in sorted(groups.items()):
            patterns = [p for case, ids in sorted(cases.items()) for p in patterns_for(ids, self.ids_of_case[case])]
            seen.occurrences.append(Occurrence(setting, fault, status, span, tuple(patterns)))
        return seen


def as_text(seen: Seen) -> str:
    """JSON, with one occurrence a line."""
    rows = ",\n".join(json.dumps(msgspec.to_builtins(occurrence)) for occurrence in seen.occurrences)
    measured = json.dumps(seen.measured, indent=1)
    return f'{{"releases": {json.dumps(seen.releases)},\n"measured": {measured},\n"occurrences": [\n{rows}\n]}}\n'


def main(paths: list[str]) -> int:
    use_fake_devices(12)  # Programs are traced, to look for triggers.
    ledger, status = Ledger(shipped_occurrences(), collect(full=True).variants, collect().spare), 0
    for run in map(read_results, paths):
        for result in ledger.add(run):
            print(run.environment.jax, run.environment.setting, result.id, result.status, repr(result.message[:300]))
            status = 1
    write_text(PATH, as_text(ledger.seen()))
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
