"""Turns `each=` and absl's parameters into rows of arguments, each with a label that is the same in every process."""

import copy
import inspect
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from absl.testing import parameterized
from jax.sharding import PartitionSpec

from shardcheck.meshes import MeshSpec
from shardcheck.meshes.placement import spec_label

_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
# What absl's decorators return in place of a method. It has no public name.
Parameterized: Any = type(parameterized.parameters(0, 1)(lambda self, value: None))


class Arguments(NamedTuple):
    args: tuple = ()
    kwargs: Mapping[str, Any] = {}


def _safe(text: str) -> str:
    return re.sub(r"[^\w+,=@-]", "_", text)  # unittest reads a dot in a name as a separator.


def label_for(value: Any) -> str:
    if not _ADDRESS.search(text := str(value)):
        return _safe(text)
    name = getattr(value, "__name__", "<lambda>")
    if name == "<lambda>":
        raise ValueError(f"{_ADDRESS.sub('', text)} has no name to put in an id: give each= a dict from label to value")
    return _safe(name)


def _unique(pairs: Sequence[tuple[str, Arguments]], advice: str) -> dict[str, Arguments]:
    if len(dict(pairs)) < len(pairs):
        raise ValueError(f"two values have the same label, among {list(dict(pairs))}: {advice}")
    return dict(pairs)


def rows_of_each(values: Mapping[str, Any] | Iterable[Any]) -> dict[str, Arguments]:
    pairs = values.items() if isinstance(values, Mapping) else [(value, value) for value in values]
    return _unique([(label_for(key), Arguments((value,))) for key, value in pairs], "give each= a dict of labels")


def _readable(value: Any) -> str:
    """Return the value as a part of an id, or an empty string if it has no short and stable text."""
    if isinstance(value, PartitionSpec):
        return spec_label("free" if entry is PartitionSpec.UNCONSTRAINED else entry for entry in value) or "P"
    if isinstance(value, MeshSpec):
        return value.name
    if isinstance(value, tuple | list):
        parts = list(map(_readable, value))
        return ("x".join(parts) or "empty") if all(parts) else ""
    if isinstance(value, str | int | float | complex | None) or type(value).__module__ == "numpy.dtypes":
        return _safe(str(value))
    return _safe(name) if (name := getattr(value, "__name__", "<lambda>")) != "<lambda>" else ""


def _label(position: int, row: Arguments) -> str:
    if row.kwargs:
        return ",".join(f"{name}={_readable(value) or position}" for name, value in row.kwargs.items())
    return "-".join(_readable(value) or str(position) for value in row.args)


def _fits(method: Any, row: Arguments) -> bool:
    """Return whether the method accepts this row after `self`, `on` and the value of `each=`."""
    options = getattr(method, "shardcheck_options", None)
    leading = 3 if options and options.each is not None else 2
    try:
        inspect.signature(method).bind(*[None] * leading, *row.args, **row.kwargs)
    except TypeError:
        return False
    return True


def method_under(decorated: Any) -> Any:
    """The method under one of absl's decorators, if there is one."""
    return decorated._test_method if isinstance(decorated, Parameterized) else decorated


def rows_of_parameters(decorated: Any) -> dict[str, Arguments]:
    """Return the rows of arguments that absl's decorator gives, by label.

    absl's generated tests are called on a recorder, so each parameter is unpacked exactly as for a plain test.
    """
    recording = copy.copy(decorated)
    recording._test_method = lambda self, *args, **kwargs: Arguments(args, kwargs)
    tests = list(recording)
    rows = [test(None) for test in tests]
    if decorated._naming_type is parameterized._NAMED:
        names = [test.__name__.removeprefix(decorated._original_name).lstrip("_") for test in tests]
        return _unique(list(zip(map(_safe, names), rows)), "give each its own name")
    if not all(_fits(method_under(decorated), row) for row in rows):
        # Spreading would be an error, so a spec, an array or a set is one argument.
        is_one = lambda value: isinstance(value, PartitionSpec) or not isinstance(value, Sequence | Mapping)
        rows = [Arguments((value,)) if is_one(value) else row for value, row in zip(decorated.testcases, rows)]
    return _unique([(_label(position, row), row) for position, row in enumerate(rows)], "use named_parameters")
