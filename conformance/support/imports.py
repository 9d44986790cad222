"""Finds which libraries are installed, and which library caused an error during an import."""

import functools
import importlib.metadata
import traceback
from dataclasses import dataclass
from pathlib import Path

_distributions = functools.cache(importlib.metadata.packages_distributions)


def installed_version(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def library_of(module: str) -> str:
    """Returns the name of the distribution that provides a module."""
    package = module.partition(".")[0]
    return _distributions().get(package, [package])[0]


@dataclass(frozen=True)
class BrokenLibrary:
    name: str
    module: str
    error: BaseException

    def __str__(self) -> str:
        library = f"{self.name} {installed_version(self.name) or ''}".strip()
        return f"{library} cannot be imported: {type(self.error).__name__}: {self.error} (in {self.module})"[:4000]


def _modules_being_imported(error: BaseException, own_file: Path | None) -> list[str]:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_code.co_name == "<module>"]
    files = {frame.f_globals.get("__name__", ""): Path(frame.f_code.co_filename) for frame in frames}
    return [name for name, file in files.items() if file.is_file() and file != own_file and file.name != "conftest.py"]


def broken_library(error: BaseException | None, own_file: Path | None = None) -> BrokenLibrary | None:
    """Returns the innermost library that was being imported when this error, or one of its causes, was raised."""
    while error is not None and not _modules_being_imported(error, own_file):
        error = error.__cause__ or error.__context__
    if not isinstance(error, Exception):
        return None
    module = _modules_being_imported(error, own_file)[-1]
    return BrokenLibrary(library_of(module), module, error)
