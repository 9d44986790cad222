"""The known faults, as cases/known/faults.toml describes them."""

import difflib
import functools
from typing import Literal

from msgspec import Struct

from ..errors import UsageError
from ..support.files import as_record, read_toml
from ..support.shipped import cases_folder

Traits = frozenset[str]


class Fault(Struct, forbid_unknown_fields=True, frozen=True):
    """One known fault. docs/recording-faults.md explains the fields."""

    name: str
    kind: Literal["wrong-value", "wrong-shape", "misplaced", "crash", "timeout", "error", "communication"]
    reason: str
    symptoms: tuple[tuple[Literal["fail", "error", "crash", "timeout"], str], ...]
    scope: tuple[str, ...] = ()
    trigger: tuple[str, ...] = ()
    control: str = ""
    workaround: str = ""
    link: str = ""
    library: str = ""
    pitfall: bool = False
    varies: bool = False
    flaky: bool = False
    hangs: bool = False
    when_retried: str = ""
    formerly: str = ""
    same_cause_as: str = ""


@functools.cache
def known_faults() -> dict[str, Fault]:
    """Return the faults by name, in the file's order. A failure is attributed to the first fault that fits it."""
    path = cases_folder() / "known" / "faults.toml"
    tables = read_toml(path).items()
    return {name: as_record({**table, "name": name}, Fault, f"{path}, [{name}]") for name, table in tables}


def names_of(name: str) -> set[str]:
    """Return the names that `--accept` takes for a fault: its own, and that of a fault that it was split from."""
    fault = known_faults().get(name)
    return {name, fault.formerly} - {""} if fault else {name}


def fault_named(name: str) -> Fault:
    if name in known_faults():
        return known_faults()[name]
    similar = difflib.get_close_matches(name, known_faults(), 1)
    hint = f"did you mean {similar[0]}? " if similar else ""
    raise UsageError(f"no fault is called {name!r}: {hint}`shardcheck faults --all` lists their names")
