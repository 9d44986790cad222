"""Runs a project's ordinary pytest tests, and reports an abort or a hang as the result of the test that caused it."""

import contextlib
import json
import os
import shlex
import socket
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import pytest

from ..errors import NothingTested, UsageError
from ..faults.results import Environment, Result
from ..support.signals import how_it_ended
from ..workers import pytest_reporter as pytest_plugin
from ..workers.backends import TPU_VARIABLES
from ..workers.commands import started
from ..workers.logs import last_words
from ..workers.pytest_reporter import FAMILY, ORDERS, SESSION

TEST_SECONDS = 300.0


def require_paths(paths: Sequence[str]) -> None:
    for path in paths:
        if not Path(path.partition("::")[0]).exists():
            raise UsageError(f"--pytest {path}: there is no such file or folder")


@dataclass
class _PytestState:
    """The state of one pytest process. `current` is the test or the import that has started and not yet ended."""

    current: str = ""
    address: str = ""
    log_size: int = 0
    since: float = field(default_factory=time.monotonic)
    selected: int = 0
    has_failure: bool = False

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.since


@dataclass
class PytestTests:
    """The ordinary tests to run. `Suite` cases in `suite_files` are left out, because `run` runs them itself.

    `rerun` is the command that runs one test again, without its `--pytest` option.
    """

    paths: Sequence[str]
    keyword: str = ""
    timeout: float | None = None
    suite_files: Sequence[str] = ()
    partitioner: str | None = None
    rerun: Sequence[str] = ("shardcheck", "run", "--no-suite")
    watch: bool = False

    saw: Environment | None = None  # The jax and the devices in the tests' own process, when they ended.
    why_unseen: str = "pytest did not finish"
    _found: int = 0
    _done: set[str] = field(default_factory=set)
    _left: dict[str, str] | None = None  # By id, the address of each test that has been collected and has not ended.

    def results(self) -> Iterator[Result]:
        """Yield each test's result. If a test or an import kills pytest, start it again for the remaining tests."""
        while self._left or (self._left is None and self._paths_left() and SESSION not in self._done):
            before = len(self._done)
            with tempfile.TemporaryDirectory() as folder:
                for result in self._session(Path(folder)):
                    if result.id not in self._done:
                        self._done.add(result.id)
                        yield result
            if self._left:
                self._left = {case_id: address for case_id, address in self._left.items() if case_id not in self._done}
            if len(self._done) == before:
                break
        for case_id, address in sorted((self._left or {}).items()):
            yield self._result(case_id, address, 0, status="error", message="pytest ended without running this test")
        if not self._found and not self._done:
            raise NothingTested(f"pytest finds no test in {', '.join(self.paths)}: check --pytest")

    def _result(self, case_id: str, address: str, seconds: float, **ending: Any) -> Result:
        result = Result(id=case_id, expected=True, seconds=round(seconds, 3), **ending)
        if result.failed:
            result.expected = bool(result.reason)
            # pytest takes no path with a bracket in it, though it finds one in a folder.
            can_be_named = case_id != SESSION and "[" not in address.partition("::")[0]
            paths = [address] if can_be_named else self.paths
            result.command = shlex.join([*self.rerun, *(f"--pytest={path}" for path in paths)])
        return result

    def _not_importable(self) -> list[str]:
        return [case_id.removeprefix(f"{FAMILY}/") for case_id in self._done - {SESSION} if "::" not in case_id]

    def _paths_left(self) -> list[str]:
        return [path for path in self.paths if os.path.relpath(path.partition("::")[0]) not in self._not_importable()]

    def _command(self) -> list[str]:
        package = __package__.partition(".")[0]
        # The plugin is loaded by name, since the environment of another release has no entry point for it.
        plugins = ["-p", f"no:{package}", "-p", f"{package}.plugin", "-p", pytest_plugin.__name__]
        options = ["-q", "--continue-on-collection-errors", "--maxfail=0"]
        if self.watch:
            options.append("--shardcheck-watch")
        options += [f"--ignore={path}" for path in self._not_importable()]
        paths = [f"./{path}" if path.startswith(("-", "@")) else path for path in self._paths_left()]
        return [sys.executable, "-m", "pytest", *plugins, *options, *paths]

    def _variables(self, folder: Path, channel: socket.socket) -> dict[str, str]:
        orders = {
            "events": str(folder / "events"),
            "log": str(folder / "log"),
            "socket": channel.fileno(),
            "keyword": self.keyword,
            "done": list(self._done),
            "suite_files": [str(Path(file).resolve()) for file in self.suite_files],
        }
        (folder / "orders").write_text(json.dumps(orders))
        variables = {**TPU_VARIABLES, **os.environ, ORDERS: str(folder / "orders")}
        if self.partitioner:
            variables["JAX_USE_SHARDY_PARTITIONER"] = str(self.partitioner == "shardy")
        return variables

    def _session(self, folder: Path) -> Iterator[Result]:
        state = _PytestState()
        ours, theirs = socket.socketpair()
        with (
            ours,
            theirs,
            (folder / "log").open("w+", errors="replace") as log,
            (folder / "events").open("w+") as events,
        ):
            with started(self._command(), log, self._variables(folder, theirs), pass_fds=[theirs.fileno()]) as process:
                while True:
                    status = process.poll()
                    for event in _new_events(events):
                        yield from self._on_event(event.pop("event"), event, state)
                    # The first import of jax may take longer than a test is given.
                    timeout = self.timeout if self.timeout and "::" in state.current else TEST_SECONDS
                    if status is not None or state.seconds > timeout:
                        break
                    time.sleep(0.05)
            log.seek(state.log_size)
            words = last_words(_captured_stderr(ours, log) + log.read())
        if ending := _abnormal_ending(status, state, words):
            yield self._result(state.current or SESSION, state.address, state.seconds, **ending)

    def _on_event(self, kind: str, event: dict[str, Any], state: _PytestState) -> Iterator[Result]:
        if kind == "start":
            state.address, state.log_size = event["address"], event["log_size"]
        elif kind == "collected":
            self._found += event["found"]
            self._left = event["addresses"]
            state.selected = len(event["addresses"])
        elif kind == "saw":
            self.saw = Environment(**event)
        elif kind == "saw nothing":
            self.why_unseen = event["reason"]
        elif kind == "end":
            result = self._result(event.pop("id"), seconds=state.seconds, **event)
            state.has_failure |= not result.expected
            yield result
        state.current = event["id"] if kind == "start" else ""
        state.since = time.monotonic()


