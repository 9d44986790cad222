"""`pytest --shardcheck-watch`: a wrong call fails the test that made it. It imports no jax until the tests do."""

import contextlib
import functools
from collections import Counter
from collections.abc import Generator, Sequence
from typing import TYPE_CHECKING, Any

import pytest

from .inside import watch_with
from .leftovers import guarded_folder
from .orders import Orders
from .spool import Function, Spool

if TYPE_CHECKING:
    from .judging import CallJudge
    from .watcher import Watcher

NOT_ALL_CHECKED = 3


class WatchPlugin:
    """Checks the sharded calls after each phase of a test, and prints the table at the end of the session."""

    def __init__(self, config: pytest.Config, most_bytes: int):
        self._config = config
        self._told: dict[str, str] = {}  # The test that has each report, by its gist.
        self.accepted: Sequence[str] = ()
        self._resources = contextlib.ExitStack()
        self._watcher: Watcher | None = None
        self._counted: Counter[Function] = Counter()
        self._unreported: list[dict[str, Any]] = []  # They travel in a report, as xdist needs.
        self._reported: list[dict[str, Any]] = []
        folder = self._resources.enter_context(guarded_folder())
        self._spool = Spool(folder)
        allow = getattr(config.known_args_namespace, "shardcheck_allow", [])
        watch_with(
            Orders(folder, 1, most_bytes, allow=allow, has_rounds=True), functools.partial(setattr, self, "_watcher")
        )

    @functools.cached_property
    def _judge(self) -> "CallJudge":
        from ..engine.allowing import Allowed
        from .judging import CallJudge

        options = self._config.option
        judge = CallJudge(
            str(self._spool.folder), options.shardcheck_audit, allowed=Allowed.of(options.shardcheck_allow)
        )
        return self._resources.enter_context(judge)

    def _judge_caught(self) -> AssertionError | None:
        """Check the calls that were caught since the last time, and return the first failure that is not accepted."""
        if self._watcher is None and self._spool.is_whole:
            return None
        from ...reports.review import Review
        from . import summary
        from .rows import is_unchecked, results_of

        for caught in self._spool.take():
            self._judge.judge(caught)
        if self._watcher:
            self._watcher.next_round()
        rows = list(self._judge.rows.values())
        self._judge.rows.clear()
        calls = self._spool.calls() if rows else self._counted
        review = Review([], accept=self.accepted)
        standing = [(row, result) for row, result in results_of(rows, "") if not review.accepts(result)]
        failures = [row.failures()[result.fault] for row, result in standing if result.failed]
        notes = [f"{row.place}: {text}" for row in rows for text in (*row.warnings[:1], *row.raised[:1])]
        notes += [summary.about_gaps(row) for row in rows if row.gaps]
        if rows or not self._spool.is_whole:
            self._unreported.append(
                {
                    "cells": summary.cells_of(rows, calls - self._counted),
                    "notes": notes if self._spool.is_whole else [*notes, summary.LOST_CALLS],
                    "unchecked": [result.id for _, result in standing if is_unchecked(result)],
                    "is_whole": self._spool.is_whole,
                    "has_checked": any(row.checked for row in rows),
                }
            )
        self._counted = calls
        return failures[0] if failures else None

    def _once_in_full(self, failure: AssertionError, test: str) -> AssertionError:
        """Return the failure, or a short reference to the first test that reported the same mistake."""
        from .summary import gist_of

        first = self._told.setdefault(gist_of(failure), test)
        if first == test:
            return failure
        place = f"\n  at {line}" if (line := getattr(failure, "line", "")) else ""
        return AssertionError(f"{str(failure).splitlines()[0]}{place}\nSee {first} for the full report.")

    def _phase(self, item: pytest.Item) -> Generator[None, Any, Any]:
        __tracebackhide__ = True
        try:
            return (yield)
        finally:
            if failure := self._judge_caught():
                raise self._once_in_full(failure, item.nodeid).with_traceback(None)

    # Innermost, so that unittest's plugin and pytest's capture see a failure as the test's own.
    pytest_runtest_setup = pytest.hookimpl(wrapper=True, trylast=True)(_phase)
    pytest_runtest_call = pytest_runtest_teardown = pytest_runtest_setup

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, Any, Any]:
        report = yield
        report.shardcheck_watched, self._unreported = self._unreported, []
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reported += getattr(report, "shardcheck_watched", ())

    def _all(self, key: str) -> list[Any]:
        return [item for found in self._reported for item in found[key]]

    def pytest_terminal_summary(self, terminalreporter: Any, config: pytest.Config) -> None:
        if config.option.collectonly:
            return
        from .summary import NOTHING_SHARDED, how_to_accept, table_of

        terminalreporter.section("shardcheck")
        for note in dict.fromkeys(self._all("notes")):
            terminalreporter.line(f"{note}\n")
        cells = self._all("cells")
        terminalreporter.line(table_of(cells) if cells else NOTHING_SHARDED.format(option="--shardcheck-devices"))
        if unchecked := list(dict.fromkeys(self._all("unchecked"))):
            terminalreporter.line(f"\n{how_to_accept(unchecked, '--shardcheck-accept')}")

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        is_whole_run = not hasattr(session.config, "workerinput") and not session.config.option.collectonly
        has_checked = any(found["has_checked"] for found in self._reported)
        has_gaps = bool(self._all("unchecked")) or not all(found["is_whole"] for found in self._reported)
        if is_whole_run and session.exitstatus == pytest.ExitCode.OK and (has_gaps or not has_checked):
            session.exitstatus = NOT_ALL_CHECKED

    def pytest_unconfigure(self) -> None:
        self._resources.close()
