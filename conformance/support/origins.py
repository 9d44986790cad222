"""Reads from a user's source whether a variable was computed from the size of a mesh, and how.

The answer is a power of that size: 1 for `mesh.shape["data"]` or a multiple of it, -1 for `batch // n`, and 0 for a
variable that has nothing to do with the mesh, or of which the source does not say.
"""

import ast
import functools
import linecache
import re
from collections import defaultdict
from collections.abc import Iterator

_READS_A_MESH = re.compile(r"(?i)mesh\w*\.(shape|size|devices|axis_sizes)|device_count\(|^len\(.*devices")
_MAKES_A_MESH = re.compile(r"(Mesh|make_mesh|create_device_mesh)$")
_KEEPING_THE_POWER = re.compile(r"(^|\.)(int|float|round|max|min|ceil|floor|sqrt|range|list|tuple|dict|zip|float32)$")
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_MOST_STEPS = 8


def _targets(target: ast.expr, value: ast.expr) -> Iterator[tuple[ast.expr, ast.expr]]:
    if not isinstance(target, ast.Tuple | ast.List):
        yield target, value
        return
    values = value.elts if isinstance(value, ast.Tuple | ast.List) else [value] * len(target.elts)
    for part, part_value in zip(target.elts, values):
        yield from _targets(part, part_value)


class Origins:
    """Tells how the names in one source file depend on the size of a mesh."""

    def __init__(self, tree: ast.Module):
        # For each name: the lines of a scope that binds it, and the value. A parameter has none.
        self._bound: dict[str, list[tuple[range, ast.expr | None]]] = defaultdict(list)
        self._members: dict[str, list[ast.expr]] = defaultdict(list)  # Attributes, keywords and keys.
        self._mesh_sizes: set[str] = set()
        self.tree = tree
        self._read(tree, range(2**31))

    def _read(self, node: ast.AST, scope: range) -> None:
        if isinstance(node, _SCOPES):
            first = min(part.lineno for part in [node, *getattr(node, "decorator_list", ())])
            scope = range(first, (node.end_lineno or first) + 1)
        elif isinstance(node, ast.arg):
            self._bound[node.arg].append((scope, None))
        elif isinstance(node, ast.keyword) and node.arg:
            self._members[node.arg].append(node.value)
        elif isinstance(node, ast.Call) and _MAKES_A_MESH.search(ast.unparse(node.func)) and node.args:
            self._mesh_sizes.update(part.id for part in ast.walk(node.args[0]) if isinstance(part, ast.Name))
        elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            for whole in node.targets if isinstance(node, ast.Assign) else [node.target]:
                for target, value in _targets(whole, node.value):
                    if isinstance(target, ast.Name):
                        self._bound[target.id].append((scope, value))
                    elif isinstance(target, ast.Attribute):
                        self._members[target.attr].append(value)
        for child in ast.iter_child_nodes(node):
            self._read(child, scope)

    def values_of(self, name: str, line: int) -> list[ast.expr]:
        """Returns the expressions that are assigned to a name, in the innermost scope that binds it at this line."""
        seen = [(scope, value) for scope, value in self._bound.get(name, ()) if line in scope]
        innermost = min((len(scope) for scope, _ in seen), default=0)
        return [value for scope, value in seen if value and len(scope) == innermost]

    def of_name(self, name: str, line: int, steps: int = _MOST_STEPS) -> float:
        if name in self._mesh_sizes and all(isinstance(value, ast.Constant) for value in self.values_of(name, line)):
            return 1
        return self._first(self.values_of(name, line), steps)

    def of_member(self, name: str, steps: int = _MOST_STEPS) -> float:
        return self._first(self._members.get(name, []), steps)

    def _first(self, nodes: list[ast.expr], steps: int) -> float:
        return next(filter(None, (self._power(node, steps - 1) for node in nodes)), 0) if steps else 0

    def _power(self, node: ast.expr, steps: int) -> float:
        if isinstance(node, ast.Name):
            return self.of_name(node.id, node.lineno, steps)
        if isinstance(node, ast.BinOp):
            left, right = self._power(node.left, steps), self._power(node.right, steps)
            if isinstance(node.op, ast.Div | ast.FloorDiv):
                return left - right
            if isinstance(node.op, ast.Mod):  # Such as the padding that makes a length divisible.
                return 0
            return left + right if isinstance(node.op, ast.Mult) else left or right
        parts = [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
        if isinstance(node, ast.Call) and _KEEPING_THE_POWER.search(ast.unparse(node.func)):
            return self._first(node.args, steps)
        if isinstance(node, ast.Call | ast.Attribute | ast.Subscript):
            is_inner_call = isinstance(node, ast.Call) and not ast.unparse(node.func).endswith(("count", "len", "prod"))
            if _READS_A_MESH.search(ast.unparse(node)) and not is_inner_call:
                return 1
            return self.of_member(node.attr, steps) if isinstance(node, ast.Attribute) else 0
        return self._first([*parts, *(loop.iter for loop in getattr(node, "generators", ()))], steps)


@functools.cache
def origins_in(file: str) -> Origins:
    """Returns the origins of a file's names. They are empty if the file cannot be read or parsed."""
    try:
        return Origins(ast.parse("".join(linecache.getlines(file))))
    except SyntaxError:
        return Origins(ast.parse(""))
