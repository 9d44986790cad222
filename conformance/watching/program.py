"""Runs a program under watch, with our own terminal and with nothing else changed."""

import contextlib
import json
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from .inside import ORDERS, STOP

TIDYING_SECONDS = 20
# It waits on a pipe that only we hold open, and ends the program when that closes: this covers SIGKILL too.
_WATCHDOG = 'read _; kill -s KILL "$0"'


@dataclass(frozen=True)
class Ending:
    """`status` is negative for a signal. It says nothing where we ended the program."""

    status: int
    out_of_time: bool = False
    interrupted: bool = False

    @property
    def failed(self) -> bool:
        return self.status != 0 and not self.out_of_time and not self.interrupted


def variables_for(folder: str, devices: int | None, first: int, most_bytes: int) -> dict[str, str]:
    own_path = os.environ.get("PYTHONPATH")
    orders = {"folder": folder, "first": first, "most_bytes": most_bytes, "python_path": own_path}
    path = os.pathsep.join(filter(None, [str(Path(__file__).with_name("startup")), own_path]))
    variables = {**os.environ, ORDERS: json.dumps(orders), "PYTHONPATH": path}
    if devices:
        flags = re.sub(r"--xla_force_host_platform_device_count\S*", "", os.environ.get("XLA_FLAGS", ""))
        variables["XLA_FLAGS"] = f"{flags} --xla_force_host_platform_device_count={devices}".strip()
        variables["JAX_NUM_CPU_DEVICES"] = str(devices)  # In case the program replaces XLA_FLAGS.
    return variables


def _stop(program: subprocess.Popen, grace: float) -> int:
    """It gets `grace` seconds to end by itself, and is then asked to exit as if by `sys.exit`."""
    for seconds, act in ((grace, lambda: program.send_signal(STOP)), (TIDYING_SECONDS, program.kill)):
        with contextlib.suppress(subprocess.TimeoutExpired):
            return program.wait(seconds)
        act()
    return program.wait()


def run_program(arguments: Sequence[str], variables: dict[str, str], seconds: float | None) -> Ending:
    """`arguments` are those of `python`."""
    with subprocess.Popen([sys.executable, *arguments], env=variables) as program:
        command = ["/bin/sh", "-c", _WATCHDOG, str(program.pid)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0) as watchdog:
            try:
                return Ending(program.wait(seconds))
            except subprocess.TimeoutExpired:
                return Ending(_stop(program, grace=0), out_of_time=True)
            except KeyboardInterrupt:  # From a terminal, the program has had it too.
                return Ending(_stop(program, grace=2), interrupted=True)
            finally:
                if program.poll() is not None:
                    watchdog.kill()
