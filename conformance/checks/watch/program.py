"""Runs a program under watch, with shardcheck's terminal, file descriptors and signals, and nothing else changed."""

import contextlib
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

from ...support.signals import ENDINGS
from ...workers.variables import COUNT_FLAG, less_device_count
from .inside import STOP
from .leftovers import GRACE_SECONDS, end_processes
from .orders import Orders

LONGEST_ENDING = 600  # Seconds, for a program that has been asked to exit. It may have caught that and carried on.
_PASSED_ON = (*ENDINGS, signal.SIGUSR1, signal.SIGUSR2)


@dataclass(frozen=True)
class Ending:
    """How a watched program ended.

    Attributes:
        status: The exit status, which is negative for a signal.
        out_of_time: The program was stopped because `--seconds` had passed.
        signals: The signals with which it was asked to end from outside.
    """

    status: int
    out_of_time: bool = False
    signals: frozenset[int] = frozenset()

    @property
    def failed(self) -> bool:
        """Whether the program failed. Ending because of a signal that it was sent from outside is not a failure."""
        return self.status not in (0, *(-number for number in self.signals), *(128 + number for number in self.signals))


def _variables_for(orders: Orders, devices: int | None) -> dict[str, str]:
    variables = orders.added_to(os.environ)
    if devices:
        variables["XLA_FLAGS"] = f"{less_device_count()} {COUNT_FLAG}={devices}".strip()
        variables["JAX_NUM_CPU_DEVICES"] = str(devices)  # In case the program replaces XLA_FLAGS.
    return variables


class _Relay:
    """Passes each of shardcheck's signals to the program exactly once: a second Ctrl-C would cut its checkpoint short.

    A terminal sends its signal to the whole process group, program included, whereas `kill` sends one to shardcheck
    alone. To tell which it was, a bystander process waits in the group. If the bystander has survived the signal, the
    program has not had it either.
    """

    def __init__(self) -> None:
        self.endings: set[int] = set()
        self._pending: set[int] = set()

    def _new_bystander(self) -> None:
        self._bystander = subprocess.Popen(
            ["/bin/sh", "-c", "exec cat"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL
        )

    def __enter__(self) -> Self:
        heeded = [number for number in _PASSED_ON if signal.getsignal(number) != signal.SIG_IGN]
        self._before = {number: signal.signal(number, lambda got, _: self._pending.add(got)) for number in heeded}
        self._new_bystander()
        return self

    def __exit__(self, *_: object) -> None:
        self.endings |= self._pending.intersection(ENDINGS)
        self._bystander.kill()
        self._bystander.communicate()
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def pass_on(self, program: subprocess.Popen) -> None:
        if not self._pending:
            return
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._bystander.wait(0.3)
        pending, self._pending = self._pending, set()
        self.endings |= pending.intersection(ENDINGS)
        if self._bystander.returncode is not None:
            pending.discard(-self._bystander.returncode)
            self._bystander.communicate()
            self._new_bystander()
        for number in pending:
            program.send_signal(number)


def run_program(
    arguments: Sequence[str],
    orders: Orders,
    devices: int | None,
    seconds: float | None,
    tell: Callable[[str], None],
    stdout: int | None = None,
) -> Ending:
    """Run `python` with these arguments under watch, and then end the child processes that it has left.

    After a signal, the program may take as long as it needs to exit.
    """
    variables = _variables_for(orders, devices)
    with (
        _Relay() as relay,
        subprocess.Popen([sys.executable, *arguments], env=variables, stdout=stdout, close_fds=False) as program,
    ):
        deadline, out_of_time = time.monotonic() + (seconds or math.inf), False
        while program.poll() is None:
            time.sleep(0.05)
            relay.pass_on(program)
            if time.monotonic() < deadline or relay.endings:
                continue
            if out_of_time:
                tell(f"The program did not exit within {LONGEST_ENDING} s of being asked to, and is killed.")
            program.send_signal(signal.SIGKILL if out_of_time else STOP)
            deadline, out_of_time = time.monotonic() + LONGEST_ENDING, True
    end_processes(orders.folder, GRACE_SECONDS, sparing_daemons=not out_of_time and not relay.endings)
    return Ending(program.returncode, out_of_time, frozenset(relay.endings))
