"""Finds the public functions of the installed jax, and gives each its arguments by their names."""

import enum
import functools
import importlib
import inspect
import pkgutil
import re
from collections.abc import Callable, Iterator
from typing import Any

from .sample import Sample, operands_of, with_dtype
from .table import ARGUMENTS, FORMS, NOT_TRIED, SETUPS

_MODULES = (
    *("numpy", "numpy.linalg", "numpy.fft", "lax", "lax.linalg", "nn", "nn.initializers", "random", "image", "ops"),
    *("ffi", "experimental.sparse", "experimental.sparse.linalg", "experimental.ode", "experimental.checkify"),
    "experimental.pallas",
)
_ONLY = {"experimental.ode": ("odeint",)}  # It does not hide its helpers.

# The first pattern that fits `function(parameter)` gives the argument. A `*` in it is the next unused array.
_RULES = {
    r".*\(key\)|random.*\(keys\)": "key",
    r".*sparse\.bcoo_(?!fromdense).*\((mat|sp_mat|lhs|operand|arr|sparr)\)": "bcoo(*)",
    r".*sparse\.bcsr_(?!fromdense).*\((mat|lhs)\)": "bcsr(*)",
    r".*sparse\.(coo)_(?!fromdense).*\(mat\)": "sparse.coo_fromdense(*, nse=36)",
    r".*sparse\.(csr)_(?!fromdense).*\(mat\)": "sparse.csr_fromdense(*, nse=36)",
    r".*sparse.*\(v\)": "u",
    r".*linalg.*\((a|A|M|x|T|r_matrix)\)": "spd",
    r".*(bitwise|shift_|_shift|gcd|lcm|invert|clz|population|mulhi|packbits|one_hot|reduce_(and|or|xor)).*"
    r"\((x|y|x1|x2|a|operand)\)": "*_int",
    r"(numpy.(poly.*|convolve|correlate|vander|searchsorted)|scipy.linalg.*)\((a|v|u|a1|a2|p|c|x|y|d)\)": "*1",
    r"scipy.stats.(?!rankdata|mode|sem).*\((k)\)": "x_int",
    r"(scipy.stats|random.(bi|multi)nomial).*\(n\)": "6.0 + y_int",
    r"scipy.stats.pareto.*\((x)\)": "1 + *",
    r"(scipy.stats.truncnorm.*|random.*)\((a)\)": "* / 9",
    r"(scipy.stats.truncnorm.*|random.*)\((b|upper|right)\)": "1 + *",
    r"scipy.special.(expn|polygamma)\(n\)": "y_int",
    r".*(arc|a)cosh\(x\)": "1 + *",
    r"random.*\(shape\)": "(6, 6)",
    r".*\((shape|new_shape)\)": "(2, 6, 6)",
    r".*\((new_sizes)\)": "(4, 9)",
    r".*\((axis|dimension|start_dimension|source|axis1)\)": "0",
    r".*\((destination|axis2|index|obj|start_index|order)\)": "1",
    r".*\((n|N|M|k|kth|d|repeats|shift|pad_width|slice_size|deg|reps|indices_or_sections|seed)\)": "2",
    r".*\((size|num_classes|limit_index)\)": "6",
    r".*\((axes|dimensions)\)": "(0,)",
    r".*\((permutation)\)": "(1, 0)",
    r".*\((dtype)\)": "'float32'",
    r".*\((index_dtype|new_dtype)\)": "'int32'",
    r".*\((indices|ind|segment_ids)\)": "u_int",
    r".*\((start_indices)\)": "(t_int, 1)",
    r".*\((slice_sizes|window_dimensions)\)": "(2, 3)",
    r".*\((pred|mask|condition)\)": "mask",
    r".*\((arrays|tup|operands)\)": "[*, *]",
    r".*\((fill_value|padding_value|start|stop)\)|numpy.*\(q\)": "t",
    r".*\((dimension_numbers)\)": "(((1,), (0,)), ((), ()))",
}
# Optional parameters that are always given: most make a shape static.
_ALWAYS = {"size": "4", "nse": "36", "num_segments": "6", "length": "6", "inplace": "False"}
# Optional parameters that choose another code path. So does any flag that is not in `_IDLE_FLAGS`.
_OTHER_PATHS = {"axis": "0", "where": "mask", "weights": "y", "loc": "t", "initial": "t"}
_IDLE_FLAGS = re.compile(r"keepdims|copy|overwrite_.*|check_finite|debug|inplace|assume_unique|.*_sorted|unique_.*")


def _module_names() -> Iterator[str]:
    yield from _MODULES
    scipy = importlib.import_module("jax.scipy")
    yield from (found.name for found in pkgutil.walk_packages(scipy.__path__, "jax.scipy."))


