"""Which values of a jaxpr depend on some of its equations."""

from collections.abc import Callable, Sequence
from typing import Any

from .jaxprs import Equation, inner_jaxprs, is_call, is_literal, name_of, opened, scan_parts


class Dependence:
    """Marks what `is_source` picks, and all that is computed from it.

    `results` has a mark for each result of the jaxpr. `operands` has the marks of each equation's, by its `id`.
    """

    def __init__(self, jaxpr: Any, is_source: Callable[[Equation], bool], arguments: Sequence[bool] | None = None):
        self._is_source = is_source
        self.operands: dict[int, list[bool]] = {}
        self.results = self._through(jaxpr, arguments or [False] * len(opened(jaxpr).invars))

    def _through(self, jaxpr: Any, arguments: Sequence[bool]) -> list[bool]:
        inner = opened(jaxpr)
        marked = {id(variable) for variable, is_marked in zip(inner.invars, arguments) if is_marked}
        for equation in inner.eqns:
            operands = [not is_literal(variable) and id(variable) in marked for variable in equation.invars]
            before = self.operands.get(id(equation), operands)
            self.operands[id(equation)] = [now or earlier for now, earlier in zip(operands, before)]
            results = self._results(equation, operands)
            marked.update(id(variable) for variable, is_marked in zip(equation.outvars, results) if is_marked)
        return [id(variable) in marked for variable in inner.outvars]

    def _results(self, equation: Equation, operands: list[bool]) -> list[bool]:
        jaxprs = inner_jaxprs(equation)
        if self._is_source(equation):
            return [True] * len(equation.outvars)
        if is_call(equation) or name_of(equation) == "shard_map":
            return self._through(jaxprs[0], operands)
        if name_of(equation) == "scan":
            return self._scan(equation, operands)
        is_marked = any(operands)
        for _ in range(2):  # What one trip of a loop marks, the next one takes.
            for jaxpr in jaxprs:
                is_marked |= any(self._through(jaxpr, [is_marked] * len(opened(jaxpr).invars)))
        return [is_marked] * len(equation.outvars)

    def _scan(self, equation: Equation, operands: list[bool]) -> list[bool]:
        constants, carry, rows = scan_parts(equation, operands)
        while True:
            results = self._through(equation.params["jaxpr"], [*constants, *carry, *rows])
            grown = [before or after for before, after in zip(carry, results)]
            if grown == carry:
                return [*carry, *results[len(carry) :]]
            carry = grown
