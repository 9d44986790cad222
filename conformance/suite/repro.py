"""Turns a variant into a script that needs only jax and NumPy."""

import ast
import copy
import re
import textwrap
import unittest
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from packaging.version import Version

from shardcheck.meshes import MeshSpec
from shardcheck.meshes.catalogue import devices_needed

from ..compat.features import LIFETIMES
from ..errors import UsageError
from ..faults.outcomes import describe_error
from ..generators.bundle import module_tree
from ..generators.library.trial import from_example
from ..generators.programs.source import source_of
from ..generators.script import Needs, ScriptWriter
from ..generators.stacks.source import stack_script
from .asserts import Asserts
from .cases import Suite
from .examples import strategies_of
from .labels import rows_of_each
from .literals import as_source
from .on import On
from .plain_jax import PlainJax, WrittenOut, names_bound
from .properties import MESH
from .variants import RUN_COMMAND, Variant, as_written, is_property

Example = Sequence[tuple[str, str]]
_GUARD = re.compile(r"skip_before\('([\d.]+)'")
_PLAIN_NAMES = {"mesh", "run", "program"}


def _members(suite: Any) -> list[ast.stmt]:
    """The bodies of the suite's own classes, mixins included."""
    members = []
    for owner in reversed(suite.__mro__):
        if owner not in Suite.__mro__ and owner.__module__ != Suite.__module__:
            classes = (node for node in ast.walk(module_tree(owner.__module__)) if isinstance(node, ast.ClassDef))
            members += next(node for node in classes if node.name == owner.__name__).body
    return members


def _each_value(variant: Variant, method: ast.FunctionDef) -> str:
    """Return source for the variant's value of `each=`: a literal if possible, and otherwise an expression."""
    value = variant.row().args[0]
    try:
        if ast.literal_eval(repr(value)) == value:
            return repr(value)
    except (ValueError, SyntaxError):
        pass
    keywords = [word for mark in method.decorator_list for word in getattr(mark, "keywords", ())]
    each, table = next(ast.unparse(word.value) for word in keywords if word.arg == "each"), variant.options().each
    if callable(table):
        table = table(variant.mesh, variant.full_only)
        each = f"({each})({as_source(variant.mesh)}, {variant.full_only})"
    labels = list(rows_of_each(table))
    label = max((label for label in labels if f"{variant.label}-".startswith(f"{label}-")), key=len)
    position = labels.index(label)
    return f"({each})[{list(table)[position]!r}]" if hasattr(table, "items") else f"list({each})[{position}]"


