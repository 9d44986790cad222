"""Reads jaxprs. Their structure is public jax API, but the parameters of their primitives are not."""

import math
from collections.abc import Iterator
from typing import Any

import jax

Equation = Any
# The path to an equation: the calls and loops that enclose it, outermost first, and then the equation itself.
Place = tuple[Equation, ...]

CONSTRAINTS = ("sharding_constraint", "reshard")
OLD_PMAP = "xla_pmap"  # From jax 0.8 on, a pmap is a `shard_map`.
OLD_PMAP_REFUSAL = "a pmap before jax 0.8 cannot be run unsharded. Use a later jax, or shard_map"
FEEDS = ("infeed", "outfeed", "outside_call")  # On older releases. They wait for the program's own host.
X64_TYPES = ("float64", "complex128", "int64", "uint64")
CONTROL_FLOW = ("scan", "while", "cond", "custom_linear_solve")
_CALLS = (
    *("jit", "pjit", "closed_call", "core_call", "eval_jaxpr", "checkpoint", "remat", "remat2", "custom_vmap_call"),
    *("custom_jvp_call", "custom_vjp_call", "custom_vjp_call_jaxpr", "custom_jvp_call_jaxpr"),
    *("composite", "xla_metadata_call", "compute_on", "fused_call", "named_call"),
)


def jaxpr_of(traced: Any) -> Any:
    """Return the jaxpr of a traced function, with every primitive in the form that is compiled."""
    return getattr(traced, "lojax", traced).jaxpr


def result_specs(traced: Any) -> list[tuple]:
    """Return the spec in each result's type, which says how the result is split over Explicit axes."""
    return [tuple(aval.sharding.spec) for aval in traced.jaxpr.out_avals]


def name_of(equation: Equation) -> str:
    return equation.primitive.name


def is_call(equation: Equation) -> bool:
    return name_of(equation) in _CALLS


def is_key(value: Any) -> bool:
    """Return whether an array, a shape or an abstract value holds typed random keys."""
    return hasattr(value, "dtype") and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def is_literal(variable: Any) -> bool:
    return hasattr(variable, "val")


def is_backward(place: Place) -> bool:
    """Return whether an op belongs to the backward pass of a gradient.

    This reads the entries of the name stack, because older releases leave the transpose out of its text.
    """
    entries = [entry for equation in place for entry in equation.source_info.name_stack.stack]
    return any(type(entry).__name__ == "Transform" and entry.name == "transpose" for entry in entries)


def constraint_sharding(equation: Equation) -> Any:
    return equation.params.get("sharding") or equation.params["dst_sharding"]


def collective_axes(equation: Equation) -> tuple[str, ...]:
    axes = equation.params.get("axes", equation.params.get("axis_name"))
    return tuple(axis for axis in (axes if isinstance(axes, tuple) else (axes,)) if isinstance(axis, str))


def is_plain_jit(function: Any) -> bool:
    """Return whether `jax.jit` itself made this function, and not a library's wrapper that looks like it."""
    return hasattr(function, "_cache_size")


def varying_axes(variable: Any) -> frozenset[str]:
    """Return the manual axes over which a value may differ. jax tracks them only when `check_vma` is on."""
    aval = variable.aval
    return aval.manual_axis_type.varying if hasattr(aval, "manual_axis_type") else getattr(aval, "vma", frozenset())


def inner_jaxprs(equation: Equation) -> list[Any]:
    values = [item for value in equation.params.values() for item in (value if isinstance(value, tuple) else (value,))]
    return [value for value in values if hasattr(value, "eqns")]


def opened(jaxpr: Any) -> Any:
    """Return a jaxpr without its constants, on releases that wrap the two in a `ClosedJaxpr`."""
    return getattr(jaxpr, "jaxpr", jaxpr)


def walk(jaxpr: Any, enclosing: Place = ()) -> Iterator[Place]:
    """Yield the place of every equation, at any depth of calls, loops and branches."""
    for equation in jaxpr.eqns:
        yield (*enclosing, equation)
        for inner in inner_jaxprs(equation):
            yield from walk(inner, (*enclosing, equation))


def walk_inside(place: Place) -> list[Place]:
    """Return every equation in the body of a call, a loop, a branch or a `shard_map`, at any depth."""
    return [inner for jaxpr in inner_jaxprs(place[-1]) for inner in walk(jaxpr, place)]


def meshes_in(jaxpr: Any) -> list[Any]:
    """Return the meshes that a jaxpr's constraints, jitted calls and `shard_map`s name. They may be abstract."""
    meshes = []
    for *_, equation in walk(jaxpr):
        if name_of(equation) == "shard_map":
            meshes.append(equation.params["mesh"])
        for key in ("sharding", "dst_sharding", "out_sharding", "in_shardings", "out_shardings", "devices"):
            value = equation.params.get(key)
            meshes += [item.mesh for item in (value if isinstance(value, tuple) else (value,)) if hasattr(item, "mesh")]
    return [mesh for mesh in meshes if not mesh.empty]


def constants_in(jaxpr: Any) -> list[Any]:
    """Return the arrays that a jaxpr closes over, at any depth."""
    jaxprs = [jaxpr, *(inner for *_, equation in walk(jaxpr) for inner in inner_jaxprs(equation))]
    return [constant for inner in jaxprs for constant in getattr(inner, "consts", ())]


def dtypes_in(jaxpr: Any) -> set[Any]:
    """Return the dtypes of the values that a jaxpr's ops compute, at any depth."""
    avals = [variable.aval for *_, equation in walk(jaxpr) for variable in equation.outvars]
    return {aval.dtype for aval in avals if hasattr(aval, "dtype")}


def size_in_bytes(variable: Any) -> int:
    aval = variable.aval
    return math.prod(aval.shape) * aval.dtype.itemsize if hasattr(aval, "dtype") else 0


def donated_arguments(jaxpr: Any) -> set[int]:
    """Return the positions of the arguments that go straight to a jitted call that donates them."""
    donated = {
        id(variable)
        for equation in jaxpr.eqns
        for variable, given_up in zip(equation.invars, equation.params.get("donated_invars", ()))
        if given_up
    }
    return {position for position, variable in enumerate(opened(jaxpr).invars) if id(variable) in donated}


def scan_parts(equation: Equation, operands: list[Any]) -> list[list[Any]]:
    """Split a scan's operands into its constants, its carry, and the arrays that it scans over."""
    params = equation.params
    if "ft_in" in params:
        return [list(part) for part in params["ft_in"].update(operands).unpack()]
    carry_start, carry_end = params["num_consts"], params["num_consts"] + params["num_carry"]
    return [operands[:carry_start], operands[carry_start:carry_end], operands[carry_end:]]


def uses_refs(equation: Equation) -> bool:
    return any(hasattr(variable.aval, "inner_aval") for variable in (*equation.invars, *equation.outvars))
