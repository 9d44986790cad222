"""optax's state is sharded like the parameters that it belongs to."""

import jax
import numpy as np
from absl.testing import absltest
from jax.sharding import PartitionSpec as P

from shardcheck import assert_state_follows
from shardcheck.cases.common import once
from shardcheck.compat import library
from shardcheck.suite import NAMED, StrictSuite, case, several_devices

OPTIMIZERS = {
    "momentum": lambda optax: optax.sgd(0.5, momentum=0.9),
    "adam": lambda optax: optax.adam(0.5),
    "adafactor": lambda optax: optax.adafactor(0.5, min_dim_size_to_factor=2),
}


def parameters(on):
    values = {"kernel": on.array(rank=2) / 64, "bias": on.array(rank=1) / 64}
    specs = {"kernel": on.spec(rank=2), "bias": P(on.widest)}
    return values, specs, jax.device_put(values, on.target(specs))


def make(name):
    return OPTIMIZERS[name](library("optax"))


class Optax(StrictSuite):
    one_mesh_in = 4

    def setUp(self):
        self.on.require_values()

    def assertFollows(self, params, state):
        assert_state_follows(params, state)

    @once
    def test_imports(self, on):
        """optax can be imported on this jax."""
        self.assertTrue(library("optax", must_import=True).adam)

    @case(modes=NAMED, each=list(OPTIMIZERS), where=several_devices)
    def test_init(self, on, name):
        """Newly initialized optimizer state is sharded like the parameters."""
        _, _, params = parameters(on)
        self.assertFollows(params, on.run(make(name).init, params))

    @case(modes=["jit"])
    def test_init_with_constraint(self, on):
        """Constraining the fresh moments under jit gives them the parameters' layout."""
        _, specs, params = parameters(on)

        def init(p):
            state = make("adam").init(p)[0]
            return state._replace(mu=on.constrain(state.mu, specs), nu=on.constrain(state.nu, specs))

        self.assertFollows(params, on.run(init, params))

    @case(modes=NAMED, each=["momentum", "adam"])
    def test_step(self, on, name):
        """After a step, the parameters have the correct values, and the state is still sharded like them."""
        optimizer, (values, specs, params) = make(name), parameters(on)

        def step(p, state):
            updates, state = optimizer.update(p, state, p)
            return library("optax").apply_updates(p, updates), state

        params, state = on.run(step, params, optimizer.init(params))
        want = {key: value - 0.5 * (value if name == "momentum" else np.sign(value)) for key, value in values.items()}
        self.assertSharded(params, want, specs)
        self.assertFollows(params, state)

    @case(modes=["jit"])
    def test_factored_step(self, on):
        """After a step, each factor of Adafactor's state is sharded like the dimension that it keeps."""
        optimizer, (_, _, params) = make("adafactor"), parameters(on)
        self.assertFollows(params, on.run(lambda p: optimizer.update(p, optimizer.init(p), p)[1], params))


if __name__ == "__main__":
    absltest.main()
