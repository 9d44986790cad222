"""A folder that carries calls out of the watched program. It is whole at any moment, so an abort loses nothing."""

import mmap
import os
import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..isolation.sending import Packed

MOST_FUNCTIONS = 2**16


@dataclass(frozen=True)
class Function:
    """`number` is its place among the counts of calls."""

    name: str
    file: str
    line: int
    number: int


@dataclass(frozen=True)
class Caught:
    """One call, copied before it ran, or else `why_not`."""

    function: Function
    packed: "Packed | None"
    devices: int = 0
    why_not: str = ""


class Spool:
    def __init__(self, folder: str):
        self._folder = Path(folder)
        self._written = 0
        with (self._folder / "counts").open("a+b") as file:
            file.truncate(8 * MOST_FUNCTIONS)
            self.counts = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")

    def put(self, caught: Caught) -> Path:
        self._written += 1
        partial = self._folder / f"{os.getpid()}-{self._written:08}.partial"
        with partial.open("wb") as file:
            pickle.dump(caught, file)
        return partial.rename(partial.with_suffix(".call"))

    def take(self) -> Iterator[Caught]:
        for path in sorted(self._folder.glob("*.call")):
            with path.open("rb") as file:
                caught = pickle.load(file)
            path.unlink()
            yield caught
