"""`pytest --shardcheck-watch`: a wrong call fails the test that made it. It imports no jax until the tests do."""

import contextlib
import functools
import tempfile
from collections import Counter
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

from .inside import once_jax_is_imported

if TYPE_CHECKING:
    from .judging import CallJudge
    from .watcher import Watcher

NOTHING_CHECKED = 3


class WatchPlugin:
    def __init__(self, most_bytes: int):
        self._most_bytes = most_bytes
        self._resources = contextlib.ExitStack()
        self._watcher: Watcher | None = None
        self._counted: Counter[int] = Counter()
        self._unreported: list[dict[str, Any]] = []  # They travel in a report, as xdist needs.
        self._calls: Counter[tuple[str, str, str]] = Counter()  # By function, place and verdict.
        self._notes: dict[str, None] = {}
        self._has_checked = False
        once_jax_is_imported(self._watch)

    def _watch(self) -> None:
        from .spool import Spool
        from .watcher import Watcher

        folder = self._resources.enter_context(tempfile.TemporaryDirectory())
        self._watcher = Watcher(Spool(folder), first=1, most_bytes=self._most_bytes)
        self._watcher.install()

    @functools.cached_property
    def _judge(self) -> "CallJudge":
        from .judging import CallJudge

        return self._resources.enter_context(CallJudge())

    def _judge_caught(self) -> None:
        __tracebackhide__ = True
        if self._watcher is None:
            return
        from .summary import notes, table_row

        spool = self._watcher.spool
        for caught in spool.take():
            self._judge.judge(caught)
        self._watcher.forget()
        rows = list(self._judge.rows.values())
        self._judge.rows.clear()
        for row in rows:
            number = row.function.number
            cells = table_row(row, spool.counts[number] - self._counted[number])
            self._counted[number] = spool.counts[number]
            self._unreported.append({"cells": cells, "notes": notes([row]), "checked": bool(row.right or row.wrong)})
        for row in rows:
            if row.wrong:
                raise row.wrong[0].with_traceback(None)

    def _phase(self) -> Generator[None, Any, Any]:
        __tracebackhide__ = True
        try:
            return (yield)
        finally:
            self._judge_caught()

    # Innermost, so that unittest's plugin and pytest's capture see a failure as the test's own.
    pytest_runtest_setup = pytest.hookimpl(wrapper=True, trylast=True)(_phase)
    pytest_runtest_call = pytest_runtest_teardown = pytest_runtest_setup

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, Any, Any]:
        report = yield
        report.shardcheck_watched, self._unreported = self._unreported, []
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        for row in getattr(report, "shardcheck_watched", ()):
            name, place, calls, verdict = row["cells"]
            self._calls[name, place, verdict] += int(calls)
            self._notes |= dict.fromkeys(row["notes"])
            self._has_checked |= row["checked"]

    def pytest_terminal_summary(self, terminalreporter: Any, config: pytest.Config) -> None:
        if config.option.collectonly:
            return
        from .summary import NOTHING_SHARDED, table_of

        terminalreporter.section("shardcheck")
        for note in self._notes:
            terminalreporter.line(f"{note}\n")
        rows = [[name, place, str(calls), verdict] for (name, place, verdict), calls in self._calls.items()]
        terminalreporter.line(table_of(rows) if rows else NOTHING_SHARDED.format(option="--shardcheck-devices"))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        is_whole_run = not hasattr(session.config, "workerinput") and not session.config.option.collectonly
        if is_whole_run and session.exitstatus == pytest.ExitCode.OK and not self._has_checked:
            session.exitstatus = NOTHING_CHECKED

    def pytest_unconfigure(self) -> None:
        self._resources.close()
