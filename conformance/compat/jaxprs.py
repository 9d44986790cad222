"""Reads and replays jaxprs. Their structure is public, but the parameters of their primitives are not."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax import lax

Equation = Any
# An equation, after those of the calls and loops that it is inside.
Place = tuple[Equation, ...]

CONSTRAINTS = ("sharding_constraint", "reshard")
OLD_PMAP = "xla_pmap"  # From jax 0.8 on, a pmap is a `shard_map`.
OLD_PMAP_REFUSAL = "a pmap before jax 0.8 has no trace that can be run on one device. Use a later jax, or shard_map"
FEEDS = ("infeed", "outfeed", "outside_call")  # On older releases. They wait for the program's own host.
X64_TYPES = ("float64", "complex128", "int64", "uint64")
CONTROL_FLOW = ("scan", "while", "cond", "custom_linear_solve")
_CALLS = (
    *("jit", "pjit", "closed_call", "core_call", "eval_jaxpr", "checkpoint", "remat", "remat2", "custom_vmap_call"),
    *("custom_jvp_call", "custom_vjp_call", "custom_vjp_call_jaxpr", "custom_jvp_call_jaxpr"),
    *("composite", "xla_metadata_call", "compute_on", "fused_call", "named_call"),
)


def jaxpr_of(traced: Any) -> Any:
    """With every primitive in the form that is compiled."""
    return getattr(traced, "lojax", traced).jaxpr


def result_specs(traced: Any) -> list[tuple]:
    """What the results' types say about Explicit axes."""
    return [tuple(aval.sharding.spec) for aval in traced.jaxpr.out_avals]


def name_of(equation: Equation) -> str:
    return equation.primitive.name


def is_call(equation: Equation) -> bool:
    return name_of(equation) in _CALLS


def is_literal(variable: Any) -> bool:
    return hasattr(variable, "val")


def is_backward(place: Place) -> bool:
    """Whether a gradient's backward pass made it. Older releases leave that out of a name stack's text."""
    entries = [entry for equation in place for entry in equation.source_info.name_stack.stack]
    return any(type(entry).__name__ == "Transform" and entry.name == "transpose" for entry in entries)


def constraint_sharding(equation: Equation) -> Any:
    return equation.params.get("sharding") or equation.params["dst_sharding"]


def collective_axes(equation: Equation) -> tuple[str, ...]:
    axes = equation.params.get("axes", equation.params.get("axis_name"))
    return tuple(axis for axis in (axes if isinstance(axes, tuple) else (axes,)) if isinstance(axis, str))


def is_plain_jit(function: Any) -> bool:
    """Made by `jax.jit` itself, and not by a library's wrapper that looks like it."""
    return hasattr(function, "_cache_size")


def varying_axes(variable: Any) -> frozenset[str]:
    """The manual axes over which a value may differ, where the replication check is on."""
    aval = variable.aval
    return aval.manual_axis_type.varying if hasattr(aval, "manual_axis_type") else getattr(aval, "vma", frozenset())


def inner_jaxprs(equation: Equation) -> list[Any]:
    values = [item for value in equation.params.values() for item in (value if isinstance(value, tuple) else (value,))]
    return [value for value in values if hasattr(value, "eqns")]


def opened(jaxpr: Any) -> Any:
    """Without its constants, on releases that keep those apart."""
    return getattr(jaxpr, "jaxpr", jaxpr)


def walk(jaxpr: Any, enclosing: Place = ()) -> Iterator[Place]:
    """Every equation, at any depth of calls, loops and branches."""
    for equation in jaxpr.eqns:
        yield (*enclosing, equation)
        for inner in inner_jaxprs(equation):
            yield from walk(inner, (*enclosing, equation))


