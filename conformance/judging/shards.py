"""Every shard's position, dtype and values against the placement model."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from shardcheck.meshes.devices import id_of
from shardcheck.meshes.placement import Block, placement, show_spec, spec_of
from shardcheck.meshes.spec import MeshSpec

from ..workers.backends import compiles_only
from .tolerances import differs, nothing_rounded, tolerance_for


class ShardingError(AssertionError):
    """A check failed. `picture` says which device holds which block, and which it should."""

    picture: dict[str, Any] | None = None


class Misplaced(ShardingError):
    """A device holds another block than the spec gives it."""


class WrongValue(ShardingError):
    """A device holds other values, or another dtype or shape, than it should."""


class WrongShape(WrongValue):
    """A device's buffer has another shape or dtype than its array says, which the next use is likely to reject."""


def block_of(index: Sequence[slice | int], shape: Sequence[int]) -> Block:
    """The old pmap indexes its mapped dim with a number."""
    return tuple(
        part.indices(size)[:2] if isinstance(part, slice) else (part, part + 1) for part, size in zip(index, shape)
    )


def blocks_of(sharding: Any, shape: Sequence[int]) -> dict[int, Block]:
    """The device-to-block map. Two shardings are the same layout when these agree, whatever `==` says."""
    return {
        id_of(device): block_of(index, shape) for device, index in sharding.devices_indices_map(tuple(shape)).items()
    }


def show_block(block: Block | None) -> str:
    return "nothing" if block is None else "[" + (", ".join(f"{a}:{b}" for a, b in block) or "...") + "]"


def show_values(values: np.ndarray) -> str:
    return "[" + ", ".join(map(str, values[:4])) + "]"


def failure(kind: type[ShardingError], message: str, shape: Any, held: Any, due: Any, wrong: Any) -> ShardingError:
    error = kind(message)
    error.picture = {"shape": list(shape), "held": sorted(held.items()), "due": sorted(due.items()), "wrong": wrong}
    return error


def check_blocks(held: dict[int, Block], shape: Sequence[int], mesh: MeshSpec, spec: Iterable, label: str = "") -> None:
    due = placement(mesh, shape, spec)
    wrong = [device for device in sorted({*held, *due}) if held.get(device) != due.get(device)]
    if wrong:
        first = wrong[0]
        message = (
            f"{label}device {first} holds {show_block(held.get(first))}, but should hold {show_block(due.get(first))} "
            f"(misplaced on devices {wrong}; shape {tuple(shape)}, mesh {mesh.sizes}, spec {show_spec(spec)})"
        )
        raise failure(Misplaced, message, shape, held, due, wrong)


def is_key(value: Any) -> bool:
    return hasattr(value, "dtype") and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def bits_of(value: Any) -> Any:
    return jax.random.key_data(value) if is_key(value) else value


def check_replicas(array: Any) -> None:
    """No rounding excuses a difference here: replicas that differ go on drifting apart."""
    first: dict[Block, tuple[int, np.ndarray]] = {}
    for shard in array.addressable_shards:
        block, held = block_of(shard.index, array.shape), np.asarray(shard.data)
        device, due = first.setdefault(block, (id_of(shard.device), held))
        if held is not due and (bad := differs(held, due, 0)).any():
            raise WrongValue(
                f"device {id_of(shard.device)} holds {show_values(held[bad])}, but should hold what its replica on "
                f"device {device} does, {show_values(due[bad])} (wrong values on devices that share a block)"
            )


def _check_type(array: Any, want: Any, label: str, where: str) -> None:
    if not isinstance(array, jax.Array) and not (compiles_only() and hasattr(array, "sharding")):
        raise WrongValue(f"{label}the value is a {type(array).__name__}, but should be a jax.Array")
    if is_key(array) != is_key(want):
        raise WrongValue(f"{label}the dtype is {array.dtype}, but should be {jnp.asarray(want).dtype}{where}")
    if array.shape != np.shape(want):
        raise WrongValue(f"{label}the shape is {array.shape}, but should be {np.shape(want)}{where}")


def check_values(
    array: Any,
    want: Any,
    tolerance: Any = None,
    label: str = "",
    where: str = "",
    *,
    rounds: bool = False,
    dtype: Any = None,
) -> None:
    """Reads every replica that this process holds: `np.asarray(array)` would read one.

    Whole numbers must be equal whatever the tolerance, unless the caller knows that the op `rounds`. The
    `tolerance` may have one value for each element. `dtype` is the one due, by default jax's for `want`.
    """
    _check_type(array, want, label, where)
    if not isinstance(array, jax.Array):  # It was compiled, and never run.
        return
    if is_key(array):
        array, want = jax.random.key_data(array), jax.random.key_data(want)
    want = np.asarray(want)
    dtype = jax.dtypes.canonicalize_dtype(want.dtype) if dtype is None else dtype
    shards = {id_of(shard.device): (shard.index, np.asarray(shard.data)) for shard in array.addressable_shards}
    for device, (index, got) in shards.items():
        if (got.dtype, got.shape) != (dtype, want[index].shape):
            raise WrongShape(
                f"{label}device {device} holds {got.dtype}{list(got.shape)}, "
                f"but should hold {dtype}{list(want[index].shape)}{where}"
            )
    if all(np.array_equal(got, want[index]) for index, got in shards.values()):
        return
    if not rounds and nothing_rounded([got for _, got in shards.values()], want):
        tolerance = 0
    _check_shards(shards, want, tolerance_for(want, dtype) if tolerance is None else tolerance, label, where)


