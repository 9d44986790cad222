"""Checks a stack on this process's devices."""

from typing import Any

import jax
import numpy as np

from shardcheck.meshes.placement import placement

from ...jaxpr.reading import result_specs
from ...judging.errors import WrongValue
from ...judging.shards import assert_values
from ..runner import FailsUnsharded, Runner, loaded, on_one_device
from .model import Stack
from .source import source_of


def _has_other_types(runner: Runner, traced: Any) -> bool:
    """Whether the types of the results give them the wrong placement. Types show only Explicit axes."""
    source = runner.source
    if set(source.axis_kinds) != {"Explicit"}:
        return False
    results = zip(traced.jaxpr.out_avals, result_specs(traced), source.result_specs)
    blocks = lambda result, spec: placement(source.mesh, result.shape, spec)
    return any(blocks(result, typed) != blocks(result, due) for result, typed, due in results)


def _reference(runner: Runner) -> Any:
    want = runner.reference(runner.args)
    if not all(np.isfinite(result).all() for result in want):
        raise FailsUnsharded("NaN or infinity")
    return want


def _check(runner: Runner) -> None:
    if runner.source.is_eager:
        runner.verify_eagerly(_reference(runner))
        return
    traced = runner.trace()
    if runner.source.only_traced and not _has_other_types(runner, traced):
        runner.lower(traced)
    else:
        runner.verify(traced, runner.compile(traced), runner.args, _reference(runner))


def _check_control(runner: Runner, is_eager: bool, error: Exception) -> None:
    """Raises unless the stack gets through the same stage without its constructs.

    For a wrong value, one device must also give the same result with and without jit. It is the reference, but it has
    faults too, and few of them also appear without jit.
    """
    if not is_eager and not isinstance(error, WrongValue):
        runner.unsharded.lower(*runner.args)
        return
    op_by_op = runner.evaluate(runner.source.unsharded)(*jax.device_put(runner.args))
    if isinstance(error, WrongValue):
        assert_values(list(op_by_op), list(runner.unsharded(*runner.args)), runner.source.allowance)


def check_stack(stack: Stack) -> None:
    """Raises what jax raises, or an `AssertionError` for a wrong result, or `FailsUnsharded`.

    A stack that would only be lowered is run too if its types are wrong.
    """
    with loaded(source_of(stack)) as runner:
        try:
            _check(runner)
        except FailsUnsharded:
            raise
        except Exception as error:
            with on_one_device():
                _check_control(runner, stack.stage == "eager", error)
            raise


def check_unsharded_stack(stack: Stack) -> None:
    with loaded(source_of(stack)) as runner:
        _reference(runner)
