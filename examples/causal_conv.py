"""A small audio encoder whose gradient jax 0.12.2 gets wrong when the signal is split along time.

shardcheck watch --devices 2 examples/causal_conv.py
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

DIMS = ("NWC", "WIO", "NWC")


def loss(params: dict[str, jax.Array], audio: jax.Array) -> jax.Array:
    x = lax.conv_general_dilated(audio, params["down"], (4,), [(3, 0)], dimension_numbers=DIMS)
    return ((jnp.tanh(x) @ params["head"]) ** 2).mean()


if __name__ == "__main__":
    mesh = Mesh(np.array(jax.devices()), ("time",))
    rng = np.random.default_rng(0)
    params = {"down": rng.normal(0, 0.2, (4, 2, 4)), "head": rng.normal(0, 0.2, (4, 4))}
    params = jax.device_put(params, NamedSharding(mesh, P()))
    audio = jax.device_put(rng.normal(size=(2, 8, 2)), NamedSharding(mesh, P(None, "time")))
    gradient = jax.jit(jax.grad(loss))(params, audio)
    print("gradient norm:", jnp.linalg.norm(gradient["down"]))
