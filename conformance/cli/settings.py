"""Reads defaults for the options from `[tool.shardcheck]` in pyproject.toml. The command line overrides them."""

import argparse
import difflib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from ..errors import UsageError
from ..support.files import read_toml

_PATH_METAVARS = ("PATH", "FILE", "F", "DIR")
# Other commands have an option of the same name that means something else, and take it only from their own table.
_OWNERS = {"seconds": ("fuzz",), "only": ("check",), "timeout": ("run", "check")}


def takes_shared_key(command: str, key: str) -> bool:
    """Return whether a key at the top level of `[tool.shardcheck]` applies to this command."""
    return command in _OWNERS.get(key, (command,))


def options_of(parser: argparse.ArgumentParser) -> dict[str, argparse.Action]:
    actions = {name.lstrip("-"): action for action in parser._actions for name in action.option_strings}
    return {name: action for name, action in actions.items() if action.dest != "help"}


def _find() -> tuple[Path, dict[str, Any]]:
    """Return the path and the `[tool.shardcheck]` table of the nearest pyproject.toml, from this folder upwards."""
    for folder in (Path.cwd(), *Path.cwd().parents):
        if (path := folder / "pyproject.toml").is_file():
            tool = read_toml(path).get("tool")
            table = tool.get("shardcheck", {}) if isinstance(tool, dict) else {}
            if not isinstance(table, dict):
                raise UsageError(f"{path}: tool.shardcheck must be a table")
            return path, table
    return Path(), {}


def _require_known(path: Path, keys: Iterable[str], known: Iterable[str]) -> None:
    for key in set(keys) - set(known):
        similar = difflib.get_close_matches(key, list(known), 1)
        hint = f"did you mean {similar[0]}?" if similar else "use the name of an option, without its dashes"
        raise UsageError(f"{path}: [tool.shardcheck] has the unknown key {key!r}: {hint}")


def _words(path: Path, key: str, value: Any, action: argparse.Action) -> list[str]:
    """Convert one setting to command-line arguments. A relative path is taken from the folder of pyproject.toml."""
    option = action.option_strings[-1]
    if action.nargs == 0:
        if not isinstance(value, bool):
            raise UsageError(f"{path}: {key} in [tool.shardcheck] must be true or false")
        return [option] if value else []
    values = value if isinstance(value, list) and isinstance(action, argparse._AppendAction) else [value]
    if not all(type(item) in (str, int, float) for item in values):
        raise UsageError(f"{path}: {key} in [tool.shardcheck] must be a string or a number, as {option} takes")
    is_path = lambda item: action.metavar in _PATH_METAVARS or (key == "with" and str(item).startswith("."))
    rebased = lambda item: path.parent / item if is_path(item) and path.parent != Path.cwd() else item
    return [f"{option}={rebased(str(item))}" for item in values]


def _given(parser: argparse.ArgumentParser, argv: Sequence[str]) -> set[str]:
    """Return the destinations that the command line sets, and those that are mutually exclusive with them."""
    unset = argparse.Namespace(**{action.dest: None for action in parser._actions})
    given = {name for name, value in vars(parser.parse_args(argv, unset)).items() if value is not None}
    for group in parser._mutually_exclusive_groups:
        rivals = {action.dest for action in group._group_actions}
        if rivals & given:
            given |= rivals
    return given


def parse_with_settings(
    command: str, argv: Sequence[str], parser_for: Callable[[str], argparse.ArgumentParser], commands: Sequence[str]
) -> argparse.Namespace:
    """Parse a command's arguments, with defaults from pyproject.toml.

    A top-level key applies to all commands that share the option. A table such as `[tool.shardcheck.fuzz]` applies to
    one command.
    """
    parser = parser_for(command)
    given, options, (path, table) = _given(parser, argv), options_of(parser), _find()
    tables = {name: table.pop(name) for name in commands if isinstance(table.get(name), dict)}
    for name, own in tables.items():
        _require_known(path, own, options_of(parser_for(name)))
    if not set(table) <= set(options):
        _require_known(path, table, {key for name in commands for key in options_of(parser_for(name))})
    words = []
    shared = {key: value for key, value in table.items() if takes_shared_key(command, key)}
    for key, value in {**shared, **tables.get(command, {})}.items():
        if key in options and options[key].dest not in given:
            words += _words(path, key, value, options[key])
    try:
        arguments = parser.parse_args([*words, *argv])
    except UsageError as error:
        raise UsageError(f"{path}: in [tool.shardcheck], {error}") from None
    arguments.from_settings = {word.lstrip("-").partition("=")[0] for word in words}
    return arguments
