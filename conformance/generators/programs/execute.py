"""Checks a program on this process's devices, and its reference on one of them."""

import jax
import jax.numpy as jnp
import numpy as np

from ...judging.errors import WrongValue
from ...judging.shards import assert_array_values
from ..runner import loaded
from .model import Program
from .source import source_of


def check_program(program: Program) -> None:
    """Raises an `AssertionError` unless every device holds its shard of the reference result. May raise `Refused`."""
    with loaded(source_of(program)) as runner:
        runner.check()


def check_unsharded(program: Program) -> None:
    """Shows that the program runs on one device, and agrees with NumPy there."""
    with loaded(source := source_of(program)) as runner:
        got = runner.unsharded(*runner.args)
        if source.want is not None:
            assert_array_values(got, source.want, source.allowance, "on one device, ")
        elif not np.isfinite(np.asarray(got).astype(complex)).all():
            raise WrongValue("on one device the program gives NaN or infinity")


def check_op_by_op(program: Program) -> None:
    """Checks that one device gives the same result with and without jit.

    One device is the reference for a derivative, but it has faults too. Few of them also appear without jit.
    """
    with loaded(source := source_of(program)) as runner:
        got = runner.evaluate(source.unsharded)(*map(jnp.asarray, runner.args))
        assert_array_values(jax.device_put(got), runner.unsharded(*runner.args), source.allowance, "op by op, ")
