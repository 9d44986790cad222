"""Finds the first value of a step whose blocks can no longer be combined into its single-device value.

1. The step is simulated on the failing mesh and on a mesh of one device, and every intermediate is recorded
   (recording.py). Inside a `shard_map`, each device's block is recorded.
2. The two jaxprs differ, so intermediates are paired by source line, primitive and order.
3. From each wrong result, the search walks back through values whose blocks do not agree with their single-device value
   (agreement.py). A correct step has such values too, but what is computed from them agrees again, so the walk stops
   before it reaches them.
4. The earliest data on that path are blamed. Indices and masks are skipped, since they are meant to differ between
   devices, and their lines are listed instead.
5. If those data were only assembled from values in the wrong places, the collective that moved them is blamed.
"""

import functools
import math
import operator
import textwrap
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np

from ...jaxpr.noise import Site
from ...jaxpr.reading import Place, is_backward, name_of, walk_inside
from ...jaxpr.sources import lines_of, with_callers
from ...jaxpr.unsharding import COLLECTIVES
from ...judging.measures import distance, is_float, is_narrow, norm, roughly_equal, widen
from ...support.source_lines import with_code
from ..engine.hints import factor_between
from ..engine.traced import TracedCall
from .agreement import Agreement, agreement_of
from .recording import Intermediate, simulated
from .specs import lines_of_specs

MOST_LINES = 8
_EXCHANGING = tuple(name for name in COLLECTIVES if name.startswith(("ppermute", "all_to_all", "all_gather")))
_INDEXING = ("gather", "scatter", "dynamic_slice", "dynamic_update_slice", "select_n", "ragged_dot", "sort")
_RESHAPING = ("slice", "squeeze", "reshape", "transpose", "broadcast_in_dim", "concatenate", "split", "pad", "rev")


@dataclass(frozen=True)
class DependenceReport:
    """The report on the first value that depends on the mesh.

    Attributes:
        line: The source line of the op that is blamed.
        allowed: The positions, among the differing results, of those whose cause is at a line that the user allowed.
    """

    text: str
    line: str = ""
    allowed: tuple[int, ...] = ()


def _is_data(value: Intermediate) -> bool:
    """Return whether a value holds data, as opposed to indices or a mask."""
    return is_float(value.held.dtype) and not np.isin(widen(value.held), (0, 1)).all()


def _blocks(value: Intermediate) -> np.ndarray:
    return widen(value.held).reshape(math.prod(value.held.shape[: value.axes]), *value.held.shape[value.axes :])


def _repeats(value: Intermediate) -> bool:
    """Return whether every device holds the same block of a value."""
    blocks = _blocks(value)
    return all(np.array_equal(block, blocks[0], equal_nan=True) for block in blocks)


