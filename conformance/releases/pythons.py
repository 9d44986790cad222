"""Finds the Pythons on this machine."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from ..errors import UsageError

OLDEST = (3, 11)
Version = tuple[int, int]


def version_of(python: str | Path) -> Version | None:
    """Returns a Python's version, or None if it does not run, as with the shim of an inactive pyenv Python."""
    try:
        code = "import sys; print(*sys.version_info[:2])"
        major, minor = subprocess.run([python, "-c", code], capture_output=True, text=True, timeout=30).stdout.split()
        return int(major), int(minor)
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return None


def chosen_python(text: str) -> tuple[Version, str]:
    """Resolves the value of `--python`, which is a path, a command, or a version such as 3.12."""
    if re.fullmatch(r"3\.\d+", text):
        wanted = (3, int(text[2:]))
        found = wanted, installed_pythons().get(wanted, text)  # uv fetches a version that is not here.
    else:
        path = shutil.which(text)
        version = version_of(path) if path else None
        if path is None or version is None:
            raise UsageError(f"--python {text}: this is not a working Python; give a path or a version such as 3.12")
        found = version, path
    if found[0] < OLDEST:
        raise UsageError(f"--python {text}: shardcheck needs Python 3.11 or later")
    return found


def installed_pythons() -> dict[Version, str]:
    """Returns one Python for each minor version, from this process, PATH, pyenv and uv."""
    found: dict[Version, str] = {(sys.version_info.major, sys.version_info.minor): sys.executable}
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"), "versions")
    managed = Path(os.environ.get("UV_PYTHON_INSTALL_DIR", Path.home() / ".local/share/uv/python"))
    folders = [*map(Path, os.get_exec_path()), *sorted(pyenv.glob("*/bin")), *sorted(managed.glob("*/bin"))]
    for path in (path for folder in folders for path in sorted(folder.glob("python3.*"))):
        minor = re.fullmatch(r"python3\.(\d+)", path.name)
        version = (3, int(minor[1])) if minor else None
        if version and version >= OLDEST and version not in found and version_of(path) == version:
            found[version] = str(path)
    return found
