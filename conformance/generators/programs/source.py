"""Writes a program as Python. Workers run this same text, so a reproducer is the code that failed."""

import re
from collections.abc import Iterable
from typing import Any

from shardcheck.meshes.placement import only_axes, show_spec

from ...compat.features import FIRST_WITH_EXPLICIT_TYPES, FIRST_WITH_VARYING_TYPES
from ...compat.snippets import INNER_MESH, PER_DEVICE
from ...judging import refusals
from ...judging.allowances import derivative_rounding, exactly, inexact_op_rounding
from ..runner import Source
from .model import Index, Program, Step
from .ops import OPS
from .reference import OPERANDS, expected, peers

DATA = "data = lambda seed, shape: ((11 * seed + 37 * np.arange(np.prod(shape, dtype=int))) % 97 + 1).reshape(shape)\n"
# The errors with which jax may reject a program on Explicit axes while it traces it.
_EXPLICIT_REFUSALS = "^(ShardingTypeError|ValueError|NotImplementedError|TypeError|DuplicateSpecError): ."
# A rule for Explicit axes also checks the ops that a lowering adds. Other errors at that stage are internal.
_LATE_EXPLICIT_REFUSALS = "^ShardingTypeError"

# The helpers that a program may call, by name. Each may use the ones above it.
# On one device, vmap stands in for shard_map. Its one collective is an all_gather of a batched value.
_HELPERS = {
    "shard": "shard = lambda x, *spec: lax.with_sharding_constraint(x, NamedSharding({home}, P(*spec))) "
    "if sharded else x",
    "reshard": "reshard = lambda x, *spec: jax.sharding.reshard(x, P(*spec)) if sharded else x",
    "on_blocks": """\
def on_blocks(f, axis, x):
    blocks = x.reshape(mesh.shape[axis], -1, *x.shape[1:])
    return per_device(f, axis, sharded, set(mesh.axis_names))(blocks).reshape(-1, *x.shape[1:])""",
    "device": 'device = lambda: lax.axis_index(mesh.axis_names if sharded else "all")',
    "varying": "varying = lambda x: x + (0 * device()).astype(x.dtype)",
    "mine": "mine = lambda table: jnp.array(table)[device()]",
    "stacked": 'stacked = lambda x, groups: lax.all_gather(varying(x), "all")[mine(groups)]',
}


def _literal(index: Index) -> str:
    return f"np.array({index.at!r}, {index.dtype!r})"


def _dtype_name(dtype: str) -> str:
    return "jnp.bfloat16" if dtype == "bfloat16" else f"np.{dtype}"


