"""A cached virtual environment for each jax release.

An environment holds jax and shardcheck's dependencies, but not shardcheck: a link leads to the running copy. So a
wheel and a checkout work alike, and a cached environment never runs stale cases.
"""

import contextlib
import fcntl
import hashlib
import importlib.resources
import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..errors import NothingTested, UsageError
from ..support.files import make_folder, write_text
from ..workers.commands import run_command
from .index import Unresolvable, newest_jax, resolved, uv
from .installed import installed_in, why_not_installed
from .naming import Release
from .pythons import chosen_python, installed_pythons
from .uv_settings import changes_to_requirements

_DEPENDENCIES = ("absl-py", "cloudpickle", "flatbuffers", "hypothesis", "msgspec", "packaging", "psutil", "pytest")
_READY = "shardcheck-environment.json"


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "shardcheck")
    return Path(os.environ.get("SHARDCHECK_CACHE", default)).resolve() / "environments"


def cached_environments() -> list[Path]:
    return sorted(lock.with_suffix("") for lock in cache_folder().glob("*.lock") if lock.with_suffix("").is_dir())


def is_ready(folder: Path) -> bool:
    return (
        (folder / _READY).exists()
        and (folder / "bin/python").exists()
        and any(folder.glob("lib/*/site-packages/jax/version.py"))
    )


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def remove_environment(folder: Path) -> None:
    with _locked(folder):
        (folder / _READY).unlink(missing_ok=True)
        shutil.rmtree(folder)


def _candidate_pythons(python: str | None) -> list[str]:
    if python:
        return [chosen_python(python)[1]]
    found = installed_pythons()
    # 3.12 runs every release from 0.4.30 on, so that releases differ in jax alone. uv can fetch one as a last resort.
    pythons = [found[version] for version in sorted(found, key=lambda v: (v != (3, 12), v < (3, 12), v))]
    return pythons if (3, 12) in found else [*pythons, "3.12"]


def _is_project(extra: str) -> bool:
    return extra.startswith("/") and Path(extra.partition("[")[0]).is_dir()


def _install(folder: Path, requirements: Sequence[str], overrides: Sequence[str] = ()) -> None:
    """Installs requirements into an environment. A local project is editable, so that it is never a stale build."""
    # A project may depend on shardcheck, which is linked and not installed.
    write_text(folder / "overrides.txt", "\n".join(['shardcheck; sys_platform == "none"', *overrides]))
    options = ["-q", "--python", str(folder / "bin/python"), "--override", (folder / "overrides.txt").as_uri()]
    for name in ("jaxlib", "numpy", "scipy"):  # One option each: uv before 0.10 takes no list.
        options += ["--only-binary", name]
    for project in filter(_is_project, requirements):
        options += ["--editable", project]
    uv("pip", "install", *options, "--", *(part for part in requirements if not _is_project(part)))


def _pair_nightly(folder: Path, release: Release) -> None:
    jax = installed_in(folder, "jax")
    if jax.is_devrelease and not any("jaxlib" in part.lower() for part in release.requirements):
        try:
            _install(folder, [f"jaxlib=={jax.public}"])
        except Unresolvable:
            used = installed_in(folder, "jaxlib")
            print(f"The index has no jaxlib {jax.public}, so jax {jax} runs on jaxlib {used}.", file=sys.stderr)


def _fill(folder: Path, release: Release, extras: Sequence[str]) -> None:
    requirements = [*release.requirements, *_DEPENDENCIES, *extras]
    try:
        _install(folder, requirements)
    except Unresolvable:
        if not extras or not release.version:
            raise
        # The question is whether the project could move to this release, so its own pin must not stand in the way.
        versions = resolved("\n".join(release.requirements), "--python-version", _python_version(folder))
        _install(folder, requirements, [f"{name}=={versions[name]}" for name in ("jax", "jaxlib")])
        print(
            f"A package from --with does not allow jax {release.version}, but is tested on that release anyway.",
            file=sys.stderr,
        )
    _pair_nightly(folder, release)


