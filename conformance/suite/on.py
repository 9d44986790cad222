"""The `on` argument of a case, which holds one mesh and one mode."""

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
    """The `on` argument of a case. It makes arrays, specs and calls for one mesh and one mode.

    Attributes:
        mesh_spec: The mesh as a `MeshSpec`.
        axes: The names of the mesh's axes.
        sizes: The size of each axis, by name.
        mode: One of `jit`, `eager`, `jit-bare` and `eager-bare`.
        jitted: Whether `run` uses `jax.jit`.
        bare: Whether constraints get a bare `PartitionSpec` inside a mesh context, instead of a `NamedSharding`.
    """

    def __init__(self, mesh_spec: MeshSpec, mode: str, kinds: tuple[str, ...] = ()):
        self.mesh_spec, self.mode, self.kinds = mesh_spec, mode, kinds
        self.axes, self.sizes = mesh_spec.names, mesh_spec.sizes
        self.jitted, self.bare = mode.startswith("jit"), mode.endswith("bare")

    @functools.cached_property
    def mesh(self) -> Any:
        """The `jax.sharding.Mesh`."""
        return build_mesh(self.mesh_spec, self.kinds)

    @property
    def widest(self) -> str:
        """The name of the largest axis."""
        return max(self.axes, key=self.sizes.__getitem__)

    @property
    def others(self) -> Any:
        """A spec entry that has all the axes except the largest."""
        return entry_of([axis for axis in self.axes if axis != self.widest])

    def kinds_for(self, *kinds: str) -> tuple[str, ...]:
        """Return one axis type for each axis, by repeating the last of `kinds`."""
        return (kinds + kinds[-1:] * len(self.axes))[: len(self.axes)]

    def typed(self, *kinds: str) -> "On":
        """Return a copy whose mesh has these axis types, such as `"Explicit"`. The last type repeats."""
        axis_types(*kinds)  # Skips the case at once on a release without them.
        return type(self)(self.mesh_spec, self.mode, self.kinds_for(*kinds))

    def spec(self, rank: int) -> PartitionSpec:
        """Return a spec that distributes all the mesh's axes over `rank` dimensions, in turn."""
        return PartitionSpec(*(entry_of(self.axes[dim::rank]) for dim in range(rank)))

    def other_spec(self, rank: int) -> PartitionSpec:
        """Return `spec(rank)` with its entries in reverse order."""
        return PartitionSpec(*reversed(tuple(self.spec(rank))))

    def counting(self, *shape: int) -> np.ndarray:
        """Return a float32 NumPy array of 1, 2, 3, ..., so that no two shards are equal."""
        return np.arange(1, math.prod(shape) + 1, dtype=np.float32).reshape(shape)

    def array(self, rank: int) -> np.ndarray:
        """Return a `counting` array that any spec divides. Above rank 2, only `spec` and `other_spec` are sure to."""
        if rank > 2:
            return self.fitting(self.spec(rank), self.other_spec(rank))
        return self.counting(*(2 * self.mesh_spec.size, self.mesh_spec.size)[:rank])

    def fitting(self, *specs: PartitionSpec) -> np.ndarray:
        """Return a small `counting` array that all these specs divide evenly."""
        dims = zip(*(tuple(spec) for spec in specs), strict=True)
        return self.counting(*(2 * math.lcm(*(ways(self.mesh_spec, entry) for entry in dim)) for dim in dims))

    def sharding(self, spec: PartitionSpec) -> NamedSharding:
        """Return the `NamedSharding` for `spec` on this mesh."""
        return NamedSharding(self.mesh, spec)

    def target(self, specs: Any) -> Any:
        """Convert a spec, or a pytree of specs, to the form that this mode passes to jax."""
        if self.bare:
            return specs
        return jax.tree.map(self.sharding, specs, is_leaf=lambda node: isinstance(node, PartitionSpec))

    def constrain(self, tree: Any, specs: Any) -> Any:
        """Apply `with_sharding_constraint`, with the specs in the form that this mode uses."""
        return jax.lax.with_sharding_constraint(tree, self.target(specs))

    def put(self, tree: Any, spec: PartitionSpec) -> Any:
        """Place the arrays on this mesh with `jax.device_put`."""
        return jax.device_put(tree, self.sharding(spec))

    def watch(self, value: Any, seen: list[Any]) -> Any:
        """Append the sharding that the compiler gives `value` to the list `seen`, and return `value`."""
        jax.debug.inspect_array_sharding(value, callback=seen.append)
        return value

    def context(self) -> Any:
        """Return the context manager that sets the mesh, if this mode or these axis types need one."""
        if self.kinds:
            return typed_mesh_context(self.mesh)
        return mesh_context(self.mesh) if self.bare else contextlib.nullcontext()

    def run(self, fn: Callable, *args: Any, **jit_options: Any) -> Any:
        """Call `fn` in this mode and wait for the result. NumPy arguments become jax arrays in the mesh context."""
        with self.context():
            if not self.jitted:
                args = jax.tree.map(lambda leaf: jnp.asarray(leaf) if isinstance(leaf, np.ndarray) else leaf, args)
            return jax.block_until_ready((jax.jit(fn, **jit_options) if self.jitted else fn)(*args))

    def compiled_text(self, fn: Callable, *args: Any, **jit_options: Any) -> str:
        """Compile `fn` for these arguments without running it, and return the HLO text."""
        with self.context():
            return jax.jit(fn, **jit_options).lower(*args).compile().as_text() or ""

    def require_values(self) -> None:
        """Skip the case if the target only compiles programs and never runs them."""

    def require_one_process(self, because: str) -> None:
        """Skip the case, with this reason, if the mesh spans several processes."""
        if jax.process_count() > 1:
            raise SkipTest(f"it makes no sense over several processes: {because}")
