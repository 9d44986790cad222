"""Assertions on sharded arrays, whose messages say which device is wrong, where, and what it should hold."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from shardcheck.meshes.devices import id_of
from shardcheck.meshes.placement import Block, placement, show_spec, spec_of
from shardcheck.meshes.spec import MeshSpec

from ..errors import Inconclusive
from ..hlo.collectives import read_collectives
from ..jaxpr.reading import is_key
from ..workers.backends import compiles_only
from .allowances import Allowance, exactly, ordinary_rounding, share_of_largest
from .errors import Misplaced, Picture, ShardingError, WrongCommunication, WrongShape, WrongValue
from .judge import bits_of, block_of, blocks_of, check_collectives, check_placement, check_values, differs
from .measures import is_float


def passes(check: Callable[..., None], *arguments: Any) -> bool:
    """Return whether one of the checks in judge.py passes for these arguments."""
    try:
        with np.errstate(all="ignore"):
            check(*arguments)
    except AssertionError:
        return False
    return True


def show_block(block: Block | None) -> str:
    return "nothing" if block is None else "[" + (", ".join(f"{a}:{b}" for a, b in block) or "...") + "]"


def _show_values(values: np.ndarray) -> str:
    return "[" + ", ".join(map(str, values[:4])) + "]"


def _listed(blocks: dict[int, Block]) -> list[tuple[int, list[tuple[int, int]]]]:
    return [(device, list(block)) for device, block in sorted(blocks.items())]


def _misplaced(held: dict[int, Block], shape: Sequence[int], mesh: MeshSpec, spec: Iterable, label: str) -> Misplaced:
    due = placement(mesh, shape, spec)
    wrong = [device for device in sorted({*held, *due}) if held.get(device) != due.get(device)]
    blocks = f"holds {show_block(held.get(wrong[0]))}, but should hold {show_block(due.get(wrong[0]))}"
    details = f" (misplaced on devices {wrong}; shape {tuple(shape)}, mesh {mesh.sizes}, spec {show_spec(spec)})"
    picture = Picture(list(shape), _listed(held), _listed(due), wrong)
    return Misplaced(f"{label}device {wrong[0]} {blocks}", "blocks", details=details, picture=picture)


def assert_placed(sharding: Any, shape: Sequence[int], mesh: MeshSpec, spec: Iterable, label: str = "") -> None:
    """Raise `Misplaced` unless `sharding` gives each device the shard that `spec` does. `label` starts the message."""
    placement(mesh, shape, spec)  # This raises for a spec that does not fit.
    if not passes(check_placement, sharding, shape, mesh, spec):
        raise _misplaced(blocks_of(sharding, shape), shape, mesh, spec, label)


def assert_collectives(compiled_text: str, mesh: MeshSpec, some: bool = False, may_vote: bool = False) -> None:
    """Run `check_collectives`, and raise a `WrongCommunication` that lists the collectives if it fails."""
    if not passes(check_collectives, compiled_text, some, may_vote):
        found = read_collectives(compiled_text, mesh)
        has = ", ".join(collective.describe() for collective in found) or "no collective"
        words = f"the compiled program has {has}, but should have {'some' if some else 'no collective'}"
        raise WrongCommunication(f"{words}; mesh {mesh.sizes}", *dict.fromkeys(each.kind for each in found))


def disagreeing_replicas(array: Any) -> WrongValue | None:
    """Return an error if two devices hold the same shard with different values, or else None. There is no tolerance."""
    first: dict[Block, tuple[int, np.ndarray]] = {}
    for shard in array.addressable_shards:
        block, held = block_of(shard.index, array.shape), np.asarray(shard.data)
        device, due = first.setdefault(block, (id_of(shard.device), held))
        if held is not due and (bad := differs(held, due)).any():
            headline = (
                f"device {id_of(shard.device)} holds {_show_values(held[bad])}, but should hold what its replica on "
                f"device {device} does, {_show_values(due[bad])}"
            )
            return WrongValue(headline, "values", details=" (wrong values on devices that share a block)")
    return None


def wrong_type(array: Any, want: np.ndarray, dtype: Any, label: str = "", where: str = "") -> WrongValue | None:
    """Return an error if an array or one of its shards lacks the shape of `want` or this dtype, or else None."""
    if array.shape != want.shape:
        return WrongValue(f"{label}the shape is {array.shape}, but should be {want.shape}{where}", "shape")
    for shard in array.addressable_shards:
        held, due = np.asarray(shard.data), want[shard.index]
        if (held.dtype, held.shape) != (dtype, due.shape):
            types = f"holds {held.dtype}{list(held.shape)}, but should hold {dtype}{list(due.shape)}"
            return WrongShape(f"{label}device {id_of(shard.device)} {types}{where}", "shard-type")
    return None


def wrong_values(array: Any, want: np.ndarray, allowed: Any, label: str = "", where: str = "") -> WrongValue | None:
    """Return an error if some elements are further from `want` than is `allowed`, or else None.

    The shapes and dtypes must already be correct.
    """
    allowed = np.broadcast_to(allowed if is_float(array.dtype) else 0, want.shape)
    blocks, wrong_parts, headline = {}, {}, ""
    for shard in array.addressable_shards:
        device, held, due = id_of(shard.device), np.asarray(shard.data), np.asarray(want[shard.index])
        blocks[device] = block_of(shard.index, want.shape)
        with np.errstate(all="ignore"):
            bad = differs(held, due, allowed[shard.index])
        if bad.any():
            places = np.argwhere(bad)[:, : want.ndim] + np.array([start for start, _ in blocks[device]], int)
            wrong_parts[device] = tuple(zip(places.min(0).tolist(), (places.max(0) + 1).tolist()))
            values = f"holds {_show_values(held[bad])}, but should hold {_show_values(due[bad])}"
            headline = headline or f"{label}device {device} {values} from index {places[0].tolist()}"
    if not wrong_parts:
        return None
    picture = Picture(list(want.shape), _listed(blocks), _listed(blocks), sorted(wrong_parts), _listed(wrong_parts))
    return WrongValue(headline, "values", details=f" (wrong values on devices {picture.wrong}){where}", picture=picture)


def assert_array_values(array: Any, want: Any, allowance: Allowance, label: str = "", where: str = "") -> None:
    """Raise `WrongValue` unless every shard of one array has the shape, dtype and values of its part of `want`.

    On a target that only compiles, `array` is a shape, and no values are checked. `label` starts the message, and
    `where` ends it.
    """
    if not isinstance(array, jax.Array) and not (compiles_only() and hasattr(array, "sharding")):
        raise WrongValue(f"{label}the value is a {type(array).__name__}, but should be a jax.Array", "dtype")
    if is_key(array) != is_key(want):
        raise WrongValue(f"{label}the dtype is {array.dtype}, but should be {jnp.asarray(want).dtype}{where}", "dtype")
    if array.shape != np.shape(want):
        raise WrongValue(f"{label}the shape is {array.shape}, but should be {np.shape(want)}{where}", "shape")
    if not isinstance(array, jax.Array):
        return
    array, want = bits_of(array), np.asarray(bits_of(want))
    # Most results are exact, and then no tolerance has to be computed.
    if not passes(check_values, array, want) and not passes(check_values, array, want, allowed := allowance(want)):
        error = wrong_type(array, want, jax.dtypes.canonicalize_dtype(want.dtype), label, where)
        raise error or wrong_values(array, want, allowed, label, where) or ShardingError(f"{label}wrong values{where}")


def assert_array(array: Any, want: Any, allowance: Allowance, mesh: MeshSpec, spec: Iterable, label: str = "") -> None:
    """Check an array's values first, and then its placement."""
    assert_array_values(array, want, allowance, label, f"; mesh {mesh.sizes}, spec {show_spec(spec)}")
    assert_placed(array.sharding, array.shape, mesh, spec, label)
    if not isinstance(array, jax.Array):
        return
    # A malformed array lacks a buffer that its sharding promises. Other processes look after their own.
    lacking = array.sharding.addressable_devices - {shard.device for shard in bits_of(array).addressable_shards}
    if lacking:
        blocks = blocks_of(array.sharding, array.shape)
        held = {device: block for device, block in blocks.items() if device not in map(id_of, lacking)}
        raise _misplaced(held, array.shape, mesh, spec, label)


