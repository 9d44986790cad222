"""Finds the built-in cases and the user's own."""

import difflib
import importlib
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType

from shardcheck.meshes import MeshSpec, parse_mesh

from ..errors import UsageError
from ..faults.outcomes import describe_error
from ..faults.results import case_of, family_of
from ..support.keywords import may_select
from ..support.shipped import CASES, cases_folder
from .cases import Suite
from .variants import Variant, load_module, suites_in


@dataclass
class Collection:
    """The cases that were found.

    Attributes:
        variants: The variants to run.
        spare: The variants that the default run leaves to `--full`, unless `-k` asks for them.
        idle: The names of the cases that have no variants.
        plain_files: The files that also have ordinary tests, which only pytest can run.
    """

    variants: list[Variant] = field(default_factory=list)
    spare: list[Variant] = field(default_factory=list)
    idle: list[str] = field(default_factory=list)
    plain_files: list[str] = field(default_factory=list)


def _has_plain_tests(module: ModuleType) -> bool:
    inherited = {base for suite in suites_in(module) for base in suite.__mro__}
    for name, value in vars(module).items():
        if isinstance(value, type) and value.__module__ == module.__name__ and value not in inherited:
            if any(member.startswith("test") for member in vars(value)):
                return True
        elif name.startswith("test") and callable(value):
            return True
    return False


def _shipped(keyword: str) -> Iterator[type[Suite]]:
    is_wanted = may_select(keyword)
    for file in sorted(cases_folder().glob("test_*.py")):
        if is_wanted(file.stem.removeprefix("test_")):
            yield from suites_in(importlib.import_module(f"{CASES}.{file.stem}"))


def _import_users(file: Path) -> ModuleType:
    try:
        return load_module(str(file.resolve()))
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # It may call sys.exit, or pytest.skip.
        frames = [each for each in traceback.extract_tb(error.__traceback__) if Path(each.filename) == file.resolve()]
        line = f", line {frames[-1].lineno}" if frames else ""
        raise UsageError(f"{file}{line} cannot be imported: {describe_error(error)}") from None


def _users(path: Path, plain_files: list[str]) -> list[type[Suite]]:
    if not path.is_dir() and not (path.is_file() and path.suffix == ".py"):
        raise UsageError(f"--suite {path}: there is no such Python file or folder")
    files = sorted({*path.rglob("test_*.py"), *path.rglob("*_test.py")}) if path.is_dir() else [path]
    modules = {str(file): _import_users(file) for file in files}
    suites = [suite for module in modules.values() for suite in suites_in(module)]
    for suite in suites:
        for name in dir(suite):
            if name.startswith("test") and callable(getattr(suite, name)) and "[" not in name:
                raise UsageError(f"{suite.__name__}.{name} would never run: decorate it with @shardcheck.case")
    if not any(suite._cases for suite in suites):
        raise UsageError(
            f"--suite {path} has no shardcheck.Suite with a case (a folder is searched for test_*.py): "
            "for ordinary tests, use --pytest"
        )
    plain_files += [file for file, module in modules.items() if _has_plain_tests(module)]
    return suites


def collect(
    meshes: Sequence[MeshSpec] = (),
    full: bool = False,
    paths: Sequence[str] = (),
    shipped: bool = True,
    keyword: str = "",
) -> Collection:
    """Find the variants of the built-in cases (if `shipped`) and of the user's cases in `paths`.

    To save time, built-in families that `keyword` cannot select are not imported. With `paths` they all are, so that an
    id that is defined twice is noticed.
    """
    collection, found = Collection(), dict[str, Variant]()
    suites = list(_shipped("" if paths else keyword)) if shipped else []
    suites += [suite for path in paths for suite in _users(Path(path), collection.plain_files)]
    for suite in dict.fromkeys(suites):
        try:
            variants = list(suite._variants(list(dict.fromkeys(meshes)), full))
        except Exception as error:
            raise UsageError(f"a where= or each= function in {suite.__name__} raised {describe_error(error)}") from None
        collection.idle += suite._idle_cases()
        for variant in variants:
            other = found.setdefault(variant.id, variant)
            if other is not variant:
                raise UsageError(
                    f"{variant.case} is defined by both {other.suite} in {other.file} and {variant.suite} in "
                    f'{variant.file}: rename one, or give its Suite another `family = "..."`'
                )
    collection.variants = [variant for variant in found.values() if not variant.is_spare]
    collection.spare = [variant for variant in found.values() if variant.is_spare]
    return collection


def find_variant(case_id: str, paths: Sequence[str] = ()) -> Variant:
    """Return the variant with this id. An id names its mesh, so it is found even if only `--mesh` runs it."""
    try:
        meshes = [parse_mesh(case_id.partition("[")[2].partition("-")[0])]
    except ValueError:
        meshes = []
    own_family = f"{family_of(case_id)}/" if family_of(case_id).isidentifier() else ""
    for full in (False, True):
        for variant in collect(meshes if full else (), full, paths, keyword=own_family).variants:
            if variant.id == case_id:
                return variant
    variants = collect(paths=paths).variants + (collect(meshes, True, paths).variants if meshes else [])
    siblings = [variant.id for variant in variants if variant.case == case_of(case_id)]
    if siblings:
        closest = difflib.get_close_matches(case_id, siblings[:500], 1, 0)[0]
        raise UsageError(f"unknown case id {case_id!r}: name one variant of the case, such as {closest!r}")
    similar = difflib.get_close_matches(case_of(case_id), {variant.case for variant in variants}, 1)
    hint = f"did you mean {similar[0]}? " if similar else ""
    raise UsageError(f"unknown case id {case_id!r}: {hint}`shardcheck list --variants` shows all ids")
