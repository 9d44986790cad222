"""Loaded into the pytest that `--pytest` starts. It reports each test as it starts and ends, so an abort loses none."""

import json
import os
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from .keywords import parse_keywords

FAMILY = "pytest"
ORDERS = "SHARDCHECK_PYTEST_ORDERS"  # The path of a JSON file: `events`, `keyword`, `done` and `suite_files`.
_EVENTS = pytest.StashKey[str]()
_ENDING = pytest.StashKey[dict[str, Any]]()


def _orders() -> dict[str, Any]:
    return json.loads(Path(os.environ[ORDERS]).read_text())


def _report(config: pytest.Config, **event: Any) -> None:
    with open(config.stash[_EVENTS], "a") as file:
        print(json.dumps(event), file=file)


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, Any, Any]:
    config.stash[_EVENTS] = _orders()["events"]
    if hasattr(config.option, "numprocesses"):  # With xdist, an abort could not be put down to its test.
        config.option.numprocesses = 0
    return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector: pytest.Collector) -> Generator[None, Any, Any]:
    report = yield
    if not report.passed:
        lines = [line[1:].strip() for line in str(report.longrepr).splitlines() if line.startswith("E ")]
        status, message = ("skip", report.longrepr[2]) if report.skipped else ("error", "\n".join(lines))
        _report(collector.config, event="end", id=f"{FAMILY}/{report.nodeid}", status=status, message=message)
    return report


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    orders = _orders()
    matches, done = parse_keywords(orders["keyword"]), set(orders["done"])

    def is_wanted(item: pytest.Item) -> bool:
        case_id = f"{FAMILY}/{item.nodeid}"
        is_run_already = hasattr(getattr(item, "cls", None), "_cases") and str(item.path) in orders["suite_files"]
        return matches(case_id) and case_id not in done and not is_run_already

    items[:] = filter(is_wanted, items)
    _report(config, event="collected", ids=[f"{FAMILY}/{item.nodeid}" for item in items])


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, Any, Any]:
    case_id = f"{FAMILY}/{item.nodeid}"
    item.stash[_ENDING] = {"status": "pass", "message": ""}
    _report(item.config, event="start", id=case_id)
    result = yield
    _report(item.config, event="end", id=case_id, **item.stash[_ENDING])
    return result


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo) -> Generator[None, Any, Any]:
    report, ending = (yield), item.stash[_ENDING]
    if report.passed or ending["status"] not in ("pass", "skip"):
        return report
    error = call.excinfo.value if call.excinfo else AssertionError(str(report.longrepr))
    if report.skipped and not hasattr(report, "wasxfail"):
        ending.update(status="skip", message=report.longrepr[2])
    else:
        is_check = isinstance(error, AssertionError | pytest.fail.Exception)
        message = str(error) if is_check else f"{type(error).__name__}: {error}"
        ending.update(status="fail" if is_check else "error", message=message[:4000], error_type=type(error).__name__)
        if hasattr(report, "wasxfail"):
            ending["xfail"] = report.wasxfail or "marked xfail"
    return report
