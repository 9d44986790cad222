"""`shardcheck check`."""

import argparse
import ast
import functools
import importlib
import re
import shlex
import sys
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from ..checks.ops.check import COMMUNICATION, check
from ..checks.ops.summary import how_to_rerun
from ..errors import Inconclusive, UsageError
from ..faults.outcomes import describe_error
from . import options

_PREFIXES = {"f": "float", "bf": "bfloat", "i": "int", "s": "int", "u": "uint", "c": "complex"}


def shape(text: str) -> jax.ShapeDtypeStruct:
    """Parse an argument such as `f32[24,48]`."""
    match = re.fullmatch(r"([a-z]+)([0-9]*)\[((?:[1-9][0-9]*,)*(?:[1-9][0-9]*)?)\]", text.replace(" ", ""))
    if match:
        name = "bool" if match[1] == "pred" else _PREFIXES.get(match[1], match[1]) + match[2]
        if re.fullmatch(r"bool|u?int(8|16|32|64)|float(16|32|64)|bfloat16|complex(64|128)", name):
            return jax.ShapeDtypeStruct(tuple(map(int, filter(None, match[3].split(",")))), jnp.dtype(name))
    raise argparse.ArgumentTypeError(
        f"{text!r} is malformed: write it like 'f32[24,48]', 'bf16[8]', 'i32[]' or 'bool[24]'"
    )


def specs(text: str) -> tuple[Any, ...]:
    """Parse a value of `--specs`, such as `P('x', None), P()`."""
    try:
        body = ast.parse(text.strip(), mode="eval").body
        calls: list[Any] = body.elts if isinstance(body, ast.Tuple) else [body]
        return tuple(jax.sharding.PartitionSpec(*map(ast.literal_eval, call.args)) for call in calls)
    except (SyntaxError, ValueError, AttributeError, TypeError):
        raise argparse.ArgumentTypeError(
            f"{text!r} is malformed: give a spec for each argument, as in \"P('x', None), P()\""
        ) from None


def load_function(target: str) -> Any:
    """Import the function that `MODULE:FUNCTION` names. The module may be a path to a .py file."""
    module, _, name = target.rpartition(":")
    if not module or not name:
        raise UsageError(f"{target!r} names no function: write MODULE:FUNCTION, as in my_ops:rms_norm")
    folder, module = (Path(module).parent, Path(module).stem) if module.endswith(".py") else (Path(), module)
    sys.path.insert(0, str(folder.resolve()))
    try:
        imported = importlib.import_module(module)
    except Exception as error:
        raise UsageError(
            f"{target} does not import ({describe_error(error)}): fix that, or run from its folder"
        ) from None
    try:
        return functools.reduce(getattr, name.split("."), imported)
    except AttributeError:
        raise UsageError(f"module {module} has no {name!r}: check the name after the colon") from None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", metavar="MODULE:FUNCTION", help="the op to check; MODULE may be a path to a .py file")
    parser.add_argument(
        "shapes",
        type=shape,
        nargs="+",
        metavar="SHAPE",
        help="the dtype and shape of each argument, such as 'f32[24,48]'",
    )
    parser.add_argument(
        "--reference",
        metavar="MODULE:FUNCTION",
        help="compare with this function (default: the op itself on one device)",
    )
    parser.add_argument("--grad", action="store_true", help="also check the gradient")
    parser.add_argument("--vmap", action="store_true", help="also check the op under vmap")
    parser.add_argument(
        "--communication",
        choices=COMMUNICATION,
        default="any",
        help="choose which collectives the op may compile to (default: any)",
    )
    parser.add_argument(
        "--axis-names",
        type=lambda text: text.split(","),
        metavar="x,y",
        help="give every mesh exactly these axis names",
    )
    parser.add_argument(
        "--axis-types",
        type=lambda text: text.split(","),
        metavar="auto|explicit",
        help="set the type of all axes, or of each one with a comma-separated list",
    )
    options.add_meshes(parser)
    parser.add_argument(
        "--specs",
        type=specs,
        action="append",
        metavar="\"P('x'), P()\"",
        help="use these specs, one for each argument, in place of generated ones; can be repeated",
    )
    parser.add_argument(
        "--free-results",
        dest="out_specs",
        action="store_const",
        const="free",
        help="let the compiler choose the sharding of the results",
    )
    parser.add_argument(
        "--no-uneven",
        dest="uneven",
        action="store_false",
        default=None,
        help="skip layouts in which the mesh does not divide a dimension evenly",
    )
    parser.add_argument(
        "--refuses",
        metavar="TEXT",
        help="treat an error that contains this text as a deliberate rejection of the layout",
    )
    parser.add_argument(
        "--snapshot", metavar="F", help="store the collectives and result layouts in this file, and fail if they change"
    )
    parser.add_argument("--budget", type=options.count, metavar="N", help="try N layouts (default: 48)")
    parser.add_argument("--seed", type=int, metavar="S", help="seed the layouts and the data (default: 0)")
    parser.add_argument(
        "--tolerance",
        type=float,
        metavar="FRACTION",
        help="allow errors up to this fraction of the largest value (default: estimated for each element)",
    )
    parser.add_argument(
        "--timeout", type=options.seconds, metavar="SECONDS", help="limit the time for each layout (default: 30)"
    )
    parser.add_argument("--only", metavar="LAYOUT", help="try only this layout, as a report names it")


def execute(arguments: argparse.Namespace) -> int:
    given = {name: value for name in check.__kwdefaults__ or () if (value := vars(arguments).get(name)) is not None}
    given.update(meshes=arguments.mesh, reference=arguments.reference and load_function(arguments.reference))
    try:
        print(check(load_function(arguments.target), *arguments.shapes, **given))
    except Inconclusive:
        raise
    except AssertionError as error:
        report = str(error)
        for layout in getattr(error, "layouts", ()):
            command = shlex.join(["shardcheck", *arguments.argv, "--only", layout.label])
            report = report.replace(how_to_rerun(layout), command)
        print(report)
        return 1
    except (ValueError, TypeError) as error:
        raise UsageError(str(error)) from None
    return 0
