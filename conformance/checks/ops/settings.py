"""Validates the options that a user passes to `check`, and converts them to a plain form."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from shardcheck.meshes import MeshSpec
from shardcheck.meshes.placement import Spec, axes_of, entry_of, used_axes

from ...compat import find
from ...compat.spellings import axis_kinds
from ...judging.shards import subtrees
from ..engine.layouts import Shapes
from .axis_kinds import AxisKinds
from .op import is_array
from .planning import NAME_SETS


def as_list(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]


def _is_sharding(node: Any) -> bool:
    return isinstance(node, NamedSharding | PartitionSpec)


def bare_specs(tree: Any) -> Any:
    return jax.tree.map(lambda node: getattr(node, "spec", node), tree, is_leaf=_is_sharding)


def meshes_of(specs: Any) -> list[Any]:
    """Return the concrete meshes of the `NamedSharding`s in a tree of specs."""
    named = [getattr(leaf, "mesh", None) for leaf in jax.tree.leaves(specs, is_leaf=_is_sharding)]
    return list(dict.fromkeys(mesh for mesh in named if isinstance(mesh, jax.sharding.Mesh)))


def read_axis_kinds(axis_types: Any, meshes: list[Any]) -> AxisKinds:
    given = axis_types if isinstance(axis_types, tuple | list) else (axis_types,)
    asked = tuple(str(getattr(kind, "name", kind)).capitalize() for kind in given)
    if not asked or not set(asked) <= {"Auto", "Explicit"}:
        raise ValueError(f"axis_types= takes 'auto', 'explicit', or a tuple with one for each axis, got {axis_types!r}")
    if "Explicit" in asked and not find("jax.sharding.AxisType"):
        raise ValueError(f"jax {jax.__version__} has no Explicit axes: use axis_types='auto', or a later release")
    return AxisKinds(asked, {MeshSpec.of(m): axis_kinds(m) for m in meshes if isinstance(m, jax.sharding.Mesh)})


def fitting(sets: list[tuple[str, ...]], kinds: AxisKinds) -> list[tuple[str, ...]]:
    """Keep the tuples of axis names whose length fits `axis_types=`."""
    kept = [names for names in sets if len(kinds.asked) in (1, len(names))]
    if not kept:
        raise ValueError(f"axis_types= has {len(kinds.asked)} kinds, but no mesh has that many axes: give one for each")
    return kept


def _full_rank(spec: Any, shape: tuple[int, ...], option: str) -> Spec:
    if not isinstance(spec, PartitionSpec):
        raise TypeError(f"{option} takes PartitionSpecs or NamedShardings, got {spec!r}")
    if len(spec) > len(shape):
        raise ValueError(
            f"{option} has {spec} for an array of shape {shape}: give a tuple with one spec for each array"
        )
    return tuple(entry_of(axes_of(entry)) for entry in spec) + (None,) * (len(shape) - len(spec))


def read_specs(specs: Any, args: tuple) -> list[tuple[Spec, ...]]:
    """Return the alternatives in `specs=`, each as one full-rank spec for each array.

    The user gives each alternative as a prefix tree of the arguments.
    """
    alternatives = []
    for choice in as_list(specs):
        flat, prefix = jax.tree.flatten(choice, is_leaf=lambda node: node is None or isinstance(node, PartitionSpec))
        try:
            parts = subtrees(prefix, args)
        except ValueError:
            raise ValueError(f"specs= has {choice!r}: give one spec, or a tuple with one for each argument") from None
        pairs = [(spec, leaf) for spec, part in zip(flat, parts) for leaf in jax.tree.leaves(part) if is_array(leaf)]
        alternatives.append(tuple(_full_rank(PartitionSpec() if s is None else s, a.shape, "specs=") for s, a in pairs))
    return alternatives


def read_out_specs(out_specs: Any, shapes: Shapes) -> list[tuple[Spec, ...]]:
    """Return the alternatives in `out_specs=`, each as one full-rank spec for each result."""
    alternatives = []
    for choice in as_list(out_specs):
        flat = jax.tree.leaves(choice, is_leaf=lambda node: isinstance(node, PartitionSpec))
        if len(flat) not in (1, len(shapes)):
            raise ValueError(f"out_specs= has {len(flat)} specs for {len(shapes)} results: give one, or one for each")
        flat *= len(shapes) // len(flat)
        alternatives.append(tuple(_full_rank(spec, shape, "out_specs=") for spec, shape in zip(flat, shapes)))
    return alternatives


def name_sets(axis_names: Any, meshes: Sequence[MeshSpec], specs: Any) -> list[tuple[str, ...]]:
    """Return the tuples of axis names that meshes may have."""
    is_spec = lambda node: isinstance(node, PartitionSpec)
    named = dict.fromkeys(
        axis for spec in jax.tree.leaves(specs, is_leaf=is_spec) if is_spec(spec) for axis in used_axes(spec)
    )
    if meshes:
        sets = list(dict.fromkeys(mesh.names for mesh in meshes))
    elif axis_names is not None:
        sets = [(axis_names,) if isinstance(axis_names, str) else tuple(axis_names)]
        if not sets[0] or len(set(sets[0])) < len(sets[0]) or not all(isinstance(name, str) for name in sets[0]):
            raise ValueError(f"axis_names= needs distinct names, such as ('data', 'model'), got {axis_names!r}")
    else:
        sets = [tuple(named)] if named else [names[:count] for names in NAME_SETS for count in (1, 2, 3)]
    if not any(set(named) <= set(names) for names in sets):
        raise ValueError(
            f"the specs name the axes {list(named)}, but no mesh has them all: change the specs or the meshes"
        )
    return sets
