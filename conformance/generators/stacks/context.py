"""What holds at one depth of a stack. It decides which layers are valid there, and fills in their text."""

from dataclasses import dataclass, replace
from typing import Literal, Self

from shardcheck.meshes import MeshSpec
from shardcheck.meshes.placement import Spec, entry_of, show_spec, ways

ROWS, COLUMNS = 36, 6
Axes = tuple[str, ...]
Mode = Literal["forward", "reverse"]


def rows_over(axes: Axes) -> Spec:
    return (entry_of(axes),) if axes else ()


@dataclass(frozen=True)
class Context:
    """An axis is in one of `auto`, `explicit` and `manual`, or in none once a `vmap` has taken it.

    Attributes:
        is_set: The mesh is in context, so specs are bare.
        split: The Explicit axes in the type of the rows.
        varying: The Manual axes that the rows differ over.
        rows: The number of rows at this depth.
        weights: What the type of `w` says about the axis `x`.
        derivatives: The modes of the derivatives around this depth, from the outside in.
        by_row: Rows may not be summed, as here that would give a sum over only some of them.
        in_partitioner: This is the per-device function of a `custom_partitioning`, which has no mesh.
    """

    mesh: MeshSpec
    is_set: bool
    auto: Axes
    explicit: Axes
    split: Axes
    manual: Axes = ()
    varying: Axes = ()
    rows: int = ROWS
    weights: Literal["replicated", "reduced", "varying"] = "replicated"
    has_reduced_rows: bool = False
    checked: bool = True
    derivatives: tuple[Mode, ...] = ()
    batched: bool = False
    by_row: bool = False
    in_partitioner: bool = False
    exported: bool = False

    def divides(self, axes: Axes) -> bool:
        return self.rows % ways(self.mesh, axes) == 0

    @property
    def in_reverse(self) -> bool:
        return "reverse" in self.derivatives

    @property
    def spare_auto(self) -> Axes:
        """The first Auto axis that can split the rows further, if there is one."""
        return tuple(axis for axis in self.auto if self.divides((*self.split, axis)))[:1]

    @property
    def spare_explicit(self) -> Axes:
        """The first Explicit axis that the rows are not split over, if there is one and it divides them."""
        return tuple(axis for axis in self.explicit if axis not in self.split and self.divides((axis,)))[:1]

    @property
    def dealt(self) -> Axes:
        """The axes over which a construct splits the rows. On a mixed mesh, one dimension gets both kinds."""
        return self.split + self.spare_auto

    @property
    def groups(self) -> int:
        """The number of groups into which a `vmap` over the sharded dimension cuts the rows."""
        return ways(self.mesh, self.dealt) if self.split else self.mesh.shape[0]

    def differentiated(self, *modes: Mode) -> Self:
        return replace(self, derivatives=self.derivatives + modes)

    def mapped(self) -> Self:
        return replace(self, batched=True)

    def mapped_over_rows(self, taken: Axes = ()) -> Self:
        """The context inside a `vmap` over the rows, which takes away their Explicit axes and the axes in `taken`."""
        auto, explicit = without(self.auto, taken), without(self.explicit, self.split)
        rows, by_row = self.rows // self.groups, self.by_row or bool(self.manual)
        return replace(self, auto=auto, explicit=explicit, split=(), rows=rows, by_row=by_row, batched=True)

    def in_body(self, axes: Axes, checked: bool = True) -> Self:
        """Inside a `shard_map` that is manual over these axes."""
        over = tuple(axis for axis in self.dealt if axis in axes)
        return replace(
            self,
            auto=without(self.auto, axes),
            explicit=without(self.explicit, axes),
            split=without(self.split, axes),
            manual=self.manual + axes,
            varying=self.varying + over,
            rows=self.rows // ways(self.mesh, over),
            checked=checked,
            # Only check_vma makes the gradient of `w` a sum over all devices, and only since types say what varies.
            by_row=self.by_row or not checked or not self.is_set,
        )

    def words(self) -> dict[str, str]:
        """What the `$names` in a layer's text stand for."""
        first = lambda axes: repr(axes[0]) if axes else ""
        summing = "summed_in_body" if self.manual else "summed"
        return {
            "rows": show_spec(rows_over(self.split)),
            "split": repr(entry_of(self.split)),
            "dealt": show_spec(rows_over(self.dealt)),
            "outer": first(self.dealt),
            "whole": "P(reduced={'x'})" if self.weights == "reduced" else "P()",
            "auto": first(self.spare_auto),
            "explicit": first(self.split or self.explicit),
            "other": show_spec(rows_over(self.spare_explicit)),
            "last": first(self.auto + self.explicit),
            "axis": first(self.varying),
            "size": str(ways(self.mesh, self.varying[:1])),
            "groups": str(self.groups),
            "checked": str(self.checked),
            "on": "" if self.is_set else "on_inner_mesh" if self.manual else "on_mesh",
            "shard_map": "jax.shard_map" if self.is_set else "inner_shard_map" if self.manual else "any_shard_map",
            "summed": summing if self.weights == "reduced" else "",
        }


def without(axes: Axes, others: Axes) -> Axes:
    return tuple(axis for axis in axes if axis not in others)
