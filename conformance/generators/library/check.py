"""Checks a library function or layer in a worker, by comparing each of its programs with the same call unsharded."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any
from unittest import SkipTest

import jax
import numpy as np

from ...compat.features import library, skip_before
from ...jaxpr.reading import jaxpr_of, name_of, walk
from ...judging.judge import bits_of, check_collectives, differs
from ...judging.measures import is_float, magnitudes, widen
from ...judging.shards import assert_collectives, passes
from ...workers.backends import compiles_only
from ..runner import FailsUnsharded, Refused, Runner, names_after, on_one_device
from .trial import Attempt, Setting, Trial

OLDEST = {"flax.nnx": "0.12", "flax.linen": "0.12", "equinox": "0.11.5", "keras": "3.16", "optax": "0.2.5"}
# Their lowering rules are written in terms of other primitives, so they can still raise a type error when lowered.
_TRACED_LATE = re.compile(
    r"random_gamma|igamma.*|regularized_incomplete_beta|lu|lu_pivots.*|cholesky.*|eigh?|svd|qr|schur|tridiagonal.*"
    r"|symmetric_product|ormqr|ragged_dot.*|pallas_call|bcoo_.*|bcsr_.*|coo_.*|csr_.*|spsolve|ffi_call|jacobi"
)


@dataclass
class TrialLog:
    """The progress of a `Trial`. `current` is the running program, and so the failing one if `check_trial` raises."""

    current: Attempt | None = None
    passed: list[Attempt] = field(default_factory=list)
    refusals: list[BaseException] = field(default_factory=list)
    unchecked: str = ""


def _acts_on_each_row(runner: Runner) -> bool:
    """Whether the function treats the dimension that a direct call splits as a batch dimension."""

    def agree(one: Any, other: Any) -> bool:
        one, other = widen(bits_of(one)), widen(bits_of(other))
        return one.shape == other.shape and not differs(one, other, 1e-3 * magnitudes(other) + 1e-8).any()

    rows = tuple(0 if tuple(spec) else None for spec in runner.names["specs"])
    whole, by_row = jax.jit(runner.names["f"]), jax.jit(jax.vmap(runner.names["f"], rows))
    # On data that is symmetric, or nowhere zero, some reductions give the same along either dimension.
    blanked = [a if row is None else np.concatenate([np.zeros_like(a[:1]), a[1:]]) for a, row in zip(runner.args, rows)]
    try:
        return all(agree(*pair) for args in (runner.args, blanked) for pair in zip(whole(*args), by_row(*args)))
    except Exception:  # The function needs that dimension, so it is not a batch dimension.
        return False


def _traced(runner: Runner, is_usual_call: bool) -> Any:
    """Traces the program, and also lowers it if that can fail.

    An error counts only if the unsharded call gets through the same stage without one.
    """
    control: Callable = runner.unsharded.trace
    try:
        traced = runner.trace()
        names = (name_of(place[-1]) for place in walk(jaxpr_of(traced))) if is_usual_call else ()
        if not runner.source.only_traced or any(map(_TRACED_LATE.fullmatch, names)):
            control = runner.unsharded.lower
            runner.lower(traced)
    except Exception:
        with on_one_device():
            control(*runner.args)
        raise
    return traced


def _check(trial: Trial, attempt: Attempt, operands: dict[str, Any], log: TrialLog) -> None:
    runner = Runner(trial.source(attempt, with_operands=False), operands)
    traced = _traced(runner, is_usual_call=attempt == Attempt(trial.sample.call))
    if not trial.values:
        return
    want = runner.reference(runner.args)
    floats = [widen(leaf) for leaf in want if is_float(leaf.dtype) and leaf.size]
    if floats and not any(np.isfinite(leaf).any() for leaf in floats):
        raise FailsUnsharded("NaN or infinity")
    compiled = runner.compile(traced)
    runner.verify(traced, compiled, runner.args, want)
    # Whether a direct call needs collectives takes two more compiles to tell, so it is asked only if it has some.
    is_plain_call = trial.setting is Setting.DIRECT and not attempt.gradient and not trial.sample.library
    communicates = is_plain_call and trial.explicit and not passes(check_collectives, compiled.as_text(), False, True)
    if communicates and _acts_on_each_row(runner):
        log.current = replace(attempt, local=True)
        assert_collectives(compiled.as_text(), trial.mesh, may_vote=True)


def _operands(trial: Trial, call: str) -> dict[str, Any]:
    with on_one_device():
        return names_after(trial.operands(call))


def check_trial(trial: Trial, log: TrialLog) -> None:
    """Checks each program of a trial, and raises the first failure. If none works unsharded, the trial is skipped."""
    if compiles_only() or jax.process_count() > 1:
        raise SkipTest("functions and layers are tried on one CPU process only")
    skip_before(trial.first_release, "the types that this setting needs")
    if trial.sample.library:
        library(trial.sample.library, OLDEST[trial.sample.library])
    operands = functools.cache(functools.partial(_operands, trial))
    given_up = set()
    for attempt in trial.attempts():
        if attempt.call in given_up:
            continue
        log.current = attempt
        try:
            _check(trial, attempt, operands(attempt.call), log)
            log.passed.append(attempt)
        except FailsUnsharded as cause:
            given_up.add(attempt.call)
            if attempt.call == trial.sample.call:  # The others are guesses: not every function takes integers.
                log.unchecked = f"the {'gradient' if attempt.gradient else 'call'} gives {cause} unsharded too"
        except Refused as refusal:
            given_up.add(attempt.call)
            log.refusals.append(refusal.__cause__ or refusal)
    if not log.passed and not log.refusals:
        raise SkipTest(f"{trial.sample.name} is not reached: {log.unchecked}")
