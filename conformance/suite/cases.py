"""`Suite` and `case`: how cases are written."""

from __future__ import annotations

import dataclasses
import inspect
import re
import unittest
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from absl.testing import parameterized

from shardcheck.meshes import CATALOGUE, MeshSpec
from shardcheck.meshes.spec import listed_meshes

from ..faults.occurrences import faults_seen_in
from .asserts import Asserts
from .labels import Parameterized, method_under, rows_of_parameters
from .runners import run_for_test_runner, selection
from .variants import MODES, CaseOptions, Variant, as_written, is_property

JIT = ("jit", "jit-bare")
EAGER = ("eager", "eager-bare")
NAMED = ("jit", "eager")
BARE = ("jit-bare", "eager-bare")
NO_VARIANTS = "has no variants: its where= keeps no mesh, or its each= is empty"


def case(
    function: Callable | None = None,
    *,
    modes: Sequence[str] = MODES,
    where: Callable[[MeshSpec], Any] | None = None,
    meshes: Any = (),
    each: Mapping[str, Any] | Iterable[Any] | Callable[[MeshSpec, bool], Any] | None = None,
    full: bool = False,
    timeout: float | None = None,
) -> Any:
    """Marks a method of a `Suite` as a case, to run on every mesh in every mode. Its docstring is its promise.

    Hypothesis's `@given` and absl's `parameters`, `named_parameters` and `product` may stand above or below it.

    Args:
        function: The method. It takes `self`, `on`, and then any further arguments.
        modes: Some of `jit`, `eager`, `jit-bare` and `eager-bare`.
        where: A function of a `MeshSpec` that keeps the meshes that the case applies to.
        meshes: Texts such as `"2x3"`, or `MeshSpec`s, in place of the catalogue; without `where`, `--mesh` adds no
            others. Under `@given`, it may be a strategy of meshes.
        each: Values for a third argument: a list, a dict from label to value, or a function of `(mesh, full)` that
            returns either.
        full: Runs only under `--full`.
        timeout: Seconds for one variant, or for one example of a property.

    Raises:
        ValueError: A mode or a mesh is malformed.

    Example:
        >>> class Mine(Suite):
        ...     @case(modes=["jit"], each=(1, 2))
        ...     def test_doubling(self, on, rank):
        ...         x, spec = on.array(rank), on.spec(rank)
        ...         self.assertSharded(on.run(lambda a: on.constrain(a, spec) * 2, x), 2 * x, spec)
    """
    if not modes or not set(modes) <= set(MODES):
        raise ValueError(f"modes must be a list out of {MODES}, got {modes!r}")
    strategy = meshes if hasattr(meshes, "flatmap") else None
    fixed = () if strategy is not None else tuple(map(MeshSpec.of, listed_meshes(meshes)))
    table = list(each) if isinstance(each, Iterator) else each
    options = CaseOptions(tuple(modes), where, fixed, table, full, timeout, strategy)

    def mark(method: Any) -> Any:
        method_under(method).shardcheck_options = options
        return method

    return mark(function) if function else mark


def program_case(**options: Any) -> Callable:
    """A case whose method takes a `MeshSpec` in place of `on`, and returns the `Program` to check."""

    def mark(method: Any) -> Any:
        method_under(method).returns_program = True
        return case(method, modes=["jit"], **options)

    return mark


def stack_case(modes: Sequence[str] = ("jit",), **options: Any) -> Callable:
    """A case whose method takes only its value, and returns the `Stack` to check."""

    def mark(method: Any) -> Any:
        method.returns_stack = True
        return case(method, modes=modes, **options)

    return mark


def trial_case(each: Callable[[MeshSpec, bool], Any]) -> Callable:
    """A case whose method is only its promise: each value is a `Trial` to check."""
    return case(modes=["jit"], meshes=["3p"], each=each, timeout=300)


def several_axes(mesh: MeshSpec) -> bool:
    """A `where=` for meshes with more than one axis."""
    return len(mesh.names) > 1


def several_devices(mesh: MeshSpec) -> bool:
    """A `where=` for meshes with more than one device."""
    return mesh.size > 1


def _cases_among(members: Mapping[str, Any]) -> dict[str, Any]:
    cases = {}
    for name, member in members.items():
        method = method_under(member)
        if hasattr(method, "shardcheck_options"):
            if isinstance(member, Parameterized):
                rows = rows_of_parameters(member)
                method.shardcheck_options = dataclasses.replace(method.shardcheck_options, parameters=rows)
            if method.shardcheck_options.mesh_strategy is not None and not is_property(method):
                raise ValueError(f"{name} draws its meshes, so it needs @given: add @given(st.data())")
            cases[name] = method
    return cases


class _CasesApart(parameterized.TestGeneratorMetaclass):
    """Takes the cases out of a class's body, before absl makes plain tests of the parameterized ones."""

    def __new__(cls, name: str, bases: tuple[type, ...], members: dict[str, Any]) -> Any:
        own = _cases_among(members)
        others = {key: member for key, member in members.items() if key not in own}
        return super().__new__(cls, name, bases, {**others, "_own_cases": own})


