"""The entry point: parses arguments, and turns errors into exit statuses."""

import argparse
import contextlib
import importlib
import os
import sys
import warnings
from collections.abc import Sequence

from .. import __version__
from ..errors import Inconclusive, NothingTested, UsageError
from ..support.signals import interrupt_once
from .parser import Parser
from .settings import parse_with_settings

# Only the chosen command's module is imported.
COMMANDS = {
    "run": "run the conformance suite",
    "list": "list the cases, and what each one tests",
    "faults": "list the known faults of the installed jax, or describe one",
    "repro": "print a standalone script that reproduces a case or a known fault",
    "fuzz": "search for partitioner bugs with random programs",
    "check": "check a custom_partitioning or shard_map op on many meshes and specs",
    "watch": "run a program unchanged, and check the sharded calls that it makes",
    "releases": "run the suite or your own tests on several jax releases, and compare them",
    "diff": "compare two results files, and list the regressions",
    "bisect": "find the jax release that introduced or fixed a bug",
    "report": "merge or compare results files, and write an HTML or Markdown report",
}
_EPILOG = """exit status: 0 no unexpected failure; 1 a failure or a regression; 2 wrong usage or input;
3 something could not be checked, or the environment is broken; 130 interrupted"""


def parser_for(command: str) -> argparse.ArgumentParser:
    parser = Parser(prog=f"shardcheck {command}", description=COMMANDS[command], epilog=_EPILOG)
    importlib.import_module(f".{command}", __package__).add_arguments(parser)
    return parser


def _execute(argv: list[str]) -> int:
    parser = Parser(prog="shardcheck", description="Finds sharding bugs in jax and in your code.", epilog=_EPILOG)
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(argv[:1]).command
    module = importlib.import_module(f".{command}", __package__)
    own, passed_on = module.split(argv[1:]) if hasattr(module, "split") else (argv[1:], [])
    arguments = parse_with_settings(command, own, parser_for, list(COMMANDS))
    arguments.argv, arguments.passed_on = argv, passed_on
    status = module.execute(arguments)
    sys.stdout.flush()
    return status


def _complain(text: str, status: int) -> int:
    with contextlib.suppress(OSError):  # The terminal may be gone.
        print(f"shardcheck: {text}", file=sys.stderr)
    return status


def _drop_output() -> None:
    """Redirect stdout to the null device, so that Python's final flush cannot fail again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status. An error is printed as one message, without a traceback."""
    interrupt_once()
    os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1")  # libtpu would ask a cloud metadata server.
    if sys.warnoptions:  # They are meant for the user's own code.
        warnings.simplefilter("ignore")
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        return _execute(list(sys.argv[1:] if argv is None else argv))
    except (Inconclusive, NothingTested) as error:
        return _complain(str(error), 3)
    except UsageError as error:
        return _complain(str(error), 2)
    except ImportError as error:
        return _complain(f"the environment is broken: {error}. Reinstall shardcheck and jax.", 3)
    except KeyboardInterrupt:
        return _complain("interrupted", 130)
    except BrokenPipeError:
        _drop_output()
        return 141
    except OSError as error:
        _drop_output()
        return _complain(f"{error}: check the disk, the output and this machine's limits", 3)
    except Exception as error:  # Exit 1 would say that jax has regressed.
        if os.environ.get("SHARDCHECK_TRACEBACK"):
            raise
        return _complain(f"stopped by {type(error).__name__}: {error}. SHARDCHECK_TRACEBACK=1 shows where.", 3)
