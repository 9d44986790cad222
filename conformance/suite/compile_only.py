"""The `on` argument for a target on which programs are compiled and never run."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn
from unittest import SkipTest

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from ..compat.spellings import current_mesh
from ..jaxpr.interpreter import bind
from ..jaxpr.reading import constraint_sharding, is_literal, jaxpr_of, name_of, opened
from ..workers.backends import NEEDS_VALUES
from .on import On


@dataclass(frozen=True)
class Unrun:
    """A placeholder for an array that was never computed. A case that asks for its values is skipped."""

    shape: tuple[int, ...]
    dtype: Any
    sharding: Any

    def _skip(self, *_: Any, **__: Any) -> NoReturn:
        raise SkipTest(NEEDS_VALUES)

    __array__ = __add__ = __mul__ = __rmul__ = __getitem__ = _skip
    addressable_shards = property(_skip)


def abstract(tree: Any) -> Any:
    shaped = lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding)
    return jax.tree.map(lambda leaf: shaped(leaf) if isinstance(leaf, Unrun) else leaf, tree)


def run_jitted(fn: Callable, args: tuple, **jit_options: Any) -> Any:
    lowered = jax.jit(fn, **jit_options).lower(*abstract(args))
    unrun = lambda info, sharding: Unrun(info.shape, info.dtype, sharding)
    return jax.tree.map(unrun, lowered.out_info, lowered.compile().output_shardings)


def put(tree: Any, sharding: Any) -> Any:
    """Simulate `device_put`: compile an identity between two layouts, or only check the layout of a host value."""

    def place(leaf: Any) -> Unrun:
        if isinstance(leaf, Unrun):
            return run_jitted(lambda x: x, (leaf,), out_shardings=sharding)
        info = jax.jit(lambda x: x, out_shardings=sharding).lower(leaf).out_info
        return Unrun(info.shape, info.dtype, sharding)

    return jax.tree.map(place, tree)


_compiled_ops: dict[str, list[Any]] = {}


def _run_op(equation: Any, operands: list[Any]) -> list[Any]:
    if name_of(equation) == "sharding_constraint":
        sharding = constraint_sharding(equation)
        if not isinstance(sharding.mesh, jax.sharding.Mesh) and current_mesh():  # A bare spec.
            sharding = NamedSharding(current_mesh(), sharding.spec)
        if isinstance(sharding.mesh, jax.sharding.Mesh) and PartitionSpec.UNCONSTRAINED not in tuple(sharding.spec):
            return [put(operands[0], sharding)]
    elif not any(isinstance(operand, Unrun) for operand in operands) and "sharding_constraint" not in str(equation):
        return [jax.ShapeDtypeStruct(variable.aval.shape, variable.aval.dtype) for variable in equation.outvars]
    layouts: list[Any] = [getattr(operand, "sharding", None) for operand in operands]
    devices = [layout.mesh.device_ids.tolist() for layout in layouts if hasattr(layout, "mesh")]
    key = repr((str(equation), [variable.aval for variable in equation.invars], layouts, devices))
    if key not in _compiled_ops or not devices:
        _compiled_ops[key] = run_jitted(lambda *values: bind(equation, values), tuple(operands))
    return _compiled_ops[key]


def run_eagerly(fn: Callable, args: tuple) -> Any:
    """Simulate eager execution, by compiling one op at a time as jax does."""
    traced = jax.jit(fn).trace(*abstract(args))
    closed = jaxpr_of(traced)
    jaxpr = opened(closed)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*map(np.asarray, closed.consts), *jax.tree.leaves(args)]))
    read = lambda variable: variable.val if is_literal(variable) else values[variable]
    for equation in jaxpr.eqns:
        values.update(zip(equation.outvars, _run_op(equation, list(map(read, equation.invars)))))
    return jax.tree.unflatten(jax.tree.structure(traced.out_info), map(read, jaxpr.outvars))


class OnCompiler(On):
    def put(self, tree: Any, spec: PartitionSpec) -> Any:
        return put(tree, self.sharding(spec))

    def run(self, fn: Callable, *args: Any, **jit_options: Any) -> Any:
        with self.context():
            return run_jitted(fn, args, **jit_options) if self.jitted else run_eagerly(fn, args)

    def compiled_text(self, fn: Callable, *args: Any, **jit_options: Any) -> str:
        return super().compiled_text(fn, *abstract(args), **jit_options)

    def require_values(self) -> None:
        raise SkipTest(NEEDS_VALUES)