def _is_function(value: Any) -> bool:
    is_type = inspect.isclass(value) or type(value).__module__ in ("typing", "types")
    return callable(value) and not is_type and not isinstance(value, enum.Enum)


@functools.cache
def public_functions() -> dict[str, Callable | None]:
    """Returns jax's public functions, by their names without `jax.` and `experimental.`.

    A module that cannot be imported gets one entry, `MODULE.all`, in place of its functions.
    """
    found: dict[str, Callable | None] = {}
    for path in (name.removeprefix("jax.") for name in _module_names()):
        prefix = path.removeprefix("experimental.")
        try:
            members = vars(importlib.import_module(f"jax.{path}"))
        except ImportError:  # Its sample imports it again, and is reported as not reached.
            found[f"{prefix}.all"] = None
            continue
        for name in _ONLY.get(path, sorted(members)):
            if not name.startswith("_") and _is_function(members[name]):
                found[f"{prefix}.{name}"] = members[name]
    return found


def _parameters(function: Callable | None) -> list[inspect.Parameter]:
    if function is None or not callable(function):
        return []
    inputs = getattr(function, "nin", None)
    if inputs:  # A ufunc's signature is only `*args`.
        return [inspect.Parameter(f"x{n + 1}", inspect.Parameter.POSITIONAL_ONLY) for n in range(inputs)]
    try:
        return list(inspect.signature(function).parameters.values())
    except ValueError:  # Written in C. It gets no arguments, and is reported as not reached if it needs some.
        return []


_COMPILED_RULES = [(re.compile(pattern), argument) for pattern, argument in _RULES.items()]


def _by_rules(name: str, parameters: list[inspect.Parameter]) -> str:
    arrays, vectors = iter("xyw" * 9), iter("uv" * 9)
    arguments = []
    for parameter in parameters:
        if parameter.default is not parameter.empty or parameter.kind is parameter.VAR_KEYWORD:
            if parameter.name in _ALWAYS and not name.startswith("random"):
                arguments.append(f"{parameter.name}={_ALWAYS[parameter.name]}")
            continue
        place = f"{name}({parameter.name})"
        rule = next((argument for pattern, argument in _COMPILED_RULES if pattern.fullmatch(place)), "*")
        argument = re.sub(r"\*1?", lambda star: next(arrays if star[0] == "*" else vectors), rule)
        arguments.append(f"{parameter.name}={argument}" if parameter.kind is parameter.KEYWORD_ONLY else argument)
    return ", ".join(arguments)


def _other_paths(parameters: list[inspect.Parameter], arguments: str) -> Iterator[str]:
    for parameter in parameters:
        if parameter.default is parameter.empty or f"{parameter.name}=" in arguments:
            continue
        if isinstance(parameter.default, bool) and not _IDLE_FLAGS.fullmatch(parameter.name):
            yield f"{parameter.name}={not parameter.default}"
        elif _OTHER_PATHS.get(parameter.name, "") not in ("", str(parameter.default)):
            yield f"{parameter.name}={_OTHER_PATHS[parameter.name]}"


def _call(name: str, entry: str) -> str:
    """Returns the source of a call. An entry is the arguments, or a whole expression in which `@` is the function."""
    function = (
        re.sub(r"^numpy\.", "jnp.", name) if re.match(r"numpy|lax|sparse|ode|checkify|pallas", name) else f"jax.{name}"
    )
    call = entry.replace("@", function) if re.search(r"@[(.,)]", entry) else f"{function}({entry})"
    return call if operands_of(call) else f"({call}, x)"


def _setup(name: str, calls: str) -> str:
    module = name.rpartition(".")[0]
    is_experimental = f"experimental.{module}" in _MODULES
    lines = [f"import jax.{module}\n"] if module.startswith(("scipy", "ffi")) else []
    if is_experimental:
        lines.append(f"from jax.experimental import {module.partition('.')[0]}\n")
    return "".join([*lines, *(source for word, source in SETUPS.items() if word in calls)])


def samples_of(name: str, function: Callable | None) -> Iterator[Sample]:
    parameters = _parameters(function)
    entry = ARGUMENTS.get(name) or _by_rules(name, parameters)
    call = _call(name, entry)
    others = [with_dtype(call, "int"), with_dtype(call, "complex")]
    if "@" not in entry:
        others += [_call(name, f"{entry}, {keyword}".lstrip(", ")) for keyword in _other_paths(parameters, entry)]
    yield Sample(name, call, tuple(dict.fromkeys(other for other in others if other != call)), _setup(name, call))
    for form, arguments in FORMS.get(name, {}).items():
        call = _call(name, arguments)
        yield Sample(f"{name}-{form}", call, setup=_setup(name, call))


@functools.cache
def function_samples() -> list[Sample]:
    tried = {name: function for name, function in public_functions().items() if name not in NOT_TRIED}
    return [sample for name, function in tried.items() for sample in samples_of(name, function)]
