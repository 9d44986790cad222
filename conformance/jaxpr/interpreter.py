"""Replays a jaxpr, so that a subclass can change what each op does."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax

from .reading import Equation, Place, inner_jaxprs, is_call, is_literal, name_of, opened, scan_parts


def context_of(equation: Equation) -> Any:
    """Return a context manager that restores the mesh and the options under which an equation was traced."""
    return getattr(getattr(equation, "ctx", None), "manager", contextlib.nullcontext())


def bind(equation: Equation, operands: Sequence[Any], params: dict[str, Any] | None = None) -> list[Any]:
    """Apply an equation's primitive as it was traced, or with other `params` and outside its mesh context."""
    primitive = equation.primitive
    bound = primitive.get_bind_params(equation.params if params is None else params)
    functions, bound = bound if isinstance(bound, tuple) else ((), bound)
    with context_of(equation) if params is None else contextlib.nullcontext():
        results = primitive.bind(*functions, *operands, **bound)
    return list(results) if primitive.multiple_results else [results]


class Interpreter:
    """Replays a jaxpr with calls inlined and control flow rebuilt.

    Every other op goes to `apply`, which subclasses override. `place` is the equation that is being replayed.
    """

    def __init__(self) -> None:
        self.place: Place = ()
        self._outermost: Equation = None

    def jitted(self, jaxpr: Any) -> Any:
        """Return a jitted function that replays the jaxpr.

        If the jaxpr is one jitted call, the new jit takes over its `out_shardings`, because a sharding constraint would
        propagate differently.
        """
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
        """Apply one of the `in_shardings` or `out_shardings` of a jitted call that is being inlined."""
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
        """Replay any equation: inline a call, rebuild control flow, or pass a plain op to `apply`."""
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
        """Rebuild a `cond`. If it chooses by platform, run only the branch for CPU."""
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
