"""A layout: one mesh, and a spec for every array that goes in and comes out."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from shardcheck.meshes import MeshSpec, parse_mesh
from shardcheck.meshes.placement import Spec, axes_of, divides, entry_of, show_spec, spec_label, used_axes, without_axis

Shapes = Sequence[tuple[int, ...]]


def one_device(names: tuple[str, ...]) -> MeshSpec:
    """A mesh with these axes, each of size 1."""
    return MeshSpec(names, (1,) * len(names))


@dataclass(frozen=True)
class Layout:
    """One way in which `check` lays an op out. Its `reference`, `refuses` and `communication` functions get these.

    Attributes:
        mesh: A `MeshSpec`, whose `sizes` maps each axis name to its size.
        specs: A full-rank tuple of entries for each array argument, in pytree order.
        out_specs: The same for the results, or None where they are left to the compiler.
        natural: The arguments agree with each other, so that any communication is the op's own.
    """

    mesh: MeshSpec
    specs: tuple[Spec, ...]
    out_specs: tuple[Spec, ...] | None = None
    natural: bool = field(default=False, compare=False)

    @property
    def label(self) -> str:
        join = lambda specs: " | ".join(spec_label(spec) or "." for spec in specs)
        return f"{self.mesh.name}: {join(self.specs)}" + (f" -> {join(self.out_specs)}" if self.out_specs else "")

    @classmethod
    def parse(cls, label: str) -> Layout:
        def split(text: str) -> tuple[Spec, ...]:
            entry = lambda word: None if word == "_" else entry_of(word.split("+"))
            return tuple(() if part == "." else tuple(map(entry, part.split(","))) for part in text.split("|"))

        mesh, colon, rest = label.replace(" ", "").partition(":")
        if not colon:
            raise ValueError(f"only={label!r} is not a layout: copy one from a report, such as '2x3: x,y | _'")
        specs, _, out_specs = rest.partition("->")
        return cls(parse_mesh(mesh), split(specs), split(out_specs) if out_specs else None, natural=True)

    def describe(self) -> str:
        devices = "" if self.mesh.in_order else f" on devices {list(self.mesh.ids)}"
        results = f", results {', '.join(map(show_spec, self.out_specs))}" if self.out_specs else ""
        return f"mesh {self.mesh.sizes}{devices}, arguments {', '.join(map(show_spec, self.specs))}{results}"

    def is_even(self, shapes: Shapes) -> bool:
        return all(divides(self.mesh, shape, spec) for shape, spec in zip(shapes, self.specs))

    def complexity(self) -> tuple[int, ...]:
        axes = sum(len(used_axes(spec)) for spec in (*self.specs, *(self.out_specs or ())))
        return self.mesh.size, len(self.mesh.names), axes, self.out_specs is not None, not self.mesh.in_order

    def distance(self, other: Layout) -> int:
        def traits(layout: Layout) -> set[object]:
            entries = enumerate((*layout.specs, *(layout.out_specs or ())))
            places = {
                (n, dim, *at) for n, spec in entries for dim, e in enumerate(spec) for at in enumerate(axes_of(e))
            }
            return {*places, *layout.mesh.names, *layout.mesh.sizes.items(), layout.mesh.in_order}

        return len(traits(self) ^ traits(other))

    def simpler(self) -> Iterator[Layout]:
        """Each differs in one respect."""
        mesh = self.mesh
        on = lambda sizes: MeshSpec(tuple(sizes), tuple(sizes.values()), mesh.ids if sizes == mesh.sizes else ())
        strip = lambda specs, axis: specs and tuple(without_axis(spec, axis) for spec in specs)
        yield replace(self, out_specs=None)
        yield replace(self, mesh=MeshSpec(mesh.names, mesh.shape))
        for axis, size in mesh.sizes.items():
            unused = replace(self, specs=strip(self.specs, axis), out_specs=strip(self.out_specs, axis))
            if len(mesh.names) > 1:
                yield replace(unused, mesh=on({name: n for name, n in mesh.sizes.items() if name != axis}))
            yield from (replace(self, mesh=on({**mesh.sizes, axis: less})) for less in range(2, min(size, 4)))
            yield unused
        for number, spec in enumerate(self.specs):
            specs = (*self.specs[:number], (None,) * len(spec), *self.specs[number + 1 :])
            yield replace(self, specs=specs)
