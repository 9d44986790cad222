"""Compares a user's results with their reference, when nobody has said how much rounding error to expect.

Each result is correct, wrong or inconclusive. `compare` has three stages, and each takes only the results that the
stage before it has not settled:

1. `compare_once` checks each element against a tolerance of its own: how far it moves when the reference is run again
   with small errors injected (reference.py). The result is wrong beyond the tolerance for extreme errors, and
   inconclusive between that and the usual tolerance. Within the usual tolerance it is correct, unless it is off by more
   than 1% in norm: a step that is sensitive enough to allow that could hide a real mistake too.
2. `_against_exact` computes the reference again in higher precision. The reference has rounded too, so a result that is
   no further from the exact value than the reference is cannot be called wrong.
3. `_second_opinion` takes a run of the sharded call itself in higher precision, where rounding is too small to hide
   anything, and checks that run as in stage 1.

Two invariants hold throughout. Replicas, shapes and dtypes must be equal, whatever the rounding. And a later stage may
decide an inconclusive result, or make a wrong result inconclusive, but no single stage makes a wrong result correct.
"""

import enum
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from ...judging.allowances import NOISE_MARGIN, UNSEEN_SHARE, unwidened_op
from ...judging.errors import ShardingError
from ...judging.judge import bits_of
from ...judging.measures import distance, is_float, is_narrow, is_whole, norm, widen
from ...judging.shards import disagreeing_replicas, wrong_type, wrong_values
from ...support.text import first_line
from .reference import Level, Reference
from .traced import TracedCall

_LESS_EXACT = 4  # How many times further from the exact value a right result may be than the reference.
_SAMPLE = 256


class Verdict(enum.Enum):
    RIGHT = enum.auto()
    WRONG = enum.auto()
    UNCLEAR = enum.auto()


class Reason(enum.Enum):
    """Why a result is wrong, or inconclusive."""

    NONE = ""
    VALUES = "its values differ"
    TYPE = "its shape or dtype differs"
    REPLICAS = "its replicas disagree"
    ROUNDING = "rounding errors alone could explain its difference"
    RARE_ROUNDING = "it differs more than rounding errors usually explain"
    SMALL_UPDATE = "its update is so small that rounding hides it"
    DEPENDS_ON_DTYPE = "it differs in one dtype and not in another, by more than the reference's own rounding"
    UNDEFINED = "it is NaN or infinite on one device too"
    UNKNOWN_CALL = "it comes from a primitive that cannot be run unsharded"
    PER_DEVICE_NOISE = "it depends on per-device random numbers"
    SHAPE_FOLLOWS_MESH = "its shape depends on the mesh"


@dataclass(frozen=True)
class LeafResult:
    """The verdict on one result array.

    Attributes:
        share: The norm of the difference, as a fraction of the norm of the result, or of its update if `continues`.
        error: The error that describes the difference, if there is one.
        continues: The result is an argument plus an update, as new weights are.
        widened: The higher precision in which the result was checked again, or empty.
        note: Why a further check, such as one in higher precision, could not be made.
        path: The result's name in reports.
    """

    verdict: Verdict
    reason: Reason = Reason.NONE
    share: float = 0.0
    error: ShardingError | None = None
    continues: bool = False
    widened: str = ""
    note: str = ""
    path: str = ""

    @property
    def is_beyond_usual_rounding(self) -> bool:
        """Whether the difference is enough to fail a single op, or a run on random data.

        In a whole step, rounding can flip a comparison on rare occasions. That does not apply to those two.
        """
        return self.verdict is Verdict.WRONG or self.reason is Reason.RARE_ROUNDING


RIGHT = LeafResult(Verdict.RIGHT)