def meshes_in(jaxpr: Any) -> list[Any]:
    """Those that its constraints, jitted calls and `shard_map`s name. They may be abstract."""
    meshes = []
    for *_, equation in walk(jaxpr):
        if name_of(equation) == "shard_map":
            meshes.append(equation.params["mesh"])
        for key in ("sharding", "dst_sharding", "out_sharding", "in_shardings", "out_shardings", "devices"):
            value = equation.params.get(key)
            meshes += [item.mesh for item in (value if isinstance(value, tuple) else (value,)) if hasattr(item, "mesh")]
    return [mesh for mesh in meshes if not mesh.empty]


def constants_in(jaxpr: Any) -> list[Any]:
    """The arrays that it closes over, at any depth."""
    jaxprs = [jaxpr, *(inner for *_, equation in walk(jaxpr) for inner in inner_jaxprs(equation))]
    return [constant for inner in jaxprs for constant in getattr(inner, "consts", ())]


def dtypes_in(jaxpr: Any) -> set[Any]:
    """Those of the values that its ops make, at any depth."""
    avals = [variable.aval for *_, equation in walk(jaxpr) for variable in equation.outvars]
    return {aval.dtype for aval in avals if hasattr(aval, "dtype")}


def size_in_bytes(variable: Any) -> int:
    aval = variable.aval
    return math.prod(aval.shape) * aval.dtype.itemsize if hasattr(aval, "dtype") else 0


def donated_arguments(jaxpr: Any) -> set[int]:
    """The positions of the arguments that go straight to a jitted call that donates them."""
    donated = {
        id(variable)
        for equation in jaxpr.eqns
        for variable, given_up in zip(equation.invars, equation.params.get("donated_invars", ()))
        if given_up
    }
    return {position for position, variable in enumerate(opened(jaxpr).invars) if id(variable) in donated}


def context_of(equation: Equation) -> Any:
    """The mesh and the options that it was traced under."""
    return getattr(getattr(equation, "ctx", None), "manager", contextlib.nullcontext())


def bind(equation: Equation, operands: Sequence[Any], params: dict[str, Any] | None = None) -> list[Any]:
    """Applies the primitive as it was traced, or with other `params` and outside its mesh context."""
    primitive = equation.primitive
    bound = primitive.get_bind_params(equation.params if params is None else params)
    functions, bound = bound if isinstance(bound, tuple) else ((), bound)
    with context_of(equation) if params is None else contextlib.nullcontext():
        results = primitive.bind(*functions, *operands, **bound)
    return list(results) if primitive.multiple_results else [results]


def scan_parts(equation: Equation, operands: list[Any]) -> list[list[Any]]:
    """Its constants, its carry, and what it scans over."""
    params = equation.params
    if "ft_in" in params:
        return [list(part) for part in params["ft_in"].update(operands).unpack()]
    carry_start, carry_end = params["num_consts"], params["num_consts"] + params["num_carry"]
    return [operands[:carry_start], operands[carry_start:carry_end], operands[carry_end:]]


