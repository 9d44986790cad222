"""Determines whether a step depends on its mesh, by comparing it with the same step on a mesh of one device.

Some numbers in a step stand for the mesh's size, and some only look as if they do. Each way to interpret them is a
*reading*, and a *tour* runs the step on each mesh under one reading. The step is correct if some reading passes, and
that reading's numbers are then named. It is wrong if every reading fails, and the report is that of the likeliest.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from shardcheck.meshes import MeshSpec

from ...errors import Inconclusive
from ...support.text import first_line
from ...workers.worker import RemoteError, WorkerDied
from ..diagnosis.dependence import DependenceReport
from ..diagnosis.search import diagnose
from ..engine.allowing import MESH, Allowed, how_to_allow
from ..engine.comparison import Reason, Verdict
from ..engine.layouts import one_device
from ..engine.session import Comparison, Session
from .choosing import shown
from .drift import about_drift
from .literals import Role
from .match import REFERENCE_SECONDS, DependsOnMesh, Match, compared, step_is_wrong
from .moved import Move, StepOnMeshes
from .other_data import OtherData
from .retracing import Evidence, Retraces
from .wording import about_widening, how_unclear, how_wrong, listed

MOST_READINGS = 16
USE_AXIS_SIZE = "Inside the shard_map, write lax.axis_size(AXIS), which is correct on any mesh."


class BuiltForItsMesh(Inconclusive):
    """A step has one stage, expert or state for each device, and so has no form for one device to compare it with."""


@dataclass(frozen=True)
class _Reading:
    """One interpretation of the numbers in a step.

    Attributes:
        sizes: The names of the numbers that it treats as sizes of the mesh.
        kept: The names of the numbers that it treats as scaled on purpose, which keep their value on every mesh.
    """

    move: Move
    sizes: tuple[str, ...]
    kept: tuple[str, ...]
    evidence: Evidence

    def __str__(self) -> str:
        parts = [f"these numbers come from the mesh size: {', '.join(self.sizes)}"] if self.sizes else []
        if self.kept:
            parts.append(f"these numbers are scaled by the device count on purpose: {', '.join(self.kept)}")
        return f"The verdict assumes that {'; and that '.join(parts)}." if parts else ""


@dataclass
class _Tour:
    """The comparisons on each mesh under one reading, up to the first failure.

    `left_out` has the reason for each mesh on which the step could not be compared.
    """

    reading: _Reading
    ran: dict[MeshSpec, Comparison] = field(default_factory=dict)
    left_out: dict[MeshSpec, str] = field(default_factory=dict)
    failure: tuple[Move, Comparison] | None = None

    @property
    def has_nothing_to_compare(self) -> bool:
        return bool(self.ran) and not self.failure and not any(comparison.leaves for comparison in self.ran.values())


class Across:
    """Compares a step on its own mesh, and perhaps on others, with the same step on a mesh of one device.

    `session` holds a `StepOnMeshes`, and `plan` is what its `plan` method returns. `data` are tried in addition to the
    step's own arguments.
    """

    other = "on one device"

    def __init__(self, session: Session, name: str, plan: Retraces, allowed: Allowed, data: OtherData | None = None):
        self.session, self.name, self.plan, self.given = session, name, plan, plan.mesh
        self.allowed, self.data = allowed, data if plan.is_same_call else None

    def _inconclusive(self, why: str) -> Inconclusive:
        is_built_for_it = self.plan.has_a_row_for_each_device and not self.plan.why_not
        return (BuiltForItsMesh if is_built_for_it else Inconclusive)(
            f"the comparison of {self.name} with one device is inconclusive: {why.rstrip('.')}.\n"
            f"To skip this check, pass --allow '{self.name}={MESH}' to `watch`, or allow='*={MESH}' in Python."
        )

    def _require_no_drift(self) -> None:
        for data in dict.fromkeys([None, self.data]):
            found = self.session.ask(StepOnMeshes.drift, data, timeout=REFERENCE_SECONDS)
            if drifts := [drift for drift in found if not drift.is_among(self.allowed)]:
                raise DependsOnMesh(*about_drift(self.name, drifts))

    def _readings(self, is_simulated: bool) -> Iterator[_Reading]:
        """Yield a reading for each guess that can be traced for one device, and each choice of its literals' roles."""
        for number, guess in enumerate(self.plan.guesses):
            if isinstance(guess.traces[one_device(self.given.names)], str):
                continue
            literals = self.session.ask(StepOnMeshes.literals, number, timeout=REFERENCE_SECONDS)
            optional = [role for role in Role if role is not Role.RATE and any(each.role is role for each in literals)]
            for roles in (some for count in range(4) for some in itertools.combinations(optional, count)):
                chosen = tuple(each for each in literals if each.role in (Role.RATE, *roles))
                kept = [str(each) for each in chosen if each.role in (Role.RATE, Role.MULTIPLE)]
                sizes = [*guess.numbers, *(str(each) for each in chosen if str(each) not in kept)]
                evidence = Evidence.WEAK if Role.COINCIDENT in roles else Evidence.LIKELY if roles else Evidence.CERTAIN
                move = Move(self.given, number, chosen, allowed=self.allowed, is_simulated=is_simulated)
                yield _Reading(move, (*dict.fromkeys(sizes),), (*dict.fromkeys(kept),), min(evidence, guess.evidence))

    def _tour(self, reading: _Reading, on_other_meshes: bool) -> _Tour:
        """Compare the step on each mesh under one reading, and then on the other data, until a comparison fails."""
        tour, traces = _Tour(reading), self.plan.guesses[reading.move.guess].traces
        others = {mesh: made for mesh, made in traces.items() if mesh.size > 1 and on_other_meshes}
        tour.left_out = {mesh: why for mesh, why in others.items() if isinstance(why, str)}
        meshes = [mesh for mesh in others if mesh not in tour.left_out]
        # A mesh with one axis names the axis that is at fault.
        meshes.insert(len(meshes) if len(self.given.names) > 1 else 0, self.given)
        for mesh, data in [*((mesh, None) for mesh in meshes), *([(self.given, self.data)] if self.data else [])]:
            move = replace(reading.move, mesh=mesh, data=data)
            comparison = compared(self.session, move)
            outcome = comparison.outcome
            if outcome.status == "fail" or (outcome.failed and mesh == self.given and not data):
                tour.failure = move, comparison
                break
            if outcome.status != "pass":
                ending = f"{outcome.status}: " if outcome.failed else ""
                tour.left_out.setdefault(mesh, ending + " ".join(outcome.message.split())[:300])
            elif not data or all(leaf.reason is Reason.UNDEFINED for leaf in tour.ran.get(mesh, comparison).leaves):
                tour.ran[mesh] = comparison
        return tour

    def _best_tour(self, on_other_meshes: bool, is_simulated: bool) -> _Tour | None:
        """Try the readings in turn, and return the tour that decides the verdict, or None if there is no reading."""
        tours = []
        for reading in itertools.islice(self._readings(is_simulated), MOST_READINGS):
            tours.append(tour := self._tour(reading, on_other_meshes))
            if not tour.failure and len(tour.ran) > on_other_meshes:
                return tour
        clean = [tour for tour in tours if tour.ran and not tour.failure]
        failing = [tour for tour in tours if tour.failure]
        unrun = [tour for tour in tours if tour.reading.move.literals and not tour.ran and not tour.failure]
        # Prefer a pass. A failure stands only if no reading that might have passed was left untried.
        return next(iter([*clean, *unrun, *failing, *tours]), None)

    def _explained(self, move: Move, paths: Sequence[str]) -> DependenceReport | None:
        try:
            return self.session.ask(StepOnMeshes.explain, move, paths, timeout=REFERENCE_SECONDS)
        except (RemoteError, WorkerDied) as error:
            return DependenceReport(f"No value could be blamed: the search failed ({first_line(str(error), 200)}).")

    def _doubt_about(self, reading: _Reading) -> str:
        """Return why a difference under this reading may not be the user's mistake, or an empty string."""
        if self.plan.unexplained:
            return f"{', '.join(self.plan.unexplained)} was computed from the mesh earlier, and cannot be recomputed."
        return f"that may be due to a wrong assumption. {reading}" if reading.evidence is Evidence.WEAK else ""

    def _headline(self, move: Move) -> str:
        split = [axis for axis, size in move.mesh.sizes.items() if size > 1]
        axes = " or ".join(map(repr, [axis for axis in split if axis in self.plan.manual_axes] or split))
        return f"{self.name} depends on the size of {axes}. On mesh {shown(move.mesh)}"

    def _raise_for(self, tour: _Tour) -> list[str]:
        """Raise the error that explains a failed tour.

        If every difference starts at a line that the user has allowed, return the paths of those results instead.
        """
        assert tour.failure is not None
        move, comparison = tour.failure
        wrong = comparison.having(Verdict.WRONG)
        has_equal_replicas = wrong and all(leaf.reason is not Reason.REPLICAS for leaf in wrong)
        if has_equal_replicas and (
            obstacle := self.session.ask(StepOnMeshes.obstacle, move, timeout=REFERENCE_SECONDS)
        ):
            raise self._inconclusive(obstacle)
        blame = self._explained(move, [leaf.path for leaf in wrong]) if wrong else None
        if blame is None:
            name = f"{self.name}, on mesh {shown(move.mesh)},"
            raise step_is_wrong(name, self.session, comparison, diagnose(self.session, move, comparison.outcome))
        wrong = [leaf for at, leaf in enumerate(wrong) if at not in blame.allowed]
        if not wrong:
            return [leaf.path for leaf in comparison.having(Verdict.WRONG)]
        if has_equal_replicas and (doubt := self._doubt_about(tour.reading)):
            raise self._inconclusive(f"it differs on one device, but {doubt} {USE_AXIS_SIZE}\n{blame.text}")
        on_data = ", with small values in place of its zeros" if move.data else ""
        holding = " that holds all the rows" if self.plan.is_pmap else ""
        lines = [
            f"{self._headline(move)}{on_data}, {len(wrong)} of {len(comparison.leaves)} results differ from those "
            f"{self.other}{holding}:",
            listed(wrong, how_wrong),
            *([f"  hint: {comparison.hint}"] if comparison.hint and not blame.allowed else []),
            f"\n{blame.text}\n",
            *filter(None, [str(tour.reading)]),
            how_to_allow(self.name, wrong[0].path),
        ]
        raise DependsOnMesh("\n".join(lines), blame.line, blame.text)

    def _without_a_trace(self) -> str:
        whys = [guess.traces[one_device(self.given.names)] for guess in self.plan.guesses]
        return f"it cannot be traced for one device: {whys[0]!s}"

    def _summary(self, tour: _Tour, on_other_meshes: bool) -> Match:
        """Summarise a tour without a failure, or raise `Inconclusive` if it confirmed too little."""
        left_out = "".join(f"\n  {shown(mesh)}: {why}" for mesh, why in tour.left_out.items())
        if self.given not in tour.ran:
            raise self._inconclusive(f"it cannot be run {self.other}: {tour.left_out[self.given]}")
        if on_other_meshes and len(tour.ran) == 1:
            raise Inconclusive(
                f"no mesh but {shown(self.given)} fits {self.name}, so the comparison with other meshes is "
                f"inconclusive: use shapes that are divisible by more axis sizes, or name other meshes.{left_out}"
            )
        if tour.reading.evidence is Evidence.WEAK and self._has_a_likelier_trace():
            raise self._inconclusive(
                f"it matches one device only under an assumption that may be wrong. {tour.reading} {USE_AXIS_SIZE}"
            )
        leaves = [leaf for comparison in tour.ran.values() for leaf in comparison.leaves]
        unclear = list({leaf.path: leaf for leaf in leaves if leaf.verdict is Verdict.UNCLEAR}.values())
        total = len({leaf.path for leaf in leaves})
        if not total:
            return Match(0, [], "")
        if len(unclear) == total:
            raise self._inconclusive(f"no result could be confirmed:\n{listed(unclear, how_unclear)}")
        text = (
            f"{self.name} matches its run {self.other} in {total - len(unclear)} of {total} results, on the "
            f"meshes {'; '.join(map(shown, tour.ran))}.{about_widening(leaves)}"
        )
        notes = [str(tour.reading)]
        if any(comparison.held_still for comparison in tour.ran.values()):
            notes.append("Its per-device random numbers differ between meshes, so they were held constant.")
        if unclear:
            notes.append(f"These results are inconclusive:\n{listed(unclear, how_unclear)}")
        if left_out:
            notes.append(f"It could not be run on:{left_out}")
        has_open_noise = any(leaf.reason is Reason.PER_DEVICE_NOISE for leaf in unclear)
        is_partial = has_open_noise or sum(leaf.reason is not Reason.SHAPE_FOLLOWS_MESH for leaf in unclear) > total / 2
        return Match(
            total,
            [leaf.path for leaf in unclear],
            "\n".join([text, *filter(None, notes)]),
            is_partial=is_partial,
            has_notes=bool(any(notes[:-1] if left_out and not self.plan.are_meshes_named else notes)),
            is_guessed=tour.reading.evidence is not Evidence.CERTAIN,
        )

    def _has_a_likelier_trace(self) -> bool:
        """Return whether a guess with more than weak evidence can be traced for one device.

        If none can, that is evidence for the weak guess.
        """
        better = [guess for guess in self.plan.guesses if guess.evidence is not Evidence.WEAK]
        return any(isinstance(guess.traces[one_device(self.given.names)], bytes) for guess in better)

    def match(self, on_other_meshes: bool = False, is_simulated: bool = False) -> Match:
        """Run the comparison, and raise if the step depends on the mesh or if that is inconclusive.

        The `Match` has no leaves if nothing needed comparing. With `is_simulated`, the meshes are simulated on one
        device, so that no fault of jax affects the results.
        """
        __tracebackhide__ = True
        if self.plan.is_pmap:
            self._require_no_drift()
        if self.allowed.covers(MESH, "out"):
            return Match(0, [], "")
        if self.plan.why_not:
            raise self._inconclusive(f"it cannot be traced a second time: {self.plan.why_not}")
        if on_other_meshes and self.plan.why_no_others:
            raise Inconclusive(self.plan.why_no_others)
        on_other_meshes &= not self.plan.is_pmap
        tour = self._best_tour(on_other_meshes, is_simulated)
        if self.plan.is_pmap and (tour is None or tour.has_nothing_to_compare):
            return Match(0, [], f"The axis of {self.name} is not a batch axis, so it was not compared with one device.")
        if tour is None:
            raise self._inconclusive(
                f"{self._without_a_trace()}\nA hard-coded size does not change with the mesh. {USE_AXIS_SIZE}"
            )
        if tour.failure:
            intended = tuple((path, frozenset([MESH])) for path in self._raise_for(tour))
            if set(intended) <= set(self.allowed.rules):  # Their replicas disagree, which nothing allows.
                raise self._inconclusive("the replicas of an allowed result disagree")
            self.allowed = Allowed(self.allowed.rules + intended)  # The other results still have meshes ahead.
            return self.match(on_other_meshes, is_simulated)
        return self._summary(tour, on_other_meshes)
