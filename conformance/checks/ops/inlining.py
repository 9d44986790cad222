"""Replaces an op's `custom_partitioning` calls with their plain bodies, to get a reference for its communication."""

from collections.abc import Callable
from typing import Any

import jax

from ...errors import UsageError
from ...jaxpr.interpreter import Interpreter
from ...jaxpr.reading import Equation, inner_jaxprs, jaxpr_of, name_of
from ...jaxpr.unsharding import stays_sharded


class _Unpartitioned(Interpreter):
    def apply(self, equation: Equation, operands: list[Any]) -> list[Any]:
        name = name_of(equation)
        if name == "custom_partitioning":
            return self.run(inner_jaxprs(equation)[0], operands)
        if name == "shard_map" or stays_sharded(equation):
            raise UsageError(
                f"a {name} has no unpartitioned form to compare its collectives with: pass a plain jax reference"
            )
        return super().apply(equation, operands)


def unpartitioned(function: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
    return lambda *arrays: _Unpartitioned().run(jaxpr_of(jax.jit(lambda *a: function(*a)).trace(*arrays)), arrays)
