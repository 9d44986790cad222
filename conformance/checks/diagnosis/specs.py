"""Finds the source lines on which the specs of a `shard_map` are written. A jaxpr has only the line that calls it."""

import ast
from collections.abc import Iterator, Sequence

from ...support.origins import Origins, origins_in

MOST_LINES = 8


def _specs_of(node: ast.AST) -> list[ast.expr]:
    if not isinstance(node, ast.Call):
        return []
    named = [keyword.value for keyword in node.keywords if keyword.arg in ("in_specs", "out_specs")]
    return [*named, *(node.args[2:4] if ast.unparse(node.func).endswith("shard_map") else ())]


def _calls_around(tree: ast.Module, lines: set[int]) -> Iterator[ast.Call]:
    """Yield the calls of `shard_map` that span one of these lines, or that map a function which does."""

    def has_a_line(node: ast.expr | ast.stmt) -> bool:
        return any(node.lineno <= line <= (node.end_lineno or 0) for line in lines)

    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef) and has_a_line(node)]
    for call in ast.walk(tree):
        if isinstance(call, ast.Call) and _specs_of(call):
            mapped = {node.id for body in call.args[:1] for node in ast.walk(body) if isinstance(node, ast.Name)}
            if has_a_line(call) or any(each.name in mapped or call in each.decorator_list for each in functions):
                yield call


def _names_in(node: ast.AST) -> Iterator[ast.Name]:
    """Yield the names in an expression, except those in its conditions and those of the functions that it calls."""
    if isinstance(node, ast.Name):
        yield node
    for child in ast.iter_child_nodes(node):
        if child not in (getattr(node, "func", None), getattr(node, "test", None)):
            yield from _names_in(child)


def _lines_behind(origins: Origins, specs: list[ast.expr]) -> list[int]:
    """Return the line numbers of these specs, and then those of the values assigned to the variables in them."""
    found = list(specs)
    for spec in found:
        for name in _names_in(spec):
            found += [value for value in origins.values_of(name.id, name.lineno) if value not in found]
    return [spec.lineno for spec in found]


def lines_of_specs(lines: Sequence[str]) -> list[str]:
    """Return the source lines of a `shard_map` and its specs, given the `lines` that lead to an op in its body."""
    places = [(file, int(number)) for file, _, number in (line.rpartition(":") for line in lines) if number.isdigit()]
    for file in dict.fromkeys(file for file, _ in places):
        origins = origins_in(file)
        for call in _calls_around(origins.tree, {number for other, number in places if other == file}):
            numbers = dict.fromkeys([call.lineno, *_lines_behind(origins, _specs_of(call))])
            return [f"{file}:{number}" for number in numbers][:MOST_LINES]
    return []