class _DependenceSearch:
    """Pairs the intermediates of a step on two meshes, and searches them for the cause of a difference."""

    def __init__(self, on_mesh: TracedCall, on_one: TracedCall, held_draws: Collection[Site]):
        self.mesh, self._has_narrow_floats = on_mesh.mesh_spec, any(map(is_narrow, on_mesh.floats))
        self.run = simulated(on_mesh, held_draws)
        self._singles: dict[Intermediate, Intermediate] = {}
        theirs = simulated(on_one, held_draws).by_site()
        for site, values in self.run.by_site().items():
            if len(values) == len(theirs[site]):  # A loop over the devices has another number of iterations.
                self._singles.update(zip(values, theirs[site]))
        self.agreement = functools.cache(self._agreement_of)

    def whole(self, value: Intermediate) -> np.ndarray | None:
        """Return the single-device value, or None if it is missing or the other run splits it over several devices."""
        single = self._singles.get(value)
        return widen(single.held[(0,) * single.axes]) if single and _repeats(single) else None

    def _agreement_of(self, value: Intermediate) -> Agreement:
        def is_close(got: np.ndarray, want: np.ndarray) -> bool:
            if self._has_narrow_floats and is_float(value.held.dtype):  # Their rounding reaches the wide ones too.
                return got.shape == want.shape and bool(np.linalg.norm(distance(got, want)) <= 0.03 * norm(want))
            return roughly_equal(got, want, value.held.dtype)

        whole, single = self.whole(value), self._singles.get(value)
        with np.errstate(all="ignore"):
            if whole is not None:
                found = agreement_of(widen(value.held), value.axes, whole, is_close)
            elif single and _repeats(value):
                found = agreement_of(widen(single.held), single.axes, _blocks(value)[0], is_close)
            else:
                return Agreement.NO_COUNTERPART
        return Agreement.NONE if found is Agreement.MOVED and not is_float(value.held.dtype) else found

    def _through(self, start: Intermediate, is_passed: Callable[[Intermediate], bool]) -> list[Intermediate]:
        """Return `start` and the values behind it, in program order, following only operands that `is_passed`."""
        found, pending = {start}, [start]
        while pending:
            for operand in pending.pop().operands:
                if operand not in found and is_passed(operand):
                    found.add(operand)
                    pending.append(operand)
        return [value for value in self.run.values if value in found]

    def leading_to(self, start: Intermediate, *agreements: Agreement) -> list[Intermediate]:
        return self._through(start, lambda value: self.agreement(value) in agreements)

    def _may_be_misplaced(self, value: Intermediate) -> bool:
        if self.agreement(value) is Agreement.NONE:
            return value.primitive in (*_RESHAPING, *_EXCHANGING)
        return self.agreement(value) in (Agreement.MOVED, Agreement.NO_COUNTERPART)

    def path_to(self, value: Intermediate) -> list[Intermediate]:
        """Return the values that lead to this one without agreeing with their single-device value (step 3)."""
        return self.leading_to(value, Agreement.NONE, Agreement.NO_COUNTERPART)

    def _restarts(self, value: Intermediate) -> bool:
        """Return whether all devices hold the same block, although the single-device value is larger than it."""
        whole = self.whole(value)
        return whole is not None and value.axes > 0 and _repeats(value) and _blocks(value)[0].size < whole.size

    def culprit_on(self, path: Sequence[Intermediate]) -> Intermediate:
        """Choose the value to blame on a path to a wrong result (steps 4 and 5)."""
        differing = [value for value in path if self.agreement(value) is Agreement.NONE]
        differing = [value for value in differing if value.lines[0]] or differing  # pmap adds ops of its own.
        first = next(filter(_is_data, differing), differing[0] if differing else path[-1])
        before = self.path_to(first)
        if all(map(_repeats, before)):  # Such as positions that lack the block's offset.
            return next(filter(self._restarts, before), first)
        if first.primitive.startswith(_INDEXING) and differing:
            return first
        if first.primitive in _RESHAPING:  # Such as the edge of a block, which is cut off to be sent.
            later = (value for value in path[path.index(first) :] if value.primitive not in (*_RESHAPING, "pvary"))
            if (user := next(later, first)).primitive in _EXCHANGING:
                return user
        moved = [value for value in self._through(first, self._may_be_misplaced) if _is_data(value)]
        movers = [value for value in moved if value.primitive in _EXCHANGING]
        if not differing:
            movers = movers or [value for value in moved if value.primitive.startswith(_INDEXING)] or moved[:1]
        return movers[-1] if movers else first

    def how(self, value: Intermediate) -> str:
        """Describe how a value differs from its single-device value, or return an empty string."""
        whole = self.whole(value)
        if self.agreement(value) is Agreement.MOVED:
            return "it has the right values, but at other positions than on one device"
        if whole is None or value.primitive in _EXCHANGING:
            return ""
        if self._restarts(value):
            return "every block repeats the first, whereas on one device the values continue"
        if _repeats(value):
            factor = factor_between(_blocks(value)[0], whole, self.mesh, value.held.dtype)
            return f"it is {factor}" if factor else ""
        kinds = {(self.agreement(operand), _repeats(operand)) for operand in value.operands}
        if value.primitive == "add" and kinds == {(Agreement.WHOLE, True), (Agreement.PARTIAL, False)}:
            return "it adds a replicated value to a partial sum, so the psum counts that value once for each device"
        return "its blocks can be neither concatenated nor reduced to give its single-device value"

    def _is_on_a_diagonal(self, value: Intermediate) -> bool:
        """Return whether the blocks are split in several dimensions, and together cover only part of the value."""
        whole, block = self.whole(value), value.held.shape[value.axes :]
        return whole is not None and value.held.size < whole.size and sum(map(operator.lt, block, whole.shape)) > 1

    def are_specs_suspect(self, value: Intermediate) -> bool:
        """Return whether the specs of the `shard_map` may be the mistake, so that the report should list them.

        They may be if they alone join the blocks, if one axis splits two dimensions of a value, or if an op combines
        two blocks that do not belong together.
        """
        if value.primitive == "shard_map":
            return True
        if any(map(self._is_on_a_diagonal, self.path_to(value))):
            return True
        if _repeats(value) or any(self.agreement(operand) is Agreement.PARTIAL for operand in value.operands):
            return False
        is_of_whole_blocks = all(self.agreement(operand) is Agreement.WHOLE for operand in value.operands)
        return "dot" in value.primitive or (is_of_whole_blocks and value.primitive in ("add", "sub", "mul", "div"))

    def block_only_origin(self, value: Intermediate) -> Intermediate | None:
        """If an operand of this value is a partial result, return the value that first made it partial."""
        partial = [
            operand for operand in value.operands if self.agreement(operand) is Agreement.PARTIAL and _is_data(operand)
        ]
        if not partial or value.primitive in COLLECTIVES:
            return None
        return self.leading_to(partial[0], Agreement.PARTIAL)[0]

    def index_lines(self, value: Intermediate) -> list[str]:
        """Return the source lines of the indices and masks behind a value that differ from those on one device.

        Those that its own op takes come first, and then those that have moved its data.
        """
        indices: list[Intermediate] = []
        for user in reversed(self.leading_to(value, Agreement.MOVED)):
            pending = [user]
            for reached in pending:
                differing = [each for each in reached.operands if self.agreement(each) is not Agreement.WHOLE]
                pending += [each for each in differing if each.axes and each not in pending and not _is_data(each)]
            indices += pending[1:]
        # A helper's line says less than the line that calls it.
        return list(dict.fromkeys(line for index in indices for line in index.lines[:2] if line not in value.lines))


