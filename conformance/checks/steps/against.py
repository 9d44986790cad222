"""Compares a call with its partner, the same call in another run of the program. baseline.py is the worker's side."""

from collections.abc import Sequence

from ...errors import Inconclusive
from ...support.text import first_few
from ...workers.sending import Packed
from ...workers.worker import Worker
from ..engine.allowing import ARGUMENTS, MESH, Allowed, how_to_allow
from ..engine.session import Session
from .across import Across
from .arguments import ArgumentReport
from .baseline import StepAgainstBaseline
from .choosing import shown
from .match import Match, StepIsWrong, prepare, prepare_reference
from .moved import Move


class _AcrossRuns(Across):
    """An `Across` that compares with the baseline's trace in place of a trace for one device."""

    other = "in the baseline"

    def _inconclusive(self, why: str) -> Inconclusive:
        return Inconclusive(
            f"{self.name} could not be compared with the baseline: {why.rstrip('.')}.\n"
            f"To skip this check, pass --allow '{self.name}={MESH}'."
        )

    def _require_no_drift(self) -> None:
        """Do nothing, since the check of a single run already finds drift."""

    def _headline(self, move: Move) -> str:
        return f"{self.name} differs from the baseline on the same arguments. On mesh {shown(move.mesh)}"


class Against:
    """Compares one call with its partner in the baseline run.

    `partners` opens to the two traces. The constructor raises `Inconclusive` if they do not fit each other.
    """

    def __init__(self, worker: Worker, partners: Packed, allowed: Allowed):
        self.name, self.allowed = partners.name, allowed.in_function(partners.name)
        self.session = Session(worker, partners, StepAgainstBaseline, "the step")
        self.difference = prepare(self.session, StepAgainstBaseline.require_partner)

    def match(self, with_other_data: bool, is_simulated: bool) -> Match:
        """Raise if the two traces give different results on the same arguments."""
        data = prepare_reference(self.session, with_other_data)
        plan = self.session.ask(StepAgainstBaseline.plan)
        return _AcrossRuns(self.session, self.name, plan, self.allowed, data).match(is_simulated=is_simulated)

    def arguments(self, earlier: ArgumentReport) -> ArgumentReport:
        """Compare the arguments that the two calls were given. `earlier` is the report on the previous call."""
        return prepare(self.session, StepAgainstBaseline.arguments_report, earlier)

    def note_on(self, report: ArgumentReport) -> str:
        """Raise if some arguments are wrong. Otherwise return a note on those that differ, or an empty string."""

        def standing(paths: Sequence[str]) -> list[str]:
            return [path for path in paths if not self.allowed.covers(ARGUMENTS, path)]

        if wrong := standing(list(report.wrong)):
            lines = [
                f"{self.name} is given {len(wrong)} argument(s) that differ from the baseline's, and that no checked "
                "call returned:",
                *(f"  {path}: {report.wrong[path]}" for path in wrong[:8]),
                "Check where each comes from, such as a data loader or a checkpoint.",
                how_to_allow(self.name, wrong[0], in_python=False),
            ]
            raise StepIsWrong("\n".join(lines))
        notes = []
        if reordered := standing(report.reordered):
            notes.append(
                f"{self.name} gets the baseline's {first_few(reordered, 4)} in another order, which changes no result."
            )
        if unrelated := standing(report.unrelated):
            notes.append(
                f"The values of {first_few(unrelated, 4)} in {self.name} are unrelated to those in the baseline. "
                "If the program is not seeded, seed it to have those compared."
            )
        return "\n".join(notes)
