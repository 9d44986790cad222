"""A variant is one case on one mesh in one mode. It has an id, and is small enough to send to a worker."""

from __future__ import annotations

import functools
import hashlib
import importlib
import importlib.util
import inspect
import shlex
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from shardcheck.meshes import CATALOGUE, MeshSpec

from ..generators.library.trial import Trial
from ..generators.programs.model import Program
from ..generators.stacks.model import Stack
from .labels import Arguments, rows_of_each

MODES = ("jit", "eager", "jit-bare", "eager-bare")
RUN_COMMAND = ("shardcheck", "run")
DRAWN = "drawn"  # In an id, in place of a mesh that each example draws for itself.


@dataclass(frozen=True, eq=False)
class CaseOptions:
    """The arguments that were passed to `case`."""

    modes: tuple[str, ...]
    where: Callable[[MeshSpec], Any] | None
    meshes: tuple[MeshSpec, ...]
    each: Any
    full: bool
    timeout: float | None
    mesh_strategy: Any = None
    parameters: dict[str, Arguments] = field(default_factory=lambda: {"": Arguments()})

    @functools.cache  # noqa: B019 (options live as long as their case)
    def table(self, mesh: MeshSpec | None, full: bool) -> dict[str, Arguments]:
        """Return the method's extra arguments by label: the value of `each`, and then absl's parameters."""
        if self.each is None:
            return self.parameters
        rows = rows_of_each(self.each(mesh, full) if callable(self.each) else self.each)
        return {
            "-".join(filter(None, (label, more))): Arguments(row.args + further.args, further.kwargs)
            for label, row in rows.items()
            for more, further in self.parameters.items()
        }


@functools.cache
def load_module(file: str, name: str = "") -> ModuleType:
    """Import a file by module name if that name leads to it, so that relative imports work, or else by path."""
    try:
        spec = importlib.util.find_spec(name) if name not in ("", "__main__") else None
    except (ImportError, ValueError):
        spec = None
    if spec and spec.origin and Path(spec.origin).resolve() == Path(file):
        return importlib.import_module(name)
    spec = importlib.util.spec_from_file_location(f"_suite_{hashlib.sha256(file.encode()).hexdigest()[:12]}", file)
    assert spec and spec.loader
    if str(Path(file).parent) not in sys.path:
        sys.path.append(str(Path(file).parent))
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def suites_in(module: ModuleType) -> list[Any]:
    """Return the `Suite` classes that the module defines itself."""
    classes = [value for value in vars(module).values() if isinstance(value, type)]
    return [value for value in classes if hasattr(value, "_own_cases") and value.__module__ == module.__name__]


def is_property(function: Any) -> bool:
    return hasattr(function, "hypothesis")


def as_written(function: Any) -> Any:
    """Return the method that `@given` wraps, or the function itself if it has no `@given`."""
    return function.hypothesis.inner_test if is_property(function) else function


@dataclass(frozen=True)
class Variant:
    """One case on one mesh in one mode, with one value for each of its parameters.

    Attributes:
        full_only: Only `--full` runs this variant.
        beyond_default: The mesh or the parameters are not the case's default ones, so no outcome is recorded for it.
        is_spare: The default run leaves this variant out. See `Suite.one_mesh_in`.
    """

    file: str
    module: str
    suite: str
    method: str
    family: str
    mesh: MeshSpec | None
    mode: str
    label: str
    full_only: bool
    beyond_default: bool
    is_spare: bool = field(default=False, compare=False)

    @property
    def name(self) -> str:
        """The method's name without `test_`."""
        return self.method.removeprefix("test_")

    @property
    def tag(self) -> str:
        """The part of the id in brackets: the mesh, the mode and the label."""
        return "-".join(filter(None, (self.mesh.name if self.mesh else DRAWN, self.mode, self.label)))

    @property
    def case(self) -> str:
        """The case's name, such as `rank/scalar`."""
        return f"{self.family}/{self.name}"

    @functools.cached_property
    def id(self) -> str:
        """The variant's id, such as `rank/scalar[2-jit]`."""
        return f"{self.case}[{self.tag}]"

    def suite_class(self) -> Any:
        """Import and return the `Suite` that defines the case."""
        if "<locals>" in self.suite:
            raise TypeError(f"a worker cannot import {self.suite}: define the Suite at the top level of its file")
        return functools.reduce(getattr, self.suite.split("."), load_module(self.file, self.module))

    def function(self) -> Any:
        """Return the case's method."""
        return self.suite_class()._cases[self.method]

    def options(self) -> CaseOptions:
        """Return the arguments that were passed to `case`."""
        return self.function().shardcheck_options

    def row(self) -> Arguments:
        """Return the extra arguments with which the method is called."""
        return self.options().table(self.mesh, self.full_only)[self.label]

    def program(self) -> Program | None:
        """Return the program of a `program_case`, or None for any other case."""
        if not getattr(self.function(), "returns_program", False):
            return None
        return self.function()(self.suite_class()(), self.mesh, *self.row().args, **self.row().kwargs)

    def stack(self) -> Stack | None:
        """Return the stack of a `stack_case`, or None for any other case."""
        if not getattr(self.function(), "returns_stack", False):
            return None
        return self.function()(self.suite_class()(), *self.row().args)

    def trial(self) -> Trial | None:
        """Return the library call of a `trial_case`, or None for any other case."""
        arguments = self.row().args
        return arguments[0] if arguments and isinstance(arguments[0], Trial) else None

    def promise(self) -> str:
        """Return what the case checks, which is the first paragraph of its docstring."""
        return " ".join((inspect.getdoc(self.function()) or "").partition("\n\n")[0].split())

    def command(self, start: Sequence[str] = RUN_COMMAND) -> str:
        """Return the shell command that runs this variant alone."""
        words = [*start, "-k", self.id]
        if self.mesh and self.mesh not in CATALOGUE:
            words += ["--mesh", self.mesh.name]
        if self.full_only:
            words.append("--full")
        return shlex.join(words)
