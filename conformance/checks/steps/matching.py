"""`shardcheck.assert_matches_unsharded`, and the comparison of a trace with one device that `watch` shares with it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax

from ...errors import Inconclusive, UsageError
from ...faults.outcomes import outcome_of
from ...support.text import first_line, warn
from ...workers.sending import Packed
from ...workers.worker import Worker, WorkerDied
from ..diagnosis.search import Culprit, NoCulprit, diagnose
from ..engine.allowing import Allowed
from ..engine.call import call_and_options
from ..engine.comparison import RIGHT, Reason, Verdict
from ..engine.session import Comparison, Session
from .across import Across, BuiltForItsMesh
from .match import DependsOnMesh, Match, StepIsWrong, compared, prepare, step_is_wrong, with_retries, worker_for_steps
from .memory import require_room_for
from .moved import StepOnMeshes
from .other_data import OtherData
from .retracing import retraces_of
from .tracing import traced_step
from .trial import ResultsFrom, TracedStep
from .wording import about_widening, how_unclear, listed

_SHOWN_ARGUMENTS = 6
_OF_ROUNDING = (Reason.ROUNDING, Reason.RARE_ROUNDING, Reason.SMALL_UPDATE, Reason.DEPENDS_ON_DTYPE)


class Matching:
    """Compares one trace with its run on one device.

    `on_failure` is called with a failure before it is diagnosed. `has_run` says that a program has already made the
    call without an error, so an error in the worker is inconclusive.
    """

    def __init__(
        self,
        worker: Worker,
        trace: Packed,
        on_failure: Callable[[StepIsWrong], None] = lambda error: None,
        has_run: bool = False,
    ):
        self.name, self._on_failure, self._has_run = trace.name, on_failure, has_run
        self.session = Session(worker, trace, StepOnMeshes, "the step")
        self._other_data: OtherData | None = None  # Set once the step has been compared on them.
        self.prepared = prepare(self.session, TracedStep.require_mesh)

    def require_equal_replicas(self) -> None:
        if split := self.prepared.split_arguments:
            lines = [f"{self.name} is given {len(split)} argument(s) whose replicas disagree:"]
            lines += [f"  {words}" for words in split[:_SHOWN_ARGUMENTS]]
            lines.append(
                "Their sharding says that these devices hold the same shard. Check where each argument comes from: an "
                "earlier step may lack a psum, or per-device data may have been assembled into a replicated array."
            )
            raise StepIsWrong("\n".join(lines))

    def _wrong(self, name: str, layout: ResultsFrom | OtherData, comparison: Comparison) -> StepIsWrong:
        self._on_failure(step_is_wrong(name, self.session, comparison, NoCulprit("the search was interrupted")))
        return step_is_wrong(name, self.session, comparison, diagnose(self.session, layout, comparison.outcome))

    def _judged(self, layout: ResultsFrom | OtherData, name: str) -> Comparison:
        """Compare the step on these data with its reference, and raise a diagnosed error if it is wrong."""
        comparison = compared(self.session, layout)
        is_programs = layout is ResultsFrom.PROGRAMS_OWN and self.prepared.has_own_results
        program_is_wrong = is_programs and comparison.outcome.failed
        if program_is_wrong and not compared(self.session, ResultsFrom.IN_THE_WORKER).outcome.failed:
            # The program was compiled without our XLA flags, so compile the reference and the ops without them too.
            self.session.worker.restart(flags=())
            comparison = compared(self.session, layout)
        if comparison.outcome.status == "error" and self._has_run:
            raise Inconclusive(f"it raises when it is run again: {first_line(comparison.outcome.message)}")
        if comparison.outcome.failed:
            raise self._wrong(name, layout, comparison)
        return comparison

    def _look_into_doubts(self, layout: ResultsFrom | OtherData, name: str, comparison: Comparison) -> None:
        """If a result differs more than rounding usually explains, run each op alone, and raise if one is wrong."""
        for leaf in comparison.having(Verdict.UNCLEAR):
            if leaf.reason in (Reason.RARE_ROUNDING, Reason.DEPENDS_ON_DTYPE) and leaf.error:
                culprit = diagnose(self.session, layout, outcome_of(leaf.error), thorough=False)
                if isinstance(culprit, Culprit):
                    raise step_is_wrong(name, self.session, comparison, culprit)
                return

    def works_unsharded(self) -> bool:
        try:
            prepare(self.session, TracedStep.is_defined)
        except Inconclusive:
            raise
        except UsageError:
            return False
        return True

    def match_op(self) -> Match:
        """Check a call of one of jax's own ops.

        A single op has no layers that could hide a fault, so no other data are tried. It may well give NaN or cancel,
        so results that are inconclusive for those reasons count as correct.
        """
        self.require_equal_replicas()
        prepare(self.session, TracedStep.is_defined)
        comparison = self._judged(ResultsFrom.PROGRAMS_OWN, self.name)
        self._look_into_doubts(ResultsFrom.PROGRAMS_OWN, self.name, comparison)
        as_good_as_can_be = (Reason.UNDEFINED, Reason.ROUNDING, Reason.SMALL_UPDATE)
        leaves = [RIGHT if leaf.reason in as_good_as_can_be else leaf for leaf in comparison.leaves]
        return self._summary(replace(comparison, leaves=leaves))

    def _name_on(self, words: str) -> str:
        return f"{self.name}, on other data ({words}),"

    def _judged_on_other_data(self) -> tuple[OtherData, str, Comparison] | str:
        """Compare the step on other data, and return those data, their description and the comparison.

        If they could not be used, return the reason instead. Return an empty string if no other data are needed.
        """
        try:
            data, words = self.session.ask(TracedStep.other_data)
            if data is None:
                return ""
            if self.session.ask(TracedStep.is_defined, data):
                self._other_data = data
                return data, words, self._judged(data, self._name_on(words))
            why = "it gives only NaN or infinity"
        except (WorkerDied, Inconclusive) as error:  # A loop may never end on them, or a callback have no answer.
            self._other_data, why = None, first_line(str(error))
        prepare(self.session, TracedStep.is_defined)
        return f"It could not be tried with other values in place of its zeros: {why}."

    def _with_what_zeros_hide(self, error: StepIsWrong) -> StepIsWrong:
        """After a known fault, check the other data too, and return the error to report.

        The user may accept the known fault, so it must not hide another problem.
        """
        if not error.fault or error.status != "fail":
            return error
        try:
            self._judged_on_other_data()
        except StepIsWrong as other:
            if other.names_an_op and not other.fault:
                return other
            error.add_known_faults_of(other)
        return error

    def _match_without_other_data(self, real: Comparison | None, why_not: str) -> Match:
        if real is None:
            raise Inconclusive(
                "on one device the step gives only NaN, infinity or nothing: pass data on which it is defined"
            )
        self._look_into_doubts(ResultsFrom.PROGRAMS_OWN, self.name, real)
        match, idle = self._summary(real), self.session.ask(TracedStep.idle_share, ResultsFrom.PROGRAMS_OWN)
        if not why_not:
            return replace(match, shows_nothing=idle == 1)
        return replace(match, text=f"{match.text} {why_not}", shows_nothing=idle > 0, lacks_other_data=True)

    def match(self) -> Match:
        """Compare the step with its unsharded run, and raise if it is wrong or nothing could be confirmed.

        The call is checked on its own data, and then on other data if its own could hide a fault. The summary is that
        of the real call, unless that could not reveal a mistake: it gives only NaN, or no result of its backward pass
        changes.
        """
        self.require_equal_replicas()
        try:
            is_defined = prepare(self.session, TracedStep.is_defined)
            real = self._judged(ResultsFrom.PROGRAMS_OWN, self.name) if is_defined else None
        except StepIsWrong as error:
            raise self._with_what_zeros_hide(error) from None
        found = self._judged_on_other_data()
        if isinstance(found, str):
            return self._match_without_other_data(real, found)
        data, words, other = found
        if real is not None and self.session.ask(TracedStep.idle_share, ResultsFrom.PROGRAMS_OWN) < 1:
            real = _better_of(real, other)
            self._look_into_doubts(ResultsFrom.PROGRAMS_OWN, self.name, real)
            return self._summary(real)
        self._look_into_doubts(data, self._name_on(words), other)
        shows_nothing = self.session.ask(TracedStep.idle_share, data) == 1
        return replace(self._summary(other), other_data=words, shows_nothing=shows_nothing)

    def _with_its_dependence(self, error: StepIsWrong, across: Across) -> StepIsWrong:
        """Check whether a step that has failed also depends on the mesh, and return the error to report.

        The user may accept a known fault, so it must not hide such a dependence. For replicas that disagree, the
        comparison finds the line to blame.
        """
        try:
            across.match(is_simulated=True)
        except DependsOnMesh as dependence:
            if error.fault:
                dependence.add_known_faults_of(error)
                dependence.args = (f"{dependence}\n\nBesides that, {error}",)
                return dependence
            error.args = (f"{error}\n\n{dependence.explanation}".strip(),)
            if dependence.line:
                error.causes[""] = dependence.causes[""]
        except Inconclusive as doubt:
            error.left_unchecked = str(doubt) if error.fault else ""
        return error

    def across(self, allowed: Allowed, data: OtherData | None) -> Across | None:
        """Return the comparison with other meshes, or None if the step has no traces for them."""
        plan = self.session.ask(StepOnMeshes.plan)
        if plan is None:
            return None
        return Across(self.session, self.name, plan, allowed.in_function(self.name), data)

    def match_and_depend(self, allowed: Allowed) -> tuple[Match, Match | Inconclusive]:
        """Run `match`, and then compare a step that has a `shard_map` with a mesh of one device.

        Return both results. If the second comparison is inconclusive, its error is returned instead of raised.
        """
        __tracebackhide__ = True
        try:
            match = self.match()
        except StepIsWrong as error:
            may_hide_one = error.status == "fail" and (error.fault or error.replicas_disagree)
            across = self.across(allowed, self._other_data) if may_hide_one else None
            raise (self._with_its_dependence(error, across) if across and across.plan.manual_axes else error) from None
        across = self.across(allowed, self._other_data)
        try:
            return match, across.match() if across and across.plan.manual_axes else Match(0, [], "")
        except Inconclusive as doubt:
            return match, doubt

    def _summary(self, comparison: Comparison) -> Match:
        unclear, total = comparison.having(Verdict.UNCLEAR), len(comparison.leaves)
        if len(unclear) == total:
            raise Inconclusive(f"no result of {self.name} could be confirmed:\n{listed(unclear, how_unclear)}")
        text = f"{self.name} matches its unsharded run in {total - len(unclear)} of {total} results."
        text += about_widening(comparison.leaves)
        if unclear:
            text += f" These results are inconclusive:\n{listed(unclear, how_unclear)}"
        is_partial = len(unclear) > total / 2 or any(leaf.reason is Reason.UNKNOWN_CALL for leaf in unclear)
        return Match(total, [leaf.path for leaf in unclear], text, is_partial=is_partial)


def _better_of(real: Comparison, other: Comparison) -> Comparison:
    """Confirm each result that rounding makes inconclusive on the real data, if it is correct on the other data.

    Adam's first update is the usual example: from moments of zero, it is the sign of the gradient.
    """
    leaves = [
        again if leaf.reason in _OF_ROUNDING and again.verdict is Verdict.RIGHT else leaf
        for leaf, again in zip(real.leaves, other.leaves, strict=True)
    ]
    return replace(real, leaves=leaves)


def assert_matches_unsharded(step: Callable, /, *args: Any, allow: Any = None, **kwargs: Any) -> Match:
    """Assert that `step(*args, **kwargs)` gives on every shard what it gives with no sharding at all.

    The step is traced in your process, and the trace is run in a worker process, so your arguments are neither donated
    nor changed. If the step is wrong, aborts or hangs, the error names the first op that goes wrong, its source line,
    and whose fault it is.

    If zeros among the arguments could hide a fault, other data are tried as well. A pmap, or a step with a `shard_map`,
    is also compared with a mesh of one device, which reveals mistakes in your own per-device code.

    Args:
        step: Any function that works under `jax.jit`, whether it is jitted or not. It may close over its mesh, or take
            the mesh from the context.
        *args, **kwargs: The step's arguments, as pytrees of sharded arrays. A `jax.ShapeDtypeStruct` with a sharding is
            filled with random data. Arguments that the step changes in place, such as refs and NNX objects, are
            compared too. A keyword `allow` goes to the step if the step requires it, or if its value is an array.
        allow: The results or source lines that are meant to depend on the mesh, such as `["out[1]"]`.

    Returns:
        A `Match`. Its `unclear` lists the inconclusive results, which also cause a warning.

    Raises:
        AssertionError: The sharded step is wrong, aborts, hangs or depends on the mesh, or the replicas of an argument
            differ.
        Inconclusive: The step has no sharding, none of its results could be confirmed, or it cannot be traced for one
            device.
        TypeError, ValueError: The step cannot be traced or sent to the worker process, or is too large to run.

    Example:
        >>> with jax.set_mesh(mesh):
        ...     shardcheck.assert_matches_unsharded(train_step, params, optimizer_state, batch)
    """
    __tracebackhide__ = True
    call, (allow,) = call_and_options(step, args, kwargs, allow=allow)
    allowed = Allowed.of(allow)
    require_room_for(call)
    trace = traced_step(call)
    trace.retraces = retraces_of(call, trace, allowed, may_ask=True)
    packed = trace.packed()
    with worker_for_steps(jax.device_count()) as worker:
        match, on_one_device = with_retries(lambda: Matching(worker, packed).match_and_depend(allowed))
    if isinstance(on_one_device, BuiltForItsMesh):  # The unsharded run is all that such a step can be compared with.
        warn(text := f"{match.text}\nBut {on_one_device}")
        return replace(match, text=text, is_partial=True)
    if isinstance(on_one_device, Inconclusive):
        raise on_one_device
    parts = [match.text, on_one_device.text]
    if match.shows_nothing:
        parts.append("But its gradients do not change any result, so a wrong gradient would go unnoticed.")
    unclear = list(dict.fromkeys([*match.unclear, *on_one_device.unclear]))
    match = replace(
        match,
        text="\n".join(filter(None, parts)),
        unclear=unclear,
        is_partial=match.is_partial or on_one_device.is_partial,
        has_notes=on_one_device.has_notes,
        is_guessed=on_one_device.is_guessed,
    )
    if match.unclear or match.shows_nothing or match.is_guessed:
        warn(match.text)
    return match
