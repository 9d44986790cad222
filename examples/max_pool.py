"""A small CNN whose gradient jax 0.12.1 gets wrong when the image is split by rows.

python examples/max_pool.py
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import shardcheck


def convolve(x: jax.Array, kernel: jax.Array) -> jax.Array:
    return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))


def loss(params: dict[str, jax.Array], images: jax.Array) -> jax.Array:
    x = jnp.tanh(convolve(images, params["first"]))
    x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 1, 1, 1), "VALID")
    return (convolve(x, params["second"]) ** 2).mean()


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    mesh, rng = Mesh(np.array(jax.devices()), ("rows",)), np.random.default_rng(0)
    params = {"first": rng.normal(0, 0.2, (3, 3, 2, 4)), "second": rng.normal(0, 0.2, (3, 3, 4, 4))}
    params = jax.device_put(params, NamedSharding(mesh, P()))
    images = jax.device_put(rng.normal(size=(2, 12, 12, 2)), NamedSharding(mesh, P(None, "rows")))
    shardcheck.assert_matches_unsharded(jax.jit(jax.grad(loss)), params, images)
