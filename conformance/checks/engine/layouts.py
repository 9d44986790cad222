"""A layout: one mesh, and a spec for every array that goes in and comes out."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from shardcheck.meshes import MeshSpec, parse_mesh
from shardcheck.meshes.placement import Spec, axes_of, divides, entry_of, show_spec, spec_label, used_axes, without_axis

Shapes = Sequence[tuple[int, ...]]


def one_device(names: tuple[str, ...]) -> MeshSpec:
    """Return a mesh with these axes, each of size 1."""
    return MeshSpec(names, (1,) * len(names))


@dataclass(frozen=True)
class Layout:
    """One way in which `check` shards an op: a mesh, and a spec for each argument and result.

    `check` passes a layout to the functions that you give as `reference`, `refuses` and `communication`.

    Attributes:
        mesh: A `MeshSpec`, whose `sizes` maps each axis name to its size.
        specs: One spec for each array argument, in pytree order. A spec is a tuple with an entry for every dimension,
            such as `("x", None)`.
        out_specs: The same for the results, or None if the compiler chooses their sharding.
        natural: Whether the arguments' specs agree with each other, so that any communication is the op's own.
    """

    mesh: MeshSpec
    specs: tuple[Spec, ...]
    out_specs: tuple[Spec, ...] | None = None
    natural: bool = field(default=False, compare=False)

    @property
    def label(self) -> str:
        """The short form of this layout that reports print, and that `only=` takes.

        An example is `2x3: x,y | _`.
        """
        join = lambda specs: " | ".join(spec_label(spec) or "." for spec in specs)
        return f"{self.mesh.name}: {join(self.specs)}" + (f" -> {join(self.out_specs)}" if self.out_specs else "")

    @classmethod
    def parse(cls, label: str) -> Layout:
        """Return the layout that has this `label`.

        :meta private:
        """

        def split(text: str) -> tuple[Spec, ...]:
            entry = lambda word: None if word == "_" else entry_of(word.split("+"))
            return tuple(() if part == "." else tuple(map(entry, part.split(","))) for part in text.split("|"))

        mesh, colon, rest = label.replace(" ", "").partition(":")
        if not colon:
            raise ValueError(f"only={label!r} is not a layout: copy one from a report, such as '2x3: x,y | _'")
        specs, _, out_specs = rest.partition("->")
        return cls(parse_mesh(mesh), split(specs), split(out_specs) if out_specs else None, natural=True)

    def describe(self) -> str:
        """Return the mesh and the specs in words, as a report shows them."""
        devices = "" if self.mesh.in_order else f" on devices {list(self.mesh.ids)}"
        results = f", results {', '.join(map(show_spec, self.out_specs))}" if self.out_specs else ""
        return f"mesh {self.mesh.sizes}{devices}, arguments {', '.join(map(show_spec, self.specs))}{results}"

    def is_even(self, shapes: Shapes) -> bool:
        """Return whether the specs split arguments of these shapes evenly.

        :meta private:
        """
        return all(divides(self.mesh, shape, spec) for shape, spec in zip(shapes, self.specs))

    def complexity(self) -> tuple[int, ...]:
        """Return a sort key that puts simpler layouts first.

        :meta private:
        """
        axes = sum(len(used_axes(spec)) for spec in (*self.specs, *(self.out_specs or ())))
        return self.mesh.size, len(self.mesh.names), axes, self.out_specs is not None, not self.mesh.in_order

    def distance(self, other: Layout) -> int:
        """Count the details in which two layouts differ, to find the passing layout nearest to a failing one.

        :meta private:
        """

        def traits(layout: Layout) -> set[object]:
            entries = enumerate((*layout.specs, *(layout.out_specs or ())))
            places = {
                (n, dim, *at) for n, spec in entries for dim, e in enumerate(spec) for at in enumerate(axes_of(e))
            }
            return {*places, *layout.mesh.names, *layout.mesh.sizes.items(), layout.mesh.in_order}

        return len(traits(self) ^ traits(other))

    def simpler(self) -> Iterator[Layout]:
        """Yield the layouts that shrinking tries next. Each simplifies this one in at most one respect.

        :meta private:
        """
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
