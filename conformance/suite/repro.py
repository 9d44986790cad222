"""Turns a variant into a script that needs only jax and NumPy."""

import ast
import copy
import re
import textwrap
import unittest
from collections.abc import Sequence
from typing import Any

from shardcheck.meshes import MeshSpec, parse_mesh
from shardcheck.meshes.catalogue import DEFAULT_DEVICES

from ..errors import UsageError
from ..faults.outcomes import describe_error
from ..generators.library.script import script as trial_script
from ..generators.library.trial import from_example
from ..generators.programs.script import script
from ..generators.scripts import IMPORTS, script_opening
from ..workers.target import Target
from . import Suite, Variant, script_harness
from .bundle import Bundle, module_tree
from .examples import strategies_of
from .labels import rows_of_each
from .literals import as_source
from .on import On
from .properties import MESH
from .variants import RUN_COMMAND, as_written, is_property

Example = Sequence[tuple[str, str]]
_DRAW = "drawn.pop(0)"
_ASSERT = re.compile(r"self\.(assert\w+)")


class _WrittenOut(ast.NodeTransformer):
    """Writes in what `on` would say about the mesh, and what a property has drawn."""

    def __init__(self, on: On | None, draws_from: str):
        self.on, self.draws_from = on, draws_from

    def _value(self, node: ast.expr) -> Any:
        return eval(ast.unparse(node), {"on": self.on})

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if self.on and ast.unparse(node) in ("on.widest", "on.others", "on.axes"):
            return ast.parse(as_source(self._value(node)), mode="eval").body
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        called = ast.unparse(node.func)
        if self.draws_from and called == f"{self.draws_from}.draw":
            return ast.parse(_DRAW, mode="eval").body
        fixed = all(isinstance(part, ast.Constant) for part in (*node.args, *(word.value for word in node.keywords)))
        if self.on and fixed and called in ("on.spec", "on.other_spec"):
            return ast.parse(as_source(self._value(node)), mode="eval").body
        if self.on and fixed and called == "on.array":
            return ast.parse(f"on.counting({', '.join(map(str, self._value(node).shape))})", mode="eval").body
        return self.generic_visit(node)


def _names_read(node: ast.AST) -> set[str]:
    return {name.id for name in ast.walk(node) if isinstance(name, ast.Name) and isinstance(name.ctx, ast.Load)}


def _written_out(method: ast.FunctionDef, on: On | None, draws_from: str) -> str:
    """Leaves out what only served a draw, such as a strategy with a name."""
    read_before, method = _names_read(method), _WrittenOut(on, draws_from).visit(method)

    def is_needless(node: ast.stmt) -> bool:
        return isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) in read_before - _names_read(method)

    while needless := [node for node in method.body if is_needless(node) and _DRAW not in ast.unparse(node)]:
        method.body.remove(needless[0])
    return ast.unparse(ast.fix_missing_locations(method))


def _members(suite: Any) -> list[ast.stmt]:
    """The bodies of the suite's own classes, mixins included."""
    members = []
    for owner in reversed(suite.__mro__):
        if owner not in Suite.__mro__ and owner.__module__ != Suite.__module__:
            classes = (node for node in ast.walk(module_tree(owner.__module__)) if isinstance(node, ast.ClassDef))
            members += next(node for node in classes if node.name == owner.__name__).body
    return members


def _case_class(variant: Variant, draws_from: str) -> tuple[str, str]:
    """The source of a class with this one case and the helpers that it reaches, and the source of its `each=`."""
    suite = variant.suite_class()
    members = _members(suite)
    methods = {node.name: node for node in members if isinstance(node, ast.FunctionDef)}
    keywords = [word for mark in methods[variant.method].decorator_list for word in getattr(mark, "keywords", ())]
    each = next((ast.unparse(word.value) for word in keywords if word.arg == "each"), "")
    method = copy.deepcopy(methods[variant.method])
    method.decorator_list = []
    on = On(variant.mesh, variant.mode) if variant.mesh else None
    texts = [_written_out(method, on, draws_from)]
    texts += [ast.unparse(node) for node in members if not isinstance(node, ast.FunctionDef)]
    texts = [text for text in texts if not text.startswith(("jax_options", "family", "processes", "pass"))]
    helpers = {name: ast.unparse(node) for name, node in methods.items() if name not in suite._cases}
    while needed := [name for name in helpers if name.startswith("setUp") or f".{name}" in "".join(texts)]:
        texts += [helpers.pop(name) for name in needed]
    body = textwrap.indent("\n".join(texts).replace("\n\n", "\n"), "    ")
    foreign = {
        name for name in _ASSERT.findall(body) if hasattr(Suite, name) and not hasattr(script_harness.Asserts, name)
    }
    opening = (
        "class Case(Asserts, TestCase):"
        if foreign or re.search(r"self\.(fail|addCl)|super", body)
        else "class Case(Asserts):"
    )
    if any(not hasattr(unittest.TestCase, name) for name in foreign):
        opening = f"from absl.testing.absltest import TestCase\n{opening}"
    return f"{opening}\n{body}", each


