"""Hypothesis strategies that generate valid meshes, partition specs, shapes, programs and stacks of transforms.

Wherever a strategy takes a `mesh`, you can pass a `MeshSpec`, a `jax.sharding.Mesh` or a string such as `"x=2,y=3"`.
Drawing an example does not start a jax backend.
"""

from typing import Any, NamedTuple

import jax
from hypothesis import reject
from hypothesis import strategies as st
from jax import ShapeDtypeStruct
from jax.sharding import PartitionSpec

from shardcheck.meshes.catalogue import DEFAULT_DEVICES
from shardcheck.meshes.placement import axes_of, entry_of, used_axes, ways
from shardcheck.meshes.spec import USUAL_NAMES, MeshSpec

from .generators.programs.choices import Choices
from .generators.programs.execute import check_program
from .generators.programs.generate import random_program
from .generators.programs.model import Program
from .generators.programs.source import source_of
from .generators.runner import FailsUnsharded
from .generators.script import ScriptWriter
from .generators.stacks.check import check_stack
from .generators.stacks.generate import random_stack_for
from .generators.stacks.model import Stack
from .generators.stacks.source import stack_script

__all__ = ["invalid_specs", "meshes", "partition_specs", "programs", "sharded_shapes", "spec_trees", "stacks"]
__all__ += ["InvalidSpec", "RunnableProgram", "RunnableStack", "SpecTree"]


class SpecTree(NamedTuple):
    """A pytree of shapes with its partition specs, as `spec_trees` generates it.

    The leaves of `shapes` are `jax.ShapeDtypeStruct` objects. `specs` is a prefix tree of `shapes`.
    """

    shapes: Any
    specs: Any


class InvalidSpec(NamedTuple):
    """A shape and a partition spec with exactly one mistake, as `invalid_specs` generates them.

    `error` names the mistake. It is `rank`, `undefined-axis`, `duplicate-axis` or `indivisible`.
    """

    shape: tuple[int, ...]
    spec: PartitionSpec
    error: str


class RunnableProgram(Program):
    """A small sharded program, as `programs` generates it.

    It is plain data: `mesh` is its `MeshSpec`, and `ops` lists the names of its ops.
    """

    def check(self) -> None:
        """Run the program on this process's devices, and raise `AssertionError` unless every shard is correct.

        Errors from jax propagate. A fault in XLA can abort the process, so call this in an `@isolated` test.
        """
        check_program(self)

    def script(self) -> str:
        """Return the source of a standalone script that runs the program, and exits non-zero if it fails."""
        return ScriptWriter("A sharded program, compared with the same program on one device.").write(source_of(self))


class RunnableStack(Stack):
    """A few sharding constructs and transforms nested around a small function, as `stacks` generates them.

    It is plain data. `str(stack)` describes it in one line, from the outermost level to the innermost.
    """

    def check(self) -> None:
        """Run the stack on this process's devices, and raise unless its values, gradients and placement are correct.

        If the stack also fails without its sharding constructs, the failure is not about sharding. The example is then
        rejected, and Hypothesis draws another.
        """
        try:
            check_stack(self)
        except FailsUnsharded:
            reject()

    def script(self) -> str:
        """Return the source of a standalone script that runs the stack, and exits non-zero if it fails."""
        return stack_script(self, ScriptWriter("Sharding constructs under transforms, compared with no sharding."))


def _choices(draw: st.DrawFn) -> Choices:
    return Choices(lambda low, high: draw(st.integers(low, high)))


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)


def meshes(
    *, min_devices: int = 1, max_devices: int = DEFAULT_DEVICES, max_axes: int = 3
) -> st.SearchStrategy[MeshSpec]:
    """Generate meshes as `MeshSpec` objects. Call `.build()` on one to get a `jax.sharding.Mesh`.

    Examples shrink towards one axis of two devices, in their natural order.

    Args:
        min_devices, max_devices: The smallest and the largest number of devices in a mesh.
        max_axes: The largest number of axes, from 1 to 4.

    Raises:
        ValueError: A bound is out of range, or `min_devices` is greater than `max_devices`.

    Example:
        >>> mesh = data.draw(strategies.meshes(max_devices=6), label="mesh").build()
    """
    _require(1 <= min_devices <= max_devices, "meshes() needs 1 <= min_devices <= max_devices")
    _require(1 <= max_axes <= len(USUAL_NAMES), f"meshes() needs max_axes from 1 to {len(USUAL_NAMES)}")
    return st.composite(lambda draw: _choices(draw).mesh(max_devices, min_devices, max_axes))()


