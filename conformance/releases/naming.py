"""Parses the arguments of `releases` and `--with`: versions, wheels, requirements and local projects."""

import contextlib
import re
import sys
import urllib.parse
import urllib.request
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.version import InvalidVersion, Version

from ..errors import NothingTested, UsageError
from .index import OLDEST_JAX, is_offline, newest_jax


@dataclass(frozen=True)
class Release:
    """A jax to test. `version` is None if it was given as wheels or requirements."""

    name: str
    requirements: tuple[str, ...]
    version: Version | None = None

    @classmethod
    def of(cls, version: Version) -> "Release":
        # These bounds are missing from the release's own metadata.
        bounds = ("numpy<2.1", "scipy<1.14") if version < Version("0.4.31") else ()
        # A nightly jax also accepts the last released jaxlib, and most faults live in jaxlib.
        paired = (f"jaxlib=={version}",) if version.is_devrelease else ()
        return cls(str(version), (f"jax=={version}", *paired, *bounds), version)


def check_release_text(text: str) -> None:
    if text not in ("latest", "nightly"):
        parse_release(text)


def parse_release(text: str) -> Release:
    """Parses a version, `latest`, `nightly`, or wheels and requirements joined by ` + `."""
    if text == "latest":
        if newest := newest_jax():
            if is_offline():
                print(f"uv is offline, so `latest` is the newest jax that it can see: {newest}.", file=sys.stderr)
            return Release.of(newest)
        raise NothingTested("the package index has no jax: check the index settings")
    if text == "nightly":
        if (newest := newest_jax(nightly=True)) and newest.is_devrelease:
            return Release.of(newest)
        raise NothingTested("the package index has no nightly jax: add jax's nightly index, as docs/releases.md shows")
    with contextlib.suppress(InvalidVersion):
        if Version(text) < OLDEST_JAX:
            raise UsageError(f"jax {text} is too old: shardcheck supports {OLDEST_JAX} and later")
        return Release.of(Version(text))
    parts = []
    for part in text.split(" + "):
        if part.endswith(".whl") and "://" not in part and " @ " not in part:
            if not Path(part).is_file():
                raise UsageError(f"there is no wheel {part}")
            parts.append(str(Path(part).resolve()))
            continue
        with contextlib.suppress(InvalidRequirement):
            if "jax" in Requirement(part).name.lower():
                parts.append(part)
                continue
        raise UsageError(f"{part!r} is not a release: give a version such as 0.10.2, `latest`, a wheel, or 'jax @ URL'")
    shown = "+".join(Path(part).stem if part.startswith("/") else re.sub(r"://[^/@]+@", "://", part) for part in parts)
    return Release(re.sub(r"[^\w.+-]+", "_", shown)[:80], tuple(parts))


def parse_extra(text: str) -> str:
    """Parses a value of `--with`. A local project or archive becomes an absolute path, with any `[extras]`."""
    path, bracket, extras = text.partition("[")
    if not text.startswith((".", "/", "~")) and not path.endswith((".whl", ".tar.gz")):
        with contextlib.suppress(InvalidRequirement):
            requirement = Requirement(text)
            url = urllib.parse.urlparse(requirement.url or "")
            if url.scheme != "file":
                return text
            path = urllib.request.url2pathname(url.path)
            bracket, extras = ("[", ",".join(sorted(requirement.extras)) + "]") if requirement.extras else ("", "")
    elif "://" in text and " @ " in text:
        return text
    local = Path(path).expanduser().resolve()
    if not local.is_file() and not any((local / name).is_file() for name in ("pyproject.toml", "setup.py")):
        raise UsageError(
            f"--with {text!r} is neither a requirement such as 'keras>=3', nor a folder with a pyproject.toml"
        )
    return f"{local}{bracket}{extras}"
