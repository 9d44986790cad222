"""Selects the library checks of a run. All whose types show sharding are traced, and some also compare values."""

import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace

from shardcheck.meshes import MeshSpec

from .trial import Setting, Trial

_SLOW_TO_COMPILE = ("scipy.", "random.", "sparse.", "ode.", "optax.lbfgs")
_GRADIENTS_OF_LAST_OPERAND = ("sparse.grad", "sparse.value_and_grad", "sparse.jacobian", "sparse.jacrev")


def _is_traced(trial: Trial) -> bool:
    """Whether a trial is worth tracing.

    The distributions are not traced with a replicated operand. They are formulas over `scipy.special`, whose functions
    are traced that way at a fraction of the cost.
    """
    return trial.shows_in_types and not (trial.shared is not None and trial.sample.name.startswith("scipy.stats."))


def _has_a_reference(trial: Trial) -> bool:
    """Whether an unsharded loop gives the same values. Only shard_map sums the gradient of a replicated operand."""
    is_summed = trial.setting is Setting.BODY and trial.shared == -1 and trial.sample.name in _GRADIENTS_OF_LAST_OPERAND
    return not is_summed


def _is_drawn(trial: Trial, one_in: int) -> bool:
    """Whether a trial is in the sample. Only its name decides, so a release with other functions samples the same."""
    draw = zlib.crc32(f"{trial.setting.name} {trial.explicit} {trial.label}".encode())
    return draw % one_in == 0 and not trial.sample.name.startswith(_SLOW_TO_COMPILE)


def with_values(
    traced: Callable[[MeshSpec], Iterable[Trial]], one_in: int, witnesses: Collection[str] = ()
) -> Callable[[MeshSpec, bool], dict[str, Trial]]:
    """Returns a value for `each=` that lists the trials, with values compared for one in `one_in`.

    The `witnesses` are labels whose values are always compared, because they show a known fault.
    """

    def trials(mesh: MeshSpec, full: bool) -> Iterator[Trial]:
        for trial in traced(mesh):
            if _is_traced(trial):
                yield trial
            if _has_a_reference(trial) and (full or _is_drawn(trial, one_in) or trial.label in witnesses):
                yield replace(trial, values=True)

    return lambda mesh, full: {trial.label: trial for trial in trials(mesh, full)}
