"""Finds the results of a jaxpr that are an updated argument, as new weights are the old ones plus an update.

A value *carries* an argument if it is made from that argument by adding, subtracting, scaling by a number, selecting,
writing into it or changing its form. A gradient carries nothing, although it is computed from the weights too.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .reading import Place, inner_jaxprs, is_backward, is_call, is_literal, name_of, opened, scan_parts

_CHANGING_THE_FORM = (
    *("squeeze", "broadcast_in_dim", "reshape", "convert_element_type", "copy", "copy_p", "pvary", "stop_gradient"),
    *("reshard", "sharding_constraint", "mesh_cast", "device_put"),
)
_ADDING = ("add", "add_any", "sub")
_SCALING = ("mul", "div", "max", "min", "clamp")


@dataclass(frozen=True)
class Carried:
    """How a value carries an argument.

    Attributes:
        last_sum: The op that last added to the argument, or empty if none has.
        is_scaled: The argument was scaled on the way, as by a decay.
    """

    last_sum: Place = ()
    is_scaled: bool = False


Marks = dict[int, Carried]  # By the positions of the arguments that a value carries.


def _size(variable: Any) -> int:
    return math.prod(getattr(variable.aval, "shape", ()))


def _merged(operands: Sequence[Marks]) -> Marks:
    """Merge the marks of several values. If several carry the same argument, prefer one that has added to it."""
    merged: Marks = {}
    for marks in operands:
        merged |= {at: carried for at, carried in marks.items() if carried.last_sum or at not in merged}
    return merged


class Carrying:
    """Follows each argument through a jaxpr, to find the results that carry it.

    Attributes:
        results: For each result, the arguments that it carries.
        read: The positions of the arguments that some op uses for more than carrying them.
    """

    def __init__(self, jaxpr: Any):
        self.read: set[int] = set()
        self.results = self._through(jaxpr, [{at: Carried()} for at in range(len(opened(jaxpr).invars))], ())

    def _through(self, jaxpr: Any, arguments: Sequence[Marks], outside: Place) -> list[Marks]:
        inner = opened(jaxpr)
        marks = dict(zip(map(id, inner.invars), arguments))
        for equation in inner.eqns:
            operands = [marks.get(id(variable), {}) for variable in equation.invars]
            if any(operands):
                marks.update(zip(map(id, equation.outvars), self._equation((*outside, equation), operands)))
        return [marks.get(id(variable), {}) for variable in inner.outvars]

    def _equation(self, place: Place, operands: list[Marks]) -> list[Marks]:
        equation, name = place[-1], name_of(place[-1])
        if is_call(equation) or name == "shard_map":
            return self._through(inner_jaxprs(equation)[0], operands, place)
        if name == "scan":
            constants, carry, rows = scan_parts(equation, operands)
            self.read.update(*rows)
            return self._through(equation.params["jaxpr"], [*constants, *carry, *[{}] * len(rows)], place)[: len(carry)]
        if name == "while":
            return self._through(equation.params["body_jaxpr"], operands[equation.params["cond_nconsts"] :], place)
        if name == "cond":
            branches = [self._through(branch, operands[1:], place) for branch in equation.params["branches"]]
            return list(map(_merged, zip(*branches)))
        carried = self._carried_by(place, operands) if len(equation.outvars) == 1 and not is_backward(place) else {}
        self.read.update(set().union(*operands) - set(carried))
        return [carried]

    @staticmethod
    def _carried_by(place: Place, operands: list[Marks]) -> Marks:
        """Return the arguments that the result of one primitive op carries, given those of its operands."""
        equation, name = place[-1], name_of(place[-1])
        size = _size(equation.outvars[0])
        whole = _merged([marks for marks, variable in zip(operands, equation.invars) if _size(variable) == size])
        if name in _CHANGING_THE_FORM or name == "select_n":
            return whole
        if name == "dynamic_update_slice" or name.startswith("scatter"):
            return operands[0]
        if name in _ADDING:
            return {at: Carried(place, carried.is_scaled) for at, carried in whole.items()}
        arrays = [each for each in equation.invars if not is_literal(each) and (_size(each) > 1 or size == 1)]
        if name in _SCALING and len(arrays) == 1:
            return {at: Carried(carried.last_sum, True) for at, carried in whole.items()}
        return {}
