"""What each jax release has. A feature may be missing only where this file says so."""

import contextlib
import functools
import importlib
import os
import pkgutil
import re
from collections.abc import Iterator
from types import ModuleType
from typing import Any
from unittest import SkipTest

import jax

from ..support.imports import installed_version

# For the first name given to `need`: the first release on which it must find one of its names, and the first on
# which it need not. A name that is not listed belongs to every release.
LIFETIMES = {
    "jax.device_put_replicated": ("0", "0.10.0"),
    "jax.device_put_sharded": ("0", "0.10.0"),
    "jax.experimental.colocated_python.colocated_cpu_devices": ("0.4.36", None),
    "jax.experimental.colocated_python.colocated_python": ("0.4.36", None),
    "jax.experimental.layout.with_layout_constraint": ("0.6.1", None),
    "jax.experimental.maps.xmap": ("0", "0.4.31"),
    "jax.lax.pcast": ("0.8.2", None),
    "jax.make_mesh": ("0.4.33", None),
    "jax.set_mesh": ("0.5.0", None),
    "jax.sharding.AbstractMesh": ("0.4.33", None),
    "jax.sharding.AxisType": ("0.5.3", None),
    "jax.sharding.auto_axes": ("0.7.0", None),
    "jax.sharding.explicit_axes": ("0.7.0", None),
    "jax.sharding.get_mesh": ("0.8.1", None),
    "jax.sharding.no_collectives": ("0.12.0", None),
    "jax.sharding.reshard": ("0.5.1", None),
    "jax.sharding.use_abstract_mesh": ("0.7.2", None),
    "jax.smap": ("0.7.0", None),
}
# From these on, a value's type says which manual axes it varies over, and which Explicit axes split it.
FIRST_WITH_VARYING_TYPES = "0.6.1"
FIRST_WITH_EXPLICIT_TYPES = "0.7.1"


class MissingFeature(RuntimeError):
    """A release lacks something that it should have."""


class NotInstalled(SkipTest):
    """Skips a case because an optional library is not installed, which says nothing about the jax release."""


def _numbers(version: str) -> list[int]:
    """Returns the first three numbers of a version, so that a nightly counts as the release that it leads to."""
    return [int(part) for part in re.findall(r"\d+", version)[:3]]


def since(release: str) -> bool:
    """Whether the installed jax is this release or a later one.

    Cases use it for deliberate changes in jax. Probing for the behaviour would accept either one on any release.
    """
    return _numbers(jax.__version__) >= _numbers(release)


def skip_before(release: str, feature: str) -> None:
    if not since(release):
        raise SkipTest(f"jax before {release} lacks {feature}")


def find(*paths: str) -> Any:
    """Returns the first of these dotted names that this release has, or None. It imports modules as needed."""
    for path in paths:
        with contextlib.suppress(ImportError, AttributeError):
            return pkgutil.resolve_name(path)
    return None


def need(*paths: str) -> Any:
    """Like `find`. A missing feature skips the case on the releases that may lack it, and fails it on the others."""
    found = find(*paths)
    if found is not None:
        return found
    first, end = LIFETIMES.get(paths[0], ("0", None))
    if since(first) and not (end and since(end)):
        raise MissingFeature(f"jax {jax.__version__} has no {paths[0]}, but should have it")
    raise SkipTest(f"jax {jax.__version__} has no {paths[0]}")


@functools.cache
def _imported(name: str) -> ModuleType | Exception:
    """Imports a module, or returns the error. The result is cached, because a second attempt fails differently."""
    if name == "keras":
        os.environ["KERAS_BACKEND"] = "jax"
    try:
        return importlib.import_module(name)
    except Exception as error:
        return error


def library(name: str, oldest: str = "0", must_import: bool = False) -> Any:
    """Imports an optional library, and skips the case unless version `oldest` or later is installed.

    If the library is installed but cannot be imported, its family's case `imports` fails, and the others are skipped.
    """
    package = name.replace("orbax.", "orbax-").partition(".")[0]
    version = installed_version(package)
    if version is not None and _numbers(version) < _numbers(oldest):
        raise SkipTest(f"this needs {package} {oldest} or later")
    module = _imported(name)
    if not isinstance(module, Exception):
        return module
    if version is None and isinstance(module, ModuleNotFoundError) and f"{name}.".startswith(f"{module.name}."):
        raise NotInstalled(f"{package} is not installed")
    broken = f"{name} {version} cannot be imported"
    if must_import:
        raise ImportError(f"{broken}: {type(module).__name__}: {module}") from module
    raise SkipTest(f"{broken}: see {name.partition('.')[0]}/imports")


@contextlib.contextmanager
def configured(**options: Any) -> Iterator[None]:
    """Sets jax options inside a `with` block. Options that this release lacks are ignored."""
    before = {name: getattr(jax.config, name) for name in options if hasattr(jax.config, name)}
    try:
        for name in before:
            jax.config.update(name, options[name])
        yield
    finally:
        for name, value in before.items():
            jax.config.update(name, value)
