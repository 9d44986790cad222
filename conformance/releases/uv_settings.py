"""Keeps a project's uv settings, less those that would choose a jax."""

import contextlib
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..support.files import read_toml, write_text

_CHOOSING = ("override-dependencies", "constraint-dependencies")
_FILES = ("uv.toml", "pyproject.toml")


def _nearest_settings() -> tuple[Path, dict[str, Any]]:
    """As uv finds them. A workspace's root speaks for its members."""
    found = []
    for folder in (Path.cwd(), *Path.cwd().parents):
        pyproject = folder / "pyproject.toml"
        tool = read_toml(pyproject).get("tool") if pyproject.is_file() else None
        table = tool.get("uv") if isinstance(tool, dict) else None
        settings = read_toml(folder / "uv.toml") if (folder / "uv.toml").is_file() else table
        if isinstance(table, dict) and "workspace" in table:
            return folder, settings or {}
        if isinstance(settings, dict):
            found.append((folder, settings))
    return found[0] if found else (Path.cwd(), {})


def _is_about_jax(requirement: Any) -> bool:
    return bool(re.match(r"\s*(jax|jaxlib)(?![\w.-])", str(requirement), re.IGNORECASE))


@contextlib.contextmanager
def folder_that_leaves_jax_open() -> Iterator[Path]:
    """Where to run uv. It has no option that drops one setting and keeps the rest, such as the project's index."""
    home, settings = _nearest_settings()
    lists = {key: settings[key] for key in _CHOOSING if isinstance(settings.get(key), list)}
    kept = {key: [entry for entry in entries if not _is_about_jax(entry)] for key, entries in lists.items()}
    if kept == lists:
        yield Path.cwd()
        return
    import tomli_w  # A release's own environment lacks it, and never gets here.

    settings = {key: value for key, value in (settings | kept).items() if key != "workspace"}
    with tempfile.TemporaryDirectory() as folder:
        for entry in home.iterdir():  # The settings may name folders of wheels by relative paths.
            if entry.name not in _FILES:
                Path(folder, entry.name).symlink_to(entry)
        write_text(Path(folder, "pyproject.toml"), tomli_w.dumps({"tool": {"uv": settings}}))
        yield Path(folder)
