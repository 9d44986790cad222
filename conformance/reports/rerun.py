"""The command that runs a failure again on the release where it failed.

A results file stores the command as the user would type it in the environment that wrote the file. The page is read
elsewhere and later, often beside other releases, so its commands must choose the release themselves.
"""

import shlex

from packaging.version import InvalidVersion, Version

from ..faults.results import Environment, Result, RunResults, family_of

_RUN, _WATCH, _RELEASES = "shardcheck run ", "shardcheck watch ", "shardcheck releases "
_USERS_CODE = (" --suite ", "--pytest=")
_FAMILIES_WITH_LIBRARIES = ("equinox", "flax", "keras", "layers", "multiprocess", "optax", "orbax", "workarounds")


def _is_published(run: RunResults) -> bool:
    """Tell whether a package index has this run's jax. It does not have a fork or a local build."""
    environment = run.environment
    try:
        versions = Version(environment.jax), Version(environment.jaxlib)
    except InvalidVersion:
        return False
    is_fork = bool(run.label) and run.label != environment.jax
    return not is_fork and not any(version.local or version.is_devrelease for version in versions)


def _libraries_for(result: Result, environment: Environment) -> list[str]:
    """Return the libraries that a shipped case may need, pinned to the versions that the run had."""
    if family_of(result.id) not in _FAMILIES_WITH_LIBRARIES:
        return []
    return [f"{name}=={version}" for name, version in (environment.libraries or {}).items()]


def rerun_command(result: Result, run: RunResults) -> str:
    """Return a shell command that runs `result` again on the jax of `run`, or "" if the file stores no command."""
    command, environment = result.command, run.environment
    if not command:
        return ""
    assignments = [f"{name}={value}" for name, value in environment.settings.items()]
    settings = f"env {shlex.join(assignments)} " if assignments else ""
    if command.startswith(_RELEASES):
        return settings + command
    if not command.startswith((_RUN, _WATCH)) or not _is_published(run):
        versions = " ".join(f"jax {environment.jax} and jaxlib {environment.jaxlib}".split())
        return f"# Run this in an environment with {versions}.\n{settings}{command}"

    jaxlib = f"jaxlib=={environment.jaxlib}"
    if command.startswith(_WATCH) or any(option in command for option in _USERS_CODE):
        # The user's code needs the user's packages, so uv lays the release over the current environment.
        overlay = ["uv", "run", "--no-project", "--with", f"jax=={environment.jax}", "--with", jaxlib, "python", "-m"]
        return f"{settings}{shlex.join(overlay)} {command}"
    extras = _libraries_for(result, environment) + ([jaxlib] if environment.jaxlib != environment.jax else [])
    # A separate folder keeps this one result from replacing the results of a whole run.
    words = [environment.jax, *(f"--with={extra}" for extra in extras), "--out=shardcheck-results/again", "--"]
    return f"{settings}{_RELEASES}{shlex.join(words)} {command.removeprefix(_RUN)}"
