"""Reads `--allow`, `--shardcheck-allow` and `allow=`, with which a user says that a finding is intended."""

import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from ...errors import UsageError
from ...support.text import wildcard
from .paths import is_below

MESH, DRIFT, ARGUMENTS = "mesh", "drift", "arguments"
KINDS = (
    *(MESH, DRIFT, ARGUMENTS, "uneven", "one-device", "replicated", "unused-axis", "state-moved", "memory-kind"),
    *("whole-intermediate", "large-gather", "rematerialization", "constraint-ignored"),
)
Allow = str | Iterable[str] | Mapping[str, str | Iterable[str]]


def _rule(entry: str) -> tuple[str, Iterable[str]]:
    """Split `PLACE=KIND,KIND` into its place and its kinds. A bare place allows every kind."""
    found = re.fullmatch(r"(.*)=([\w,-]*)", entry)
    return (found[1], found[2].split(",")) if found else (entry, KINDS)


@dataclass(frozen=True)
class Allowed:
    """The findings that a user has allowed. Each rule has a place, and the kinds of finding that are intended there.

    A place is a pytree path, a source line or a function's name. `NAME:PATH` is a path in that function alone.
    """

    rules: tuple[tuple[str, frozenset[str]], ...] = ()

    @classmethod
    def of(cls, allow: Allow | None) -> "Allowed":
        """Parse and validate entries like `PATH` and `PATH=KIND`, or a dict from paths to kinds."""
        entries = [allow] if isinstance(allow, str) else allow or ()
        places = list(entries) if isinstance(entries, Iterable) else [entries]
        if not all(isinstance(place, str) for place in places):
            raise TypeError(f"allow= takes paths such as 'out[1]', or a dict from paths to kinds, got {allow!r:.80}")
        pairs = entries.items() if isinstance(entries, Mapping) else map(_rule, places)
        rules = tuple((place, frozenset([kinds] if isinstance(kinds, str) else kinds)) for place, kinds in pairs)
        for place, kinds in rules:
            if unknown := sorted(kinds - set(KINDS)):
                raise UsageError(f"allow has the unknown kinds {unknown}: choose from {', '.join(KINDS)}")
            if not place:
                raise UsageError("allow needs a path, a source line or a function. For all of them, write *=KIND")
        return cls(rules)

    def in_function(self, name: str) -> "Allowed":
        """Return these rules, plus a rule with a plain path for each one that names this function."""
        rules = list(self.rules)
        for place, kinds in self.rules:
            function, _, path = place.partition(":")
            if wildcard((function,)).fullmatch(name):
                rules.append((path or "*", kinds))
        return Allowed(tuple(rules))

    def __iter__(self) -> Iterator[str]:
        """Yield the rules as entries that `of` can parse."""
        return (f"{place}={','.join(kinds)}" for place, kinds in self.rules)

    def covers(self, kind: str, where: str) -> bool:
        """Return whether a finding of this kind is allowed at `where`, which is a pytree path or a source line.

        A path covers everything below it, and a file covers all its lines.
        """
        for place, kinds in self.rules:
            as_line = wildcard((f"{place}:*", f"*/{place}", f"*/{place}:*"))
            if kind in kinds and (is_below(where, place) or as_line.fullmatch(where)):
                return True
        return False


NOTHING = Allowed()


def how_to_allow(name: str, path: str, in_python: bool = True) -> str:
    """Return the sentence that ends a report, and says how to allow its finding."""
    entry = f"{name}:{path}"
    quoted = f'"{entry}"' if "'" in entry and not set(entry) & set('"$`\\!') else shlex.quote(entry)
    alternative = f" to `watch`, or allow=[{path!r}] in Python" if in_python else ""
    return f"If that is intended, pass --allow {quoted}{alternative}."