def _check_shards(shards: dict[int, tuple], want: np.ndarray, tolerance: Any, label: str, where: str) -> None:
    held, wrong_parts, message = {}, {}, ""
    for device, (index, got) in shards.items():
        held[device], due = block_of(index, want.shape), np.asarray(want[index])
        bad = differs(got, due, tolerance[index] if np.ndim(tolerance) else tolerance)
        if bad.any():
            places = np.argwhere(bad)[:, : want.ndim] + np.array([start for start, _ in held[device]], int)
            wrong_parts[device] = tuple(zip(places.min(0).tolist(), (places.max(0) + 1).tolist()))
            message = message or (
                f"{label}device {device} holds {show_values(got[bad])}, but should hold "
                f"{show_values(due[bad])} from index {places[0].tolist()}"
            )
    if wrong_parts:
        message += f" (wrong values on devices {sorted(wrong_parts)}){where}"
        error = failure(WrongValue, message, want.shape, held, held, sorted(wrong_parts))
        error.picture = {**(error.picture or {}), "wrong_parts": sorted(wrong_parts.items())}
        raise error


def check_array(
    array: Any, want: Any, mesh: MeshSpec, spec: Iterable, tolerance: Any = None, label: str = "", rounds: bool = False
) -> None:
    check_values(array, want, tolerance, label, f"; mesh {mesh.sizes}, spec {show_spec(spec)}", rounds=rounds)
    declared = blocks_of(array.sharding, array.shape)
    check_blocks(declared, array.shape, mesh, spec, label)
    if isinstance(array, jax.Array):
        buffers = bits_of(array)
        held = {id_of(shard.device): block_of(shard.index, array.shape) for shard in buffers.addressable_shards}
        # Each of the other processes checks the shards that it holds.
        remote = {id_of(device) for device in array.sharding.device_set - array.sharding.addressable_devices}
        check_blocks({**{device: declared[device] for device in remote}, **held}, array.shape, mesh, spec, label)


def _check_memory(array: Any, due: NamedSharding, label: str) -> None:
    buffers = [shard.data for shard in array.addressable_shards] if isinstance(array, jax.Array) else []
    for holder in (array, *buffers):
        if due.memory_kind and (kind := holder.sharding.memory_kind) != due.memory_kind:
            raise Misplaced(f"{label}the value is in {kind} memory, but should be in {due.memory_kind} memory")


def subtrees(prefix: Any, tree: Any) -> list[Any]:
    """The part of `tree` at each leaf of the tree structure `prefix`. Raises `ValueError` if it is no prefix."""
    return prefix.flatten_up_to(tree)


def paired_leaves(tree: Any, values: Any) -> list[tuple[str, Any, Any]]:
    leaves, structure = jax.tree_util.tree_flatten_with_path(tree)
    try:
        wanted = subtrees(structure, values)
    except ValueError:
        raise WrongValue(f"the tree is {structure}, but should be {jax.tree.structure(values)}") from None
    if not leaves:
        raise ValueError("there is no array to check: the tree is empty")
    return [(f"{jax.tree_util.keystr(p)}: " if p else "", leaf, want) for (p, leaf), want in zip(leaves, wanted)]


def assert_sharded(tree: Any, values: Any, specs: Any, mesh: Any = None, *, exact: bool = False) -> None:
    """Asserts that every shard of every leaf holds the block of `values` that `specs` gives its device.

    Args:
        tree: A jax array, or a pytree of them.
        values: The right values, in the same structure.
        specs: A `PartitionSpec` or `NamedSharding`, or a prefix tree of them. The memory kind of a `NamedSharding`
            counts too.
        mesh: A `Mesh` or a `MeshSpec`. By default it is the spec's own, else the array's.
        exact: Allows no rounding. Whole numbers are always compared exactly.

    Raises:
        AssertionError: A device holds another block, dtype or value. The message names the leaf and the device.
        TypeError, ValueError: The arguments leave nothing to check, or do not fit each other.

    Example:
        >>> y = jax.device_put(x, NamedSharding(mesh, P("x"))) * 2
        >>> shardcheck.assert_sharded(y, 2 * x, P("x"))
    """
    __tracebackhide__ = True
    mesh = None if mesh is None else MeshSpec.of(mesh)
    is_spec = lambda node: isinstance(node, PartitionSpec | NamedSharding)
    if not all(is_spec(leaf) for leaf in jax.tree.leaves(specs, is_leaf=is_spec)) or specs is None:
        raise TypeError(f"specs must be a PartitionSpec, a NamedSharding or a tree of them, got {specs!r}")
    flat_specs, prefix = jax.tree.flatten(specs, is_leaf=is_spec)
    leaf_specs = [spec for spec, part in zip(flat_specs, subtrees(prefix, tree)) for _ in jax.tree.leaves(part)]
    for (label, array, want), spec in zip(paired_leaves(tree, values), leaf_specs, strict=True):
        home = mesh or getattr(spec, "mesh", None) or getattr(getattr(array, "sharding", None), "mesh", None)
        if home is None:
            check_values(array, want, label=label)
            if len(array.sharding.device_set) == 1:
                raise Misplaced(f"{label}one device holds the whole array, but it should be on a mesh as {spec}")
            raise ValueError(f"{label}the array's sharding names no mesh: pass mesh=")
        check_array(array, want, MeshSpec.of(home), getattr(spec, "spec", spec), 0 if exact else None, label)
        if isinstance(spec, NamedSharding):
            _check_memory(array, spec, label)


def show_layout(sharding: Any, shape: Sequence[int], mesh: MeshSpec) -> str:
    """The same text for the same placement, however a release spells the sharding."""
    blocks = blocks_of(sharding, shape)
    spec = spec_of(mesh, shape, blocks)
    if spec is not None:
        return show_spec(spec)
    return f"{len(set(blocks.values()))} block(s) on {len(blocks)} device(s)"
