"""pmaps for four devices. Each is called once, and its name says which verdict it should get."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

rng = np.random.default_rng(0)
normal = lambda *shape: rng.normal(size=shape).astype("float32")
X, W, key = normal(24, 5), normal(5, 3), jax.random.key(0)
loss = lambda w, x: ((x @ w) ** 2).mean()
WEIGHTS, ROWS, KEYS = np.stack([W] * 4), X.reshape(4, 6, 5), jax.random.split(key, 4)


def pmapped(*args, **kw):
    return lambda f: jax.pmap(f, "d", **kw)(*(args or (WEIGHTS, ROWS)))


@pmapped()
def right_step(w, x):
    return w - 0.1 * lax.pmean(jax.grad(loss)(w, x), "d"), loss(w, x)


@pmapped()
def wrong_sum(w, x):
    return w - 0.1 * lax.psum(jax.grad(loss)(w, x), "d")


@pmapped()
def wrong_drift(w, x):
    return w - 0.1 * jax.grad(loss)(w, x)


@pmapped(W, ROWS, in_axes=(None, 0))
def wrong_broadcast(w, x):
    return w - 0.1 * jax.grad(loss)(w, x)


@pmapped(0 * WEIGHTS, ROWS)
def wrong_zero(w, x):
    return w - 0.1 * jax.grad(lambda w: ((x @ w - 1) ** 2).mean())(w)


@pmapped(WEIGHTS, ROWS, KEYS)
def right_dropout(w, x, k):
    return w - 0.1 * lax.pmean(jax.grad(loss)(w, x * jax.random.bernoulli(k, 0.9, x.shape)), "d")


@pmapped(WEIGHTS, ROWS, KEYS)
def wrong_dropout(w, x, k):
    return w - 0.1 * lax.psum(jax.grad(loss)(w, x * jax.random.bernoulli(k, 0.9, x.shape)), "d")


@pmapped(ROWS[:, 0])
def right_normalise(x):
    return x / lax.psum(x, "d"), lax.psum(x, "d")


@pmapped(WEIGHTS, ROWS[:, 0], np.stack([normal(3)] * 4))
def right_forward(w, x, b):
    return x @ w + b


@pmapped(np.zeros(4, "f4"), ROWS)
def right_total(t, x):
    return t + x.sum()


@pmapped(np.zeros((4, 6, 5), "f4"), ROWS)
def right_rnn(h, x):
    return 0.5 * h + jnp.tanh(h + x)


@pmapped(WEIGHTS, ROWS, np.ones((4, 6), "f4"))
def right_mask(w, x, mask):
    return lax.psum((mask[:, None] * (x @ w)).sum(), "d") / lax.psum(mask.sum(), "d")


@pmapped(WEIGHTS, ROWS, np.float32(rng.random((4, 6)) > 0.3))
def wrong_mask(w, x, mask):
    return lax.pmean((mask[:, None] * (x @ w)).sum() / mask.sum(), "d")


@pmapped(np.ones((4, 5), "f4"), ROWS)
def wrong_ema(mean, x):
    return 0.9 * mean + 0.1 * x.mean(0)


@pmapped(normal(4, 2, 3), normal(4, 6, 2))
def right_tensor(w, x):
    return lax.psum(x @ w, "d")


@pmapped(normal(4, 6, 3), normal(4, 6, 6))
def right_tensor_square(w, x):
    return lax.psum(x @ w, "d")


@pmapped(WEIGHTS, ROWS)
def right_steps(w, xs):
    return lax.scan(lambda w, x: (w - 0.01 * lax.pmean(jax.grad(loss)(w, x), "d"), None), w, xs)[0]


@pmapped(WEIGHTS, KEYS)
def right_chains(w, k):
    return w - 0.1 * jnp.sin(w) + jax.random.normal(k, w.shape)


@pmapped(ROWS)
def right_centre(x):
    return x - lax.pmean(x.mean(0), "d")


@pmapped(ROWS)
def wrong_var(x):
    return lax.pmean(x.var(0), "d")


@pmapped(WEIGHTS, np.zeros((4, 6, 5), "f4"), np.zeros((4, 6), "f4"), KEYS)
def right_environment(w, places, steps, k):
    places += jax.random.normal(k, places.shape) + jnp.tanh(places @ w).sum(1, keepdims=True)
    return w - 0.1 * lax.pmean(jax.grad(loss)(w, places), "d"), places, steps + 1


@pmapped(WEIGHTS, KEYS)
def wrong_data_from_keys(w, k):
    return w - 0.1 * jax.grad(loss)(w, jax.random.normal(k, (6, 5)))


LOCAL_BATCH = 6


def contrastive(x, offset):
    logits = x @ lax.all_gather(x, "d", tiled=True).T
    return lax.pmean(optax.softmax_cross_entropy_with_integer_labels(logits, offset + jnp.arange(len(x))).mean(), "d")


@pmapped(ROWS)
def right_contrastive(x):
    return contrastive(x, lax.axis_index("d") * len(x))


@pmapped(ROWS)
def wrong_contrastive(x):
    return contrastive(x, 0)


@pmapped(ROWS)
def right_norm_of_the_mean(gradient):
    return jnp.linalg.norm(lax.pmean(gradient, "d"))


@pmapped()
def right_local_batch(w, x):
    return lax.pmean((x @ w).sum() / LOCAL_BATCH, "d")


@pmapped()
def wrong_local_batch(w, x):
    return lax.psum((x @ w).sum() / LOCAL_BATCH, "d")
