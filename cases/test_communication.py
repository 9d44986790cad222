"""A program in which each device can work alone compiles without collectives."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest
from jax import lax
from jax.sharding import PartitionSpec as P

from shardcheck.cases.common import on_one_mesh
from shardcheck.compat import skip_before
from shardcheck.suite import StrictSuite, case, several_devices


def convolve(a, groups):
    return lax.conv_general_dilated(a, jnp.ones((4, 4 // groups, 3)), (1,), "SAME", feature_group_count=groups)


# Each works along the last two dimensions of a (batch, 4, 6) array.
BATCHED = {
    "elementwise": lambda a: jnp.tanh(a) * 2,
    "reduce": lambda a: a.sum(2),
    "cumsum": lambda a: a.cumsum(2),
    "sort": lambda a: jnp.sort(a, 2),
    "top_k": lambda a: lax.top_k(a, 2)[0],
    "reshape": lambda a: a.transpose(0, 2, 1).reshape(len(a), -1),
    "pad_and_slice": lambda a: jnp.pad(a, ((0, 0), (1, 1), (2, 0)))[:, ::2],
    "gather": lambda a: jnp.take_along_axis(a, a.astype("int32") % 6, 2),
    "matmul": lambda a: jnp.einsum("bij,bkj->bik", a, a),
    "conv": lambda a: convolve(a, 1),
    "grouped_conv": lambda a: convolve(a, 2),
    "depthwise_conv": lambda a: convolve(a, 4),
    "fft": lambda a: jnp.fft.fft(a),
    "rfft2": lambda a: jnp.fft.rfft2(a),
    "gradient": jax.grad(lambda a: jnp.sin(a).sum()),
}


# Each works on a batch of positive definite matrices.
ON_MATRICES = {
    "cholesky": jnp.linalg.cholesky,
    "det": jnp.linalg.det,
    "eig": lambda a: jnp.linalg.eig(a)[1],
    "eigh": lambda a: jnp.linalg.eigh(a)[1],
    "inv": jnp.linalg.inv,
    "lu": lambda a: lax.linalg.lu(a)[0],
    "qr": lambda a: jnp.linalg.qr(a)[0],
    "solve": lambda a: jnp.linalg.solve(a, a + 1),
    "svd": lambda a: jnp.linalg.svd(a)[0],
    "triangular_solve": lambda a: lax.linalg.triangular_solve(a, a + 1, left_side=True),
}


def matrices(on):
    return on.counting(on.mesh.size, 1, 1) * np.eye(4, dtype="float32") + 1


class Communication(StrictSuite):
    one_mesh_in = 2

    @case(modes=["jit"], each=BATCHED)
    def test_batch_sharded(self, on, op):
        """An op that does not mix examples needs no collective when only the batch dimension is sharded."""
        spec = P(on.axes)
        x = on.put(on.counting(2 * on.mesh.size, 4, 6), spec)
        self.assertCollectives(on.compiled_text(lambda a: on.constrain(op(a), spec), x), some=False)

    @on_one_mesh(modes=["jit"], each=ON_MATRICES)
    def test_batch_of_matrices(self, on, op):
        """Linear algebra on matrices that are sharded on the batch dimension needs no collective."""
        self.assertCollectives(on.compiled_text(op, on.put(matrices(on), P(on.axes))), some=False)

    @on_one_mesh(modes=["jit-bare"], each={**BATCHED, **ON_MATRICES})
    def test_batch_sharded_explicit(self, on, op):
        """On an Explicit mesh, an op that does not mix examples is accepted and needs no collective."""
        skip_before("0.7.1", "settled rules for Explicit axes")
        on = on.typed("Explicit")
        self.assertCollectives(on.compiled_text(op, on.put(matrices(on), P(on.axes))), some=False)

    @case(modes=["jit"])
    def test_same_layout(self, on):
        """A constraint that a value already satisfies needs no collective."""
        x, spec = on.array(rank=2), on.spec(rank=2)
        self.assertCollectives(on.compiled_text(lambda a: on.constrain(a + 1, spec), on.put(x, spec)), some=False)

    @case(modes=["jit"])
    def test_splitting_further(self, on):
        """Sharding a value further only slices what each device has."""
        x, spec = on.array(rank=2), P(on.widest, on.others)
        for arriving in (P(), P(on.widest)):
            self.assertCollectives(
                on.compiled_text(lambda a: on.constrain(a + 1, spec), on.put(x, arriving)), some=False
            )

    @case(modes=["jit"], where=several_devices)
    def test_gathering_communicates(self, on):
        """As a control, replicating a sharded intermediate does need a collective, even if it is split again."""
        x, spec = on.array(rank=2), on.spec(rank=2)
        step = lambda a: on.constrain(a + 1, P()) * 2
        self.assertCollectives(on.compiled_text(step, on.put(x, spec), out_shardings=on.sharding(spec)), some=True)


if __name__ == "__main__":
    absltest.main()