def _collectives_in(value: Intermediate) -> list[Place]:
    inside = walk_inside(value.place)
    places = [value.place] if value.primitive in ("shard_map", "scan") and not value.axes else [value.place, *inside]
    return [place for place in places if name_of(place[-1]) in COLLECTIVES]


def _report(search: _DependenceSearch, culprit: Intermediate, path: Sequence[Intermediate]) -> str:
    """Write the report on the culprit: its line, how it differs, and the other lines that may be involved."""
    op = f"{culprit.primitive}, in the backward pass" if is_backward(culprit.place) else culprit.primitive
    lines = [*with_callers(culprit.lines), f"op: {op}"]
    named = {culprit.lines[0]}

    def add(heading: str, places: Sequence[str]) -> None:
        if new := [line for line in places if line and line not in named][:MOST_LINES]:
            named.update(new)
            lines.extend([heading, *(f"  {with_code(line)}" for line in new)])

    if how := search.how(culprit):
        lines.append(f"how: {how}")
    if origin := search.block_only_origin(culprit):
        lines.append(f"it uses a {origin.primitive} that covers only one block, from {with_code(origin.lines[0])}")
    if search.are_specs_suspect(culprit):
        in_the_body = [
            line for operand in culprit.operands if culprit.primitive == "shard_map" for line in operand.lines
        ]
        add(
            "the shard_map's specs decide which blocks are combined there:",
            lines_of_specs([*in_the_body, *culprit.lines]),
        )
    indices = [line for value in (culprit, *path[-MOST_LINES:]) for line in search.index_lines(value)]
    add("indices or masks that differ between the devices come from:", list(dict.fromkeys(indices)))
    add(
        "its operands also differ from their single-device values, and come from:",
        [each.lines[0] for each in reversed(search.path_to(culprit))][:3],
    )
    later = path[path.index(culprit) :] if culprit in path else path
    onward = [lines_of(place)[0] for value in later for place in _collectives_in(value)]
    onward += [value.lines[0] for value in later if value.axes or value.primitive == "shard_map"]
    add("on its way to the result, it goes through:", list(dict.fromkeys(onward)))
    return "The first value that depends on the mesh:\n" + textwrap.indent("\n".join(lines), "  ")


def first_dependent_value(
    on_mesh: TracedCall,
    on_one: TracedCall,
    results: Sequence[int],
    held_draws: Collection[Site],
    is_allowed: Callable[[str], bool],
) -> DependenceReport:
    """Report the earliest value that makes the `results`, given by position, differ between the two calls.

    A result is skipped if its culprit has a line that `is_allowed`. The draws at `held_draws` are held constant.
    """
    search = _DependenceSearch(on_mesh, on_one, held_draws)
    found, allowed = [], []
    for position, result in enumerate(results):
        if end := search.run.results[result]:
            culprit = search.culprit_on(path := search.path_to(end))
            origin = search.block_only_origin(culprit)
            if any(map(is_allowed, [*culprit.lines, *(origin.lines if origin else ())])):
                allowed.append(position)
            else:
                found.append((culprit, path))
    if not found:
        return DependenceReport(
            "No value could be blamed: the result is an argument, or a constant.", allowed=tuple(allowed)
        )
    # A wrong loss has a cause that is earlier, and plainer, than its echo in the gradients.
    culprit, path = min(found, key=lambda pair: search.run.values.index(pair[0]))
    return DependenceReport(_report(search, culprit, path), culprit.lines[0], tuple(allowed))