def _python_version(folder: Path) -> str:
    return next(folder.glob("lib/python*")).name.removeprefix("python")


def _build(folder: Path, release: Release, extras: Sequence[str], python: str | None) -> None:
    complaint = ""
    for interpreter in _candidate_pythons(python):
        shutil.rmtree(folder, ignore_errors=True)
        try:
            uv("venv", "-q", "--no-project", "--python", interpreter, str(folder))
            _fill(folder, release, extras)
            if problem := why_not_installed(folder, release):
                raise NothingTested(problem)
        except Unresolvable as error:
            complaint = complaint or str(error)
            if release.version and newest_jax(f"=={release.version}", nightly=True) is None:
                raise UsageError(f"the index has no jax {release.version}; its latest is {newest_jax()}") from None
        except NothingTested:
            if not complaint:
                raise
        else:
            write_text(folder / _READY, json.dumps({"release": release.name}))
            return
    raise NothingTested(
        f"{release.name} could not be installed for any Python that was tried: choose one with --python. "
        f"uv said: {complaint}"
    )


def _require_unshadowed(folder: Path) -> None:
    for name in ("jax", "jaxlib"):
        code = f"import importlib.util; print(importlib.util.find_spec({name!r}).origin)"
        with child_variables() as variables:
            origin = run_command([folder / "bin/python", "-P", "-c", code], variables=variables).output.strip()
        if not Path(origin).is_relative_to(folder):
            raise NothingTested(f"{origin} would be imported in place of the release's {name}: check PYTHONPATH")


def environment_for(release: Release, extras: Sequence[str] = (), python: str | None = None) -> Path:
    """Returns the Python of a release's environment, which is built first if necessary.

    A cached environment is built again if it is incomplete, if the release is not pinned, or if an extra is a local
    project or a URL.
    """
    requirements = [*release.requirements, *_DEPENDENCIES, *sorted(extras)]
    archives = [Path(part) for part in requirements if part.startswith("/") and Path(part).is_file()]
    stamps = [(file.stat().st_size, file.stat().st_mtime_ns) for file in archives]
    key = repr([requirements, python, stamps, changes_to_requirements()])
    folder = make_folder(cache_folder()) / f"{release.name}-{hashlib.sha256(key.encode()).hexdigest()[:8]}"
    pinned = release.version or all(
        part.startswith("/") or re.search(r"==[^*]*$", part) for part in release.requirements
    )
    can_move = not pinned or any(_is_project(extra) or "://" in extra for extra in extras)
    with _locked(folder):
        if can_move or not is_ready(folder) or why_not_installed(folder, release):
            print(f"Building an environment for {release.name}", file=sys.stderr)
            try:
                _build(folder, release, extras, python)
            except BaseException:
                shutil.rmtree(folder, ignore_errors=True)
                raise
    _require_unshadowed(folder)
    return folder / "bin/python"


@contextlib.contextmanager
def child_variables() -> Iterator[dict[str, str]]:
    """Yields environment variables under which another Python imports this copy of shardcheck.

    The other packages of the current environment stay hidden from it.
    """
    with tempfile.TemporaryDirectory() as folder:
        package = Path(folder, "shardcheck")
        package.mkdir()
        homes = {
            entry.name: entry for entry in Path(__file__).resolve().parents[1].iterdir() if entry.name != "__pycache__"
        }
        for name in ("cases", "meshes"):  # In a checkout these lie beside the rest.
            homes[name] = Path(str(importlib.resources.files(f"shardcheck.{name}")))
        for name, home in homes.items():
            (package / name).symlink_to(home)
        variables = {name: value for name, value in os.environ.items() if name not in ("VIRTUAL_ENV", "PYTHONHOME")}
        variables.pop("PYTHONDONTWRITEBYTECODE", None)  # Or every worker would compile jax's source again.
        yield {**variables, "PYTHONPATH": os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))}
