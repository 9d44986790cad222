"""Gathers the definitions that a script needs, from its own module and from shardcheck.

It starts from the global names that the script reads, and follows each to the statements that bind it, and through our
imports into other modules. Each statement is put after those that it reads. Three rules keep the result short:

- A name that stand_ins.py defines takes the place of ours. Names that users define are never replaced.
- Docstrings and annotations are dropped, since they would pull in more.
- Of our classes, only the methods that something mentions are kept. A kept method may mention more, so the search is
  repeated until that set stops growing.

Everything ends up in one namespace, so it is an error if two modules define the same name.
"""

import ast
import copy
import functools
import importlib
import importlib.util
import inspect
import re
import symtable
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..errors import UsageError
from ..support.shipped import CASES
from . import stand_ins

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
    """A piece of source, with the globals that it reads (`names`) and binds (`bound`), and the attributes it uses."""

    text: str
    names: tuple[str, ...]
    bound: frozenset[str]
    attributes: frozenset[str]


@functools.lru_cache(maxsize=4096)
def _analyse(text: str) -> _Code:
    tables, names = [symtable.symtable(text, "<bundle>", "exec")], set()
    bound = frozenset(each.get_name() for each in tables[0].get_symbols() if each.is_assigned() or each.is_imported())
    while tables:
        table = tables.pop()
        tables += table.get_children()
        names |= {symbol.get_name() for symbol in table.get_symbols() if symbol.is_global() and symbol.is_referenced()}
    attributes = frozenset(node.attr for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Attribute))
    return _Code(text, tuple(sorted(names)), bound, attributes)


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
    """The source of a script, with all the definitions that it needs.

    `program` and `ending` may use each other's names, and the globals of `modules` and of stand_ins.py. The first of
    the `paragraphs` has the user's own definitions and then the program. shardcheck's definitions come next, so the
    program may use them only inside its functions. The ending comes last.
    """

    def __init__(self, modules: Sequence[str], program: str, ending: str):
        script = _analyse(f"{program}\n{ending}")
        homes = {
            name: next((module for module in modules if name in _definitions(module)), stand_ins.__name__)
            for name in script.names
            if name not in script.bound
        }
        self._mentioned: frozenset[str] = frozenset()
        while True:
            self._imports: dict[str, set[str]] = {"": {"jax", "os"}}  # By the module that they are from, if any.
            self._parts: list[_Code] = []
            self._seen: set[ast.stmt] = set()
            self._homes = dict.fromkeys(script.bound, "")
            for name, module in homes.items():
                if not _is_ours(module) and not _is_import(module, name):
                    self._define(module, name)
            own = len(self._parts)
            for name, module in homes.items():
                self._define(module, name)
            mentioned = script.attributes.union(*(part.attributes for part in self._parts))
            if mentioned == self._mentioned:
                break
            self._mentioned = mentioned
        texts = [part.text for part in self._parts]
        self.paragraphs = list(filter(None, ["\n".join([*texts[:own], program]), "\n".join(texts[own:]), ending]))

    def imports(self, standard: bool) -> str:
        """Returns the imports from the standard library, or else the other imports, in as few lines as possible."""
        lines = []
        for source, names in sorted(self._imports.items()):
            kept = [
                name for name in names if (re.split(r"\W", source or name)[0] in sys.stdlib_module_names) == standard
            ]
            if kept:
                lines.append(f"from {source} " * bool(source) + f"import {', '.join(sorted(kept))}")
        return "\n".join(lines)

    def _define(self, module: str, name: str) -> None:
        has_stand_in = name in _definitions(stand_ins.__name__) and not _is_import(stand_ins.__name__, name)
        if name not in _definitions(module) or (_is_ours(module) and has_stand_in):
            module = stand_ins.__name__
        for node in _definitions(module).get(name, ()):
            if isinstance(node, ast.Import | ast.ImportFrom):
                self._import(module, node, name)
            elif node not in self._seen:
                self._seen.add(node)
                if self._homes.setdefault(name, module) != module:
                    raise UsageError(f"a script would define {name} twice, as shardcheck uses that name: rename yours")
                methods = {part.name for part in ast.iter_child_nodes(node) if isinstance(part, Function)}
                if _is_ours(module):
                    methods = {name for name in methods if name in self._mentioned or name.startswith("__")}
                code = _render(node, frozenset(methods))
                for needed in code.names:
                    self._define(module, needed)
                self._parts.append(code)

    def _import(self, module: str, node: ast.Import | ast.ImportFrom, name: str) -> None:
        source = ""
        if isinstance(node, ast.ImportFrom):
            package = importlib.import_module(module).__package__
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
        for alias in node.names:
            if (alias.asname or alias.name).partition(".")[0] != name:
                continue
            if source.partition(".")[0] != "shardcheck":
                self._imports.setdefault(source, set()).add(ast.unparse(alias))
                continue
            home = getattr(getattr(importlib.import_module(source), alias.name), "__module__", "")
            self._define(home if source == "shardcheck" and home else source, alias.name)
            if alias.asname:
                self._parts.append(_analyse(f"{alias.asname} = {alias.name}"))


def _is_ours(module: str) -> bool:
    return module.startswith("shardcheck.") and not module.startswith(CASES)


def _is_import(module: str, name: str) -> bool:
    return isinstance(_definitions(module)[name][0], ast.Import | ast.ImportFrom)
