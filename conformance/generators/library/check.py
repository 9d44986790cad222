"""The worker's side of a trial: each of its programs against the same call unsharded."""

import contextlib
import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any
from unittest import SkipTest

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from ...compat import axis_types, library, skip_before, typed_mesh_context
from ...hlo.collectives import read_collectives
from ...jaxpr.reading import jaxpr_of, name_of, result_specs, walk
from ...judging.communication import check_collectives
from ...judging.refusals import is_deliberate_refusal, is_refusal_of_layout
from ...judging.shards import WrongValue, bits_of, blocks_of, check_blocks, check_values
from ...judging.tolerances import is_float, largest, widen
from ...workers.backends import compiles_only
from ..scripts import IMPORTS
from .trial import Attempt, Setting, Trial

# What a right element may be off by: a share of itself, and for sums that cancel, a share of the largest or of 1.
OWN_SHARE = 1e-3
COMMON_SHARE = 2e-5
OLDEST = {"flax.nnx": "0.12", "flax.linen": "0.12", "equinox": "0.11.5", "keras": "3.16", "optax": "0.2.5"}


class _NotReached(Exception):
    """It fails unsharded too, so it says nothing about sharding."""


@dataclass
class Progress:
    """`current` is the program under way, which is the one that failed if `check_trial` raises."""

    current: Attempt | None = None
    passed: list[Attempt] = field(default_factory=list)
    refusals: list[Exception] = field(default_factory=list)
    unchecked: str = ""


@functools.cache
def _compiled_source(source: str) -> Any:
    return compile(source, "<sample>", "exec")


def _allowance(want: Any) -> Any:
    if not is_float(want.dtype):
        return 0
    share = max(OWN_SHARE, 4 * float(jax.numpy.finfo(want.dtype).eps))
    return share * np.nan_to_num(np.abs(widen(want)), posinf=0) + COMMON_SHARE * max(1, largest(want))


def _same(ours: list[Any], theirs: list[Any]) -> bool:
    close = lambda a, b: np.allclose(widen(bits_of(a)), widen(bits_of(b)), rtol=OWN_SHARE, equal_nan=True)
    return len(ours) == len(theirs) and all(a.shape == b.shape and close(a, b) for a, b in zip(ours, theirs))


class _Loaded:
    """One attempt's source, executed."""

    def __init__(self, trial: Trial, attempt: Attempt, operands: dict[str, Any]):
        self.trial, self.attempt, self.mesh = trial, attempt, operands["mesh"]
        self.names = dict(operands)
        exec(_compiled_source(trial.programs(attempt)), self.names)
        self.args = self.names["args"]
        is_spec = lambda node: isinstance(node, PartitionSpec)
        self.shardings = jax.tree.map(lambda spec: NamedSharding(self.mesh, spec), self.names["specs"], is_leaf=is_spec)

    def _context(self) -> Any:
        return typed_mesh_context(self.mesh) if self.trial.explicit else contextlib.nullcontext()

    def _control(self, stage: Callable[[Any], Any]) -> Any:
        try:
            return stage(jax.jit(self.names["unsharded"]))
        except Exception as error:
            raise _NotReached(type(error).__name__) from error

    def trace(self) -> Any:
        shape = lambda array, sharding: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)
        try:
            with self._context():
                return jax.jit(self.names["sharded"]).trace(*jax.tree.map(shape, self.args, self.shardings))
        except Exception:
            self._control(lambda control: control.trace(*self.args))
            raise

    def _lower(self, traced: Any) -> Any:
        try:
            with self._context():
                return traced.lower()
        except Exception:
            self._control(lambda control: control.lower(*self.args))
            raise

    def _acts_on_each_row(self) -> bool:
        """Whether the dim that a direct call splits is only a batch to it."""
        rows = tuple(0 if tuple(spec) else None for spec in self.names["specs"])
        whole, by_row = jax.jit(self.names["f"]), jax.jit(jax.vmap(self.names["f"], rows))
        # On data that is symmetric, or nowhere zero, some reductions give the same along either dim.
        blanked = [
            a if row is None else np.concatenate([np.zeros_like(a[:1]), a[1:]]) for a, row in zip(self.args, rows)
        ]
        try:
            return all(_same(whole(*args), by_row(*args)) for args in (self.args, blanked))
        except Exception:  # Then it needs that dim, which is an answer.
            return False

    def _needs_no_collective(self) -> bool:
        trial = self.trial
        if trial.setting is not Setting.DIRECT:
            return trial.shared is None or not self.attempt.gradient
        is_plain_call = not self.attempt.gradient and not trial.sample.library
        return trial.explicit and is_plain_call and self._acts_on_each_row()

    def check(self, progress: Progress) -> None:
        traced = self.trace()
        if self.trial.values:
            self._compare(traced, progress)
        elif self.attempt == Attempt(self.trial.sample.call) and is_traced_late(traced):
            self._lower(traced)

    def _compare(self, traced: Any, progress: Progress) -> None:
        lowered = self._lower(traced)
        want = self._control(lambda control: jax.block_until_ready(control(*self.args)))
        floats = [widen(leaf) for leaf in want if is_float(leaf.dtype) and leaf.size]
        if floats and not any(np.isfinite(leaf).any() for leaf in floats):
            raise _NotReached("NaN or infinity")
        with self._context():
            compiled = lowered.compile()
            got = compiled(*jax.device_put(self.args, self.shardings))
        if len(got) != len(want):
            raise WrongValue(f"there are {len(got)} results, but should be {len(want)}")
        specs = result_specs(traced) if self.trial.explicit else [None] * len(got)
        for number, (result, due, spec) in enumerate(zip(got, want, specs)):
            label = f"result {number}: "
            check_values(result, due, _allowance(due), label, rounds=True)
            if spec is not None:
                check_blocks(blocks_of(result.sharding, result.shape), result.shape, self.trial.mesh, spec, label)
        text = compiled.as_text()
        # A mapped loop goes on until every device is done, and they have to tell each other.
        is_vote = lambda collective: collective.kind == "all-reduce" and not collective.shape and " while(" in text
        if not all(map(is_vote, read_collectives(text, self.trial.mesh))) and self._needs_no_collective():
            progress.current = replace(self.attempt, local=True)
            check_collectives(text, self.trial.mesh, some=False)


