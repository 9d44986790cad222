"""A training script whose sizes come from its options, with the mistake that `--mistake` names."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

parser = argparse.ArgumentParser()
parser.add_argument("--tp", type=int, default=1)
parser.add_argument("--mistake", default="")
parser.add_argument("--habit", default="", help="something that differs between two runs, and is no mistake")
options = parser.parse_args()
mesh = Mesh(np.reshape(jax.devices(), (-1, options.tp)), ("data", "model"))
replicas = mesh.shape["data"]
rng = np.random.default_rng(None if options.habit == "unseeded" else 0)
BATCH = 6 * replicas if options.habit == "growing_batch" else 24
RATE = 0.01 * replicas if options.habit == "scaled_rate" else 0.1
MICROBATCHES = 4


def placed(values, *spec):
    return jax.device_put(np.float32(values), NamedSharding(mesh, P(*spec)))


def restore():
    up, down = rng.normal(size=(5, 8)), rng.normal(size=(8, 3))
    if options.mistake == "checkpoint":
        up = np.hstack(np.hsplit(up, options.tp)[::-1])
    return {"up": placed(up, None, "model"), "down": placed(down, "model"), "bias": placed(np.zeros(3))}


def load():
    x, y = rng.normal(size=(BATCH, 5)), rng.normal(size=(BATCH, 3))
    if options.mistake == "loader":
        x, y = (np.tile(rows[: BATCH // replicas], (replicas, 1)) for rows in (x, y))
    if options.habit == "strided_rows":
        x, y = (np.vstack([rows[start::replicas] for start in range(replicas)]) for rows in (x, y))
    return placed(x, "data"), placed(y, "data")


def layer(weights, x):
    partial = jnp.tanh(x @ weights["up"]) @ weights["down"]
    if options.mistake == "bias":
        return lax.psum(partial + weights["bias"], "model")  # bias
    return lax.psum(partial, "model") + weights["bias"]


def mean(errors):
    if options.mistake == "sum_of_means":
        return lax.psum(errors.mean(), "data") / MICROBATCHES  # sum_of_means
    return lax.pmean(errors.mean(), "data") / MICROBATCHES


def loss(weights, x, y, key):
    specs = {"up": P(None, "model"), "down": P("model"), "bias": P()}
    x *= jax.random.bernoulli(key, 0.9, x.shape)
    errors = (jax.shard_map(layer, mesh=mesh, in_specs=(specs, P("data")), out_specs=P("data"))(weights, x) - y) ** 2
    return jax.shard_map(mean, mesh=mesh, in_specs=P("data"), out_specs=P())(errors)


@jax.jit
def train_step(weights, x, y, key):
    value, gradient = jax.value_and_grad(loss)(weights, x, y, key)
    return jax.tree.map(lambda old, change: old - RATE * change, weights, gradient), value


@jax.jit
def evaluate(weights, x, y):
    total = ((jnp.tanh(x @ weights["up"]) @ weights["down"] - y) ** 2).sum()
    return total / (BATCH // replicas if options.mistake == "local_batch" else BATCH)  # local_batch


weights = restore()
for step in range(3):
    weights, value = train_step(weights, *load(), jax.random.key(step))
print("loss", evaluate(weights, *load()))
