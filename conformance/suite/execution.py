"""Runs a variant inside a worker."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

from shardcheck.meshes import MeshSpec

from ..compat.features import configured
from ..faults.outcomes import Outcome, outcome_of
from ..faults.sites import site_of
from ..faults.stacks import outcome_of_stack
from ..generators.library.check import TrialLog, check_trial
from ..generators.library.trial import Trial, as_example
from ..generators.programs.execute import check_program
from ..generators.programs.model import Program
from ..generators.programs.source import may_be_refused
from ..generators.runner import Refused
from ..judging.refusals import refusal_text
from ..support.shipped import CASES
from ..workers.backends import compiles_only
from ..workers.logs import why_beyond_target
from .compile_only import OnCompiler
from .on import On
from .variants import Variant, as_written


@functools.cache
def _set_up_once(suite: Any) -> None:
    suite.setUpClass()


def _call(method: Callable, *args: Any, **kwargs: Any) -> None:
    result = method(*args, **kwargs)
    if inspect.isawaitable(result) or inspect.isgenerator(result) or inspect.isasyncgen(result):
        raise TypeError(f"the body of {method.__name__} would never run: write it without async and yield")


def _check_program(test: Any, program: Program) -> None:
    test.reached_a_check = True
    try:
        check_program(program)
    except Refused as refusal:
        test.answer, test.refusals = "refused", [refusal_text(refusal.__cause__ or refusal)]
    else:
        test.answer = "works" if may_be_refused(program) else ""


def outcome_of_trial(trial: Trial) -> Outcome:
    log = TrialLog()
    try:
        with configured(jax_traceback_filtering="off"):
            check_trial(trial, log)
    except Exception as error:
        outcome = outcome_of(error)
        outcome.site = site_of(error) if outcome.status == "error" else ""
        outcome.example = as_example([log.current]) if outcome.failed and log.current else []
        return outcome
    refusals = list(map(refusal_text, log.refusals[:1]))
    answer = "refused" if refusals else "works" if trial.shows_in_types else ""
    return Outcome("pass", log.unchecked, refusals=refusals, answer=answer, example=as_example(log.passed))


def _run(variant: Variant, mesh: MeshSpec, drawn: Mapping[str, Any]) -> Outcome:
    if trial := variant.trial():
        return outcome_of_trial(trial)
    if stack := variant.stack():
        return outcome_of_stack(stack)
    suite, function, row = variant.suite_class(), variant.function(), variant.row()
    test = suite()
    if getattr(suite, "__unittest_skip__", False):
        test.skipTest(suite.__unittest_skip_why__)
    _set_up_once(suite)
    with configured(**suite.jax_options), contextlib.ExitStack() as cleanups:
        test.addCleanup = cleanups.callback  # unittest's own would swallow a cleanup's failure.
        test.on = (OnCompiler if compiles_only() else On)(mesh, variant.mode)
        _call(test.setUp)
        try:
            if program := variant.program():
                _check_program(test, program)
            else:
                _call(as_written(function), test, test.on, *row.args, **row.kwargs, **drawn)
        finally:
            _call(test.tearDown)
    if variant.module.startswith(CASES) and not test.reached_a_check:  # Users may check with a bare assert.
        raise AssertionError("the case reached no check")
    return Outcome("pass", refusals=test.refusals, answer=test.answer)


def execute(
    variant: Variant, import_path: tuple[str, ...] = (), mesh: MeshSpec | None = None, drawn: Mapping[str, Any] = {}
) -> Outcome:
    """Run the variant in this process, which must have the devices. `drawn` holds the arguments of a property."""
    sys.path += [entry for entry in import_path if entry not in sys.path]
    mesh = mesh or variant.mesh
    assert mesh is not None
    try:
        return _run(variant, mesh, drawn)
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # pytest's skip and fail are no `Exception`s.
        if reason := why_beyond_target(error):
            return Outcome("skip", reason)
        return outcome_of(error)