class Interpreter:
    """Replays a jaxpr with calls inlined and control flow rebuilt. Subclasses change `apply`, which gets the rest."""

    def __init__(self) -> None:
        self.place: Place = ()
        self._outermost: Equation = None

    def jitted(self, jaxpr: Any) -> Any:
        """Where the jaxpr is one jitted call, its `out_shardings` are kept: a constraint propagates otherwise."""
        inner = opened(jaxpr)
        homes = {}
        if len(inner.eqns) == 1 and "out_shardings" in inner.eqns[0].params:
            self._outermost = inner.eqns[0]
            pairs = zip(self._outermost.outvars, self._outermost.params["out_shardings"])
            homes = {id(variable): home for variable, home in pairs if isinstance(home, jax.sharding.Sharding)}
        out_shardings = [homes.get(id(variable)) for variable in inner.outvars]
        return jax.jit(lambda *values: self.run(jaxpr, values), out_shardings=out_shardings)

    def apply(self, equation: Equation, operands: list[Any]) -> list[Any]:
        return bind(equation, operands)

    def literal(self, variable: Any) -> Any:
        return variable.val

    def constant(self, value: Any) -> Any:
        return value

    def at_call_boundary(self, value: Any, sharding: Any) -> Any:
        """What is left of a jitted call's `in_shardings` and `out_shardings`."""
        return lax.with_sharding_constraint(value, sharding)

    def run(self, jaxpr: Any, arguments: Sequence[Any]) -> list[Any]:
        inner, outside = opened(jaxpr), self.place
        constants = map(self.constant, getattr(jaxpr, "consts", ()))
        values = dict(zip([*inner.constvars, *inner.invars], [*constants, *arguments], strict=True))
        read = lambda variable: self.literal(variable) if is_literal(variable) else values[variable]
        for equation in inner.eqns:
            self.place = (*outside, equation)
            values.update(zip(equation.outvars, self.evaluate(equation, list(map(read, equation.invars)))))
        self.place = outside
        return list(map(read, inner.outvars))

    def evaluate(self, equation: Equation, operands: list[Any]) -> list[Any]:
        if is_call(equation):
            return self._call(equation, operands)
        rebuilders: dict[str, Callable] = {
            "scan": self._scan,
            "while": self._while,
            "cond": self._cond,
            "custom_linear_solve": self._solve,
        }
        return list(rebuilders.get(name_of(equation), self.apply)(equation, operands))

    def _call(self, equation: Equation, operands: list[Any]) -> list[Any]:
        def placed(values: list[Any], key: str) -> list[Any]:
            shardings = equation.params.get(key) or [None] * len(values)
            given = lambda sharding: isinstance(sharding, jax.sharding.Sharding)
            return [self.at_call_boundary(v, s) if given(s) else v for v, s in zip(values, shardings)]

        results = self.run(inner_jaxprs(equation)[0], placed(operands, "in_shardings"))
        return results if equation is self._outermost else placed(results, "out_shardings")

    def _scan(self, equation: Equation, operands: list[Any]) -> list[Any]:
        (constants, first, rows), params = scan_parts(equation, operands), equation.params

        def body(carry: list[Any], row: list[Any]) -> tuple[list[Any], list[Any]]:
            results = self.run(params["jaxpr"], [*constants, *carry, *row])
            return results[: len(carry)], results[len(carry) :]

        last, stacked = lax.scan(body, first, rows, params["length"], params["reverse"])
        return [*last, *stacked]

    def _while(self, equation: Equation, operands: list[Any]) -> list[Any]:
        params = equation.params
        body_start, carry_start = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        goes_on = lambda carry: self.run(params["cond_jaxpr"], [*operands[:body_start], *carry])[0]
        body = lambda carry: self.run(params["body_jaxpr"], [*operands[body_start:carry_start], *carry])
        if not params["cond_jaxpr"].out_avals[0].shape:
            return lax.while_loop(goes_on, body, operands[carry_start:])

        def each_until_done(carry: list[Any]) -> list[Any]:  # vmap gave every example its own condition.
            active = goes_on(carry)
            spread = lambda like: lax.broadcast_in_dim(active, like.shape, range(active.ndim))
            return [lax.select(spread(old), new, old) for new, old in zip(body(carry), carry)]

        return lax.while_loop(lambda carry: goes_on(carry).any(), each_until_done, operands[carry_start:])

    def _cond(self, equation: Equation, operands: list[Any]) -> list[Any]:
        branches = [lambda *values, jaxpr=jaxpr: self.run(jaxpr, values) for jaxpr in equation.params["branches"]]
        if platforms := equation.params.get("branches_platforms"):
            on_cpu = [number for number, names in enumerate(platforms) if names is None or "cpu" in names]
            return branches[on_cpu[0]](*operands[1:])
        return lax.switch(operands[0], branches, *operands[1:])

    def _solve(self, equation: Equation, operands: list[Any]) -> list[Any]:
        counts = equation.params["const_lengths"]
        start = counts.matvec + counts.vecmat
        return self.run(
            equation.params["jaxprs"].solve, operands[start : start + counts.solve] + operands[sum(counts) :]
        )


def uses_refs(equation: Equation) -> bool:
    return any(hasattr(variable.aval, "inner_aval") for variable in (*equation.invars, *equation.outvars))