def subtrees(prefix: Any, tree: Any) -> list[Any]:
    """Return the part of `tree` at each leaf of the tree structure `prefix`. Raise `ValueError` if it is no prefix."""
    return prefix.flatten_up_to(tree)


def _paired_leaves(tree: Any, values: Any) -> list[tuple[str, Any, Any]]:
    """Return a label, the array and the expected value for each leaf of `tree`."""
    leaves, structure = jax.tree_util.tree_flatten_with_path(tree)
    try:
        wanted = subtrees(structure, values)
    except ValueError:
        raise WrongValue(f"the tree is {structure}, but should be {jax.tree.structure(values)}") from None
    if not leaves:
        raise Inconclusive("there is no array to check: the tree is empty")
    return [(f"{jax.tree_util.keystr(p)}: " if p else "", leaf, want) for (p, leaf), want in zip(leaves, wanted)]


def assert_values(tree: Any, values: Any, allowance: Allowance = exactly, where: str = "") -> None:
    """Assert that every shard of every leaf has the correct values, whatever its placement."""
    for label, array, want in _paired_leaves(tree, values):
        assert_array_values(array, want, allowance, label, where)


def _mesh_meant(given: Any, spec: Any, array: Any) -> Any:
    """Return the mesh to check against: the given one, or else the spec's, or else the array's.

    An abstract mesh has no device order, so the array's own mesh replaces it if their axes agree.
    """
    own: Any = getattr(getattr(array, "sharding", None), "mesh", None)
    mesh: Any = getattr(spec, "mesh", own) if given is None else given
    return own if type(mesh).__name__ == "AbstractMesh" and mesh.shape == getattr(own, "shape", None) else mesh


