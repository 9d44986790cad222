"""Loaded into the pytest that `--pytest` starts. It reports each test as it starts and ends, so an abort loses none."""

import json
import os
import socket
import sys
import traceback
from collections import Counter
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from ..support.imports import broken_library, library_of
from ..support.keywords import parse_keywords

FAMILY = "pytest"
SESSION = f"{FAMILY}/session"  # The id of a failure that belongs to no test and no file.
ORDERS = "SHARDCHECK_PYTEST_ORDERS"  # The path of the JSON file that `PytestTests` writes.
_NAME = "shardcheck-reporter"
_PASSED = {"status": "pass", "message": ""}
Ending = dict[str, Any]  # Fields of a `Result`.


def _address(node: pytest.Item | pytest.Collector) -> str:
    """Returns the argument that selects a node in pytest. A node id starts at the rootdir, and may lack the file."""
    names = [part.name for part in node.listchain()[1:] if not isinstance(part, pytest.File | pytest.Directory)]
    return "::".join([os.path.relpath(node.path, node.config.invocation_params.dir), *names])


def _failure(error: BaseException) -> Ending:
    is_check = isinstance(error, AssertionError | pytest.fail.Exception)
    message = str(error) if is_check else f"{type(error).__name__}: {error}"
    ending = {"status": "fail" if is_check else "error", "message": message[:4000], "error_type": type(error).__name__}
    # The diagnosis of a wrong step may have named a known fault.
    return {**ending, "fault": getattr(error, "fault", "")} if ending["error_type"] == "StepIsWrong" else ending


def _with_library(ending: Ending, error: BaseException | None, own_file: Path | None) -> Ending:
    library = broken_library(error, own_file)
    if library is None:
        return ending
    return {**ending, "library": library.name, "message": str(library)}


def _skip(reason: str, error: BaseException | None) -> Ending:
    """Describes a skip, with any library that failed to import. For `importorskip`, only its frame has that name."""
    for frame, _ in traceback.walk_tb(error.__traceback__ if error else None):
        if frame.f_code is pytest.importorskip.__code__ and frame.f_locals["modname"] not in sys.modules:
            return {"status": "skip", "message": reason, "library": library_of(frame.f_locals["modname"])}
    return _with_library({"status": "skip", "message": reason}, error, None)


def _ending(report: pytest.TestReport | pytest.CollectReport, error: BaseException | None, own_file: Path) -> Ending:
    if report.passed:
        return _PASSED
    if report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else str(report.longrepr)
        return _skip(reason, error)
    if isinstance(error, pytest.Collector.CollectError):
        error = error.__cause__ or error
    ending = _with_library(_failure(error or AssertionError(report.longreprtext)), error, own_file)
    if report.skipped:
        ending["reason"] = report.wasxfail or "marked xfail"
    return ending


class _Reporter:
    def __init__(self) -> None:
        self.orders = json.loads(Path(os.environ.pop(ORDERS)).read_text())
        self.ids: dict[pytest.Item, str] = {}
        self.reports: list[pytest.TestReport] = []
        self.errors: dict[int, BaseException] = {}  # By the `id` of a report.

    def say(self, event: str, **fields: Any) -> None:
        with open(self.orders["events"], "a") as file:
            print(json.dumps({"event": event, **fields}), file=file)

    def say_start(self, case_id: str, address: str) -> None:
        self.say("start", id=case_id, address=address, log_size=os.path.getsize(self.orders["log"]))

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        address = _address(collector)
        case_id = SESSION if isinstance(collector, pytest.Session) else f"{FAMILY}/{address}"
        if isinstance(collector, pytest.File | pytest.Directory):  # Importing a test file or a conftest.py may abort.
            self.say_start(case_id, address)
        report = yield
        if report.passed:
            self.say("imported")
            return report
        raised = getattr(getattr(report, "call", None), "excinfo", None)
        ending = _ending(report, raised.value if raised else None, collector.path)
        if ending["status"] == "fail":
            ending = {**ending, "status": "error"}
        self.say("end", id=case_id, address=address, **ending)
        return report

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None, Any, Any]:
        result = yield
        times_seen: Counter[str] = Counter()
        for item in items:
            case_id = f"{FAMILY}/{_address(item)}"
            times_seen[case_id] += 1
            self.ids[item] = case_id if times_seen[case_id] == 1 else f"{case_id}#{times_seen[case_id]}"
        matches, done = parse_keywords(self.orders["keyword"]), set(self.orders["done"])

        def is_wanted(item: pytest.Item) -> bool:
            is_case = hasattr(getattr(item, "cls", None), "_cases")
            if is_case and str(item.path) in self.orders["suite_files"]:
                return False
            return matches(self.ids[item]) and self.ids[item] not in done

        items[:] = filter(is_wanted, items)
        self.say("collected", found=len(self.ids), addresses={self.ids[item]: _address(item) for item in items})
        return result

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        case_id = self.ids.get(item, f"{FAMILY}/{_address(item)}")
        self.say_start(case_id, _address(item))
        result = yield
        self.say("end", id=case_id, address=_address(item), **self._gravest(item))
        self.reports.clear()
        self.errors.clear()
        return result

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo) -> Generator[None, Any, Any]:
        report = yield
        if call.excinfo:
            self.errors[id(report)] = call.excinfo.value
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Collects the reports that count. A plugin that reruns tests logs a retry as neither failed nor skipped."""
        if report.failed or report.skipped or report.when == "call":
            self.reports.append(report)

    def _gravest(self, item: pytest.Item) -> Ending:
        """Returns the worst outcome of setup, subtests, test and teardown. An xfail must not hide a real failure."""
        failed = [report for report in self.reports if report.failed]
        expected = [report for report in self.reports if report.skipped and hasattr(report, "wasxfail")]
        whole = [report for report in self.reports if not hasattr(report, "context") and report.outcome != "rerun"]
        for report in (*failed, *expected, *whole):
            return _ending(report, self.errors.get(id(report)), item.path)
        return {"status": "error", "message": "pytest set this test up, and never called it"}

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self) -> None:
        from .backends import describe_release

        try:
            self.say("saw", **describe_release())
        except Exception as error:  # The tests may have left jax in any state.
            self.say("saw nothing", reason=f"{type(error).__name__}: {error}")


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, Any, Any]:
    if hasattr(config.option, "numprocesses"):  # With xdist, an abort could not be attributed to its test.
        config.option.numprocesses = 0
    return (yield)


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None, Any, Any]:
    if ORDERS not in os.environ:  # A test has started a pytest of its own.
        return (yield)
    reporter = _Reporter()
    early_config.pluginmanager.register(reporter, _NAME)
    # Here stderr is pytest's capture file, which has no name. The final log lines of an abort go there.
    with socket.socket(fileno=reporter.orders["socket"]) as owner:
        socket.send_fds(owner, [b"2"], [2])
    try:
        return (yield)
    except Exception as error:
        cause = error.__cause__ or error
        reporter.say("end", id=SESSION, address="", **_with_library(_failure(cause), cause, None))
        raise