def partition_specs(mesh: Any, *, min_rank: int = 0, max_rank: int = 3) -> st.SearchStrategy[PartitionSpec]:
    """Generate `PartitionSpec` objects over the axes of a mesh.

    A spec may leave axes unused, and may split one dimension over several axes in any order. Examples shrink towards
    the shortest spec, with every entry None.

    Args:
        mesh: The mesh whose axes the specs refer to.
        min_rank, max_rank: The smallest and the largest number of entries in a spec.

    Raises:
        TypeError, ValueError: `mesh` is not a mesh, or another argument is invalid.

    Example:
        >>> spec = data.draw(strategies.partition_specs(mesh, min_rank=1), label="spec")
    """
    _require(0 <= min_rank <= max_rank, "partition_specs() needs 0 <= min_rank <= max_rank")
    sizes = MeshSpec.of(mesh).sizes

    @st.composite
    def specs(draw: st.DrawFn) -> PartitionSpec:
        return PartitionSpec(*_choices(draw).spec(sizes, [1] * draw(st.integers(min_rank, max_rank))))

    return specs()


def sharded_shapes(
    mesh: Any, spec: PartitionSpec, *, even: bool = True, max_shard: int = 3, max_extra_dims: int = 1
) -> st.SearchStrategy[tuple[int, ...]]:
    """Generate array shapes that `spec` divides evenly or, with `even=False`, shapes that it does not divide.

    Examples shrink towards one element in each shard.

    Args:
        mesh: The mesh whose axes the specs refer to.
        spec: A `PartitionSpec` over the axes of `mesh`.
        even: If true, every dimension is divisible by its number of shards. If false, at least one is not.
        max_shard: The largest size of a shard along any one dimension.
        max_extra_dims: The largest number of unsharded dimensions to add after those that `spec` covers.

    Raises:
        TypeError, ValueError: `mesh` is not a mesh, or another argument is invalid.

    Example:
        >>> shape = data.draw(strategies.sharded_shapes(mesh, P("x", None)), label="shape")
    """
    _require(max_shard >= 1 and max_extra_dims >= 0, "sharded_shapes() needs max_shard >= 1 and max_extra_dims >= 0")
    mesh = MeshSpec.of(mesh)
    if not isinstance(spec, PartitionSpec | tuple | list):
        raise TypeError(f"spec must be a PartitionSpec, got {spec!r:.80}: pass one, or draw one with data.draw")
    entries = [None if entry is PartitionSpec.UNCONSTRAINED else entry for entry in spec]
    _require(set(used_axes(entries)) <= set(mesh.names), f"{spec} names an axis that the mesh lacks: use {mesh.names}")
    pieces = [ways(mesh, entry) for entry in entries]
    split = [dim for dim, count in enumerate(pieces) if count > 1]
    _require(even or bool(split), f"{spec} splits no dimension, so it divides every shape: drop even=False")

    @st.composite
    def shapes(draw: st.DrawFn) -> tuple[int, ...]:
        counts = pieces + [1] * draw(st.integers(0, max_extra_dims))
        shape = [count * draw(st.integers(1, max_shard)) for count in counts]
        for dim in () if even else draw(st.lists(st.sampled_from(split), min_size=1, unique=True)):
            shape[dim] -= draw(st.integers(1, counts[dim] - 1))
        return tuple(shape)

    return shapes()


def spec_trees(mesh: Any, *, max_leaves: int = 5) -> st.SearchStrategy[SpecTree]:
    """Generate pytrees of shapes, made of lists, tuples and dicts, each with a prefix tree of partition specs.

    Each example is a `SpecTree`. Examples shrink towards one scalar with the spec `P()`.

    Args:
        mesh: The mesh whose axes the specs refer to.
        max_leaves: The largest number of specs in a tree.

    Raises:
        TypeError, ValueError: `mesh` is not a mesh, or another argument is invalid.

    Example:
        >>> shapes, specs = data.draw(strategies.spec_trees(mesh), label="tree")
    """
    mesh = MeshSpec.of(mesh)
    _require(max_leaves >= 1, "spec_trees() needs max_leaves >= 1")
    containers = (list, tuple, lambda items: {f"k{number}": item for number, item in enumerate(items)})

    @st.composite
    def covered(draw: st.DrawFn) -> SpecTree:
        spec = draw(partition_specs(mesh))
        leaf = sharded_shapes(mesh, spec).map(lambda shape: ShapeDtypeStruct(shape, "float32"))
        subtree = st.builds(lambda a, b: {"a": a, "b": [b, None]}, leaf, leaf)
        return SpecTree(draw(leaf | subtree), spec)

    def join(container: Any, children: list[SpecTree]) -> SpecTree:
        return SpecTree(*(container(side) for side in zip(*children)))

    nest = lambda child: st.builds(join, st.sampled_from(containers), st.lists(child, min_size=1, max_size=3))
    return st.recursive(covered(), nest, max_leaves=max_leaves)


