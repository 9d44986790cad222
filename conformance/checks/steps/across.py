"""Tries a step on one mesh after another, and says what that shows."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from shardcheck.meshes import MeshSpec

from ...errors import Inconclusive, UsageError
from ...support.text import first_line
from ...workers.harmless import harmless
from ...workers.sending import Packed
from ...workers.worker import RemoteError, Worker, WorkerDied
from ..diagnosis.search import diagnose
from ..engine.call import Call, is_below
from ..engine.comparison import LeafResult, Reason, Verdict
from ..engine.session import Comparison, Session
from .frozen_sizes import Guess
from .match import REFERENCE_SECONDS, Match, StepIsWrong, compared, prepare, step_is_wrong
from .moved import Move, StepOnMeshes, StepSurvey
from .wording import about_widening, how_unclear, how_wrong, listed

MOST_DEVICES = 8  # Of a mesh that we choose.
_SIZES = (4, 3, 2, 8, 6, 5, 7)  # Most telling first: two devices cannot tell forwards from backwards.
USE_AXIS_SIZE = "Inside the shard_map, write lax.axis_size(AXIS), which follows the mesh."


def _shown(mesh: MeshSpec) -> str:
    return ",".join(f"{name}={size}" for name, size in mesh.sizes.items())


def _only(axis: str, size: int, mesh: MeshSpec) -> MeshSpec:
    return MeshSpec(mesh.names, tuple(size if name == axis else 1 for name in mesh.names))


def _choices(survey: StepSurvey) -> list[list[MeshSpec]]:
    """Each is a list of alternatives, of which the first that fits is taken."""
    given = survey.mesh
    choices = []
    for axis, own in given.sizes.items():
        if 1 < own < given.size:
            choices.append([_only(axis, own, given)])
        sizes = [size for size in _SIZES if size != own and all(dim % size == 0 for dim in survey.dims.get(axis, ()))]
        if own > 1 or axis in survey.dims:
            choices.append([_only(axis, size, given) for size in sizes])
    return [*choices, [given]] if len(given.names) > 1 else [[given], *choices]


def _asked_for(meshes: Sequence[MeshSpec], given: MeshSpec) -> list[list[MeshSpec]]:
    choices = {given.shape: [given]}
    for mesh in meshes:
        if set(mesh.names) != set(given.names):
            raise UsageError(
                f"meshes= has {_shown(mesh)}, but should have the step's own axes, as in '{_shown(given)}'"
            )
        shape = tuple(mesh.sizes[name] for name in given.names)
        if mesh.size > 1:
            choices.setdefault(shape, [MeshSpec(given.names, shape)])
    return list(choices.values())


@dataclass
class _Tour:
    """Over the meshes, under one guess. It ends at the first that differs."""

    guess: Guess
    no_reference: str = ""
    ran: dict[MeshSpec, Comparison] = field(default_factory=dict)
    left_out: dict[MeshSpec, str] = field(default_factory=dict)
    failure: tuple[MeshSpec, Comparison] | None = None

    @property
    def is_clean(self) -> bool:
        return bool(self.ran) and not self.failure


class _Across:
    def __init__(self, worker: Worker, call: Call | Packed, allow: Sequence[str]):
        self.name, self.allow = call.name, allow
        # By value, or a mesh that is a global of an imported module would stay behind.
        self.session = Session(worker, call, StepOnMeshes, "the step", by_value=True)
        self.survey = prepare(self.session, StepOnMeshes.survey)
        self.given = self.survey.mesh
        for pattern in allow:
            if not any(is_below(path, pattern) for path in self.survey.paths):
                raise UsageError(f"allow= has {pattern!r}, but the results are {', '.join(self.survey.paths[:12])}")

    def _less_allowed(self, comparison: Comparison) -> Comparison:
        leaves = [leaf for leaf in comparison.leaves if not any(is_below(leaf.path, path) for path in self.allow)]
        if not leaves:
            raise Inconclusive("allow= leaves no result to compare")
        return replace(comparison, outcome=Comparison.of(leaves).outcome, leaves=leaves)

    def _tour(self, choices: Sequence[Sequence[MeshSpec]], guess: Guess) -> _Tour:
        tour = _Tour(guess)
        tour.no_reference = prepare(self.session, StepOnMeshes.make_reference, Move(self.given, guess))
        if tour.no_reference:
            return tour
        for alternatives in choices:
            for mesh in alternatives:
                comparison = compared(self.session, Move(mesh, guess))
                if comparison.leaves:
                    comparison = self._less_allowed(comparison)
                if comparison.outcome.status == "fail" or (comparison.outcome.failed and mesh == self.given):
                    tour.failure = mesh, comparison
                    return tour
                if comparison.leaves:
                    tour.ran[mesh] = comparison
                    break
                ending = f"{comparison.outcome.status}: " if comparison.outcome.failed else ""
                tour.left_out[mesh] = ending + " ".join(comparison.outcome.message.split())[:300]
        return tour

    def best_tour(self, choices: Sequence[Sequence[MeshSpec]]) -> _Tour:
        """Numbers that may have been read from the mesh are made to follow it, where that explains a difference."""
        frozen = self.survey.frozen
        tours = []
        for guess in frozen.guesses if frozen.read and frozen.guesses else [(), *frozen.guesses]:
            tours.append(self._tour(choices, guess))
            if tours[-1].is_clean and (len(tours[-1].ran) > 1 or len(choices) == 1):
                return tours[-1]
        clean = [tour for tour in tours if tour.is_clean]
        failing = [tour for tour in tours if tour.failure]
        return (clean or failing or tours)[0]  # Prefer a pass, then a failure, then whatever ran.

    def error_for(self, tour: _Tour) -> Exception:
        assert tour.failure is not None
        mesh, comparison = tour.failure
        move, wrong = Move(mesh, tour.guess), comparison.having(Verdict.WRONG)
        if wrong and self.survey.frozen.unexplained:
            names = ", ".join(self.survey.frozen.unexplained)
            return Inconclusive(f"{self.name} cannot be moved: {names} came from the mesh beforehand. {USE_AXIS_SIZE}")
        blame = self._explained(move, wrong) if wrong else ""
        if not blame:
            name = f"{self.name}, on mesh {_shown(mesh)},"
            return step_is_wrong(name, self.session, comparison, diagnose(self.session, move, comparison.outcome))
        axes = " and ".join(repr(axis) for axis, size in mesh.sizes.items() if size > 1)
        lines = [
            f"{self.name} depends on the size of {axes}. On mesh {_shown(mesh)}, {len(wrong)} of "
            f"{len(comparison.leaves)} results differ from those on one device:",
            listed(wrong, how_wrong),
        ]
        if comparison.hint and not comparison.held_still:
            lines.append(f"  hint: {comparison.hint}")
        lines += ["", blame, "", f"If that is meant, pass allow=[{wrong[0].path!r}], or --accept to `watch`."]
        lines[-1] += f" If a number there stands for an axis's size, it has not moved with the mesh. {USE_AXIS_SIZE}"
        return StepIsWrong("\n".join(lines))

    def _explained(self, move: Move, wrong: Sequence[LeafResult]) -> str:
        results = [self.survey.paths.index(leaf.path) for leaf in wrong]
        try:
            return self.session.ask(StepOnMeshes.explain, move, results, timeout=REFERENCE_SECONDS)
        except (RemoteError, WorkerDied) as error:
            return f"No value could be blamed: the search for it failed ({first_line(str(error), 200)})."

    def match_for(self, tour: _Tour) -> tuple[Match, list[str]]:
        left_out = "".join(f"\n  {_shown(mesh)}: {why}" for mesh, why in tour.left_out.items())
        if tour.no_reference:
            raise Inconclusive(
                f"{self.name} cannot be moved onto one device: {tour.no_reference}\n"
                f"A size that is written out, or read from mesh.shape beforehand, does not move. {USE_AXIS_SIZE}"
            )
        if not set(tour.ran) - {self.given}:
            raise Inconclusive(
                f"no mesh but {_shown(self.given)} fits {self.name}, so it could not be told whether it depends on the "
                f"mesh: use shapes that more sizes divide, or pass meshes=.{left_out}"
            )
        leaves = [leaf for comparison in tour.ran.values() for leaf in comparison.leaves]
        unclear = list({leaf.path: leaf for leaf in leaves if leaf.verdict is Verdict.UNCLEAR}.values())
        total = len({leaf.path for leaf in leaves})
        is_noise = any(leaf.reason is Reason.PER_DEVICE_NOISE for leaf in unclear)
        if not any(leaf.verdict is Verdict.RIGHT for leaf in leaves) and not is_noise:
            raise Inconclusive(f"no result of {self.name} could be confirmed:\n{listed(unclear, how_unclear)}")
        text = (
            f"{self.name} gives what it gives on one device in {total - len(unclear)} of {total} results, on the "
            f"meshes {'; '.join(map(_shown, tour.ran))}.{about_widening(leaves)}"
        )
        doubts = []
        if any(comparison.held_still for comparison in tour.ran.values()):
            doubts.append("It draws noise for each device, which differs between meshes, so that was held constant.")
        if tour.guess:
            names = ", ".join(name for name, _ in tour.guess)
            doubts.append(f"{names} cannot move with the mesh, and was taken to stand for its size. {USE_AXIS_SIZE}")
        if unclear:
            doubts.append(f"It cannot be told for:\n{listed(unclear, how_unclear)}")
        text = "\n".join([text, *doubts])
        if left_out:
            text += f"\nIt could not be run on:{left_out}"
        return Match(total, [leaf.path for leaf in unclear], text), [text] if doubts else []


def same_in(
    worker: Worker, call: Call | Packed, meshes: Sequence[MeshSpec] | None, allow: Sequence[str]
) -> tuple[Match, list[str]]:
    """Raises as `assert_same_on_meshes` does. Returns what that would warn of, too."""
    __tracebackhide__ = True
    across = _Across(worker, call, allow)
    tour = across.best_tour(_choices(across.survey) if meshes is None else _asked_for(meshes, across.given))
    if tour.failure:
        raise across.error_for(tour)
    match, warnings = across.match_for(tour)
    return match, [match.text] if meshes and tour.left_out else warnings


def dependence_on_device_count(worker: Worker, call: Call | Packed) -> tuple[bool, str]:
    """Whether the step is seen to differ between its own mesh and one device, and the words for that or for a doubt."""
    with harmless(worker):
        across = _Across(worker, call, ())
        tour = across.best_tour([[across.given]])
    if tour.failure and not across.survey.frozen.unexplained:
        paths = ", ".join(leaf.path for leaf in tour.failure[1].having(Verdict.WRONG)[:4])
        return True, (
            f"But what it returns changes with the number of devices{f' ({paths})' if paths else ''}, so its shard_map "
            "may have a mistake that the unsharded run repeats.\n"
            "shardcheck.assert_same_on_meshes, or `shardcheck watch --meshes`, shows the line."
        )
    if tour.is_clean:
        return False, ""
    why = first_line(tour.no_reference or "a size was read from the mesh beforehand")
    return False, f"Whether it depends on the number of devices could not be told: {why}."
