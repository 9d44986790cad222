"""Right training steps over the axes "data" and "model". `layer` makes the part that is plain jax or Flax."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

WIDTH = 12


def plain_layer(kernel, x):
    return jax.nn.gelu(x @ kernel)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.gelu(nn.Dense(WIDTH, use_bias=False)(nn.RMSNorm(use_scale=False)(x)))


def flax_layer(kernel, x):
    return Block().apply({"params": {"Dense_0": {"kernel": kernel}}}, x)


def _training(mesh, loss, specs, shapes):
    mapped = jax.shard_map(loss, mesh=mesh, in_specs=specs, out_specs=P())

    @jax.jit
    def step(w, x):
        value, gradient = jax.value_and_grad(mapped)(w, x)
        return w - 0.1 * gradient, value

    rng = np.random.default_rng(0)
    values = [rng.normal(0, scale, shape).astype("float32") for scale, shape in zip((0.3, 1), shapes)]
    return step, jax.device_put(values, [NamedSharding(mesh, spec) for spec in specs])


def _next(axis):
    count = lax.axis_size(axis)
    return [(at, (at + 1) % count) for at in range(count)]


def fsdp(mesh, layer):
    def loss(kernels, x):
        one = lambda x, kernel: (layer(lax.all_gather(kernel, "data", tiled=True), x), None)
        return lax.pmean(jnp.mean(lax.scan(jax.checkpoint(one), x, kernels)[0] ** 2), "data")

    return _training(mesh, loss, (P(None, "data"), P("data")), ((3, WIDTH, WIDTH), (24, WIDTH)))


def experts(mesh, layer):
    def loss(kernels, x):
        chosen = jax.nn.one_hot(x[:, :4].argmax(1), 4).T[:, :, None]
        sent = lax.all_to_all(chosen * x, "model", 0, 1, tiled=True)
        back = lax.all_to_all(jax.vmap(layer)(kernels, sent), "model", 1, 0, tiled=True)
        return lax.pmean(jnp.mean((chosen * back).sum(0) ** 2), ("data", "model"))

    return _training(mesh, loss, (P("model"), P(("data", "model"))), ((4, WIDTH, WIDTH), (48, WIDTH)))


def ring_attention(mesh, layer):
    def loss(kernel, x):
        queries = layer(kernel, x)

        def one_block(carry, _):
            top, total, mixed, keys = carry
            scores = queries @ keys.T
            new_top = jnp.maximum(top, lax.stop_gradient(scores.max(1)))
            weights, kept = jnp.exp(scores - new_top[:, None]), jnp.exp(top - new_top)
            mixed = kept[:, None] * mixed + weights @ keys
            return (new_top, kept * total + weights.sum(1), mixed, lax.ppermute(keys, "model", _next("model"))), None

        zeros = 0 * x[:, 0]
        _, total, mixed, _ = lax.scan(one_block, (zeros - 1e9, zeros, 0 * x, x), length=lax.axis_size("model"))[0]
        return lax.pmean(jnp.mean((mixed / total[:, None]) ** 2), "model")

    return _training(mesh, loss, (P(), P("model")), ((WIDTH, WIDTH), (24, WIDTH)))


def pipeline(mesh, layer):
    def loss(kernels, batches):
        stage, stages = lax.axis_index("model"), lax.axis_size("model")
        state, total = jnp.zeros(batches.shape[1:]), 0
        for tick in range(len(batches) + stages - 1):
            state = jnp.where(stage == 0, batches[min(tick, len(batches) - 1)], state)
            for kernel in kernels:
                state = layer(kernel, state)
            total += jnp.where((stage == stages - 1) & (tick >= stages - 1), jnp.mean(state**2), 0)
            state = lax.ppermute(state, "model", _next("model"))
        return lax.pmean(lax.psum(total, "model"), "data")

    return _training(mesh, loss, (P("model"), P(None, "data")), ((4, WIDTH, WIDTH), (2, 8, WIDTH)))
