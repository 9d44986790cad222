"""Where the shipped cases are. In a checkout they lie beside the harness, so they are found by name."""

import importlib.resources
from pathlib import Path

CASES = "shardcheck.cases"


def cases_folder() -> Path:
    return Path(str(importlib.resources.files(CASES)))
