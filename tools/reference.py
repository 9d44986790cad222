"""The tables of docs/commands.md, from the parsers."""

import argparse
import types
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from shardcheck import plugin
from shardcheck.cli.main import COMMANDS, parser_for
from shardcheck.cli.settings import options_of, takes_shared_key


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    line = lambda row: " | ".join(str(cell).replace("|", r"\|") for cell in row)
    return "\n".join(f"| {line(row)} |" for row in (header, ["---"] * len(header), *rows))


def _arguments(parser: argparse.ArgumentParser) -> str:
    rows = []
    for action in parser._actions:
        if action.dest == "help" or action.help == argparse.SUPPRESS:
            continue
        assert action.help, f"{action.dest} of `{parser.prog}` has no help"
        value = "" if action.nargs == 0 else action.metavar or "|".join(action.choices or [action.dest.upper()])
        rows.append([f"`{' '.join([*action.option_strings, str(value)]).strip()}`", action.help % vars(action)])
    return table(["Argument", "Effect"], rows)


def _usage(parser: argparse.ArgumentParser) -> str:
    """argparse's own usage line, with the optional options folded into one word."""
    short = argparse.ArgumentParser(parser.prog, parser.usage, add_help=False)
    short._actions = [action for action in parser._actions if action.required or not action.option_strings]
    line = " ".join(short.format_usage().split()[1:])
    return line if parser.usage else line.replace(parser.prog, f"{parser.prog} [options]")


def commands() -> str:
    sections = []
    for name, summary in COMMANDS.items():
        parser = parser_for(name)
        sentence, usage = f"{summary[0].upper()}{summary[1:]}.", f"```text\n{_usage(parser)}\n```"
        sections += [f"### {name}", sentence, usage, _arguments(parser)]
    return "\n\n".join(sections)


def _kind(action: argparse.Action) -> str:
    if action.nargs == 0:
        return "true or false"
    return "a value or a list" if isinstance(action, argparse._AppendAction) else "a value"


def settings() -> str:
    users = defaultdict(list)
    for name in COMMANDS:
        for key, action in options_of(parser_for(name)).items():
            if action.help != argparse.SUPPRESS and not action.required and takes_shared_key(name, key):
                users[key, _kind(action)].append(name)
    rows = ([f"`{key}`", kind, ", ".join(names)] for (key, kind), names in sorted(users.items()))
    return table(["Key", "Value", "Commands"], rows)


def pytest_options() -> str:
    parser = argparse.ArgumentParser()
    group = types.SimpleNamespace(addoption=parser.add_argument)
    stand_in: Any = types.SimpleNamespace(getgroup=lambda name: group)
    plugin.pytest_addoption(stand_in)
    return _arguments(parser)
