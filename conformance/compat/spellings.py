"""One spelling for what releases spell differently."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding

from .features import find, need


def mesh_context(mesh: Any) -> Any:
    """The context in which a bare `PartitionSpec` refers to `mesh`."""
    return jax.set_mesh(mesh) if hasattr(jax, "set_mesh") else mesh


def typed_mesh_context(mesh: Any) -> Any:
    """The context that also carries axis types, which `with mesh` does not."""
    return need("jax.set_mesh", "jax.sharding.use_mesh")(mesh)


def axis_types(*kinds: str) -> tuple[Any, ...]:
    return tuple(getattr(need("jax.sharding.AxisType"), kind) for kind in kinds)


def build_mesh(mesh: Any, kinds: tuple[str, ...]) -> Any:
    """The jax mesh for a `MeshSpec`, with these axis types. With none it is all Auto, also where jax has no types."""
    return mesh.build(axis_types=axis_types(*kinds)) if kinds else mesh.build()


def axis_kinds(mesh: Any) -> tuple[str, ...]:
    """`Auto`, `Explicit` or `Manual` for each axis."""
    types = getattr(mesh, "axis_types", None)
    return tuple(kind.name for kind in types) if isinstance(types, tuple) else ("Auto",) * len(mesh.axis_names)


def reshard(value: Any, target: Any) -> Any:
    return need("jax.sharding.reshard", "jax.experimental.shard.reshard")(value, target)


def entries_of(spec: Any) -> tuple:
    """Returns a spec's entry for each dimension. A spec with unreduced axes raises an error if it is iterated."""
    return tuple(getattr(spec, "partitions", spec))


def unreduced_axes(spec: Any) -> frozenset[str]:
    return frozenset(getattr(spec, "unreduced", None) or ())


def is_unreduced(value: Any) -> bool:
    """Whether an array, a shape or an abstract value has unreduced axes."""
    return bool(unreduced_axes(getattr(getattr(value, "sharding", None), "spec", None)))


def reduced(array: Any) -> Any:
    """Sums an unreduced array or tracer, whose devices hold partial sums and not replicas. Others are unchanged."""
    is_traced = isinstance(array, jax.core.Tracer)
    sharding: Any = getattr(array.aval if is_traced else array, "sharding", None)
    if not unreduced_axes(getattr(sharding, "spec", None)):
        return array
    whole = NamedSharding(sharding.mesh, jax.sharding.PartitionSpec(*entries_of(sharding.spec)))
    return reshard(array, whole) if is_traced else jax.jit(lambda parts: reshard(parts, whole))(array)


def typed_like(value: Any, other: Any) -> Any:
    """Gives `value` the dtype of the traced value `other`, and also its layout on Explicit axes."""
    sharding = getattr(getattr(other, "aval", None), "sharding", None)
    value = value.astype(other.dtype)
    return reshard(value, sharding.spec) if sharding and "Explicit" in axis_kinds(sharding.mesh) else value


def shard_map(fn: Callable, mesh: Any, in_specs: Any, out_specs: Any, manual: Any = None, check: bool = True) -> Any:
    """Calls this release's `shard_map`. `manual` names the manual axes, and by default all axes are manual."""
    manual = frozenset(mesh.axis_names if manual is None else manual)
    if hasattr(jax, "shard_map"):
        return jax.shard_map(fn, mesh=mesh, in_specs=in_specs, out_specs=out_specs, axis_names=manual, check_vma=check)
    from jax.experimental.shard_map import shard_map

    auto = frozenset(mesh.axis_names) - manual
    return shard_map(fn, mesh, in_specs, out_specs, check_rep=check, auto=auto)  # type: ignore[call-arg]


def inside_manual(mesh: Any, spec: Any) -> Any:
    """Returns the sharding for a constraint inside `shard_map`, where newer releases have their own context mesh."""
    return NamedSharding(jax.sharding.get_abstract_mesh() if hasattr(jax, "shard_map") else mesh, spec)


def def_partition(op: Any, partition: Callable, infer: Callable, rule: str) -> None:
    """Registers for both partitioners: GSPMD calls `infer`, Shardy reads `rule`."""
    takes_rule = "sharding_rule" in inspect.signature(op.def_partition).parameters
    extra = {"sharding_rule": rule} if takes_rule else {}
    op.def_partition(partition=partition, infer_sharding_from_operands=infer, **extra)


def new_ref(value: Any) -> Any:
    """Makes a ref. Before refs were public, they were experimental mutable arrays."""
    return need("jax.new_ref", "jax.experimental.mutable_array", "jax._src.core.mutable_array")(value)


def is_ref(value: Any) -> bool:
    return type(value).__name__ in ("Ref", "ArrayRef", "MutableArray")


def ref_contents(ref: Any) -> Any:
    """The array that a ref holds, without a read, which is itself under test."""
    return getattr(ref, "_refs", ref)._buf


def key_like(shape: Any) -> Any:
    """Returns random keys that match a `jax.ShapeDtypeStruct` with a key dtype."""
    kinds = []
    jax.eval_shape(lambda key: kinds.append(jax.random.key_impl(key)), jax.ShapeDtypeStruct((), shape.dtype))
    first = jax.random.key(0, impl=kinds[0])
    return jax.random.split(first, shape.shape) if shape.shape else first


def local_layout(order: tuple[int, ...]) -> Any:
    """Returns the layout for an order of the dimensions in memory, major first."""
    return need("jax.experimental.layout.DeviceLocalLayout", "jax.experimental.layout.Layout")(order)


def with_dim_order(order: tuple[int, ...], sharding: Any) -> Any:
    return need("jax.experimental.layout.Format", "jax.experimental.layout.Layout")(local_layout(order), sharding)


def dim_order(array: Any) -> tuple[int, ...]:
    whole = array.format if hasattr(array, "format") else array.layout
    local = whole.layout if hasattr(whole, "layout") else whole.device_local_layout
    return tuple(local.major_to_minor)


def current_mesh() -> Any:
    """The mesh of `jax.set_mesh`, or None."""
    mesh = get() if (get := find("jax._src.mesh.get_concrete_mesh")) else None
    return mesh if isinstance(mesh, jax.sharding.Mesh) and not mesh.empty else None


def current_legacy_mesh() -> Any:
    """The mesh of `with mesh:`, or None."""
    resources = find("jax._src.mesh.thread_resources")
    return None if resources is None or resources.env.physical_mesh.empty else resources.env.physical_mesh
