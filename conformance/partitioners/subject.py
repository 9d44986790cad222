"""The op under test and its arguments, as the worker receives them."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
import numpy as np

from shardcheck.meshes import MeshSpec

from ..comparing.shards import is_key
from ..compat.jaxprs import jaxpr_of
from ..compat.spellings import axis_kinds, key_like, mesh_context, typed_mesh_context
from .axis_kinds import AxisKinds
from .layouts import Layout


def one_device(names: tuple[str, ...]) -> MeshSpec:
    return MeshSpec(names, (1,) * len(names))


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray | jax.Array | jax.ShapeDtypeStruct) and not is_key(leaf)


@dataclass(frozen=True)
class Argument:
    """`values` is the author's own data, or None where data is to be made up."""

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
class Subject:
    """`leaves` holds every leaf of the arguments; those that are no `Argument` reach the op as they are."""

    fn: Callable
    reference: Callable | None
    context: Callable | None
    structure: Any
    leaves: Sequence[Any]
    kinds: AxisKinds = field(default_factory=AxisKinds)

    @classmethod
    def of(
        cls, fn: Callable, args: tuple, reference: Callable | None, context: Callable | None, kinds: AxisKinds
    ) -> Self:
        pairs, structure = jax.tree_util.tree_flatten_with_path(args)
        leaves = [Argument.of(f"args{jax.tree_util.keystr(p)}", leaf) if is_array(leaf) else leaf for p, leaf in pairs]
        return cls(fn, reference, context, structure, leaves, kinds)

    @property
    def reference_sees_layout(self) -> bool:
        try:
            layout = inspect.signature(self.reference or self.fn).parameters.get("layout")
        except ValueError:  # A builtin has no signature.
            return False
        return bool(self.reference and layout and layout.kind is layout.KEYWORD_ONLY and layout.default is layout.empty)

    def seeing(self, layout: Layout) -> Self:
        if self.reference and self.reference_sees_layout:
            return replace(self, reference=functools.partial(self.reference, layout=layout))
        return self

    def unsharded_layout(self, names: tuple[str, ...]) -> Layout:
        return Layout(one_device(names), tuple((None,) * len(argument.shape) for argument in self.arguments))

    @property
    def arguments(self) -> list[Argument]:
        return [leaf for leaf in self.leaves if isinstance(leaf, Argument)]

    @property
    def shapes(self) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(argument.shape, argument.dtype) for argument in self.arguments]

    def traced(self, function: Callable, names: tuple[str, ...]) -> Any:
        """Its jaxpr on a mesh with these axis names, or None if jax cannot trace it there."""
        try:
            with self.entered(self.kinds.build(one_device(names))):
                return jaxpr_of(jax.jit(self.flat(function)).trace(*self.shapes))
        except Exception:
            return None

    def apply(self, function: Callable, arrays: Sequence[Any]) -> Any:
        remaining = iter(arrays)
        filled = lambda leaf: key_like(leaf) if isinstance(leaf, jax.ShapeDtypeStruct) else leaf
        leaves = [next(remaining) if isinstance(leaf, Argument) else filled(leaf) for leaf in self.leaves]
        return function(*jax.tree.unflatten(self.structure, leaves))

    def flat(self, function: Callable) -> Callable[..., list[Any]]:
        """A fresh function from arrays to arrays: jax must not reuse a trace made under another context."""
        return lambda *arrays: jax.tree.leaves(self.apply(function, arrays))

    def entered(self, mesh: Any) -> Any:
        if self.context:
            return self.context(mesh)
        return typed_mesh_context(mesh) if "Explicit" in axis_kinds(mesh) else mesh_context(mesh)
