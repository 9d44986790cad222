"""Rewrites a hand-written case as plain jax code with no use of shardcheck, for a reproducer."""

import ast
import copy
import math
import unittest
from collections.abc import Collection, Iterable
from typing import Any

from shardcheck.meshes import MeshSpec

from .literals import as_source
from .on import On

DRAW = "drawn.pop(0)"
_CONSTANTS = ("on.widest", "on.others", "on.axes", "on.sizes", "on.jitted", "on.bare", "on.mode", "on.mesh_spec.size")
_RUN = """\
def run(fn, *args, **options):
    with {context}:
        return jax.block_until_ready({call})"""
_EAGER_CALL = "fn(*jax.tree.map(lambda a: jnp.asarray(a) if isinstance(a, np.ndarray) else a, args))"


def _parsed(source: str) -> ast.expr:
    return ast.parse(source, mode="eval").body


def _names_read(node: ast.AST) -> set[str]:
    return {name.id for name in ast.walk(node) if isinstance(name, ast.Name) and isinstance(name.ctx, ast.Load)}


def names_bound(nodes: Iterable[ast.AST]) -> list[str]:
    """Return the names that these nodes bind, once for each assignment and each parameter."""
    parts = [part for node in nodes for part in ast.walk(node)]
    stored = [part.id for part in parts if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store)]
    return stored + [part.arg for part in parts if isinstance(part, ast.arg)]


def _are_constant(call: ast.Call) -> bool:
    return all(isinstance(part, ast.Constant) for part in (*call.args, *(word.value for word in call.keywords)))


class WrittenOut(ast.NodeTransformer):
    """Hard-codes the values that are known in advance: the mesh's properties, `constants`, and entries of `tables`.

    `draws_from` is the name of a property's `data` argument. Its draws are replaced by reads from a list.
    """

    def __init__(self, on: On, constants: dict[str, Any], tables: dict[str, ast.Dict], draws_from: str):
        self.on, self.constants, self.tables, self.draws_from = on, constants, tables, draws_from

    def rewritten(self, method: ast.FunctionDef) -> ast.FunctionDef:
        """Return a rewritten copy of the method, without the assignments that only a draw needed."""
        read_before, method = _names_read(method), self.visit(copy.deepcopy(method))

        def is_needless(node: ast.stmt) -> bool:
            return isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) in read_before - _names_read(method)

        while needless := [node for node in method.body if is_needless(node) and DRAW not in ast.unparse(node)]:
            method.body.remove(needless[0])
        return ast.fix_missing_locations(method)

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(self.constants[node.id]) if node.id in self.constants else node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        text = ast.unparse(node).replace("on.mesh.size", "on.mesh_spec.size")
        return _parsed(as_source(eval(text, {"on": self.on}))) if text in _CONSTANTS else self.generic_visit(node)

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        self.generic_visit(node)
        return (node.body if node.test.value else node.orelse) if isinstance(node.test, ast.Constant) else node

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        self.generic_visit(node)
        table = self.tables.get(ast.unparse(node.value), node.value)
        if isinstance(table, ast.Dict) and all(isinstance(key, ast.Constant) for key in (node.slice, *table.keys)):
            entries = {ast.unparse(key): value for key, value in zip(table.keys, table.values) if key}
            return entries.get(ast.unparse(node.slice), node) if isinstance(node.ctx, ast.Load) else node
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        called = ast.unparse(node.func)
        if self.draws_from and called == f"{self.draws_from}.draw":
            return _parsed(DRAW)
        self.generic_visit(node)
        if called in ("on.spec", "on.other_spec", "on.array") and _are_constant(node):
            value = eval(ast.unparse(node), {"on": self.on})
            return _parsed(f"on.counting({str(list(value.shape))[1:-1]})" if called == "on.array" else as_source(value))
        if called.endswith(("assertSharded", "assert_sharded")):  # A script cannot read a mesh from a string.
            given = [*node.args[3:4], *(word.value for word in node.keywords if word.arg == "mesh")]
            for mesh in (mesh for mesh in given if isinstance(mesh, ast.Constant) and isinstance(mesh.value, str)):
                return _parsed(ast.unparse(node).replace(ast.unparse(mesh), as_source(MeshSpec.of(mesh.value))))
        return node