class Suite(Asserts, parameterized.TestCase, metaclass=_CasesApart):
    """Makes one test for each `case`, mesh and mode. Each runs in a worker process, whatever runs the tests.

    Define it at the top level of its file. docs/writing-cases.md lists its assertions and what `on` gives.

    Attributes:
        family: The first part of its ids. Default: the file's name, less `test_` or `_test`.
        jax_options: Options of `jax.config` for its cases.
        processes: Its cases run over at least this many processes.
        one_mesh_in: The default run takes each mode and row of a case on only one of so many meshes, in rotation, and
            wherever it has shown a known fault. `--full`, `--mesh` and a variant's id bring back the others.

    Example:
        >>> class Mine(Suite):
        ...     @case
        ...     def test_placed(self, on):
        ...         x, spec = on.array(rank=2), on.spec(rank=2)
        ...         self.assertSharded(on.put(x, spec), x, spec)
    """

    family: ClassVar[str] = ""
    jax_options: ClassVar[Mapping[str, Any]] = {}
    processes: ClassVar[int] = 1
    one_mesh_in: ClassVar[int] = 1
    reached_a_check = False
    _own_cases: ClassVar[dict[str, Callable]]
    _cases: ClassVar[dict[str, Any]] = {}
    _file: ClassVar[str] = ""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls._cases = {}
        for base in reversed(cls.__mro__):
            cls._cases |= vars(base).get("_own_cases") or _cases_among(vars(base))
        if not cls._cases:
            return
        for name in cls._cases:
            if name not in vars(cls) and hasattr(cls, name):  # From a plain mixin, where test runners would find it.
                setattr(cls, name, None)
        example = next(iter(cls._own_cases.values()), None)
        cls._file = str(Path(inspect.getfile(inspect.unwrap(as_written(example)) if example else cls)).resolve())
        for variant in cls._variants(*selection()):
            if not variant.is_spare:
                setattr(cls, f"test_{variant.name}[{variant.tag}]", _test_method(variant, cls._cases[variant.method]))
        for name in cls._idle_cases():
            skipped = unittest.skip(f"{name} {NO_VARIANTS}")(lambda self: None)
            setattr(cls, f"test_{name.partition('/')[2]}[none]", skipped)

    def __init__(self, methodName: str = "runTest"):
        super().__init__(methodName)
        self.refusals = []
        if "[" in methodName:  # This instance only passes the case on: the worker's instance is the one to set up.
            vars(self).update(setUp=lambda: None, tearDown=lambda: None)

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("assert"):
            self.reached_a_check = True
        return super().__getattribute__(name)

    @classmethod
    def _family(cls) -> str:
        return cls.family or re.sub(r"^test_|_test$", "", Path(cls._file).stem)

    @classmethod
    def _variants(cls, meshes: Sequence[MeshSpec] = (), full: bool = False) -> Iterator[Variant]:
        for method in cls._cases:
            yield from cls._variants_of(method, meshes, full)

    @classmethod
    def _variants_of(cls, method: str, meshes: Sequence[MeshSpec], full: bool) -> Iterator[Variant]:
        options: CaseOptions = cls._cases[method].shardcheck_options
        if options.full and not full:
            return
        home: Sequence[MeshSpec | None] = options.meshes or CATALOGUE
        if options.mesh_strategy is not None:
            home = [None]
        pinned, place = options.meshes and not options.where, (cls._file, cls.__module__, cls.__qualname__, method)
        taken = [mesh for mesh in meshes if mesh in home or not pinned] if meshes else home
        taken = [mesh for mesh in taken if not (mesh and options.where) or options.where(mesh)]
        turns = 1 if meshes or full else min(cls.one_mesh_in, len(taken))
        for number, mesh in enumerate(taken):
            usual = options.table(mesh, False)
            for label in options.table(mesh, True) if full else usual:
                full_only, beyond = options.full or label not in usual, mesh not in home or label not in usual
                for turn, mode in enumerate(options.modes, zlib.crc32(f"{method} {label}".encode()) + number):
                    variant = Variant(*place, cls._family(), mesh, mode, label, full_only, beyond)
                    is_spare = turn % turns and not faults_seen_in(variant.id)
                    yield dataclasses.replace(variant, is_spare=True) if is_spare else variant

    @classmethod
    def _idle_cases(cls) -> list[str]:
        """The cases that would run nowhere, unless on a mesh of the user's."""
        runs = lambda method: any(any(cls._variants_of(method, (), full)) for full in (False, True))
        return [f"{cls._family()}/{method.removeprefix('test_')}" for method in cls._cases if not runs(method)]


class StrictSuite(Suite):
    """A `Suite` in which broadcasting to a higher rank is an error."""

    jax_options: ClassVar[Mapping[str, Any]] = {"jax_numpy_rank_promotion": "raise"}


def _test_method(variant: Variant, function: Any) -> Callable[[Suite], None]:
    def test(self: Suite) -> None:
        __tracebackhide__ = True
        run_for_test_runner(variant)

    test.__doc__ = function.__doc__
    return test
