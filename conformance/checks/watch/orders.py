"""What a watched process is told. This module imports no jax, which reads its settings when it is imported."""

import contextlib
import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from ...workers.variables import WATCH_ORDERS

STARTUP = str(Path(__file__).with_name("startup"))
COMPLETE = "complete"  # An empty file, which is there for as long as every call has been noted.


@dataclass(frozen=True)
class Orders:
    """The `first` calls of each function and signature go to `folder`, unless they hold more than `most_bytes`.

    `only` has patterns for the functions to take, and `allow` the entries of that option.
    `meshes` are those to trace each call for: None for none, and empty for our choice.
    `owner` is the id of the process that may end the program, or 0. `prefix` is that of our own Python.
    With `has_rounds`, calls count as first calls again after each of the watcher's rounds, such as a test.

    To pair two runs, calls are numbered, and with `counts_all` those on one device count too. The second run copies
    just the numbers that are `wanted` of each function.
    """

    folder: str
    first: int
    most_bytes: int
    only: list[str] = field(default_factory=list)
    allow: list[str] = field(default_factory=list)
    meshes: list[str] | None = None
    owner: int = 0
    prefix: str = ""
    has_rounds: bool = False
    counts_all: bool = False
    wanted: dict[str, list[int]] | None = None

    @classmethod
    def read(cls, text: str) -> Self:
        return cls(**json.loads(text))

    def mark_as_incomplete(self) -> None:
        """Says that a call was missed. That takes no room on the disk."""
        with contextlib.suppress(OSError):  # It has been said already.
            Path(self.folder, COMPLETE).unlink()

    def added_to(self, variables: Mapping[str, str]) -> dict[str, str]:
        """A Python that starts with these is watched."""
        path = os.pathsep.join(filter(None, [STARTUP, os.fsdecode(variables.get("PYTHONPATH", ""))]))
        return {**variables, WATCH_ORDERS: json.dumps(asdict(self)), "PYTHONPATH": path}