class PlainJax(ast.NodeTransformer):
    """Replaces `on` with plain jax, and `self`'s assertions with check functions. Anything else stays as it is.

    The result needs a global `mesh` with the axis types `kinds`, and the function `run` if it calls that.
    """

    def __init__(self, on: On, checks: Collection[str], method: ast.FunctionDef):
        self.on, self.checks, self.kinds = on, checks, tuple[str, ...]()
        self._has_used_mesh = False
        self._bound = names_bound([method])
        self._specs: set[str] = set()  # The names that stand for one spec, and not for a tree of them.

    @property
    def _context(self) -> str:
        return "typed_mesh_context(mesh)" if self.kinds else "mesh_context(mesh)" if self.on.bare else ""

    def run_function(self) -> str:
        call = "jax.jit(fn, **options)(*args)" if self.on.jitted else _EAGER_CALL
        return _RUN.format(context=self._context or "contextlib.nullcontext()", call=call)

    def visit_Assign(self, node: ast.Assign) -> ast.AST | None:
        """`on = on.typed(...)` gives the mesh its axis types, unless the mesh has been used without them."""
        self.generic_visit(node)
        target, value = node.targets[0], node.value
        is_several = isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple)
        targets, values = (target.elts, value.elts) if is_several else ([target], [value])  # type: ignore[attr-defined]
        for name, part in zip(map(ast.unparse, targets), values):
            if isinstance(part, ast.Call) and ast.unparse(part.func) == "P" and self._bound.count(name) == 1:
                self._specs.add(name)
        for at, (name, part) in enumerate(zip(map(ast.unparse, targets), values)):
            is_typing = name == "on" and ast.unparse(part).startswith("on.typed(") and not self.kinds
            if is_typing and isinstance(part, ast.Call) and _are_constant(part) and not self._has_used_mesh:
                self.kinds = self.on.kinds_for(*map(ast.literal_eval, part.args))
                del targets[at], values[at]
                break
        return node if targets else None

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if ast.unparse(node).startswith("on.require_") else self.generic_visit(node)

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if ast.unparse(node) == "on.mesh":
            self._has_used_mesh = True
            return _parsed("mesh")
        if ast.unparse(node).startswith("self.assert") and hasattr(unittest.TestCase, node.attr):
            return _parsed(f"TestCase().{node.attr}")
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        owner, _, name = ast.unparse(node.func).partition(".")
        arguments, keywords = list(map(ast.unparse, node.args)), list(map(ast.unparse, node.keywords))
        if owner == "on" and (source := self._for_on(name, arguments, keywords)):
            self._has_used_mesh |= name != "counting"
            return _parsed(source)
        if owner == "self" and (source := self._for_assertion(name, arguments, keywords)):
            return _parsed(source)
        return node

    def _for_on(self, name: str, arguments: list[str], keywords: list[str]) -> str:
        if name == "run" and (self._context or not self.on.jitted):
            return f"run({', '.join(arguments + keywords)})"
        if name in ("run", "compiled_text") and not self._context:
            jitted, operands = f"jax.jit({', '.join(arguments[:1] + keywords)})", ", ".join(arguments[1:])
            ending = f"({operands})" if name == "run" else f".lower({operands}).compile().as_text()"
            return f"jax.block_until_ready({jitted}{ending})" if name == "run" else jitted + ending
        if keywords or any(argument.startswith("*") for argument in arguments):
            return ""
        if name == "counting" and all(map(str.isdigit, arguments)):
            shape = tuple(map(int, arguments))
            return f"np.arange(1, {math.prod(shape) + 1}, dtype='float32').reshape({shape})"
        if name == "constrain" and self.on.bare:
            return "lax.with_sharding_constraint({}, {})".format(*arguments)
        if name == "constrain" and not (arguments[1] in self._specs or arguments[1].startswith("P(")):
            shardings = f"jax.tree.map(lambda s: NamedSharding(mesh, s), {arguments[1]})"
            return f"lax.with_sharding_constraint({arguments[0]}, {shardings})"
        forms = {
            "constrain": "lax.with_sharding_constraint({}, NamedSharding(mesh, {}))",
            "context": self._context or "contextlib.nullcontext()",
            "put": "jax.device_put({}, NamedSharding(mesh, {}))",
            "sharding": "NamedSharding(mesh, {})",
        }
        return forms.get(name, "").format(*arguments)

    def _for_assertion(self, name: str, arguments: list[str], keywords: list[str]) -> str:
        if name == "assertRefused":
            return f"assert_refused({', '.join(arguments + keywords)})"
        if name == "assertCollectives":
            return f"check_collectives({', '.join(arguments + keywords)})"
        is_usual = keywords in ([], ["exact=True"]) and not any(argument.startswith("*") for argument in arguments)
        if (name, len(arguments)) not in (("assertValues", 2), ("assertSharded", 3)) or not is_usual:
            return ""
        if name == "assertSharded" and "placement" in self.checks:
            self._has_used_mesh = True
            return f"assert_sharded({', '.join([*arguments, 'mesh', *keywords])})"
        if "values" in self.checks:
            return f"assert_values({', '.join(arguments[:2])}{'' if keywords else ', ordinary_rounding'})"
        # Leave the expected value out, unless computing it could be what fails.
        is_plain_data = not any(isinstance(part, ast.Call) for part in ast.walk(_parsed(arguments[1])))
        got = arguments[0] if is_plain_data else f"[{', '.join(arguments[:2])}]"
        return got if got.startswith("jax.block_until_ready(") else f"jax.block_until_ready({got})"
