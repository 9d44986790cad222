"""A small audio encoder whose gradient jax 0.12.2 gets wrong when the signal is split along time.

python examples/causal_conv.py
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import shardcheck

DIMS = ("NWC", "WIO", "NWC")


def loss(params: dict[str, jax.Array], audio: jax.Array) -> jax.Array:
    x = lax.conv_general_dilated(audio, params["down"], (4,), [(3, 0)], dimension_numbers=DIMS)
    return ((jnp.tanh(x) @ params["head"]) ** 2).mean()


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    mesh, rng = Mesh(np.array(jax.devices()), ("time",)), np.random.default_rng(0)
    params = {"down": rng.normal(0, 0.2, (4, 2, 4)), "head": rng.normal(0, 0.2, (4, 4))}
    params = jax.device_put(params, NamedSharding(mesh, P()))
    audio = jax.device_put(rng.normal(size=(2, 8, 2)), NamedSharding(mesh, P(None, "time")))
    shardcheck.assert_matches_unsharded(jax.jit(jax.grad(loss)), params, audio)