def _indent(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _expression(program: Program, step: Step, traced_names: list[str]) -> str:
    def show(value: Any) -> str:
        if isinstance(value, Index):
            return traced_names.pop(0) if value.traced else _literal(value)
        return repr(value)

    op, dtype = OPS[step.op], program.dtype
    fields: dict[str, Any] = {name: show(value) for name, value in step.params.items()}
    fields.update(zip(OPERANDS, (f"v{number}" for number in step.args)))
    fields.update(dtype=_dtype_name(dtype), lead=":, " * step.params.get("axis", 0))
    if op.has("body"):
        groups = peers(program.mesh, step)
        ranks = [group.index(device) for device, group in enumerate(groups)]
        fields.update(stack=f"stacked({fields['a']}, {groups})", count=len(groups[0]), rank=f"mine({ranks})")
        return f"({op.source.format(**fields)} if sharded else ({op.plain.format(**fields)}).astype({dtype!r}))"
    text = op.source.format(**fields)
    keeps_dtype = not op.has("casts") or ("float" in dtype and not op.has("flat"))
    return text if keeps_dtype else f"{text}.astype({dtype!r})"


def _constrained(program: Program, text: str, spec: Any) -> str:
    if spec is None:
        return text
    auto = [name for name in program.mesh.names if name not in program.explicit]
    if program.explicit:
        text = f"reshard({', '.join([text, *map(repr, only_axes(spec, program.explicit))])})"
    return f"shard({', '.join([text, *map(repr, only_axes(spec, auto))])})" if auto else text


def _statements(program: Program) -> list[str]:
    lines = []
    for number, item in enumerate(program.inputs):
        if item.spec is not None:
            lines.append(f"v{number} = {_constrained(program, f'v{number}', item.spec)}")
    indices = [f"i{number}" for number in range(len(program.traced_indices))]
    for number, step in enumerate(program.steps, len(program.inputs)):
        lines.append(f"v{number} = {_constrained(program, _expression(program, step, indices), step.spec)}")
        if OPS[step.op].has("retypes"):
            lines.append(f"v{number} = v{number}.astype({program.dtype!r})")
    last = f"v{len(program.constraints) - 1}"
    if program.steps:
        return [*lines[:-1], lines[-1].replace(f"{last} = ", "return ", 1)]
    return [*lines, f"return {last}"]


def _pull_back(program: Program, depth: int, call: str, wrt: str) -> list[str]:
    cotangent = "data(9, y.shape) % 7"
    if "manual" not in program.kinds[depth:]:
        if program.explicit:  # A cotangent must have the type of its primal.
            cotangent = f"{cotangent} + 0 * y"
        return [
            f"y, pull_back = jax.vjp(lambda {wrt}: {call}, {wrt})",
            f"return pull_back(({cotangent}).astype(y.dtype))[0]",
        ]
    traced = f"y, pull_back = jax.vjp(lambda {wrt}: varying({call}), {wrt})"
    gradient = f"pull_back(({cotangent} + device()).astype(y.dtype))[0]"
    if program.inputs[program.transforms[depth].number].shared:  # shard_map sums this gradient by itself.
        return [traced, f"gradient = {gradient}", 'return gradient if sharded else lax.psum(varying(gradient), "all")']
    return [traced, f"return {gradient}"]


def _on_every_device(program: Program, inner: str, arguments: list[str]) -> list[str]:
    in_axes = tuple(None if item.shared else 0 for item in program.inputs)
    blocks = ", ".join(name if axis is None else f"{name}[0]" for name, axis in zip(arguments, in_axes))
    in_specs = "".join("P(), " if axis is None else "P(mesh.axis_names), " for axis in in_axes).rstrip()
    listed, options = ", ".join(arguments), f"mesh=mesh, in_specs=({in_specs}), out_specs=P(mesh.axis_names)"
    return [
        f"mapped = jax.shard_map(lambda {listed}: {inner}({blocks})[None], {options})",
        f'return (mapped if sharded else jax.vmap({inner}, {in_axes}, axis_name="all", axis_size=mesh.size))({listed})',
    ]


def _transformed(program: Program, depth: int, arguments: list[str]) -> list[str]:
    """The body of a function that applies the transform at this depth to the function `f{depth}`."""
    transform, inner, listed = program.transforms[depth], f"f{depth}", ", ".join(arguments)
    if transform.kind == "manual":
        return _on_every_device(program, inner, arguments)
    if transform.kind == "grad":
        return _pull_back(program, depth, f"{inner}({listed})", arguments[transform.number])
    if transform.kind == "jvp":
        wrt = arguments[transform.number]
        return [f"return jax.jvp(lambda {wrt}: {inner}({listed}), ({wrt},), ({wrt} % 7,))[1]"]
    if transform.kind == "scan":
        mapped = "".join(f"{name}, " for name, item in zip(arguments, program.inputs) if not item.shared)
        body = f"lambda _, xs: (None, (lambda {mapped}: {inner}({listed}))(*xs))"
        return [f"return lax.scan({body}, None, ({mapped}), {transform.number})[1]"]
    in_axes = tuple(None if item.shared else 0 for item in program.inputs)
    forms = {
        "remat": f"jax.checkpoint({inner})",
        "vmap": f"jax.vmap({inner}, {in_axes}, axis_size={transform.number})",
        "shard_map": f"per_device({inner}, {transform.axis!r}, sharded, {{{transform.axis!r}}})",
    }
    return [f"return {forms[transform.kind]}({listed})"]


def _definition(name: str, parameters: list[str], body: list[str]) -> list[str]:
    if len(body) == 1:
        return [f"{name} = lambda {', '.join(parameters)}: {body[0].removeprefix('return ')}"]
    return [f"def {name}({', '.join(parameters)}):", *_indent(body)]


def _function(program: Program) -> str:
    """Returns the source of the function `program`. The steps are `f0`, and each transform wraps the one before."""
    arguments = [f"v{number}" for number in range(len(program.inputs))]
    indices = [f"i{number}" for number in range(len(program.traced_indices))]
    definitions, body = [], _statements(program)
    for depth in range(len(program.transforms)):
        definitions += _definition(f"f{depth}", arguments, body)
        body = _transformed(program, depth, arguments)
    lines = definitions + body
    for name, text in reversed(_HELPERS.items()):
        if re.search(rf"(?<![\w.]){name}\(", "\n".join(lines)):
            lines[:0] = text.format(home=INNER_MESH if "shard_map" in program.kinds else "mesh").split("\n")
    return "\n".join([f"def program({', '.join(arguments + indices)}, sharded=True):", *_indent(lines)]) + "\n"


def first_release(program: Program) -> str:
    """Returns the first jax release that has everything that the program uses."""
    releases = [OPS[name].since for name in program.ops]
    if program.differentiates:
        releases += [OPS[name].derivative_since for name in program.ops]
    releases.append({"auto": "0", "manual": FIRST_WITH_VARYING_TYPES}.get(program.mode, FIRST_WITH_EXPLICIT_TYPES))
    return max(releases, key=lambda release: [int(part) for part in release.split(".")])


def arguments_source(program: Program) -> str:
    arrays = [
        f"data({program.seed + number}, {program.full_shape(item)}).astype({_dtype_name(program.dtype)})"
        for number, item in enumerate(program.inputs)
    ]
    return f"[{', '.join(arrays + [_literal(index) for index in program.traced_indices])}]"


def may_be_refused(program: Program) -> bool:
    return program.mode == "manual" or bool(program.explicit and not program.local)


def _refusals(program: Program) -> tuple[str, str]:
    """Returns the patterns of the errors that are allowed while the program is traced, and of those allowed later."""
    if program.mode == "manual":
        return f"{refusals.NOT_IMPLEMENTED}|{refusals.DELIBERATE}", refusals.DELIBERATE
    if "shard_map" in program.kinds or any(OPS[name].has("blocks") for name in program.ops):
        return refusals.DELIBERATE, refusals.DELIBERATE
    return (_EXPLICIT_REFUSALS, _LATE_EXPLICIT_REFUSALS) if may_be_refused(program) else ("", "")


def source_of(program: Program) -> Source:
    function = _function(program)
    specs = [show_spec(item.placed) for item in program.inputs] + ["P()"] * len(program.traced_indices)
    text = f"{function}{DATA}args, specs = {arguments_source(program)}, [{', '.join(specs)}]\n"
    kinds = tuple("Explicit" if name in program.explicit else "Auto" for name in program.mesh.names)
    allowance = derivative_rounding if program.differentiates else exactly
    while_traced, later = _refusals(program)
    # On a mixed mesh the compiler places the Auto axes as it likes.
    result_specs: dict[str, Any] = {"mixed": None, "explicit": "typed"}
    return Source(
        program.mesh,
        PER_DEVICE + text if "per_device(" in function else text,
        sharded="program",
        unsharded="lambda *a: program(*a, sharded=False)",
        jit_options="" if program.out is None else f"out_shardings=NamedSharding(mesh, {show_spec(program.out)})",
        jax_options={"jax_enable_x64": True} if program.x64 else {},
        axis_kinds=kinds if program.explicit else (),
        first_release=first_release(program),
        want=expected(program),
        allowance=inexact_op_rounding if any(OPS[name].has("inexact") for name in program.ops) else allowance,
        result_spec=result_specs.get(program.mode, program.result_spec),
        collectives="none" if program.local else "any",
        refusals=while_traced,
        late_refusals=later,
    )
