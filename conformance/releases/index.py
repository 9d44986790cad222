"""Talks to the user's package index, through uv."""

import ast
import functools
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec
from packaging.version import Version

from ..errors import NothingTested
from ..support.switches import is_on
from ..workers.commands import run_command
from .uv_settings import is_set, uv_settings, uv_variables

OLDEST_JAX = Version("0.4.30")
_ANY_PYTHON = "3.99"  # No release is too new for it.
_PIP_VARIABLES = {
    "index-url": "UV_INDEX_URL",
    "extra-index-url": "UV_EXTRA_INDEX_URL",
    "trusted-host": "UV_INSECURE_HOST",
    "cert": "SSL_CERT_FILE",
}


class Unresolvable(Exception):
    """The package index was reached, but has no versions that satisfy the requirements."""


@functools.cache
def _uv_binary() -> str:
    try:
        from uv import find_uv_bin

        return find_uv_bin()
    except (ImportError, FileNotFoundError):
        if found := shutil.which("uv"):
            return found
        raise NothingTested("uv was not found, and is needed to build environments: run `pip install uv`") from None


def _uv_has_own_index() -> bool:
    variables = ("UV_INDEX", "UV_DEFAULT_INDEX", "UV_INDEX_URL", "UV_EXTRA_INDEX_URL", "UV_FIND_LINKS")
    return any(map(os.environ.get, variables)) or is_set(
        "index", "index-url", "extra-index-url", "find-links", "no-index"
    )


def is_offline() -> bool:
    return is_on("UV_OFFLINE") or is_set("offline")


def _pip_settings() -> dict[str, str]:
    """Returns pip's settings as pip itself reports them, from all of its files and variables."""
    output = run_command([sys.executable, "-P", "-m", "pip", "config", "list"]).output
    listed = re.findall(r"""^([\w:]+)\.([\w-]+)=(['"].*)$""", output, re.MULTILINE)
    sections = ("global", "install", ":env:")  # The later wins.
    return {key: ast.literal_eval(value) for wanted in sections for section, key, value in listed if section == wanted}


@functools.cache
def index_settings() -> tuple[Mapping[str, str], Sequence[str]]:
    """Returns the variables and options that pass pip's settings to uv. pip's index is used only if uv has none."""
    pips = _pip_settings()
    if _uv_has_own_index():
        pips = {key: pips[key] for key in ("cert", "trusted-host") if key in pips}
    variables = {name: " ".join(pips.get(key, "").split()) for key, name in _PIP_VARIABLES.items()}
    links = [link for link in pips.get("find-links", "").split() if "://" in link or Path(link).exists()]
    variables["UV_FIND_LINKS"] = ",".join(links)
    if variables["UV_EXTRA_INDEX_URL"]:  # pip takes the newest on any index, where uv stops at the first that has one.
        variables["UV_INDEX_STRATEGY"] = "unsafe-best-match"
    options = ["--no-index"] if pips.get("no-index", "").lower() in ("1", "true", "yes", "on") else []
    return {name: value for name, value in variables.items() if value}, options


def uv(*arguments: str) -> str:
    """Runs uv under those of the user's settings that may apply, and returns its output."""
    pips_variables, options = index_settings()
    installing = arguments[:2] == ("pip", "install")
    if arguments[0] == "pip":
        arguments = (*arguments[:2], *options, *arguments[2:])
    with tempfile.NamedTemporaryFile(suffix=".toml") as settings:  # Only we can read it: an index may have a password.
        settings.write(msgspec.toml.encode(uv_settings(installing)))
        settings.flush()
        variables = {**pips_variables, **uv_variables(installing)}
        done = run_command([_uv_binary(), "--config-file", settings.name, *arguments], variables=variables)
    if done.status == 0:
        return done.output
    words = re.sub(r"://[^/\s@]+@", "://", " ".join(re.sub("[×╰─▶├│]", " ", done.output).split()))[:600]
    if "No solution found" in words and not re.search("network was disabled|could not be queried", words):
        raise Unresolvable(words)
    if re.search("Failed to (fetch|download)|network|could not be queried", words):
        raise NothingTested(f"uv failed; check the network and the index settings. It said: {words}")
    raise NothingTested(f"uv failed. It said: {words.replace(settings.name, 'your uv settings')}")


def resolved(requirement: str, *options: str) -> dict[str, Version]:
    """Returns the version of each package that installing the requirement would give."""
    with tempfile.NamedTemporaryFile("w", suffix=".in") as file:
        print(requirement, file=file, flush=True)
        output = uv("pip", "compile", "-q", file.name, "--python", sys.executable, *options)
    return {name: Version(version) for name, version in re.findall(r"^([\w.-]+)==(\S+)", output, re.MULTILINE)}


def newest_jax(specifier: str = "", nightly: bool = False) -> Version | None:
    """Returns the newest jax that matches, for any Python. pip would hide the releases that need a newer Python."""
    options = ["--no-deps", "--python-version", _ANY_PYTHON, "--prerelease", "allow" if nightly else "if-necessary"]
    if not specifier.startswith("<") and not is_offline():
        options += ["--refresh-package", "jax"]
    try:
        return resolved(f"jax{specifier}", *options)["jax"]
    except Unresolvable:
        return None


def published_between(oldest: Version, newest: Version) -> list[Version]:
    """Returns the published releases in a range, including both ends.

    uv cannot list versions, so this asks for one older release at a time. That leaves out yanked releases.
    """
    versions = [newest]
    while (previous := newest_jax(f"<{versions[-1]}")) and previous > oldest:
        versions.append(previous)
    return [oldest, *reversed(versions)]
