"""Verifies that an environment holds the jax that it is named for."""

import importlib.metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import parse_wheel_filename
from packaging.version import Version

from .naming import Release

_CAUSES = "a package from --with chose it, for example through [tool.uv.sources]; remove that source"


def _distribution(folder: Path, name: str) -> importlib.metadata.Distribution | None:
    found = sorted(folder.glob(f"lib/*/site-packages/{name}-*.dist-info"))
    return importlib.metadata.Distribution.at(found[0]) if found else None


def installed_in(folder: Path, name: str) -> Version:
    distribution = _distribution(folder, name)
    assert distribution is not None
    return Version(distribution.version)


def _as_requirement(text: str) -> Requirement:
    if text.startswith("/"):
        name, version, _, _ = parse_wheel_filename(Path(text).name)
        return Requirement(f"{name}=={version}")
    return Requirement(text)


def why_not_installed(folder: Path, release: Release) -> str:
    """Says how the installed jax or jaxlib differs from the requested one, or returns an empty string.

    If the release names no jaxlib, any jaxlib that its jax accepts will do.
    """
    wanted = {requirement.name.lower(): requirement for requirement in map(_as_requirement, release.requirements)}
    for name in ("jax", "jaxlib"):
        distribution = _distribution(folder, name)
        if distribution is None:
            return f"{name} was not installed: add it to the release, as in 'jax.whl + jaxlib.whl'"
        specifier = wanted.get(name, Requirement(name)).specifier
        if not specifier.contains(distribution.version, prereleases=True):
            return f"{name} {distribution.version} was installed, but should be {specifier}: {_CAUSES}"
        if release.version and distribution.read_text("direct_url.json"):
            return f"{name} {distribution.version} was not installed from the package index: {_CAUSES}"
        for requirement in map(Requirement, distribution.requires or ()):
            if requirement.name == "jaxlib" and not requirement.marker and release.version:
                wanted.setdefault("jaxlib", requirement)
    return ""
