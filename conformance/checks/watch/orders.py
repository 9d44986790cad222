"""The settings of a watched process. This module imports no jax, which reads its own settings when it is imported."""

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
    """Tells a watched process which calls to copy, and where to.

    Attributes:
        folder: The spool folder that the calls are copied to.
        first: How many calls of each function and signature to copy.
        most_bytes: A call that holds more than this is not copied.
        only: The patterns of `--only`, which pick the functions to copy.
        allow: The entries of `--allow`.
        meshes: The other meshes to trace each call for. With None there are none, and if it is empty, shardcheck
            chooses some.
        owner: The id of the process that may end the program, or 0.
        prefix: The `sys.prefix` of shardcheck's own Python. Other Pythons are not watched.
        has_rounds: Calls count as first calls again after each of the watcher's rounds, such as a test.
        counts_all: Calls on one device are numbered too, so that the calls of two runs can be paired.
        wanted: In the second of two runs, the numbers of the calls to copy, by the key of their function.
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
        """Record that a call was missed. This deletes a file, so it works on a full disk too."""
        with contextlib.suppress(OSError):  # It has been said already.
            Path(self.folder, COMPLETE).unlink()

    def added_to(self, variables: Mapping[str, str]) -> dict[str, str]:
        """Return these environment variables, plus those that make a new Python process watch itself."""
        path = os.pathsep.join(filter(None, [STARTUP, os.fsdecode(variables.get("PYTHONPATH", ""))]))
        return {**variables, WATCH_ORDERS: json.dumps(asdict(self)), "PYTHONPATH": path}
