"""`shardcheck fuzz`."""

import argparse
import contextlib
import secrets
import textwrap
import time

from ..errors import NothingTested
from ..faults.results import FindingRecord, FuzzResults
from ..fuzzing.campaign import Campaign
from ..reports.terminal import describe_environment
from ..support.files import json_text, make_folder, require_writable, write_each
from ..support.text import first_line
from . import options
from .console import Progress

DEFAULT_SECONDS = 300


def add_arguments(parser: argparse.ArgumentParser) -> None:
    bound = parser.add_mutually_exclusive_group()
    bound.add_argument(
        "--seconds",
        type=options.seconds,
        metavar="N",
        help=f"stop searching after N seconds (default: {DEFAULT_SECONDS})",
    )
    bound.add_argument(
        "--programs",
        type=options.count,
        metavar="N",
        help="stop after N random programs, and half as many stacks of transforms, instead of after a time",
    )
    parser.add_argument(
        "--seed",
        type=int,
        metavar="S",
        help="generate the programs from this seed (default: a random seed, which is printed)",
    )
    options.add_jobs(parser)
    options.add_partitioner(parser)
    options.add_target(parser)
    parser.add_argument(
        "--include-known", action="store_true", help="also run a few of the programs that would trigger a known hang"
    )
    parser.add_argument(
        "--run-all",
        action="store_true",
        help="compile and run every generated program, instead of selecting and mutating the promising ones",
    )
    parser.add_argument(
        "--out",
        default="shardcheck-findings",
        metavar="DIR",
        help="save the findings in this folder, and first replay those that it already has (default: %(default)s)",
    )
    parser.add_argument(
        "--json", metavar="F", help="write the findings and counts to this file, for `shardcheck report`"
    )


def _describe(finding: FindingRecord) -> str:
    label = f"known ({finding.fault})" if finding.known else "NEW"
    program = " ".join([*finding.ops, *(f"under {kind}" for kind in finding.transforms)])
    if finding.mode in ("explicit", "mixed"):
        program += f" on a mesh with {finding.mode} axes"
    message = first_line(finding.message, 200) + (f"\n    at: {finding.site}" if finding.site else "")
    return f"{label} {finding.kind}, {finding.hits} hit(s): {program}\n    {message}\n    {finding.reproducer}"


def _summary(results: FuzzResults, folder: str) -> str:
    wrapped = lambda text: textwrap.fill(text, 110, subsequent_indent="    ")
    findings = sorted(results.findings, key=lambda finding: (not finding.known, finding.hits))
    lines = ["", *map(_describe, findings), ""]
    for name, counts in results.exercised.items():
        lines.append(wrapped(f"{name}: " + (", ".join(f"{key} {count}" for key, count in counts.items()) or "none")))
    if results.ops_not_exercised:
        lines.append(wrapped("not exercised: " + ", ".join(results.ops_not_exercised)))
    for why, count in results.dismissed.items():
        lines.append(f"{count} failure(s) dismissed, because the program {why} (see {folder}/dismissed)")
    lines += [f"no longer fails: {path}" for path in results.no_longer_failing]
    new = sum(not finding.known for finding in findings)
    others = results.programs - results.on_several_devices - results.only_compiled - results.refused - results.avoided
    lines += [
        describe_environment(results.environment),
        f"{results.programs} programs in {results.seconds:.0f} s with seed {results.seed}:",
        f"    {results.on_several_devices} had their values checked, and {results.only_compiled} were only compiled",
        f"    {results.refused} were rejected by jax with a clear error, and {results.avoided} avoided as known hangs",
        f"    {others} raised another error, crashed, timed out or were skipped",
        f"{results.stacks} stacks, of which {results.stacks_run} had their values checked",
        f"{results.replayed} saved findings replayed",
        f"{new} new and {len(findings) - new} known finding(s)",
    ]
    return "\n".join(lines)


def _watch(campaign: Campaign, arguments: argparse.Namespace, progress: Progress) -> None:
    seconds = None if arguments.programs else arguments.seconds or DEFAULT_SECONDS
    with contextlib.closing(campaign.run(options.jobs_of(arguments), seconds, arguments.programs)) as trials:
        for finding in trials:
            if finding and not finding.known:
                progress.say(f"found {finding.kind}: {finding.reproducer}")
            known = sum(bool(found.known) for found in campaign.findings)
            counts = f"{campaign.answers.total()} programs, {len(campaign.findings) - known} new, {known} known"
            progress.show(f"{time.monotonic() - campaign.started:.0f} s, {counts}")


def execute(arguments: argparse.Namespace) -> int:
    target, folder = options.target_of(arguments), make_folder(arguments.out)
    require_writable(arguments.json)
    seed = secrets.randbelow(10**9) if arguments.seed is None else arguments.seed
    campaign = Campaign(folder, seed, arguments.include_known, arguments.partitioner, target, not arguments.run_all)
    progress, finished = Progress(), False
    progress.say(f"Fuzzing with seed {seed}. Ctrl-C keeps the findings.")
    try:
        _watch(campaign, arguments, progress)
        finished = True
    except KeyboardInterrupt:
        if not campaign.triage:
            raise
    finally:
        if campaign.triage:
            unwritten = write_each({arguments.json: lambda: json_text(campaign.record(interrupted=not finished))})
    results = campaign.record(interrupted=not finished)
    progress.say(_summary(results, arguments.out))
    if unwritten:
        raise unwritten
    if not finished:
        return 130
    if any(not finding.known for finding in results.findings):
        return 1
    if not results.on_several_devices and not results.only_compiled and not results.findings:
        raise NothingTested("no sharded program was compiled, so nothing was tested: raise --seconds or --programs")
    return 0
