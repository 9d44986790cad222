"""Picks out the user's uv settings that may apply when we look for a jax, or install one.

uv has no option that drops one setting and keeps the rest. So we read its files as it would, keep the settings that
are listed here, and hand uv the result as its only file. A setting that is not listed never applies: many would choose
an older jax (`resolution`, `exclude-newer`) or write into the project (`output-file`, `target`), and uv adds new ones.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..support.files import read_toml
from ..support.switches import is_on

Settings = dict[str, Any]

_LOCATIONS = ("index", "index-url", "extra-index-url", "find-links")
# Where packages and Pythons come from, and how uv reaches them.
_SOURCES = (
    *_LOCATIONS,
    *("no-index", "index-strategy", "torch-backend", "offline", "cache-dir", "no-cache", "concurrent-downloads"),
    *("keyring-provider", "allow-insecure-host", "native-tls", "system-certs", "http-proxy", "https-proxy", "no-proxy"),
    *("python-downloads", "python-downloads-json-url", "python-install-mirror", "preview", "preview-features"),
)
# These apply to an install, except for their entries about jax itself.
_REQUIREMENTS = ("override-dependencies", "constraint-dependencies", "exclude-dependencies", "dependency-metadata")
# What a project may need in order to install at all, and how its files get there.
_INSTALLING = (
    *_REQUIREMENTS,
    *("build-constraint-dependencies", "extra-build-dependencies", "extra-build-variables", "config-settings"),
    *("config-settings-package", "no-build", "no-build-package", "only-binary", "no-sources", "no-sources-package"),
    *("prerelease", "link-mode", "compile-bytecode", "concurrent-builds", "concurrent-installs"),
)
# The variables of the same kind as _SOURCES whose names are not those of a setting.
_SOURCE_VARIABLES = re.compile(
    r"UV_(INDEX_.*|DEFAULT_INDEX|INSECURE_HOST|HTTP_.*|REQUEST_TIMEOUT|LOCK_TIMEOUT|CREDENTIALS_DIR|GIT_LFS"
    r"|PYTHON_INSTALL_DIR|PYTHON_CACHE_DIR|.*_ENDPOINT_URL|.*_TOKEN|API_KEY)"
)


def _allowed(installing: bool) -> tuple[str, ...]:
    return (*_SOURCES, *_INSTALLING) if installing else _SOURCES


def _project_settings() -> tuple[Path, Settings]:
    """Returns the folder and the uv settings of the nearest project. A workspace's root overrides its members."""
    start, found = Path(os.environ.get("UV_PROJECT", ".")).resolve(), []
    for folder in (start, *start.parents):
        pyproject = folder / "pyproject.toml"
        tool = read_toml(pyproject).get("tool") if pyproject.is_file() else None
        table = tool.get("uv") if isinstance(tool, dict) else None
        settings = read_toml(folder / "uv.toml") if (folder / "uv.toml").is_file() else table
        if isinstance(table, dict) and "workspace" in table:
            return folder, settings or {}
        if isinstance(settings, dict):
            found.append((folder, settings))
    return found[0] if found else (start, {})


def _files() -> Iterator[tuple[Path, Settings]]:
    """Yields the folder and the settings of each file that uv would read: the project's, the user's, the system's."""
    if chosen := os.environ.get("UV_CONFIG_FILE"):
        yield Path(chosen).absolute().parent, read_toml(chosen)
        return
    if is_on("UV_NO_CONFIG"):
        return
    yield _project_settings()
    user = [os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"]
    system = [*(os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":"), "/etc"]
    for folders in (user, [] if is_on("UV_NO_SYSTEM_CONFIG") else system):
        paths = [Path(folder, "uv", "uv.toml").absolute() for folder in folders]
        if path := next((path for path in paths if os.access(path, os.R_OK)), None):
            yield path.parent, read_toml(path)


def _located(location: Any, folder: Path) -> Any:
    """Returns an index, or a list of them, with relative paths made absolute and any cutoff date removed."""
    if isinstance(location, list):
        return [_located(each, folder) for each in location]
    if isinstance(location, dict):
        index = {key: value for key, value in location.items() if key != "exclude-newer"}
        return {key: _located(value, folder) if key == "url" else value for key, value in index.items()}
    is_path = isinstance(location, str) and not re.match(r"[\w+]+:", location)
    return str(folder / location) if is_path else location


def _is_about_jax(entry: Any) -> bool:
    """Whether an entry is for jax or jaxlib. It may be a requirement, a package's metadata, or a table of changes."""
    if isinstance(entry, dict):
        return _is_about_jax(entry.get("name") or entry.get("package") or "")
    return bool(re.match(r"\s*(jax|jaxlib)(?![\w.-])", str(entry), re.IGNORECASE))


def _is_harmless(name: str, value: Any) -> bool:
    """Whether a setting's value may be kept. Pre-releases may be allowed, but a ban would keep a nightly jax out."""
    return name != "prerelease" or value == "allow"


def _kept(settings: Settings, folder: Path, installing: bool) -> Settings:
    kept: Settings = {}
    for name, value in settings.items():
        if name == "pip" and isinstance(value, dict):
            kept[name] = _kept(value, folder, installing)
        elif name not in _allowed(installing) or not _is_harmless(name, value):
            continue
        elif name in _LOCATIONS:
            kept[name] = _located(value, folder)
        elif name in _REQUIREMENTS and isinstance(value, list):
            kept[name] = [entry for entry in value if not _is_about_jax(entry)]
        else:
            kept[name] = value
    return kept


def _merged(first: Any, second: Any) -> Any:
    """Merges two settings as uv does: lists are concatenated, and otherwise the first wins."""
    if isinstance(first, dict) and isinstance(second, dict):
        return second | {name: _merged(value, second.get(name)) for name, value in first.items()}
    if isinstance(first, list) and isinstance(second, list):
        return first + second
    return first


def uv_settings(installing: bool = False) -> Settings:
    """The contents of one uv.toml that stands in for all of the user's files."""
    settings: Settings = {}
    for folder, of_file in _files():
        settings = _merged(settings, _kept(of_file, folder, installing))
    return settings


def uv_variables(installing: bool = False) -> dict[str, str]:
    """Returns this process's environment variables, without the uv variables that must not apply."""

    def applies(variable: str, value: str) -> bool:
        if not variable.startswith("UV_") or _SOURCE_VARIABLES.fullmatch(variable):
            return True
        name = variable.removeprefix("UV_").lower().replace("_", "-")
        if name == "build-constraint":
            return installing
        return name in _allowed(installing) and _is_harmless(name, value)

    return {variable: value for variable, value in os.environ.items() if applies(variable, value)}


def is_set(*names: str) -> bool:
    """Whether the user's files give one of these settings a value, for uv as a whole or for `uv pip`."""
    settings = uv_settings()
    return any(settings.get(name) or settings.get("pip", {}).get(name) for name in names)


def changes_to_requirements() -> list[Any]:
    """Returns the overrides, constraints and similar settings. A cached environment is keyed on them."""
    settings = uv_settings(installing=True)
    return [settings.get(name) for name in _REQUIREMENTS]
