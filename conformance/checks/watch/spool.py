"""The spool: a folder that carries calls out of the watched processes.

Each process appends a line to its journal for each call that it notes, and counts calls in a file that it has mapped
into memory. A copied call has files of its own. The folder is consistent at every moment, so an abort loses nothing.
"""

import contextlib
import mmap
import os
import pickle
import shutil
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from .orders import COMPLETE, Orders

MOST_FUNCTIONS = 2**14


class Function(msgspec.Struct, frozen=True):
    """A function that a watched program calls. With `is_op`, it is jax's own, called outside jit at this line."""

    name: str
    file: str
    line: int
    is_op: bool = False

    @property
    def key(self) -> str:
        """A name for the function that is the same in each run."""
        return f"{self.file}:{self.line}:{self.name}"

    @property
    def short_file(self) -> str:
        return self.file.rpartition(f"-packages{os.sep}")[2].removeprefix(os.getcwd() + os.sep)


class Caught(msgspec.Struct):
    """One line of a journal: a call that was copied, or the reason why it was not.

    Attributes:
        slot: The index of its function in the file of call counts.
        number: Which of the function's calls this is, counting from 1.
        stem: The path that the names of the call's files start with.
        why_not: Why the call was not copied, or empty.
        is_left_out: `--only` did not pick the function.
        devices, options, import_path: The device count, the pickled jax options and the import path of its process.
    """

    function: Function
    slot: int
    number: int = 0
    stem: str = ""
    why_not: str = ""
    is_left_out: bool = False
    devices: int = 1
    options: bytes = b""
    import_path: list[str] = []

    def file(self, kind: str) -> Path:
        """Return the path of one of the call's files.

        `trace` is written before the call, and `ending` or `raised` after it. `unsharded` says whether a call that jax
        rejected can be traced without its sharding.
        """
        return Path(f"{self.stem}.{kind}")

    def remove_files(self) -> None:
        for kind in ("trace", "ending", "raised", "unsharded") if self.stem else ():
            self.file(kind).unlink(missing_ok=True)


@dataclass(frozen=True)
class StoredTrace:
    """A handle with which a worker loads a copied call itself, so that the arrays need not pass through its owner."""

    caught: Caught
    folder: str = field(default_factory=os.getcwd)

    def open(self) -> Any:
        sys.path[:] = self.caught.import_path
        os.chdir(self.folder)
        with self.caught.file("trace").open("rb") as file:
            trace = pickle.load(file)
        if self.caught.file("ending").exists():
            with self.caught.file("ending").open("rb") as file:
                trace.read_ending(file)
        return trace


def room_in(folder: str) -> int:
    """Return how many bytes further copies may take.

    All copies together get half of the space that would be free without them, as the program needs room too.
    """
    taken = 0
    for entry in os.scandir(folder):
        with contextlib.suppress(FileNotFoundError):  # Another process has just renamed it.
            taken += entry.stat().st_size
    return (shutil.disk_usage(folder).free - taken) // 2


def write_whole(path: Path, write: Callable[[Any], object]) -> None:
    """Write a file atomically, so that it is either complete or absent."""
    partial = path.with_suffix(".partial")
    try:
        with partial.open("wb") as file:
            write(file)
        partial.rename(path)
    finally:
        partial.unlink(missing_ok=True)


class Journal:
    """Writes one watched process's journal and call counts. It holds no file open, and raises no `OSError`."""

    def __init__(self, orders: Orders):
        self._orders = orders
        self._stem = os.path.join(orders.folder, f"{time.time_ns()}-{os.getpid()}")
        self._copies = 0
        self._lock = threading.Lock()
        self.counts = memoryview(bytearray(8 * MOST_FUNCTIONS)).cast("q")
        try:
            with open(f"{self._stem}.counts", "w+b") as file:
                file.write(self.counts)  # A hole would need room later.
                file.flush()
                self.counts = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
        except OSError:
            self._orders.mark_as_incomplete()

    def new_stem(self) -> str:
        with self._lock:
            self._copies += 1
            return f"{self._stem}-{self._copies}"

    def note(self, caught: Caught) -> None:
        try:
            with self._lock, open(f"{self._stem}.journal", "ab") as file:
                file.write(msgspec.json.encode(caught) + b"\n")
        except OSError:
            self._orders.mark_as_incomplete()


class Spool:
    """Reads the journals and call counts of the watched processes, in the process that checks their calls."""

    def __init__(self, folder: str):
        self.folder = Path(folder)
        self._bytes_read: Counter[Path] = Counter()
        self._functions: dict[tuple[Path, int], Function] = {}
        (self.folder / COMPLETE).touch()

    @property
    def is_whole(self) -> bool:
        """Whether every call that was seen could be noted."""
        return (self.folder / COMPLETE).exists()

    def take(self) -> list[Caught]:
        """Return the calls that have been noted since the last `take`."""
        taken = []
        for journal in sorted(self.folder.glob("*.journal")):
            with journal.open("rb") as file:
                file.seek(self._bytes_read[journal])
                lines = [line for line in file if line.endswith(b"\n")]
            self._bytes_read[journal] += sum(map(len, lines))
            for line in lines:
                try:
                    caught = msgspec.json.decode(line, type=Caught)
                except msgspec.DecodeError:  # The disk was full for a while.
                    (self.folder / COMPLETE).unlink(missing_ok=True)
                    continue
                self._functions[journal.with_suffix(".counts"), caught.slot] = caught.function
                taken.append(caught)
        return taken

    def calls(self) -> Counter[Function]:
        """Return how often each function that `take` has seen was called."""
        whole = [path for path in {path for path, _ in self._functions} if path.exists()]
        counts = {path: memoryview(path.read_bytes().ljust(8 * MOST_FUNCTIONS, b"\0")).cast("q") for path in whole}
        calls: Counter[Function] = Counter()
        for (path, slot), function in self._functions.items():
            calls[function] += counts[path][slot] if path in counts else 0
        return calls
