"""What a watched process is told. This module imports no jax, which reads its settings when it is imported."""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from ..isolation.variables import WATCH_ORDERS

STARTUP = str(Path(__file__).with_name("startup"))


@dataclass(frozen=True)
class Orders:
    """The `first` calls of each function and signature go to `folder`, unless they hold more than `most_bytes`.

    `only` has patterns for the functions to take. `with_python`: other meshes are asked for, so each call's function is
    copied too. `owner` is the id of the process that may end the program, or 0. `prefix` is that of our own Python.
    """

    folder: str
    first: int
    most_bytes: int
    only: list[str] = field(default_factory=list)
    with_python: bool = False
    owner: int = 0
    prefix: str = ""

    @classmethod
    def read(cls, text: str) -> Self:
        return cls(**json.loads(text))

    def added_to(self, variables: Mapping[str, str]) -> dict[str, str]:
        """A Python that starts with these is watched."""
        path = os.pathsep.join(filter(None, [STARTUP, variables.get("PYTHONPATH")]))
        return {**variables, WATCH_ORDERS: json.dumps(asdict(self)), "PYTHONPATH": path}