def invalid_specs(mesh: Any) -> st.SearchStrategy[InvalidSpec]:
    """Generate a shape and a partition spec with exactly one mistake, for testing error handling.

    Each example is an `InvalidSpec`, which also names the mistake. Examples shrink towards `P(None)` on a scalar.

    Args:
        mesh: The mesh whose axes the specs refer to.

    Raises:
        TypeError: `mesh` is not a mesh.

    Example:
        >>> shape, spec, error = data.draw(strategies.invalid_specs(mesh), label="invalid")
    """
    mesh = MeshSpec.of(mesh)
    wide = [name for name, size in mesh.sizes.items() if size > 1]
    errors = ["rank", "undefined-axis", "duplicate-axis"]
    if wide:
        errors.append("indivisible")

    @st.composite
    def invalid(draw: st.DrawFn) -> InvalidSpec:
        error = draw(st.sampled_from(errors))
        entries = [axes_of(entry) for entry in draw(partition_specs(mesh, min_rank=1))]

        def insert(axis: str) -> None:
            dim = draw(st.integers(0, len(entries) - 1))
            entries[dim] = draw(st.sampled_from([(*entries[dim], axis), (axis, *entries[dim])]))

        if error in ("duplicate-axis", "indivisible"):
            axis = draw(st.sampled_from(wide if error == "indivisible" else mesh.names))
            for _ in range((2 if error == "duplicate-axis" else 1) - any(axis in entry for entry in entries)):
                insert(axis)
        shape = draw(sharded_shapes(mesh, PartitionSpec(*map(entry_of, entries)), even=error != "indivisible"))
        if error == "undefined-axis":
            insert("not_" + max(mesh.names, key=len))
        if error == "rank":
            shape = shape[: draw(st.integers(0, len(entries) - 1))]
        return InvalidSpec(shape, PartitionSpec(*map(entry_of, entries)), error)

    return invalid()


def programs(mesh: Any = None, *, max_ops: int = 5) -> st.SearchStrategy[RunnableProgram]:
    """Generate small sharded programs on Auto axes, like those of `shardcheck fuzz`.

    Each example is a `RunnableProgram`: `.check()` runs it, and `.script()` returns it as a script. Examples shrink
    towards a single sharding constraint.

    Args:
        mesh: The mesh that every program runs on. By default each program gets a random mesh.
        max_ops: The largest number of ops in a program.

    Raises:
        TypeError, ValueError: `mesh` is not a mesh, or another argument is invalid.

    Example:
        >>> data.draw(strategies.programs(max_ops=2), label="program").check()
    """
    _require(max_ops >= 1, "programs() needs max_ops >= 1")
    mesh = None if mesh is None else MeshSpec.of(mesh)

    @st.composite
    def runnable(draw: st.DrawFn) -> RunnableProgram:
        return RunnableProgram(**vars(random_program(_choices(draw), mesh, max_ops, release=jax.__version__)))

    return runnable()


def stacks(*, max_levels: int = 3) -> st.SearchStrategy[RunnableStack]:
    """Generate stacks: sharding constructs and transforms, such as `shard_map` and `vmap`, nested in each other.

    Each example is a `RunnableStack`: `.check()` runs it, and `.script()` returns it as a script. Examples shrink
    towards a single sharding constraint.

    Args:
        max_levels: The largest number of constructs and transforms in a stack, not counting its outermost derivative.

    Raises:
        ValueError: `max_levels` is less than 1.

    Example:
        >>> data.draw(strategies.stacks(max_levels=2), label="stack").check()
    """
    _require(max_levels >= 1, "stacks() needs max_levels >= 1")

    @st.composite
    def runnable(draw: st.DrawFn) -> RunnableStack:
        stack = random_stack_for(jax.__version__, _choices(draw), max_levels)
        return RunnableStack(**vars(stack.with_values()))

    return runnable()
