"""The op under test and its arguments, as the worker receives them."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import numpy as np

from ...compat.spellings import axis_kinds, key_like, mesh_context, typed_mesh_context
from ...jaxpr.reading import is_key, jaxpr_of
from ...workers.contexts import Contexts
from ..engine.call import Call, arrays_in
from ..engine.layouts import Layout, one_device
from ..engine.traced import TracedCall
from .axis_kinds import AxisKinds


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray | jax.Array | jax.ShapeDtypeStruct) and not is_key(leaf)


@dataclass(frozen=True)
class Argument:
    """One array argument of the op. `values` holds the user's own data, or None if data must be generated."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    values: np.ndarray | None

    @classmethod
    def of(cls, name: str, leaf: Any) -> Self:
        if isinstance(leaf, jax.ShapeDtypeStruct):
            return cls(name, tuple(leaf.shape), np.dtype(leaf.dtype), None)
        values = np.asarray(leaf).astype(jax.dtypes.canonicalize_dtype(leaf.dtype))
        return cls(name, values.shape, values.dtype, values)


@dataclass(frozen=True)
class UsersOp:
    """The op that `check` was given, with its reference and its arguments.

    `arguments` describes the arrays of `call` that get a spec. Random keys get none, and reach the op as they are.
    """

    call: Call
    arguments: list[Argument]
    reference: Callable | None
    context: Callable | None
    kinds: AxisKinds

    @classmethod
    def of(cls, fn: Callable, args: tuple, kwargs: dict, reference: Any, context: Any, kinds: AxisKinds) -> Self:
        # An op that takes any keyword would swallow a mistyped option of `check`.
        if unknown := kwargs and sorted(set(kwargs) - set(inspect.signature(fn).parameters)):
            raise TypeError(f"{unknown[0]}= is not an option of check, and the op has no such parameter")
        arrays = arrays_in("args", args, is_array) + arrays_in("kwargs", kwargs, is_array)
        # The data travel in `arguments`, and off the author's own devices.
        as_shape = lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) if is_array(leaf) else leaf
        call = Call(fn, jax.tree.map(as_shape, args), jax.tree.map(as_shape, kwargs), Contexts(None, None, ()))
        return cls(call, [Argument.of("".join(keys), leaf) for keys, leaf in arrays], reference, context, kinds)

    @property
    def trees(self) -> tuple:
        """The pytrees that `specs=` has an entry for: each positional argument, then each keyword with an array."""
        keywords = [tree for _, tree in sorted(self.call.kwargs.items()) if arrays_in("kwargs", tree, is_array)]
        return (*self.call.args, *keywords)

    @property
    def fn(self) -> Callable:
        return self.call.function

    @property
    def reference_sees_layout(self) -> bool:
        try:
            layout = inspect.signature(self.reference or self.fn).parameters.get("layout")
        except ValueError:  # A builtin has no signature.
            return False
        return bool(self.reference and layout and layout.kind is layout.KEYWORD_ONLY and layout.default is layout.empty)

    def seeing(self, layout: Layout) -> Self:
        """Return this op with `layout` bound to its reference, if the reference takes one."""
        if self.reference and self.reference_sees_layout:
            return replace(self, reference=functools.partial(self.reference, layout=layout))
        return self

    def unsharded_layout(self, names: tuple[str, ...]) -> Layout:
        return Layout(one_device(names), tuple((None,) * len(argument.shape) for argument in self.arguments))

    @property
    def shapes(self) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(argument.shape, argument.dtype) for argument in self.arguments]

    def traced(self, function: Callable, names: tuple[str, ...], shapes: Sequence[Any]) -> TracedCall | None:
        """Trace a flat function for one device with these axis names, or return None if jax cannot."""
        mesh = self.kinds.build(one_device(names))
        try:
            with self.entered(mesh):
                jaxpr = jaxpr_of(jax.jit(function).trace(*shapes))
        except Exception:
            return None
        return TracedCall(jaxpr, shapes, mesh, lambda: self.entered(mesh))

    def apply(self, function: Callable, arrays: Sequence[Any]) -> Any:
        """Call `function` with the op's arguments, using these arrays for the ones that get a spec."""
        remaining = iter(arrays)

        def filled(leaf: Any) -> Any:
            if is_array(leaf):
                return next(remaining)
            return key_like(leaf) if isinstance(leaf, jax.ShapeDtypeStruct) else leaf

        args, kwargs = jax.tree.map(filled, (self.call.args, self.call.kwargs))
        return function(*args, **kwargs)

    def flat(self, function: Callable) -> Callable[..., list[Any]]:
        """Wrap `function` so that it takes and returns flat arrays.

        The wrapper is new each time, because jax must not reuse a trace that was made under another context.
        """
        return lambda *arrays: jax.tree.leaves(self.apply(function, arrays))

    def entered(self, mesh: Any) -> Any:
        """Return the context manager in which the op runs on this mesh."""
        if self.context:
            return self.context(mesh)
        return typed_mesh_context(mesh) if "Explicit" in axis_kinds(mesh) else mesh_context(mesh)
