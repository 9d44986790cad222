"""Gathers the definitions that some code needs, from its own module and from shardcheck, into one script."""

import ast
import copy
import functools
import importlib
import importlib.util
import inspect
import re
import symtable
from collections.abc import Iterator
from dataclasses import dataclass

from ..errors import UsageError
from ..support.shipped import CASES
from . import script_harness

Function = ast.FunctionDef | ast.AsyncFunctionDef


class _Plain(ast.NodeTransformer):
    """Drops annotations and docstrings, which would only pull in more."""

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.returns = None
        return self.visit_ClassDef(node)

    def visit_ClassDef(self, node: ast.ClassDef | ast.FunctionDef) -> ast.AST:
        if ast.get_docstring(node) is not None:
            node.body = node.body[1:] or [ast.Pass()]
        return self.generic_visit(node)

    def visit_arg(self, node: ast.arg) -> ast.AST:
        node.annotation = None
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        node.annotation = ast.Name("object", ast.Load())  # A dataclass needs one, and any will do.
        return self.generic_visit(node)


@functools.cache
def module_tree(module: str) -> ast.Module:
    return _Plain().visit(ast.parse(inspect.getsource(importlib.import_module(module))))


def _bound_names(node: ast.stmt) -> Iterator[str]:
    if isinstance(node, Function | ast.ClassDef):
        yield node.name
    elif isinstance(node, ast.Expr):  # `op.def_partition(...)` is part of what defines `op`.
        yield ast.unparse(node).partition(".")[0]
    elif not re.search("__name__|TYPE_CHECKING", ast.unparse(getattr(node, "test", ast.Pass()))):
        yield from (n.id for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store))
        yield from ((n.asname or n.name).partition(".")[0] for n in ast.walk(node) if isinstance(n, ast.alias))


@functools.cache
def _definitions(module: str) -> dict[str, list[ast.stmt]]:
    found: dict[str, list[ast.stmt]] = {}
    for node in module_tree(module).body:
        for name in dict.fromkeys(_bound_names(node)):
            found.setdefault(name, []).append(node)
    return found


@dataclass(frozen=True)
class _Code:
    text: str
    names: tuple[str, ...]
    attributes: frozenset[str]


@functools.cache
def _analyse(text: str) -> _Code:
    tables, names = [symtable.symtable(text, "<bundle>", "exec")], set()
    while tables:
        table = tables.pop()
        tables += table.get_children()
        names |= {symbol.get_name() for symbol in table.get_symbols() if symbol.is_global() and symbol.is_referenced()}
    attributes = frozenset(node.attr for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Attribute))
    return _Code(text, tuple(sorted(names)), attributes)


def _is_needed(member: ast.stmt, owner: ast.ClassDef, methods: frozenset[str]) -> bool:
    if isinstance(member, ast.AnnAssign) and member.value is None:  # Only a base or a decorator makes a field of it.
        return bool(owner.bases or owner.decorator_list)
    return not isinstance(member, Function) or member.name in methods


@functools.cache
def _render(node: ast.stmt, methods: frozenset[str]) -> _Code:
    if isinstance(node, ast.ClassDef):
        node = copy.copy(node)
        node.body = [member for member in node.body if _is_needed(member, node, methods)] or [ast.Pass()]
    return _analyse(ast.unparse(ast.fix_missing_locations(node)).replace("\n\n", "\n"))


class Bundle:
    """script_harness.py stands in for the harness. Of our classes, only methods that something mentions are kept."""

    def __init__(self, module: str, code: str, imported: str):
        """`code` comes last, and uses the globals of `module` and of script_harness.py. `imported` is there already."""
        self._imported = {"import os", "import sys"} | {
            ast.unparse(type(node)(**{**vars(node), "names": [alias]}))
            for node in ast.parse(imported).body
            for alias in getattr(node, "names", ())
        }
        self.attributes: frozenset[str] = frozenset()
        while True:
            self._imports: dict[str, None] = {}
            self._parts: list[_Code] = []
            self._seen: set[ast.stmt] = set()
            self._homes: dict[str, str] = {}
            self._add(module, _analyse(code))
            mentioned = frozenset().union(*(part.attributes for part in self._parts))
            if mentioned == self.attributes:
                return
            self.attributes = mentioned

    def text(self) -> str:
        imports = sorted(set(self._imports) - self._imported, key=lambda line: (line.startswith("from"), line))
        return "\n\n".join(filter(None, ["\n".join(imports), *(part.text for part in self._parts)])) + "\n"

    def _add(self, module: str, code: _Code) -> None:
        for name in code.names:
            self._define(module, name)
        self._parts.append(code)

    def _define(self, module: str, name: str) -> None:
        ours = module.startswith("shardcheck.") and not module.startswith(CASES)
        if name not in _definitions(module) or (ours and name in _definitions(script_harness.__name__)):
            module, ours = script_harness.__name__, True
        for node in _definitions(module).get(name, ()):
            if isinstance(node, ast.Import | ast.ImportFrom):
                self._import(module, node, name)
            elif node not in self._seen:
                self._seen.add(node)
                if self._homes.setdefault(name, module) != module:
                    raise UsageError(f"a script would define {name} twice, as shardcheck has one too: rename yours")
                methods = [part.name for part in ast.iter_child_nodes(node) if isinstance(part, Function)]
                kept = [name for name in methods if not ours or name in self.attributes or name.startswith("__")]
                self._add(module, _render(node, frozenset(kept)))

    def _import(self, module: str, node: ast.Import | ast.ImportFrom, name: str) -> None:
        for alias in node.names:
            if (alias.asname or alias.name).partition(".")[0] != name:
                continue
            source = ""
            if isinstance(node, ast.ImportFrom):
                package = importlib.import_module(module).__package__
                source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            if source.partition(".")[0] == "shardcheck":
                home = getattr(getattr(importlib.import_module(source), alias.name), "__module__", "")
                self._define(home if source == "shardcheck" and home else source, alias.name)
                if alias.asname:
                    self._parts.append(_analyse(f"{alias.asname} = {alias.name}"))
            else:
                single = copy.copy(node)
                single.names = [alias]
                if isinstance(single, ast.ImportFrom):
                    single.module, single.level = source, 0
                self._imports[ast.unparse(single)] = None
