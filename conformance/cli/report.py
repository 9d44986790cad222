"""`shardcheck report`: merge and compare results files, and write them as HTML or Markdown."""

import argparse

from ..errors import NothingTested, UsageError
from ..faults.results import FuzzResults, RunResults, read_any_results
from ..reports.markdown import markdown_summary
from ..reports.merging import whole_runs
from ..reports.page import html_page
from ..reports.review import Review, check_accepted
from ..reports.terminal import describe_review
from ..support.files import json_text, require_writable, write_each
from . import options


def add_outputs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--html", metavar="F", help="write an HTML report to this file")
    parser.add_argument("--markdown", metavar="F", help="write a Markdown summary for a CI job to this file")
    options.add_accept(parser)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files", nargs="+", metavar="RESULTS.json", help="one or more results files from run, releases, watch or fuzz"
    )
    parser.add_argument("--json", metavar="F", help="merge the shards of one run, and write them to this file")
    add_outputs(parser)


def publish(review: Review, arguments: argparse.Namespace, merged: str | None = None) -> None:
    """Write the files that were asked for, and print the review even if one of them cannot be written."""
    unwritten = write_each(
        {
            merged: lambda: json_text(review.runs[0]),
            arguments.html: lambda: html_page(review),
            arguments.markdown: lambda: markdown_summary(review),
        }
    )
    print(describe_review(review))
    if unwritten:
        raise unwritten


def execute(arguments: argparse.Namespace) -> int:
    require_writable(arguments.json, arguments.html, arguments.markdown, sparing=arguments.files)
    records = [(path, read_any_results(path)) for path in arguments.files]
    campaigns = [record for _, record in records if isinstance(record, FuzzResults)]
    runs = whole_runs([(path, record) for path, record in records if isinstance(record, RunResults)])
    if arguments.json and len(runs) != 1:
        raise UsageError(f"--json merges the shards of one run, but these files hold {len(runs)} runs")
    check_accepted(arguments.accept, runs)
    review = Review(runs, campaigns, arguments.accept)
    publish(review, arguments, arguments.json)
    if review.needs_a_look:
        return 1
    if not campaigns and all(result.status == "skip" for run in runs for result in run.results):
        raise NothingTested("no case ran in these results, so nothing was checked")
    return 0
