"""Turns `each=` and absl's parameters into rows of arguments, each with a label that is the same in every process."""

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


class Row(NamedTuple):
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


def _unique(pairs: Sequence[tuple[str, Row]], advice: str) -> dict[str, Row]:
    if len(dict(pairs)) < len(pairs):
        raise ValueError(f"two values have the same label, among {list(dict(pairs))}: {advice}")
    return dict(pairs)


def rows_of_each(values: Mapping[str, Any] | Iterable[Any]) -> dict[str, Row]:
    pairs = values.items() if isinstance(values, Mapping) else [(value, value) for value in values]
    return _unique([(label_for(key), Row((value,))) for key, value in pairs], "give each= a dict of labels")


def _readable(value: Any) -> str:
    """Empty for what has no short and stable text."""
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


def _unnamed(position: int, parameters: Any) -> tuple[str, Row]:
    if isinstance(parameters, Mapping):
        parts = [f"{name}={_readable(value) or position}" for name, value in parameters.items()]
        return ",".join(parts), Row((), dict(parameters))
    spread = isinstance(parameters, Sequence) and not isinstance(parameters, str | PartitionSpec)
    args = tuple(parameters) if spread else (parameters,)
    return "-".join(_readable(value) or str(position) for value in args), Row(args)


def _named(parameters: Any) -> tuple[str, Row]:
    if isinstance(parameters, Mapping):
        kwargs = dict(parameters)
        return _safe(str(kwargs.pop("testcase_name")).lstrip("_")), Row((), kwargs)
    return _safe(str(parameters[0]).lstrip("_")), Row(tuple(parameters[1:]))


def unwrap_parameters(decorated: Any) -> tuple[Any, dict[str, Row]]:
    """The method under one of absl's decorators, and its rows."""
    if decorated._naming_type is parameterized._NAMED:
        return decorated._test_method, _unique(list(map(_named, decorated.testcases)), "give each its own name")
    pairs = [_unnamed(*pair) for pair in enumerate(decorated.testcases)]
    return decorated._test_method, _unique(pairs, "use named_parameters")
