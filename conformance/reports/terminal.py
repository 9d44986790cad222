"""Describes results and comparisons as plain text."""

import textwrap
from collections import Counter
from collections.abc import Sequence

from ..faults.results import STANDINGS, Environment, Result, RunResults, case_of, is_trial, label_of, tally_by_family
from ..support.text import first_few, table
from .changes import TITLES, Change, shown, workaround_for
from .review import Review, RunPair
from .verdicts import verdict_on, verdicts_on_lone_runs

NOT_RUN = "Programs were compiled and never run, so their values were not checked."


def describe_versions(environment: Environment) -> str:
    return f"jax {environment.jax}, jaxlib {environment.jaxlib}"


def describe_environment(environment: Environment) -> str:
    e = environment
    devices = "1 CPU device" if e.devices == 1 else f"{e.devices} CPU devices"
    if e.target != "cpu":
        devices = f"the compiler for {e.target}"
    if e.processes > 1:
        devices += f" over {e.processes} processes"
    lines = [f"{describe_versions(e)}, {e.partitioner} partitioner, Python {e.python}, {devices}"]
    lines += [
        f"Your setting {name}={value} was kept, and can change the results." for name, value in e.settings.items()
    ]
    if e.target != "cpu":
        lines.append(NOT_RUN)
    if e.python.startswith("3.11."):
        lines.append("Note: jax 0.11 and later need Python 3.12, so Python 3.11 cannot test the newest releases.")
    return "\n".join(lines)


def describe_result(result: Result) -> str:
    if result.standing == "fixed":
        return f"FIXED {result.id}\n    It passes, but was expected to fail: {result.reason}"
    details = f"{result.message[:1500]}\n{result.traceback}".rstrip()
    if result.site:
        details += f"\nat: {result.site}"
    if is_trial(result.id):
        details += "".join(f"\n{label}: {call}" for label, call in result.example)
    if result.fault:
        details += f"\nknown fault: {result.fault}. {result.reason}"
    details += f"\nrun it again: {result.command}"
    return f"{result.status.upper()} {result.id}\n{textwrap.indent(details, '    ')}"


def _counted(title: str, counts: Counter[str]) -> list[str]:
    lines = [f"{count:6}  {textwrap.shorten(text, 110)}" for text, count in counts.most_common()]
    return [f"{title}:", *lines] if lines else []


def run_summary(run: RunResults) -> str:
    """Return the summary that ends `shardcheck run`: the known faults, the skips and a table of families."""
    named = lambda result: f"{result.fault}: {result.reason}" if result.fault else result.reason
    having = lambda standing: [result for result in run.results if result.standing == standing]
    by_examples = sum((Counter(result.faults_met) for result in run.results), Counter[str]())
    lines = [
        *_counted("Known faults hit", Counter(map(named, having("known")))),
        *_counted("Known faults hit by examples of properties", by_examples),
        *_counted("Limitations and pitfalls hit", Counter(map(named, having("pitfall")))),
        *_counted("Checked in part", Counter(result.message for result in having("pass") if result.message)),
        *_counted("Skipped", Counter(result.message for result in having("skip"))),
    ]
    for result in run.results:
        if result.in_a_used_worker:
            first_try = result.in_a_used_worker[:200]
            lines.append(f"{result.id} depends on what ran before it. In a used worker, its result was: {first_try}")
    tallies = tally_by_family(run.results)
    tallies["total"] = sum(tallies.values(), Counter())
    rows = [[family, *(tally[name] for name in STANDINGS)] for family, tally in tallies.items()]
    return "\n".join([*lines, "", table([["family", *STANDINGS], *rows], range(1, len(STANDINGS) + 1))])


def _score(tally: Counter[str]) -> str:
    ran = tally.total() - tally["skip"]
    if not ran:
        return "-"
    score = f"{tally['pass'] + tally['fixed']}/{ran}"
    return f"{score}, {tally['unexpected']} unexpected" if tally["unexpected"] else score


