"""Finds the values of a jaxpr that depend on some of its equations."""

from collections.abc import Callable, Sequence
from typing import Any

from .reading import Place, inner_jaxprs, is_backward, is_call, is_literal, name_of, opened, scan_parts


def _uses(jaxpr: Any, place: Place, number: int) -> tuple[list[Place], bool]:
    """Return the equations that read result `number` of an op, and whether `jaxpr` returns that result.

    The result is followed out of the calls that enclose the op.
    """
    *outside, equation = place
    candidates = map(opened, inner_jaxprs(outside[-1]) if outside else [jaxpr])
    home = next(inner for inner in candidates if any(other is equation for other in inner.eqns))
    result = equation.outvars[number]
    readers = [(*outside, other) for other in home.eqns if any(operand is result for operand in other.invars)]
    positions = [at for at, variable in enumerate(home.outvars) if variable is result]
    if not outside:
        return readers, bool(positions)
    further = [_uses(jaxpr, tuple(outside), at) for at in positions if at < len(outside[-1].outvars)]
    return readers + [reader for found, _ in further for reader in found], any(returned for _, returned in further)


def is_returned(jaxpr: Any, place: Place) -> bool:
    """Return whether a result of the op is also a result of `jaxpr`."""
    return any(_uses(jaxpr, place, number)[1] for number in range(len(place[-1].outvars)))


def is_read_by(jaxpr: Any, place: Place, primitive: str) -> bool:
    """Return whether the op's first result goes straight into an op of this primitive."""
    return any(name_of(reader[-1]) == primitive for reader in _uses(jaxpr, place, 0)[0])


def is_residual(jaxpr: Any, place: Place, number: int) -> bool:
    """Return whether this result of an op was saved for a gradient, so that only the backward pass reads it."""
    readers, returned = _uses(jaxpr, place, number)
    return bool(readers) and not returned and not is_backward(place) and all(map(is_backward, readers))


class Dependence:
    """Marks the results of the ops that `is_source` picks, and every value that is computed from them.

    `results` says for each result of the jaxpr whether it is marked. With `from_arguments`, the jaxpr's arguments are
    marked too: all of them, or those that a list of booleans picks.
    """

    def __init__(self, jaxpr: Any, is_source: Callable[[Place], bool], from_arguments: bool | list[bool] = False):
        self._is_source = is_source
        self._operands: dict[tuple[int, ...], list[bool]] = {}
        marks = [from_arguments] * len(opened(jaxpr).invars) if isinstance(from_arguments, bool) else from_arguments
        self.results = self._through(jaxpr, marks, ())

    def operands_of(self, place: Place) -> list[bool]:
        """Return for each operand of an op whether it is marked."""
        return self._operands.get(tuple(map(id, place)), [])

    def _through(self, jaxpr: Any, arguments: Sequence[bool], outside: Place) -> list[bool]:
        inner = opened(jaxpr)
        marked = {id(variable) for variable, is_marked in zip(inner.invars, arguments) if is_marked}
        for equation in inner.eqns:
            place = (*outside, equation)
            operands = [not is_literal(variable) and id(variable) in marked for variable in equation.invars]
            self._operands[tuple(map(id, place))] = operands
            results = self.through_equation(place, operands)
            marked.update(id(variable) for variable, is_marked in zip(equation.outvars, results) if is_marked)
        return [id(variable) in marked for variable in inner.outvars]

    def through_equation(self, place: Place, operands: list[bool]) -> list[bool]:
        """Return the marks of an op's results, given those of its operands. Subclasses override this."""
        equation = place[-1]
        if self._is_source(place):
            return [True] * len(equation.outvars)
        if is_call(equation) or name_of(equation) == "shard_map":
            return self._through(inner_jaxprs(equation)[0], operands, place)
        if name_of(equation) == "scan":
            return self._scan(place, operands)
        is_marked = any(operands)
        for _ in range(2):  # What one iteration of a loop marks is an input of the next.
            for jaxpr in inner_jaxprs(equation):
                is_marked |= any(self._through(jaxpr, [is_marked] * len(opened(jaxpr).invars), place))
        return [is_marked] * len(equation.outvars)

    def _scan(self, place: Place, operands: list[bool]) -> list[bool]:
        """Propagate marks through a scan's body until those of its carry stop changing."""
        constants, carry, rows = scan_parts(place[-1], operands)
        while True:
            results = self._through(place[-1].params["jaxpr"], [*constants, *carry, *rows], place)
            grown = [before or after for before, after in zip(carry, results)]
            if grown == carry:
                return [*carry, *results[len(carry) :]]
            carry = grown


def is_gradient_op(place: Place) -> bool:
    """Return whether this is an op of a backward pass, rather than a call or a loop around such ops."""
    return is_backward(place) and not inner_jaxprs(place[-1])


def from_gradients(jaxpr: Any) -> Dependence:
    """Mark the values that are computed from a backward pass."""
    return Dependence(jaxpr, is_gradient_op)


def computed_results(jaxpr: Any) -> list[bool]:
    """Return for each result whether it depends on an argument. The other results are constants."""
    return Dependence(jaxpr, lambda place: False, from_arguments=True).results