@dataclass
class _HandWritten:
    """Writes the script of a hand-written case: one plain function if possible, and otherwise a class."""

    variant: Variant
    writer: ScriptWriter
    example: Example

    def __post_init__(self) -> None:
        function, row = self.variant.function(), self.variant.row()
        self.suite, self.module = self.variant.suite_class(), as_written(function).__module__
        self.members = _members(self.suite)
        self.methods = {node.name: node for node in self.members if isinstance(node, ast.FunctionDef)}
        given = {label: source for label, source in self.example if not label.startswith("draw")}
        drawn_mesh = given.pop(MESH, "MeshSpec(('x',), (2,))").removesuffix(".build()")
        self.on = On(self.variant.mesh or eval(drawn_mesh, {"MeshSpec": MeshSpec}), self.variant.mode)
        strategies = strategies_of(function) if is_property(function) else {}
        self.draws_from = next((name for name in strategies if name not in given), "")
        # The method's arguments, other than `on` and the value of `each=`.
        self.arguments = [as_source(value) for value in row.args[self.variant.options().each is not None :]]
        self.arguments += [f"{name}={as_source(value)}" for name, value in row.kwargs.items()]
        self.arguments += [f"{name}={source}" for name, source in given.items()]
        self.arguments += [f"{self.draws_from}=None"] if self.draws_from else []

    def _method(self) -> ast.FunctionDef:
        """Return the case's method, with every value that is known in advance hard-coded."""
        method, constants = copy.deepcopy(self.methods[self.variant.method]), {}
        if self.variant.options().each is not None:
            name, value = method.args.args.pop(2).arg, ast.parse(_each_value(self.variant, method), mode="eval").body
            if len(method.args.defaults) > len(method.args.args) - 2:
                del method.args.defaults[0]
            if isinstance(value, ast.Constant) and name not in names_bound([method]):
                constants[name] = value.value
            else:
                method.body.insert(0, ast.parse(f"{name} = {ast.unparse(value)}").body[0])
        method.decorator_list = []
        assignments = [node for node in module_tree(self.module).body if isinstance(node, ast.Assign)]
        tables = {ast.unparse(each.targets[0]): each.value for each in assignments if isinstance(each.value, ast.Dict)}
        tables = {name: table for name, table in tables.items() if name not in names_bound([method])}
        return WrittenOut(self.on, constants, tables, self.draws_from).rewritten(method)

    def _assembled(self, first_release: str, program: str, ending: list[str]) -> str:
        if self.draws_from:
            draws = [source for label, source in self.example if label.startswith("draw")]
            ending.insert(0, f"drawn = [{', '.join(draws)}]")
        mesh, options = self.on.mesh_spec, dict(self.suite.jax_options)
        needs = Needs(devices_needed([mesh]), mesh.size, first_release, options)
        return self.writer.assemble(needs, program, "\n".join(ending), (self.module, __name__))

    def as_function(self) -> str | None:
        """Return the script as one function, or None if the case uses a helper that has no plain jax form."""
        method = self._method()
        if "setUp" in self.methods:
            set_up = "\n".join(map(ast.unparse, self.methods["setUp"].body))
            method.body[:0] = ast.parse(set_up.replace("self.on.", "on.")).body
        guards = {node: found[1] for node in method.body if (found := _GUARD.match(ast.unparse(node)))}
        method.body = [node for node in method.body if node not in guards]
        own_names = {node.id for node in ast.walk(method) if isinstance(node, ast.Name)} | set(names_bound([method]))
        globals_bound = names_bound(node for node in module_tree(self.module).body if isinstance(node, ast.Assign))
        plain = PlainJax(self.on, self.writer.checks, method)
        method = plain.visit(method)
        method.name, method.args.args, method.body = "program", method.args.args[2:], method.body or [ast.Pass()]
        names = {node.id for node in ast.walk(method) if isinstance(node, ast.Name)}
        has_fixture = {"setUpClass", "tearDown"} & set(self.methods)
        if names & {"self", "on", "super", "SkipTest"} or _PLAIN_NAMES & {*own_names, *globals_bound} or has_fixture:
            return None
        parts = [self.writer.mesh_line(self.on.mesh_spec, plain.kinds), ast.unparse(ast.fix_missing_locations(method))]
        parts += [plain.run_function()] if "run" in names else []
        oldest = LIFETIMES["jax.sharding.AxisType"][0] if plain.kinds else "0"
        first_release = max([oldest, *guards.values()], key=Version)
        program = "\n".join(parts).replace("\n\n", "\n")
        return self._assembled(first_release, program, [f"program({', '.join(self.arguments)})"])

    def as_class(self) -> str:
        """Return the script as a class that has this one case and the helpers that it uses."""
        texts = [ast.unparse(node) for node in self.members if not isinstance(node, ast.FunctionDef)]
        texts = [
            text for text in texts if not text.startswith(("jax_options", "family", "processes", "one_mesh_in", "pass"))
        ]
        texts.append(ast.unparse(self._method()))
        helpers = {name: ast.unparse(node) for name, node in self.methods.items() if name not in self.suite._cases}
        while needed := [name for name in helpers if name.startswith("setUp") or f".{name}" in "".join(texts)]:
            texts += [helpers.pop(name) for name in needed]
        body = textwrap.indent("\n".join(texts).replace("\n\n", "\n"), "    ")
        of_absl = set(dir(Suite)) - set(dir(unittest.TestCase)) - set(dir(Asserts))
        opening = ["from absl.testing.absltest import TestCase"] if any(f".{name}(" in body for name in of_absl) else []
        opening += [f"devices = {self.writer.devices}"] if self.writer.devices != "devices" else []
        ending = [
            "class Test(Case, Asserts, TestCase):",
            f"    on, refusals = On({as_source(self.on.mesh_spec)}, {self.on.mode!r}), []",
            "try:",
            "    Test.setUpClass()",
            "    (test := Test()).setUp()",
            f"    test.{self.variant.method}({', '.join(['test.on', *self.arguments])})",
            "except SkipTest:",
            "    sys.exit(77)",
        ]
        return self._assembled("0", "\n".join([*opening, "class Case:", body]), ending)


def _script(variant: Variant, writer: ScriptWriter, example: Example) -> str:
    if program := variant.program():
        return writer.write(source_of(program))
    if stack := variant.stack():
        return stack_script(stack, writer)
    if trial := variant.trial():
        # After an abort, the outcome does not say which of the calls was running.
        attempts = from_example(example) or [each for each in trial.attempts() if each.call == trial.sample.call]
        return writer.write(*map(trial.source, attempts))
    if not writer.target.runs:
        command = variant.command([*RUN_COMMAND, "--target", writer.target.platform])
        raise UsageError(f"a hand-written case has no script for {writer.target.platform}, so run it with: {command}")
    case = _HandWritten(variant, writer, example)
    return case.as_function() or case.as_class()


def reproducer(variant: Variant, writer: ScriptWriter | None = None, example: Example = ()) -> str:
    """Return a standalone script for the variant. For a property, `example` gives the draws to hard-code."""
    writer = writer or ScriptWriter("")
    writer = replace(writer, title=f"{variant.id}: {variant.promise()}\n{writer.title}")
    try:
        return _script(variant, writer, example)
    except UsageError:
        raise
    except Exception as error:  # A user's suite can be built in ways that its source does not show.
        raise UsageError(
            f"no script can be made from the source of {variant.case} ({describe_error(error)}): "
            "write the case as a plain method of its class"
        ) from None
