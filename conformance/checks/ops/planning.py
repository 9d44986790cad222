"""Chooses the layouts to try: first those that reveal the usual mistakes, and then seeded random ones."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from shardcheck.meshes.placement import Spec, divides, entry_of, spec_problem, used_axes
from shardcheck.meshes.spec import MeshSpec, shuffled_ids

from ...generators.programs.choices import Choices
from ..engine.layouts import Layout, Shapes

# The last is out of alphabetical order, and puts familiar names in other places.
NAME_SETS = (("x", "y", "z"), ("data", "model", "seq"), ("z", "x", "y"))
# Most telling first: two devices cannot tell forwards from backwards, nor equal sizes one axis from the other.
_SHAPES = (
    *((3,), (4,), (2,), (5,), (7,), (6,), (8,), (12,), (11,)),
    *((2, 3), (2, 4), (3, 2), (4, 2), (2, 2), (4, 3), (3, 3), (2, 5), (5, 2), (1, 4), (3, 1), (1, 2), (2, 1)),
    *((2, 3, 2), (2, 2, 2), (2, 2, 3), (3, 1, 2), (1, 2, 2)),
)
Place = tuple[int, int]


@dataclass(frozen=True)
class _Recipe:
    """A pattern for a layout, which `Plan._cook` applies to a mesh.

    Attributes:
        rank: The number of axes that the mesh needs.
        dims: For some pairs of argument and dimension, the positions of the mesh axes that split it.
        even: The mesh must divide the dimensions evenly. Otherwise it must not.
        shared: The matching dimensions of the other arguments are split in the same way.
    """

    rank: int
    dims: dict[Place, tuple[int, ...]]
    even: bool = True
    shared: bool = True


@dataclass(frozen=True)
class Plan:
    """Generates layouts within the limits that the user has set.

    Attributes:
        name_sets: The tuples of axis names that generated meshes may have.
        meshes: The user's meshes, or empty to generate some.
        specs: The user's alternatives for the arguments' specs, or empty to generate some.
        out_specs: The same for the results.
        uneven: A layout need not divide the arguments evenly.
        pin_results: Random layouts may fix the specs of the results.
    """

    shapes: Shapes
    out_shapes: Shapes
    name_sets: Sequence[tuple[str, ...]]
    meshes: Sequence[MeshSpec] = ()
    specs: Sequence[tuple[Spec, ...]] = ()
    out_specs: Sequence[tuple[Spec, ...]] = ()
    uneven: bool = True
    pin_results: bool = True

    def allows(self, layout: Layout) -> bool:
        mesh, results = layout.mesh, zip(self.out_shapes, layout.out_specs or ())
        tolerated = (None, "indivisible") if self.uneven else (None,)
        return (
            (mesh in self.meshes if self.meshes else any(set(mesh.names) == set(names) for names in self.name_sets))
            and (not self.specs or layout.specs in self.specs)
            and (not self.out_specs or layout.out_specs in self.out_specs)
            and all(spec_problem(mesh, shape, spec) in tolerated for shape, spec in zip(self.shapes, layout.specs))
            and not any(spec_problem(mesh, shape, spec) for shape, spec in results)
        )

    def layouts(self, seed: int) -> Iterator[Layout]:
        seen: set[Layout] = set()
        for layout in itertools.chain(self._given() if self.specs else self._telling(), self._random(seed)):
            for pinned in [replace(layout, out_specs=pin) for pin in self.out_specs] or [layout]:
                if pinned not in seen and self.allows(pinned):
                    seen.add(pinned)
                    yield pinned

    def lone_layouts(self) -> Iterator[Layout]:
        """Yield layouts that split one dimension of one argument, but not the matching dimension of the others.

        Only the arguments of the highest rank are split.
        """
        rank = max(map(len, self.shapes))
        for number, shape in enumerate(self.shapes):
            for dim in range(rank) if len(shape) == rank and not self.specs and not self.out_specs else ():
                cooked = (self._cook(_Recipe(1, {(number, dim): (0,)}, shared=False), mesh) for mesh in self._pool(2))
                layout = next((layout for layout in cooked if layout and self.allows(layout)), None)
                if layout and self._partners((number, dim)):
                    yield layout

    def _pool(self, turn: int) -> list[MeshSpec]:
        """Return the candidate meshes. Their axis names and device order change with `turn`."""
        if self.meshes:
            return list(self.meshes)
        pool = []
        for shape in _SHAPES + tuple((2, 3, *[1] * (len(names) - 2)) for names in self.name_sets if len(names) > 3):
            if options := [names for names in self.name_sets if len(names) == len(shape)]:
                ids = shuffled_ids(math.prod(shape)) if turn % 3 != 2 else ()
                pool.append(MeshSpec(options[turn // 2 % len(options)], shape, ids))
        return pool

    def _given(self) -> Iterator[Layout]:
        """Yield the user's specs on each candidate mesh, with the even layouts first in each turn."""
        for turn in (0, 2):
            layouts = [Layout(mesh, specs, natural=True) for mesh in self._pool(turn) for specs in self.specs]
            yield from sorted(layouts, key=lambda layout: not layout.is_even(self.shapes))

    def _partners(self, place: Place) -> list[Place]:
        """Return the dimension of each other argument that most likely means the same as this one.

        That is the dimension of equal size that is nearest in position, counting from the end.
        """
        number, dim = place
        size, from_end = self.shapes[number][dim], dim - len(self.shapes[number])
        partners = []
        for other, shape in enumerate(self.shapes):
            alike = [(abs(d - len(shape) - from_end), d) for d in range(len(shape)) if shape[d] == size]
            if other != number and alike:
                partners.append((other, min(alike)[1]))
        return partners

    def _recipes(self) -> Iterator[_Recipe]:
        """Yield the patterns of the layouts that are tried before the random ones."""
        places: list[Place] = []
        for number, shape in sorted(enumerate(self.shapes), key=lambda item: -len(item[1])):
            covered = {partner for place in places for partner in self._partners(place)}
            places += [(number, dim) for dim, size in enumerate(shape) if size > 1 and (number, dim) not in covered]
        pairs = list(itertools.permutations(places, 2))[:6]
        yield from (_Recipe(1, {place: (0,)}) for place in places)
        yield from (_Recipe(2, {place: (1, 0)}) for place in places)
        yield from (_Recipe(1, {place: (0,)}, even=False) for place in places)
        yield from (_Recipe(2, {place: (1,)}) for place in places)
        yield _Recipe(2, {})
        yield from (_Recipe(2, {first: (0,), second: (1,)}) for first, second in pairs)
        yield from (_Recipe(2, {place: (0, 1)}) for place in places)
        yield from (_Recipe(3, {first: (2, 0), second: (1,)}) for first, second in pairs[:2])
        yield from (_Recipe(3, {place: (1, 2, 0)}) for place in places[:3])
        yield from (_Recipe(2, {place: (0,)}) for place in places)
        for place in places:
            for alone in (place, *self._partners(place)[:2]) if self._partners(place) else ():
                yield _Recipe(1, {alone: (0,)}, shared=False)

    def _cook(self, recipe: _Recipe, mesh: MeshSpec) -> Layout | None:
        """Apply a recipe to a mesh, or return None if the mesh does not suit it."""
        if len(mesh.names) < recipe.rank:
            return None
        specs = [[None] * len(shape) for shape in self.shapes]
        for place, positions in recipe.dims.items():
            for number, dim in (place, *(self._partners(place) if recipe.shared else ())):
                specs[number][dim] = entry_of([mesh.names[position] for position in positions])
        layout = Layout(mesh, tuple(map(tuple, specs)), natural=recipe.shared and recipe.even)
        return layout if layout.is_even(self.shapes) == recipe.even else None

    def _telling(self) -> Iterator[Layout]:
        """Yield each recipe's layout on the first mesh that suits it, or on all of the user's meshes that do."""
        for turn, recipe in enumerate(self._recipes()):
            layouts = [layout for mesh in self._pool(turn) if (layout := self._cook(recipe, mesh))]
            yield from layouts if self.meshes else layouts[:1]

    def _random(self, seed: int) -> Iterator[Layout]:
        for number in range(2000):
            choices = Choices.seeded("layout", seed, number)
            mesh = choices.pick(self._pool(number))
            if not self.meshes and choices.chance(50):
                mesh = replace(mesh, ids=choices.shuffled(range(mesh.size)))
            even = not choices.chance(10)
            specs = tuple(choices.spec(mesh.sizes, shape, even) for shape in self.shapes)
            if choices.chance(50):  # The others follow the first argument where they can.
                specs = (specs[0], *(self._following(specs[0], other) for other in range(1, len(specs))))
            specs = choices.pick(self.specs) if self.specs else specs
            pins = tuple(choices.spec(mesh.sizes, shape, even=True) for shape in self.out_shapes)
            splits = any(
                not divides(mesh, [1] * len(spec), spec) for spec in specs if set(used_axes(spec)) <= set(mesh.names)
            )
            if splits or self.specs:
                yield Layout(mesh, specs, pins if choices.chance(60) and self.pin_results else None)

    def _following(self, first_spec: Spec, number: int) -> Spec:
        """Return a spec for argument `number` that splits its dimensions like their partners in the first argument."""
        entries = {place: entry for dim, entry in enumerate(first_spec) for place in self._partners((0, dim))}
        return tuple(entries.get((number, dim)) for dim in range(len(self.shapes[number])))
