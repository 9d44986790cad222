"""Ctrl-C, a cancelled CI job and a closed terminal all end a command in the same orderly way."""

import atexit
import contextlib
import signal
from collections.abc import Iterator
from typing import Any

ENDINGS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def how_it_ended(status: int) -> str:
    """Describe a process's return code, as in `SIGSEGV` or `exit status 4`. Most real-time signals have no name."""
    if status >= 0:
        return f"exit status {status}"
    return next((known.name for known in signal.Signals if known == -status), f"signal {-status}")


def _handle_with(handler: Any) -> dict[int, Any]:
    """Installs a handler, and returns the previous ones. A signal that is ignored, as under nohup, stays ignored."""
    heeded = [number for number in ENDINGS if signal.getsignal(number) != signal.SIG_IGN]
    return {number: signal.signal(number, handler) for number in heeded}


def _carry_on(*_: Any) -> None:
    pass


def _interrupt(*_: Any) -> None:
    _handle_with(_carry_on)  # What follows is saving and tidying, which a second signal must not cut short.
    atexit.register(_handle_with, signal.SIG_IGN)  # Python drops its handlers as it shuts down.
    raise KeyboardInterrupt


def interrupt_once() -> None:
    _handle_with(_interrupt)


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    before = _handle_with(_carry_on)
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