def _is_refusal(trial: Trial, error: Exception) -> bool:
    """A mapped call leaves jax nothing to guess, so only a direct one may be refused for its layout."""
    if not trial.shows_in_types:
        return False
    if is_deliberate_refusal(str(error)) or (type(error) is NotImplementedError and str(error)):
        return True
    return trial.setting is Setting.DIRECT and is_refusal_of_layout(error)


def _operands(trial: Trial, call: str, mesh: Any) -> dict[str, Any]:
    names = {"mesh": mesh}
    try:
        exec(_compiled_source(IMPORTS + trial.operands(call)), names)
    except Exception as error:
        raise _NotReached(type(error).__name__) from error
    return names


def _mesh_of(trial: Trial) -> Any:
    return trial.mesh.build(axis_types=axis_types(*trial.axis_kinds)) if trial.explicit else trial.mesh.build()


def traced_attempt(trial: Trial, attempt: Attempt) -> Any:
    """The jaxpr of one sharded program."""
    return jaxpr_of(_Loaded(trial, attempt, _operands(trial, attempt.call, _mesh_of(trial))).trace())


def check_trial(trial: Trial, progress: Progress) -> None:
    """Raises what the first program to fail raises. If none works unsharded, the trial is skipped."""
    if compiles_only() or jax.process_count() > 1:
        raise SkipTest("functions and layers are tried on one CPU process only")
    skip_before(trial.first_release, "the types that this setting needs")
    if trial.sample.library:
        library(trial.sample.library, OLDEST[trial.sample.library])
    mesh = _mesh_of(trial)
    operands = functools.cache(lambda call: _operands(trial, call, mesh))
    given_up = set()
    for attempt in trial.attempts():
        if attempt.call in given_up:
            continue
        progress.current = attempt
        try:
            _Loaded(trial, attempt, operands(attempt.call)).check(progress)
            progress.passed.append(progress.current)
        except _NotReached as cause:
            given_up.add(attempt.call)
            if attempt.call == trial.sample.call:  # The others are guesses: not every function takes integers.
                progress.unchecked = f"the {'gradient' if attempt.gradient else 'call'} gives {cause} unsharded too"
        except Exception as error:
            if not _is_refusal(trial, error):
                raise
            given_up.add(attempt.call)
            progress.refusals.append(error)
    if not progress.passed and not progress.refusals:
        raise SkipTest(f"{trial.sample.name} is not reached: {progress.unchecked}")


# Their lowering rules are written in terms of other primitives.
_TRACED_LATE = re.compile(
    r"random_gamma|igamma.*|regularized_incomplete_beta|lu|lu_pivots.*|cholesky.*|eigh?|svd|qr|schur|tridiagonal.*"
    r"|symmetric_product|ormqr|ragged_dot.*|pallas_call|bcoo_.*|bcsr_.*|coo_.*|csr_.*|spsolve|ffi_call|jacobi"
)


def is_traced_late(traced: Any) -> bool:
    """Whether a program has a primitive that can still meet a type error when it is lowered."""
    return any(_TRACED_LATE.fullmatch(name_of(place[-1])) for place in walk(jaxpr_of(traced)))