def score_rows(runs: Sequence[RunResults]) -> list[list[str]]:
    """Return a table, header first, of how many variants of each family pass out of those that ran."""
    tallies = [tally_by_family(run.results) for run in runs]
    families = sorted(set().union(*tallies))
    rows = [[family, *(_score(tally.get(family, Counter())) for tally in tallies)] for family in families]
    return [["family", *map(label_of, runs)], *rows]


def describe_kinds(change: Change) -> str:
    return ", ".join(f"{count} × {kind}" for kind, count in change.kinds.items())


def advice_on(change: Change) -> tuple[str, str]:
    """Return the description of a change's fault, and its workaround."""
    result = change.results[0]
    return result.reason, workaround_for(change.fault, result.workaround)


def before_and_after(change: Change) -> list[str]:
    """Show a change by its first variant: what the result was, what it is now, or both."""
    before, after = change.pairs[0]
    lines = []
    if change.kind in ("error-type", "wording", "fix", "now-works"):
        lines.append(f"was {shown(before)}")
    if change.kind not in ("fix", "started", "now-works"):
        lines.append(f"now {shown(after)}")
    return lines


def _describe_change(change: Change) -> list[str]:
    by_case: dict[str, list[str]] = {}
    for case_id in change.ids:
        by_case.setdefault(case_of(case_id), []).append(case_id)
    places = [first_few(ids) for ids in by_case.values()]
    if change.fault:
        reason, workaround = advice_on(change)
        lines = [f"  {change.fault} ({describe_kinds(change)}): {reason}"]
        if change.is_alarming and workaround:
            lines.append(f"      workaround: {workaround}")
        lines += [f"      in {place}" for place in places]
    elif library := change.results[0].library:
        lines = [f"  {library} cannot be imported", *(f"      in {place}" for place in places)]
    elif change.site:
        lines = [f"  at {change.site}", *(f"      in {place}" for place in places)]
    elif change.kinds and change.known and change.kind != "fix":
        lines = [f"  {places[0]}, a known fault"]
    else:
        lines = [f"  {places[0]}"]
    return [*lines, *(f"      {line}" for line in before_and_after(change))]


def _describe_comparison(comparison: RunPair) -> str:
    lines = [f"jax {label_of(comparison.old)} -> {label_of(comparison.new)}"]
    groups = {title: [c for c in comparison.changes if c.kind == kind] for kind, title in TITLES.items()}
    for title, changes in {**groups, "Accepted": comparison.accepted}.items():
        if changes:
            lines.append(f"\n{title}: {len(changes)} cause(s), {sum(len(c.pairs) for c in changes)} variant(s)")
            lines += [line for change in changes for line in _describe_change(change)]
    return "\n".join([*lines, "", str(verdict_on(comparison))])


def notices(review: Review) -> list[str]:
    """Return the warnings that limit what these results show, and name the `--accept` entries that can go."""
    return [
        *(
            f"The run on {label_of(run)} was cut short, so some of its cases were not checked."
            for run in review.cut_short
        ),
        *(f"{label_of(run)}: {NOT_RUN}" for run in review.runs if run.environment.target != "cpu"),
        *(f"--accept {entry} is no longer needed: it matches no failure here." for entry in review.needless),
    ]


def describe_changes(review: Review) -> str:
    """Return the output of `diff`: each comparison with its verdict, and then the notices."""
    lone_runs = map(str, verdicts_on_lone_runs(review).values())
    return "\n\n".join([*map(_describe_comparison, review.comparisons), *lone_runs, *notices(review)])


def describe_review(review: Review) -> str:
    """Return the output of `report` and `releases`: the comparisons, the unexpected failures and the pass counts."""
    parts = [describe_changes(review)]
    for run, results in review.unexpected:
        if results:
            parts.append(f"Unexpected on {label_of(run)}: {first_few([result.id for result in results])}")
    if review.runs:
        scores = table(score_rows(review.runs), range(1, len(review.runs) + 1))
        parts.append(f"Variants that pass, of those that ran:\n{scores}")
    if review.campaigns:
        parts.append(f"{review.new_findings} new fuzz finding(s)")
    return "\n\n".join(filter(None, parts))