def _update(want: np.ndarray, arguments: Sequence[Any]) -> np.ndarray | None:
    """Return by how much each element has changed, if this result is an updated argument, or else None.

    The nearest argument of the same shape and dtype is taken to be the old value.
    """
    alike = [value for value in arguments if (value.shape, value.dtype) == (want.shape, want.dtype)]
    if not is_float(want.dtype) or not alike:
        return None
    sample = lambda values: widen(np.ravel(values)[:: 1 + want.size // _SAMPLE])
    nearest = min(alike, key=lambda value: norm(distance(sample(value), sample(want))))
    update = distance(nearest, want)
    if norm(update) >= norm(want) / 2 or not (update.any() or is_narrow(want.dtype)):
        return None
    return update


def _scale(reference: Reference, number: int) -> tuple[float, bool]:
    """Return the norm that a result's difference is measured against, and whether it is the norm of an update."""
    update = _update(reference.values[number], reference.arguments)
    return (norm(reference.values[number]), False) if update is None else (norm(update), True)


def _ratio(part: float, whole: float) -> float:
    if not part:
        return 0.0
    return part / whole if whole else math.inf


def _is_within(differences: np.ndarray, reference: Reference, number: int, level: Level) -> bool:
    return any((differences <= allowed).all() for allowed in reference.allowances(number, level))


def compare_once(result: Any, reference: Reference, number: int, least_scale: float = 0) -> LeafResult:
    """Compare result `number` with its reference in its own dtype (stage 1). Every replica of every shard counts.

    `least_scale` is a lower bound on the norm that the difference is measured against.
    """
    result, want = bits_of(result), reference.values[number]
    if error := wrong_type(result, want, want.dtype):
        return LeafResult(Verdict.WRONG, Reason.TYPE, math.inf, error)
    if error := disagreeing_replicas(result):
        return LeafResult(Verdict.WRONG, Reason.REPLICAS, error=error)
    got = np.asarray(result)
    differences = distance(got, want)
    scale, continues = _scale(reference, number)
    scale = max(scale, least_scale)
    share = _ratio(float(np.linalg.norm(differences)), scale)

    def found(verdict: Verdict, reason: Reason, allowed: Any = 0) -> LeafResult:
        return LeafResult(verdict, reason, share, wrong_values(result, want, allowed), continues)

    # If the arguments and the results are all integers, nothing was rounded on the way.
    may_be_whole = differences.any() and reference.has_whole_arguments and is_float(want.dtype)
    if may_be_whole and is_whole(got, want.dtype) and is_whole(want, want.dtype):
        return found(Verdict.WRONG, Reason.VALUES)
    if not _is_within(differences, reference, number, Level.USUAL):
        usual = reference.allowance(number, Level.USUAL)
        if not _is_within(differences, reference, number, Level.EXTREME):
            return found(Verdict.WRONG, Reason.VALUES, usual)
        is_far = differences.max() > np.max(usual)
        return found(Verdict.UNCLEAR, Reason.RARE_ROUNDING if is_far else Reason.ROUNDING, usual)
    # The result is within its tolerance. What remains is whether the comparison could have revealed a mistake.
    if want.size and not np.isfinite(widen(want)).any():
        return LeafResult(Verdict.UNCLEAR, Reason.UNDEFINED)
    if reference.tolerance is not None:
        return RIGHT
    if share > UNSEEN_SHARE or (differences.any() and not is_float(want.dtype)):
        return found(Verdict.UNCLEAR, Reason.ROUNDING)
    if continues and _ratio(norm(want) * float(jnp.finfo(want.dtype).eps) / 4, scale) > UNSEEN_SHARE:
        return found(Verdict.UNCLEAR, Reason.SMALL_UPDATE)
    return RIGHT


def _descending(values: Any) -> np.ndarray:
    return np.sort(values, axis=None)[::-1]


def _against_exact(leaf: LeafResult, result: Any, reference: Reference, number: int, least: str) -> LeafResult:
    """Make a result inconclusive if it is about as close to the exact value as the reference is (stage 2).

    The reference has rounded too, and in a long sum it can be further from the exact value than the sharded result.
    """
    exact = reference.widened(least).values[number]
    ours, theirs = distance(np.asarray(bits_of(result)), exact), distance(reference.values[number], exact)
    usual = reference.allowance(number, Level.USUAL)
    if (ours <= theirs + usual).all():
        return replace(leaf, verdict=Verdict.UNCLEAR, reason=Reason.ROUNDING)
    # A flipped comparison moves other elements in each run, so the errors are compared by rank.
    allowed = _descending(NOISE_MARGIN * theirs + reference.allowance(number, Level.EXTREME))
    if (_descending(ours) <= allowed[np.arange(ours.size) // 4]).all():
        return replace(leaf, verdict=Verdict.UNCLEAR, reason=Reason.RARE_ROUNDING)
    return leaf


def _widths(reference: Reference) -> list[str]:
    """Return the higher precisions to try, narrowest first. There are none if the user gave a tolerance."""
    if reference.tolerance is not None:
        return []
    narrowest = min((jnp.finfo(dtype).bits for dtype in reference.floats), default=64)
    return [name for name, bits in (("float32", 32), ("float64", 64)) if narrowest < bits]


def _is_worth_widening(leaves: Sequence[LeafResult], sizes: Sequence[int], least: str) -> bool:
    """Return whether the inconclusive results justify another run in the precision `least`.

    Every transformer has a few small results that are nothing but rounding error. They must not double its cost.
    """
    unclear = [at for at, leaf in enumerate(leaves) if leaf.verdict is Verdict.UNCLEAR and _is_open(leaf)]
    if not unclear or any(leaf.verdict is Verdict.WRONG for leaf in leaves):
        return False
    if least == "float32" or any(leaves[at].reason is not Reason.ROUNDING for at in unclear):
        return True
    return len(unclear) > len(leaves) / 10 or sum(sizes[at] for at in unclear) > sum(sizes) / 20


def _is_open(leaf: LeafResult) -> bool:
    """Return whether a result is inconclusive for a reason that higher precision could remove."""
    return leaf.reason in (Reason.ROUNDING, Reason.RARE_ROUNDING, Reason.SMALL_UPDATE)


def _is_negligible(wide: Any, exact: np.ndarray) -> bool:
    """Return whether a difference is small enough to come from an op that could not run in higher precision."""
    return bool((distance(np.asarray(bits_of(wide)), exact) <= unwidened_op(exact)).all())


def _second_opinion(leaf: LeafResult, got: Any, wide: Any, reference: Reference, number: int, least: str) -> LeafResult:
    """Decide an inconclusive result, `got`, from `wide`, the same result in higher precision (stage 3).

    The compiler treats some dtypes differently, so the verdict on `wide` counts only if the two runs agree.
    """
    wider = reference.widened(least)
    again = compare_once(wide, wider, number, least_scale=_scale(reference, number)[0])
    want, exact = reference.values[number], wider.values[number]
    if again.reason is Reason.VALUES and not again.continues and _is_negligible(wide, exact):
        again = RIGHT
    if is_float(want.dtype) and again.reason in (Reason.NONE, Reason.VALUES):
        apart = lambda one, other: float(np.linalg.norm(distance(one, other)))
        last_bits = norm(want) * float(jnp.finfo(want.dtype).eps) / 2
        if again.verdict is Verdict.RIGHT:
            agree = apart(got, exact) <= _LESS_EXACT * apart(want, exact) + last_bits
        else:
            agree = apart(got, np.asarray(wide).astype(want.dtype)) <= 2 * apart(got, exact.astype(want.dtype))
        if not agree:
            return replace(leaf, reason=Reason.DEPENDS_ON_DTYPE)
    return replace(again, widened=least)


def compare(results: Sequence[Any], reference: Reference, traced: Callable[[], TracedCall] | None) -> list[LeafResult]:
    """Compare each result with its reference, and return a verdict for each.

    `traced` returns the call that gave `results`, which is run again in higher precision if rounding leaves results
    inconclusive. With None, that stage is skipped.
    """
    leaves = [compare_once(result, reference, number) for number, result in enumerate(results)]
    widths = _widths(reference)
    try:
        for number, leaf in enumerate(leaves):
            if leaf.reason in (Reason.VALUES, Reason.RARE_ROUNDING) and widths:
                leaves[number] = _against_exact(leaf, results[number], reference, number, widths[0])
        for least in widths:
            if traced and _is_worth_widening(leaves, [value.size for value in reference.values], least):
                wide = traced().widened(least).run()
                for number, leaf in enumerate(leaves):
                    if _is_open(leaf):
                        leaves[number] = _second_opinion(leaf, results[number], wide[number], reference, number, least)
    except Exception as error:  # A user's own primitive, for one, may know only its own dtype.
        note = f"it could not be rerun in higher precision ({type(error).__name__}: {first_line(str(error), 120)})"
        return [replace(leaf, note=note) if _is_open(leaf) else leaf for leaf in leaves]
    return leaves
