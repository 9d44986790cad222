"""Finds the first value of a step that depends on the mesh, and that the step never corrects.

1. The step is simulated on the failing mesh and on a mesh of one device, and every intermediate is recorded with the
   values that it was made from. Inside a `shard_map` that is each device's block.
2. The two jaxprs differ, so intermediates are paired by source line, primitive and order.
3. Blocks *agree* with their single-device value if they repeat it, tile it, or are partial results that combine to it
   by a sum, mean, maximum or minimum.
4. From each wrong result, the search walks back through values that do not agree. The earliest that it reaches is
   blamed.

A right step has values that do not agree too, such as a block's own positions. Step 4 never reaches those, because what
is made of them agrees again.
"""

import enum
import functools
import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from shardcheck.meshes import MeshSpec

from ...jaxpr.manual import manual_axes
from ...jaxpr.reading import Equation, Place, inner_jaxprs, is_backward, is_call, name_of, scan_parts, uses_refs, walk
from ...jaxpr.sources import lines_of
from ...jaxpr.unsharding import COLLECTIVES, Unsharded
from ...judging.judge import bits_of
from ...judging.measures import roughly_equal, widen
from ...support.source_lines import with_code
from ..engine.hints import factor_between
from ..engine.traced import TracedCall

MOST_TRIPS = 16  # A longer loop counts as one op.
MOST_LINES = 6


@dataclass(eq=False)
class _Intermediate:
    """`held` has one leading dim for each of the `axes` manual axes."""

    place: Place
    position: int
    operands: list["_Intermediate"]
    held: Any
    axes: int = 0

    @functools.cached_property
    def lines(self) -> list[str]:
        return lines_of(self.place)

    @property
    def primitive(self) -> str:
        return name_of(self.place[-1])


class _Recording(Unsharded):
    def __init__(self) -> None:
        super().__init__()
        self.values: list[_Intermediate] = []
        self._makers: dict[int, tuple[Any, _Intermediate]] = {}  # By the id of a tracer, which is kept alive here.
        self._in_one_op = False
        self._body_results: list[_Intermediate | None] = []

    def maker_of(self, tracer: Any) -> _Intermediate | None:
        return self._makers.get(id(tracer), (None, None))[1]

    def _record(self, place: Place, position: int, tracer: Any, operands: Sequence[_Intermediate | None]) -> None:
        if id(tracer) not in self._makers:
            self.values.append(_Intermediate(place, position, list(filter(None, operands)), bits_of(tracer)))
            self._makers[id(tracer)] = tracer, self.values[-1]

    def evaluate(self, equation: Equation, operands: list[Any]) -> list[Any]:
        name, place = name_of(equation), self.place
        if self._in_one_op or is_call(equation):
            return super().evaluate(equation, operands)
        if name == "scan" and 0 < equation.params["length"] <= MOST_TRIPS:
            return self._trip_by_trip(equation, operands)
        if name == "shard_map" and not self._manual:
            results = super().evaluate(equation, operands)
            for position, result in enumerate(results):
                self._record(place, position, result, [self._body_results[position]])
            return results
        self._in_one_op = True
        results = super().evaluate(equation, operands)
        self._in_one_op = False
        for position, result in enumerate(results):
            if not uses_refs(equation) and not any(result is operand for operand in operands):
                self._record(place, position, result, list(map(self.maker_of, operands)))
        return results

    def _trip_by_trip(self, equation: Equation, operands: list[Any]) -> list[Any]:
        place, params = self.place, equation.params
        constants, carry, scanned = scan_parts(equation, operands)
        trips = {}
        for trip in sorted(range(params["length"]), reverse=params["reverse"]):
            rows = [self._part_of(array, jnp.asarray(array)[trip]) for array in scanned]
            results = self.run(params["jaxpr"], [*constants, *carry, *rows])
            carry, trips[trip] = results[: len(carry)], results[len(carry) :]
        stacks = []
        for position, rows in enumerate(map(list, zip(*(trips[trip] for trip in sorted(trips))))):
            stacks.append(jnp.stack(rows))
            self._record(place, position, stacks[-1], list(map(self.maker_of, rows)))
        return [*carry, *stacks]

    def _part_of(self, whole: Any, part: Any) -> Any:
        if maker := self.maker_of(whole):
            self._makers[id(part)] = part, maker
        return part

    def block(self, value: Any, cuts: Any) -> Any:
        return self._part_of(value, super().block(value, cuts))

    def body(self, equation: Equation, blocks: list[Any]) -> list[Any]:
        if self._in_one_op:
            return super().body(equation, blocks)
        start = len(self.values)
        results = super().body(equation, blocks)
        self._body_results = list(map(self.maker_of, results))
        return [*results, *(value.held for value in self.values[start:])]

    def on_every_device(self, equation: Equation, operands: list[Any]) -> list[Any]:
        start = len(self.values)
        stacked = super().on_every_device(equation, operands)
        for value, held in zip(self.values[start:], stacked[len(equation.outvars) :]):
            value.held, value.axes = held, len(manual_axes(equation))
        return stacked[: len(equation.outvars)]


