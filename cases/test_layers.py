"""The standard layers of Flax, Equinox and Keras, and optax's optimizers, work on sharded inputs."""

import functools

from absl.testing import absltest

from shardcheck.generators.library.layers import layer_samples
from shardcheck.generators.library.selection import with_values
from shardcheck.generators.library.trial import Setting, Trial
from shardcheck.suite import Suite
from shardcheck.suite.cases import trial_case

ONE_IN = 100


def trials(explicit, mesh):
    for sample in layer_samples():
        has_space = any(name in sample.call for name in ("cube", "image", "volume"))
        for split in ("batch", "features", "space") if has_space else ("batch", "features"):
            yield Trial(sample, mesh, Setting.DIRECT, explicit, split=split)


def every_layer(explicit):
    return trial_case(each=with_values(functools.partial(trials, explicit), ONE_IN))


class Layers(Suite):
    @every_layer(explicit=True)
    def test_explicit(self):
        """On an Explicit mesh, a layer and its gradient are correct, or jax raises a clear error.

        Only the variants whose ids end in `-values` compare values. The others are traced.
        """

    @every_layer(explicit=False)
    def test_auto(self):
        """On an Auto mesh a layer and its gradient are correct."""


if __name__ == "__main__":
    absltest.main()