def _each_value(variant: Variant, each: str) -> str:
    """A literal where that is possible, else the expression that the case takes it from."""
    value = variant.row().args[0]
    try:
        if ast.literal_eval(repr(value)) == value:
            return repr(value)
    except (ValueError, SyntaxError):
        pass
    table = variant.options().each
    if callable(table):
        table = table(variant.mesh, variant.full_only)
        each = f"({each})({as_source(variant.mesh)}, {variant.full_only})"
    labels = list(rows_of_each(table))
    label = max((label for label in labels if f"{variant.label}-".startswith(f"{label}-")), key=len)
    position = labels.index(label)
    return f"({each})[{list(table)[position]!r}]" if hasattr(table, "items") else f"list({each})[{position}]"


def _main(variant: Variant, case: str, each: str, example: Example, draws_from: str) -> str:
    row, given = variant.row(), {label: source for label, source in example if not label.startswith("draw")}
    arguments = [as_source(value) for value in row.args]
    if variant.options().each is not None:
        arguments[0] = _each_value(variant, each)
    arguments += [f"{name}={as_source(value)}" for name, value in row.kwargs.items()]
    mesh = given.pop(MESH, as_source(variant.mesh))
    arguments += [f"{name}={source}" for name, source in given.items()]
    lines = [f"jax.config.update({name!r}, {value!r})" for name, value in variant.suite_class().jax_options.items()]
    if draws_from:
        arguments.append(f"{draws_from}=None")
        lines.append(f"drawn = [{', '.join(source for label, source in example if label.startswith('draw'))}]")
    lines += ["test = Case()", f"test.on = On({mesh}, {variant.mode!r})"]
    calls = [f"test.{name}()" for name in ("setUpClass", "setUp") if f"def {name}(" in case]
    calls.append(f"test.{variant.method}({', '.join(['test.on', *arguments])})")
    if "SkipTest" in ast.unparse(module_tree(variant.suite_class().__module__)):
        calls = ["try:", *(f"    {call}" for call in calls), "except SkipTest:", "    sys.exit(77)"]
    return "\n".join([*lines, *calls, 'print("OK on jax", jax.__version__)'])


def _script(variant: Variant, title: str, partitioner: str | None, target: Target, example: Example) -> str:
    if program := variant.program():
        return script(program, title, partitioner, target)
    if trial := variant.trial():
        # An abort leaves no word of which program it was.
        attempts = from_example(example) or [each for each in trial.attempts() if each.call == trial.sample.call]
        return trial_script(trial, attempts, title, partitioner)
    if not target.runs:
        command = variant.command([*RUN_COMMAND, "--target", target.platform])
        raise UsageError(f"only programs have scripts for {target.platform}: {command}")
    function = variant.function()
    strategies = strategies_of(function) if is_property(function) else {}
    draws_from = next((name for name in strategies if name not in dict(example)), "")
    case, each = _case_class(variant, draws_from)
    code = f"{case}\n\n{_main(variant, case, each, example, draws_from)}"
    mesh: MeshSpec = variant.mesh or parse_mesh(str(DEFAULT_DEVICES))
    text = Bundle(as_written(function).__module__, code, IMPORTS).text()
    if "jax.devices()" in text:  # The case may look beyond its mesh.
        mesh = parse_mesh(str(max(DEFAULT_DEVICES, *(number + 1 for number in mesh.ids))))
    return f"{script_opening(title, mesh, target, partitioner)}\n{text}"


def reproducer(
    variant: Variant,
    seen: str = "",
    partitioner: str | None = None,
    target: Target | None = None,
    example: Example = (),
) -> str:
    """`seen` says on which versions what happened. A property needs the `example` to write in."""
    title = "\n".join(filter(None, [f"{variant.id}: {variant.promise()}", seen]))
    try:
        return _script(variant, title, partitioner, target or Target(), example)
    except UsageError:
        raise
    except Exception as error:  # A user's suite can be built in ways that its source does not show.
        raise UsageError(
            f"no script can be made from the source of {variant.case} ({describe_error(error)}): "
            "write the case as a plain method of its class"
        ) from None
