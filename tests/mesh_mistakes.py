"""Bodies for `shard_map` over the axis "data", each right or `wrong`. The wrong line ends in `# guilty`.

Each takes replicated weights `w` of shape (6, 6), its rows of `x` of shape (24, 6), and a key.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

WHOLE, ROWS = P(), P("data")


def ring(step):
    count = lax.axis_size("data")
    return [(at, (at + step) % count) for at in range(count)]


def sum_for_mean(wrong, w, x, key):
    local = jnp.mean((x @ w) ** 2)
    if wrong:
        return lax.psum(local, "data")  # guilty
    return lax.pmean(local, "data")


def mean_for_sum(wrong, w, x, key):
    local = x.T @ x
    if wrong:
        return lax.pmean(local, "data")  # guilty
    return lax.psum(local, "data")


def mean_of_masked_means(wrong, w, x, key):
    kept = x[:, :1] > 0.2 * x[:, 1:2] - 1
    total = jnp.where(kept, x**2, 0).sum()
    if wrong:
        return lax.pmean(total / kept.sum(), "data")  # guilty
    return lax.psum(total, "data") / lax.psum(kept.sum(), "data")


def scaled_gradient(wrong, w, x, key):
    loss = lambda w: jnp.mean(jnp.tanh(x @ w))
    if wrong:
        return w - 0.1 * lax.pmean(jax.grad(loss)(w), "data")  # guilty
    return w - 0.1 * jax.grad(lambda w: lax.pmean(loss(w), "data"))(w)


def block_statistics(wrong, w, x, key):
    mean = x.mean(0)  # guilty
    if not wrong:
        mean = lax.pmean(mean, "data")
    return jnp.tanh((x - mean) @ w)


def block_softmax(wrong, w, x, key):
    if wrong:
        return jax.nn.softmax(x @ w, 0)  # guilty
    weights = jnp.exp(x @ w - lax.pmax((x @ w).max(0), "data"))
    return weights / lax.psum(weights.sum(0), "data")


def block_top_k(wrong, w, x, key):
    best = lax.top_k(x[:, 0], 2)[0]  # guilty
    if not wrong:
        best = lax.top_k(lax.all_gather(best, "data", tiled=True), 2)[0]
    return jnp.where(x[:, :1] >= best[-1], x, 0)


def block_clipping(wrong, w, x, key):
    square = jnp.sum(x**2)  # guilty
    if not wrong:
        square = lax.psum(square, "data")
    return x / jnp.maximum(1, jnp.sqrt(square))


def positions_restart(wrong, w, x, key):
    positions = jnp.arange(len(x))  # guilty
    if not wrong:
        positions += lax.axis_index("data") * len(x)
    return x * jnp.cos(positions)[:, None]


def halo_from_the_wrong_side(wrong, w, x, key):
    edge = x[-1:]
    halo = lax.ppermute(edge, "data", ring(-1 if wrong else 1))  # guilty
    return x - jnp.concatenate([halo, x[:-1]])


def ring_order(wrong, w, x, key):
    count, place = lax.axis_size("data"), lax.axis_index("data")
    rows = place * len(x) + jnp.arange(len(x))

    def step(carry, trip):
        total, keys = carry
        columns = (place - trip) % count * len(x) + jnp.arange(len(x))
        total += jnp.where(rows[:, None] >= columns, jnp.tanh(x @ keys.T), 0) @ keys
        return (total, lax.ppermute(keys, "data", ring(-1 if wrong else 1))), None  # guilty

    return lax.scan(step, (0 * x, x), jnp.arange(count))[0][0]


def one_key(wrong, w, x, key):
    if wrong:
        return x + jax.random.normal(key, x.shape)  # guilty
    rows = lax.axis_index("data") * len(x) + jnp.arange(len(x))
    return x + jax.vmap(lambda row: jax.random.normal(jax.random.fold_in(key, row), x.shape[1:]))(rows)


# Each with the spec of its result, and words that the report must have.
MISTAKES = {
    sum_for_mean: (WHOLE, "4 times too large, the size of axis 'data'"),
    mean_for_sum: (WHOLE, "4 times too small, the size of axis 'data'"),
    mean_of_masked_means: (WHOLE, "covers only one block"),
    scaled_gradient: (WHOLE, "4 times too large"),
    block_statistics: (ROWS, "covers only one block"),
    block_softmax: (ROWS, "covers only one block"),
    block_top_k: (ROWS, "top_k"),
    block_clipping: (ROWS, "covers only one block"),
    positions_restart: (ROWS, "every block repeats the first"),
    halo_from_the_wrong_side: (ROWS, "ppermute"),
    ring_order: (ROWS, "ppermute"),
    one_key: (ROWS, "every block repeats the first"),
}