@dataclass
class _Simulation:
    values: list[_Intermediate] = field(default_factory=list)
    results: list[_Intermediate | None] = field(default_factory=list)

    def by_site(self) -> dict[tuple, _Intermediate]:
        """Two meshes give other equations, but those of one line and primitive come in the same order."""
        seen: Counter[tuple] = Counter()
        sites = {}
        for value in self.values:
            site = tuple(value.lines), value.primitive, is_backward(value.place), value.position
            seen[site] += 1
            sites[*site, seen[site]] = value
        return sites


def _simulated(call: TracedCall) -> _Simulation:
    run = _Simulation()

    def record(*arguments: Any) -> list[Any]:
        recording = _Recording()
        run.results = list(map(recording.maker_of, recording.run(call.jaxpr, arguments)))
        run.values = recording.values
        return [value.held for value in run.values]

    with call.options():
        held = jax.jit(record)(*call.values)
    for value, array in zip(run.values, held):
        value.held = np.asarray(array)
    return run


class _Agreement(enum.Enum):
    WHOLE = enum.auto()
    PARTIAL = enum.auto()
    NONE = enum.auto()
    NO_TWIN = enum.auto()


def _agreement(blocks: np.ndarray, axes: int, whole: np.ndarray, dtype: Any) -> _Agreement:
    """Takes away the last of the leading `axes` dims in each way that could make sense."""
    if not axes:
        return _Agreement.WHOLE if roughly_equal(blocks, whole, dtype) else _Agreement.NONE
    parts = list(np.moveaxis(blocks, axes - 1, 0))
    short = [dim for dim in range(-whole.ndim, 0) if blocks.shape[dim] < whole.shape[dim]]
    joined = [np.concatenate(parts, dim) for dim in short]
    combined = [combine(parts, 0) for combine in (np.sum, np.mean, np.max, np.min)]
    if all(np.array_equal(part, parts[0], equal_nan=True) for part in parts):
        joined, combined = [parts[0], *joined], []
    agreements = {_agreement(way, axes - 1, whole, dtype) for way in joined}
    if _Agreement.WHOLE in agreements:
        return _Agreement.WHOLE
    agreements |= {_agreement(way, axes - 1, whole, dtype) for way in combined}
    return _Agreement.PARTIAL if agreements - {_Agreement.NONE} else _Agreement.NONE


