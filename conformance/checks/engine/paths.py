"""The pytree paths by which arguments and results are named. This module imports no jax."""

from ...support.text import wildcard

Keys = tuple[str, ...]  # A pytree path that starts with `args`, `kwargs` or `out`.
UPDATED = " (updated)"  # Ends the path of the new value of an argument that the step changes in place.


def is_below(path: str, pattern: str) -> bool:
    """Return whether `pattern` names this path, or a tree that contains it. `*` matches anything."""
    return bool(wildcard((pattern, f"{pattern}.*", f"{pattern}[*", pattern + UPDATED)).fullmatch(path))
