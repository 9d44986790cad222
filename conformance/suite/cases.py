"""`Suite` and `case`, with which conformance cases are written."""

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
NO_VARIANTS = "has no variants: its where= rejects every mesh, or its each= is empty"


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
    """Mark a method of a `Suite` as a case, which runs on every mesh in every mode.

    The method's docstring says what the case checks, and `shardcheck list` prints it. You can put Hypothesis's `@given`
    and absl's `parameters`, `named_parameters` and `product` above or below this decorator.

    Args:
        function: The method. It takes `self`, `on`, and then any further arguments.
        modes: The modes to run in, out of `jit`, `eager`, `jit-bare` and `eager-bare`. The default is all four.
        where: A function that takes a `MeshSpec`, and returns whether the case applies to that mesh.
        meshes: The meshes to use instead of the default ones, as strings such as `"2x3"` or as `MeshSpec` objects.
            Unless you also give `where`, `--mesh` cannot run the case on any other mesh. With `@given`, this can be a
            Hypothesis strategy of meshes.
        each: The values for a third argument of the method, each of which makes a variant. Give a list, a dict from
            label to value, or a function of `(mesh, full)` that returns either.
        full: If true, the case runs only with `--full`.
        timeout: The time limit in seconds for one variant, or for one example of a Hypothesis case.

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
        raise ValueError(f"modes is {modes!r}, but should be a list of one or more of {MODES}")
    strategy = meshes if hasattr(meshes, "flatmap") else None
    fixed = () if strategy is not None else tuple(map(MeshSpec.of, listed_meshes(meshes)))
    table = list(each) if isinstance(each, Iterator) else each
    options = CaseOptions(tuple(modes), where, fixed, table, full, timeout, strategy)

    def mark(method: Any) -> Any:
        method_under(method).shardcheck_options = options
        return method

    return mark(function) if function else mark


def program_case(**options: Any) -> Callable:
    """Mark a method as a case that returns a `Program` for shardcheck to run and check.

    The method takes a `MeshSpec` in place of `on`. The options are those of `case`, except that the mode is always
    `jit`.
    """

    def mark(method: Any) -> Any:
        method_under(method).returns_program = True
        return case(method, modes=["jit"], **options)

    return mark


def stack_case(modes: Sequence[str] = ("jit",), **options: Any) -> Callable:
    """Mark a method as a case that takes a value of `each` and returns the `Stack` to check."""

    def mark(method: Any) -> Any:
        method.returns_stack = True
        return case(method, modes=modes, **options)

    return mark


def trial_case(each: Callable[[MeshSpec, bool], Any]) -> Callable:
    """Mark a method as a case in which each value of `each` is a `Trial` to check. The method needs no body."""
    return case(modes=["jit"], meshes=["3p"], each=each, timeout=300)


def several_axes(mesh: MeshSpec) -> bool:
    """Return whether the mesh has more than one axis. Use it as `case(where=several_axes)`."""
    return len(mesh.names) > 1


def several_devices(mesh: MeshSpec) -> bool:
    """Return whether the mesh has more than one device. Use it as `case(where=several_devices)`."""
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
    """The base class for conformance cases. It makes one test for each `case`, mesh and mode.

    Each test runs in a worker process, under `shardcheck run`, pytest and absltest alike, so define your subclass at
    the top level of its file. docs/writing-cases.md lists the assertions and the helpers of the `on` argument.

    Attributes:
        family: The part of each id before the slash. The default is the file's name without `test_` or `_test`.
        jax_options: The `jax.config` options to set while the cases run.
        processes: The minimum number of processes that the cases run on.
        one_mesh_in: If this is N, the default run tries each mode and parameter value of a case on only one mesh in N,
            in rotation, and on every mesh where it has triggered a known fault. To run the other variants, use
            `--full` or `--mesh`, or give a variant's whole id to `-k`.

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
            if name not in vars(cls) and hasattr(cls, name):  # Hide a mixin's method from test runners.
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
        if "[" in methodName:  # This instance only sends the case to a worker, which sets up its own instance.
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
        """Yield the variants of one case, and mark as spare those that `one_mesh_in` leaves out."""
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
        """Return the cases that have no variant on their default meshes, even with `--full`."""
        runs = lambda method: any(any(cls._variants_of(method, (), full)) for full in (False, True))
        return [f"{cls._family()}/{method.removeprefix('test_')}" for method in cls._cases if not runs(method)]


class StrictSuite(Suite):
    """A `Suite` in which implicit rank promotion (broadcasting to a higher rank) is an error."""

    jax_options: ClassVar[Mapping[str, Any]] = {"jax_numpy_rank_promotion": "raise"}


def _test_method(variant: Variant, function: Any) -> Callable[[Suite], None]:
    def test(self: Suite) -> None:
        __tracebackhide__ = True
        run_for_test_runner(variant)

    test.__doc__ = function.__doc__
    return test