def _assert_memory(array: Any, due: NamedSharding, label: str) -> None:
    buffers = [shard.data for shard in array.addressable_shards] if isinstance(array, jax.Array) else []
    for holder in (array, *buffers):
        if due.memory_kind and (kind := holder.sharding.memory_kind) != due.memory_kind:
            words = f"the value is in {kind} memory, but should be in {due.memory_kind} memory"
            raise Misplaced(label + words, "memory-kind")


def assert_sharded(
    tree: Any, values: Any, specs: Any, mesh: Any = None, *, exact: bool = False, tolerance: float | None = None
) -> None:
    """Assert that every device holds the part of `values` that `specs` assigns to it.

    Every shard of every leaf is checked, including each replica.

    Args:
        tree: A jax array, or a pytree of them.
        values: The expected values of the whole arrays, in the same structure.
        specs: A `PartitionSpec` or `NamedSharding`, or a prefix tree of them. The memory kind of a `NamedSharding` is
            checked too.
        mesh: A `Mesh`, a `MeshSpec` or a string such as `"x=2,y=3"`. The default is the mesh of the `NamedSharding` in
            `specs`, or else the array's own mesh.
        exact: Set this to allow no rounding error. By default, each element may be off by 128 ULPs (2 in 16-bit floats)
            of itself or of the ordinary values in its array, but by at most 0.5 if all are integer-valued.
        tolerance: The allowed error as a fraction of the largest value, in place of that default.

    Raises:
        AssertionError: A device holds the wrong shard, dtype or values. The message names the leaf and the device.
        Inconclusive: The tree is empty.
        TypeError, ValueError: The arguments do not fit each other.

    Example:
        >>> y = jax.device_put(x, NamedSharding(mesh, P("x"))) * 2
        >>> shardcheck.assert_sharded(y, 2 * x, P("x"))
    """
    __tracebackhide__ = True
    allowance: Allowance = exactly if exact else ordinary_rounding
    if tolerance is not None:
        if exact or not tolerance >= 0:
            raise ValueError(f"tolerance must be at least 0, and cannot go with exact=True, got {tolerance!r}")
        allowance = functools.partial(share_of_largest, share=tolerance)
    flat_specs, prefix = jax.tree.flatten(specs, is_leaf=lambda node: isinstance(node, PartitionSpec))
    if specs is None or not all(isinstance(spec, PartitionSpec | NamedSharding) for spec in flat_specs):
        raise TypeError(f"specs must be a PartitionSpec, a NamedSharding or a tree of them, got {specs!r}")
    leaf_specs = [spec for spec, part in zip(flat_specs, subtrees(prefix, tree)) for _ in jax.tree.leaves(part)]
    for (label, array, want), spec in zip(_paired_leaves(tree, values), leaf_specs, strict=True):
        home = _mesh_meant(mesh, spec, array)
        if home is None:
            assert_array_values(array, want, allowance, label)
            if len(array.sharding.device_set) > 1:
                raise ValueError(f"{label}the array's sharding names no mesh: pass mesh=")
            words = f"one device holds the whole array, but it should be on a mesh as {spec}"
            raise Misplaced(label + words, "one-device")
        assert_array(array, want, allowance, MeshSpec.of(home), getattr(spec, "spec", spec), label)
        if isinstance(spec, NamedSharding):
            _assert_memory(array, spec, label)


def show_layout(sharding: Any, shape: Sequence[int], mesh: MeshSpec) -> str:
    """Describe a sharding with a text that depends only on the placement, and not on how a release spells it."""
    blocks = blocks_of(sharding, shape)
    spec = spec_of(mesh, shape, blocks)
    if spec is not None:
        return show_spec(spec)
    return f"{len(set(blocks.values()))} block(s) on {len(blocks)} device(s)"
