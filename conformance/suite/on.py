"""The `on` argument of a case: one mesh, and one way to run."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any
from unittest import SkipTest

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from shardcheck.meshes.placement import entry_of, ways
from shardcheck.meshes.spec import MeshSpec

from ..compat.spellings import axis_types, build_mesh, mesh_context, typed_mesh_context


class On:
    """Modes are `jit`, `eager`, `jit-bare` and `eager-bare`; a bare mode gives specs in a mesh context."""

    def __init__(self, mesh_spec: MeshSpec, mode: str, kinds: tuple[str, ...] = ()):
        self.mesh_spec, self.mode, self.kinds = mesh_spec, mode, kinds
        self.axes, self.sizes = mesh_spec.names, mesh_spec.sizes
        self.jitted, self.bare = mode.startswith("jit"), mode.endswith("bare")

    @functools.cached_property
    def mesh(self) -> Any:
        return build_mesh(self.mesh_spec, self.kinds)

    @property
    def widest(self) -> str:
        """The name of the largest axis."""
        return max(self.axes, key=self.sizes.__getitem__)

    @property
    def others(self) -> Any:
        """The spec entry made of all axes but the widest."""
        return entry_of([axis for axis in self.axes if axis != self.widest])

    def kinds_for(self, *kinds: str) -> tuple[str, ...]:
        return (kinds + kinds[-1:] * len(self.axes))[: len(self.axes)]

    def typed(self, *kinds: str) -> "On":
        """The same, with these axis types. The last one repeats."""
        axis_types(*kinds)  # Skips the case at once on a release without them.
        return type(self)(self.mesh_spec, self.mode, self.kinds_for(*kinds))

    def spec(self, rank: int) -> PartitionSpec:
        """Deals all the axes out over `rank` dims."""
        return PartitionSpec(*(entry_of(self.axes[dim::rank]) for dim in range(rank)))

    def other_spec(self, rank: int) -> PartitionSpec:
        """`spec(rank)` mirrored."""
        return PartitionSpec(*reversed(tuple(self.spec(rank))))

    def counting(self, *shape: int) -> np.ndarray:
        """1, 2, 3, ... as float32, so that no two blocks look alike."""
        return np.arange(1, math.prod(shape) + 1, dtype=np.float32).reshape(shape)

    def array(self, rank: int) -> np.ndarray:
        """Up to rank 2 it fits every spec; beyond, `spec(rank)` and `other_spec(rank)`."""
        if rank > 2:
            return self.fitting(self.spec(rank), self.other_spec(rank))
        return self.counting(*(2 * self.mesh_spec.size, self.mesh_spec.size)[:rank])

    def fitting(self, *specs: PartitionSpec) -> np.ndarray:
        """A small array that all these specs divide."""
        dims = zip(*(tuple(spec) for spec in specs), strict=True)
        return self.counting(*(2 * math.lcm(*(ways(self.mesh_spec, entry) for entry in dim)) for dim in dims))

    def sharding(self, spec: PartitionSpec) -> NamedSharding:
        return NamedSharding(self.mesh, spec)

    def target(self, specs: Any) -> Any:
        """A spec or a tree of them, in the form that this mode hands to jax."""
        if self.bare:
            return specs
        return jax.tree.map(self.sharding, specs, is_leaf=lambda node: isinstance(node, PartitionSpec))

    def constrain(self, tree: Any, specs: Any) -> Any:
        return jax.lax.with_sharding_constraint(tree, self.target(specs))

    def put(self, tree: Any, spec: PartitionSpec) -> Any:
        return jax.device_put(tree, self.sharding(spec))

    def watch(self, value: Any, seen: list[Any]) -> Any:
        """Appends the sharding that the compiler gave `value` to `seen`, and returns `value`."""
        jax.debug.inspect_array_sharding(value, callback=seen.append)
        return value

    def context(self) -> Any:
        if self.kinds:
            return typed_mesh_context(self.mesh)
        return mesh_context(self.mesh) if self.bare else contextlib.nullcontext()

    def run(self, fn: Callable, *args: Any, **jit_options: Any) -> Any:
        """Calls `fn` in this mode. NumPy arguments become jax arrays inside the mesh context."""
        with self.context():
            if not self.jitted:
                args = jax.tree.map(lambda leaf: jnp.asarray(leaf) if isinstance(leaf, np.ndarray) else leaf, args)
            return jax.block_until_ready((jax.jit(fn, **jit_options) if self.jitted else fn)(*args))

    def compiled_text(self, fn: Callable, *args: Any, **jit_options: Any) -> str:
        with self.context():
            return jax.jit(fn, **jit_options).lower(*args).compile().as_text() or ""

    def require_values(self) -> None:
        """Skips the case where programs are only compiled."""

    def require_one_process(self, because: str) -> None:
        if jax.process_count() > 1:
            raise SkipTest(f"it makes no sense over several processes: {because}")