def _abnormal_ending(status: int | None, state: _PytestState, words: str) -> dict[str, str] | None:
    """Return the failure that pytest's exit status shows, if no result has shown it. A status of None is a hang."""
    if status is None:
        return {"status": "timeout", "message": f"no result after {state.seconds:.0f} s\n{words}".strip()}
    if status < 0 or state.current:
        return {"status": "crash", "message": f"{how_it_ended(status)}: {words}"}
    if status == pytest.ExitCode.OK:
        return None
    if status in (pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.USAGE_ERROR) and state.has_failure:
        return None
    if status == pytest.ExitCode.NO_TESTS_COLLECTED and not state.selected:
        return None
    return {"status": "error", "message": f"pytest itself ended with exit status {status}: {words}"}


def _captured_stderr(channel: socket.socket, log: IO[str]) -> str:
    """Return the stderr that pytest had captured but not yet read when it ended. The plugin sent its descriptor."""
    channel.setblocking(False)
    with contextlib.suppress(BlockingIOError):
        for descriptor in socket.recv_fds(channel, 1, 1)[1]:
            with open(descriptor, errors="replace") as captured:
                if not os.path.sameopenfile(descriptor, log.fileno()):
                    captured.seek(0)
                    return f"{captured.read()}\n"
    return ""


def _new_events(reader: IO[str]) -> Iterator[dict[str, Any]]:
    while True:
        position, line = reader.tell(), reader.readline()
        if not line.endswith("\n"):
            reader.seek(position)
            return
        yield json.loads(line)
