"""Progress and notes for the person watching."""

import shutil
import sys
import time


class Progress:
    """One line that updates in place on a terminal; in a log, a line now and then."""

    def __init__(self) -> None:
        self._live = sys.stderr.isatty()
        self._shown_at = time.monotonic()

    def show(self, text: str) -> None:
        if time.monotonic() - self._shown_at >= (0.1 if self._live else 15):
            self._shown_at = time.monotonic()
            width = shutil.get_terminal_size().columns - 1
            print(f"\r\x1b[K{text[:width]}" if self._live else f"{text}\n", end="", file=sys.stderr, flush=True)

    def clear(self) -> None:
        if self._live:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)

    def say(self, text: str) -> None:
        self.clear()
        print(text, flush=True)
