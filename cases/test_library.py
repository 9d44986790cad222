"""The public functions of the installed jax work inside shard_map, under vmap and on sharded operands."""

import functools

from absl.testing import absltest

from shardcheck.generators.library.functions import function_samples
from shardcheck.generators.library.sample import operands_of
from shardcheck.generators.library.selection import with_values
from shardcheck.generators.library.trial import Setting, Trial
from shardcheck.suite import Suite
from shardcheck.suite.cases import trial_case

ONE_IN = 120
GATHERING = (
    "lax.top_k lax.linalg.triangular_solve-first_shared numpy.searchsorted-sort-first_shared pallas.pallas_call "
    "random.gamma sparse.bcoo_todense"
)


def trials(setting, explicit, mesh):
    for sample in function_samples():
        yield Trial(sample, mesh, setting, explicit)
        if setting is not Setting.DIRECT and len(operands_of(sample.call)) > 1:
            yield Trial(sample, mesh, setting, explicit, shared=0)
            yield Trial(sample, mesh, setting, explicit, shared=-1)


def every_function(setting, explicit=False, witnesses=""):
    return trial_case(each=with_values(functools.partial(trials, setting, explicit), ONE_IN, witnesses.split()))


class Library(Suite):
    @every_function(Setting.BODY, witnesses="sparse.grad")
    def test_in_body(self):
        """With check_vma on, a function and its gradient work on replicated and per-device operands."""

    @every_function(Setting.VMAP, explicit=True, witnesses="ffi.ffi_call")
    def test_vmap_explicit(self):
        """A function and its gradient can be mapped over a batch on an Explicit axis, and need no collective."""

    @every_function(Setting.VMAP, witnesses=GATHERING)
    def test_vmap_auto(self):
        """A function and its gradient can be mapped over a batch on an Auto axis, and need no collective."""

    @every_function(Setting.DIRECT, explicit=True, witnesses="ffi.ffi_call numpy.frexp nn.scaled_matmul")
    def test_explicit(self):
        """On operands with an Explicit axis, a function and its gradient are correct, or jax raises a clear error."""

    @every_function(Setting.DIRECT, witnesses="lax.reduce_or")
    def test_auto(self):
        """On operands that are split over an Auto axis, a function and its gradient are correct."""


if __name__ == "__main__":
    absltest.main()