class _DependenceSearch:
    def __init__(self, on_mesh: TracedCall, on_one: TracedCall):
        self.mesh: MeshSpec = on_mesh.mesh_spec
        self.run = _simulated(on_mesh)
        theirs = _simulated(on_one).by_site()
        self.twins = {value: theirs.get(site) for site, value in self.run.by_site().items()}
        self.agreement = functools.cache(self._agreement_of)

    def whole(self, value: _Intermediate) -> np.ndarray | None:
        twin = self.twins[value]
        if twin is None or twin.held.ndim - twin.axes != value.held.ndim - value.axes:
            return None
        whole = twin.held[(0,) * twin.axes]
        grows_with_mesh = any(block > size for block, size in zip(value.held.shape[value.axes :], whole.shape))
        return None if grows_with_mesh else widen(whole)

    def _agreement_of(self, value: _Intermediate) -> _Agreement:
        whole = self.whole(value)
        if whole is None:
            return _Agreement.NO_TWIN
        with np.errstate(all="ignore"):
            return _agreement(widen(value.held), value.axes, whole, value.held.dtype)

    def leading_to(self, start: _Intermediate, *agreements: _Agreement) -> list[_Intermediate]:
        """In the order in which they are made."""
        found, pending = {start}, [start]
        while pending:
            for operand in pending.pop().operands:
                if operand not in found and self.agreement(operand) in agreements:
                    found.add(operand)
                    pending.append(operand)
        return [value for value in self.run.values if value in found]

    def first_on(self, path: Sequence[_Intermediate]) -> _Intermediate:
        return next((value for value in path if self.agreement(value) is _Agreement.NONE), path[0])

    def how(self, value: _Intermediate) -> str:
        whole = self.whole(value)
        blocks = widen(value.held).reshape(-1, *value.held.shape[value.axes :])
        if whole is None:
            return ""
        repeats = all(np.array_equal(block, blocks[0], equal_nan=True) for block in blocks)
        if repeats and blocks[0].size < whole.size:
            return "every block repeats the first, where one device has a longer run of values"
        if repeats and (factor := factor_between(blocks[0], whole, self.mesh, value.held.dtype)):
            return f"it is {factor}"
        return "" if repeats else "each device computes it from its own block alone"


def _named(value: _Intermediate) -> str:
    return f"{value.primitive}, in the backward pass" if is_backward(value.place) else value.primitive


def _collectives_in(value: _Intermediate) -> list[Place]:
    inside = [place for jaxpr in inner_jaxprs(value.place[-1]) for place in walk(jaxpr, value.place)]
    places = [value.place] if value.primitive in ("shard_map", "scan") and not value.axes else [value.place, *inside]
    return [place for place in places if name_of(place[-1]) in COLLECTIVES]


def first_dependent_value(on_mesh: TracedCall, on_one: TracedCall, results: Sequence[int]) -> str:
    """The words for a report, on the results that differ between the two."""
    search = _DependenceSearch(on_mesh, on_one)
    ends = filter(None, (search.run.results[result] for result in results))
    paths = [search.leading_to(end, _Agreement.NONE, _Agreement.NO_TWIN) for end in ends]
    if not paths:
        return "No value could be blamed: the result is an argument, or a constant."
    # A wrong loss has a cause that is earlier, and plainer, than its echo in the gradients.
    path = min(paths, key=lambda path: search.run.values.index(search.first_on(path)))
    first = search.first_on(path)
    lines = [with_code(first.lines[0]), *(f"called from {line}" for line in first.lines[1:3]), f"op: {_named(first)}"]
    if how := search.how(first):
        lines.append(f"how: {how}")
    for operand in first.operands:
        if search.agreement(operand) is _Agreement.PARTIAL and first.primitive not in COLLECTIVES:
            origin = search.leading_to(operand, _Agreement.PARTIAL)[0]
            lines.append(f"it takes a {origin.primitive} over one block alone, from {with_code(origin.lines[0])}")
            break
    onward = {lines_of(place)[0]: name_of(place[-1]) for value in path for place in _collectives_in(value)}
    for value in path[path.index(first) :]:
        if value.axes or value.primitive == "shard_map":
            onward.setdefault(value.lines[0], value.primitive)
    onward.pop(first.lines[0], None)
    lines += [f"it goes through {name} at {with_code(line)}" for line, name in list(onward.items())[:MOST_LINES]]
    return "The first value that depends on the mesh:\n" + textwrap.indent("\n".join(lines), "  ")
