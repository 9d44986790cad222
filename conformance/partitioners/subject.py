"""The op under test and its arguments, as the worker receives them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import jax
import numpy as np

from shardcheck.meshes import MeshSpec

from ..comparing.shards import is_key
from ..compat import mesh_context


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

    @classmethod
    def of(cls, fn: Callable, args: tuple, reference: Callable | None, context: Callable | None) -> Self:
        pairs, structure = jax.tree_util.tree_flatten_with_path(args)
        leaves = [Argument.of(f"args{jax.tree_util.keystr(p)}", leaf) if is_array(leaf) else leaf for p, leaf in pairs]
        return cls(fn, reference, context, structure, leaves)

    @property
    def arguments(self) -> list[Argument]:
        return [leaf for leaf in self.leaves if isinstance(leaf, Argument)]

    @property
    def shapes(self) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(argument.shape, argument.dtype) for argument in self.arguments]

    def traces(self, function: Callable, names: tuple[str, ...]) -> bool:
        """Whether jax can trace it on a mesh with these axis names."""
        try:
            with self.entered(one_device(names).build()):
                jax.eval_shape(self.flat(function), *self.shapes)
        except Exception:
            return False
        return True

    def apply(self, function: Callable, arrays: Sequence[Any]) -> Any:
        remaining = iter(arrays)
        leaves = [next(remaining) if isinstance(leaf, Argument) else leaf for leaf in self.leaves]
        return function(*jax.tree.unflatten(self.structure, leaves))

    def flat(self, function: Callable) -> Callable[..., list[Any]]:
        """A fresh function from arrays to arrays: jax must not reuse a trace made under another context."""
        return lambda *arrays: jax.tree.leaves(self.apply(function, arrays))

    def entered(self, mesh: Any) -> Any:
        return (self.context or mesh_context)(mesh)
