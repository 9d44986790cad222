"""Steps for four devices. Each is called once, and its name says which verdict it should get."""

import contextvars
import dataclasses
import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

rng = np.random.default_rng(0)
normal = lambda *shape: rng.normal(size=shape).astype("float32")
mesh = Mesh(np.array(jax.devices()[:4]), ("d",))
grid = jax.make_mesh((2, 2), ("a", "b"), axis_types=(AxisType.Auto,) * 2)
explicit = jax.make_mesh((4,), ("d",), axis_types=(AxisType.Explicit,))
put = lambda x, *spec, on=mesh: jax.device_put(x, NamedSharding(on, P(*spec)))
X, W = normal(24, 5), normal(5, 3)
x, w, key = put(X, "d"), put(W), jax.random.key(0)
N = mesh.shape["d"]
NDEV = jax.device_count()
LR = 0.01 * NDEV
PER_DEVICE = 6
ACCUM = 4
LOCAL = 24 // N
RING = [(i, (i + 1) % N) for i in range(N)]


@dataclasses.dataclass(frozen=True)
class Config:
    shards: int
    heads: int = 4


config = Config(shards=mesh.shape["d"])
factor = contextvars.ContextVar("v")
factor.set(3.0)


WHOLE, ROWS = P(), P("d")


def called(out=WHOLE, ins=(WHOLE, ROWS), args=None, on=mesh, **kw):
    def call(f):
        jax.jit(jax.shard_map(f, mesh=on, in_specs=ins, out_specs=out, **kw))(*(args or (w, x)))

    return call


loss = lambda w, x: ((x @ w) ** 2).mean()
mean_gradient = lambda w, x: jax.grad(lambda w: lax.pmean(loss(w, x), "d"))(w)
summed_gradient = lambda w, x: jax.grad(lambda w: lax.psum(loss(w, x), "d"))(w)


@called()
def right_n(w, x):
    return lax.psum(loss(w, x), "d") / N


@called()
def wrong_n_twice(w, x):
    return lax.pmean(loss(w, x), "d") / N


@called()
def right_ndev(w, x):
    return lax.psum(loss(w, x), "d") / NDEV


@called()
def right_len_devices(w, x):
    return lax.psum(loss(w, x), "d") / len(jax.devices())


@called()
def right_mesh_shape(w, x):
    return lax.psum(loss(w, x), "d") / mesh.shape["d"]


@called()
def right_cfg(w, x):
    return lax.psum(loss(w, x), "d") / config.shards


@called()
def right_four(w, x):
    return lax.psum(loss(w, x), "d") / 4


@called()
def right_four_grad(w, x):
    return jax.grad(lambda w: lax.psum(loss(w, x), "d") / 4)(w)


@called()
def right_lr(w, x):
    return w - LR * mean_gradient(w, x)


@called()
def wrong_lr_large(w, x):
    return w - LR * summed_gradient(w, x)


@called()
def wrong_lr_small(w, x):
    return w - LR * mean_gradient(w, x) / lax.axis_size("d")


@called()
def right_lr_inline(w, x):
    return w - 0.01 * jax.device_count() * mean_gradient(w, x)


@called()
def right_lr_sqrt(w, x):
    lr = 0.01 * mesh.shape["d"] ** 0.5
    return w - lr * mean_gradient(w, x)


@called()
def right_lr_optax(w, x):
    tx = optax.sgd(0.01 * jax.device_count())
    return optax.apply_updates(w, tx.update(mean_gradient(w, x), tx.init(w))[0])


@called()
def wrong_lr_inline_small(w, x):
    g = mean_gradient(w, x) / lax.axis_size("d")
    return w - 0.01 * jax.device_count() * g


@called()
def right_global_batch(w, x):
    return lax.psum((x @ w).sum(), "d") / (PER_DEVICE * jax.device_count())


@called()
def right_global_batch_literal(w, x):
    return lax.psum((x @ w).sum(), "d") / (6 * N)


@called()
def wrong_local_count(w, x):
    return lax.psum((x @ w).sum(), "d") / LOCAL


@called()
def unknown_accum(w, x):
    return lax.psum(loss(w, x), "d") / ACCUM


@called(P("d"))
def right_ring(w, x):
    return x - jnp.concatenate([lax.ppermute(x[-1:], "d", RING), x[:-1]])


@called(P("d"))
def right_ring_written(w, x):
    return x - jnp.concatenate([lax.ppermute(x[-1:], "d", [(0, 1), (1, 2), (2, 3), (3, 0)]), x[:-1]])


@called(P("d"))
def right_positions(w, x):
    return x * jnp.cos(lax.axis_index("d") * LOCAL + jnp.arange(LOCAL))[:, None]


@called(P("d"))
def wrong_positions(w, x):
    return x * jnp.cos(jnp.arange(LOCAL))[:, None]


@called(P("d"))
def right_per_device_loss(w, x):
    return loss(w, x)[None]


@called()
def right_context(w, x):
    return lax.pmean(loss(w, x), "d") * factor.get() * random.random()


@called()
def right_compile_time(w, x):
    with jax.ensure_compile_time_eval():
        k = jnp.sin(jnp.arange(3.0))
    return lax.pmean((x @ w).mean(0), "d") * k


closed_over = put(normal(24, 5), "d")


@jax.jit
def right_closed_over(w):
    return jax.shard_map(lambda w, x: lax.pmean(loss(w, x), "d"), mesh=mesh, in_specs=(P(), P("d")), out_specs=P())(
        w, closed_over
    )


right_closed_over(w)


@jax.jit
def right_own_mesh(w, x):
    return jax.shard_map(
        lambda w, x: lax.pmean(loss(w, x), "d"),
        mesh=jax.make_mesh((4,), ("d",), axis_types=(AxisType.Auto,)),
        in_specs=(P(), P("d")),
        out_specs=P(),
    )(w, x)


right_own_mesh(w, x)
WITH_A_KEY = {"ins": (WHOLE, ROWS, WHOLE), "args": (w, x, key)}
own_key = lambda key: jax.random.fold_in(key, lax.axis_index("d"))


@called(**WITH_A_KEY)
def right_dropout(w, x, key):
    return mean_gradient(w, x * jax.random.bernoulli(own_key(key), 0.5, x.shape) * 2)


@called(**WITH_A_KEY)
def wrong_dropout(w, x, key):
    return summed_gradient(w, x * jax.random.bernoulli(own_key(key), 0.5, x.shape) * 2)


@called(P("d"), **WITH_A_KEY)
def right_pure_noise(w, x, key):
    return jax.random.normal(own_key(key), x.shape)


@called(**WITH_A_KEY)
def right_sample_rows(w, x, key):
    return lax.pmean(loss(w, x[jax.random.randint(own_key(key), (3,), 0, len(x))]), "d")


@called(**WITH_A_KEY)
def wrong_sample_rows(w, x, key):
    return lax.psum(loss(w, x[jax.random.randint(own_key(key), (3,), 0, len(x))]), "d")


@called(P("d"), **WITH_A_KEY)
def right_shuffle(w, x, key):
    return jax.random.permutation(own_key(key), x)


@called(**WITH_A_KEY)
def right_mixup(w, x, key):
    lam = jax.random.beta(own_key(key), 2.0, 2.0)
    return lax.pmean(loss(w, lam * x + (1 - lam) * x[jax.random.permutation(own_key(key), len(x))]), "d")


@called(ins=(P(), P("d"), P("d")), args=(w, x, jax.random.split(key, 4)))
def right_dealt_keys(w, x, keys):
    return lax.pmean(loss(w, x + jax.random.normal(keys[0], x.shape)), "d")


@called(check_vma=False)
def wrong_no_pmean(w, x):
    return loss(w, x)


narrow = lambda a: a.astype(jnp.bfloat16)


@called(args=(narrow(w), narrow(x)))
def right_bf16(w, x):
    return w - 0.1 * mean_gradient(w, x)


@called(args=(narrow(w), narrow(x)))
def wrong_bf16(w, x):
    return w - 0.1 * summed_gradient(w, x)


@called(args=(put(W, on=explicit), put(X, "d", on=explicit)), on=explicit)
def right_explicit(w, x):
    return w - 0.1 * mean_gradient(w, x)


@called(args=(put(W, on=explicit), put(X, "d", on=explicit)), on=explicit)
def wrong_explicit(w, x):
    return w - 0.1 * summed_gradient(w, x)


TENSOR_PARALLEL = {"ins": (P("b"), P("a", "b"), P()), "args": (normal(8, 3), normal(6, 8), normal(3)), "on": grid}


@called(P("a"), **TENSOR_PARALLEL)
def right_tp(w, x, b):
    return lax.psum(x @ w, "b") + b


@called(P("a"), **TENSOR_PARALLEL)
def wrong_tp_bias(w, x, b):
    return lax.psum(x @ w + b, "b")


@called(P("a"), **TENSOR_PARALLEL)
def wrong_tp_relu(w, x, b):
    return lax.psum(jax.nn.relu(x @ w), "b") + b


@called(P(("b", "a")), ins=P(("a", "b")), args=(X,), on=grid)
def wrong_out_order(x):
    return x * 2


def right_eager(w, x):
    return lax.pmean(loss(w, x), "d")


def wrong_eager(w, x):
    return lax.psum(loss(w, x), "d")


def right_eager_grad(w, x):
    return lax.pmean(loss(w, x), "d")


def wrong_eager_grad(w, x):
    return lax.psum(loss(w, x), "d")


def right_jit_grad(w, x):
    return lax.pmean(loss(w, x), "d")


def right_vmap(w, x):
    return lax.pmean(loss(w, x), "d")


def right_aot(w, x):
    return lax.pmean(loss(w, x), "d")


def wrong_aot(w, x):
    return lax.psum(loss(w, x), "d")


mapped = lambda f: jax.shard_map(f, mesh=mesh, in_specs=(P(), P("d")), out_specs=P())
(
    mapped(right_eager)(w, x),
    mapped(wrong_eager)(w, x),
    jax.grad(mapped(right_eager_grad))(w, x),
    jax.grad(mapped(wrong_eager_grad))(w, x),
    jax.grad(jax.jit(mapped(right_jit_grad)))(w, x),
)
jax.vmap(jax.jit(mapped(right_vmap)), (0, None))(normal(2, 5, 3), x)
for f in right_aot, wrong_aot:
    jax.jit(mapped(f)).lower(w, x).compile()(w, x)


@functools.partial(jax.jit, static_argnums=2)
def right_static(w, x, n):
    return mapped(lambda w, x: lax.psum(loss(w, x), "d") / n)(w, x)


right_static(w, x, N)


@jax.jit
def right_dynamic(w, x, n):
    return mapped(lambda w, x: lax.psum(loss(w, x), "d"))(w, x) / n


right_dynamic(w, x, N)


@called()
def right_rows_written_out(w, x):
    return jax.grad(lambda w: lax.pmean(((x @ w) ** 2).sum() / 6, "d"))(w)


@called()
def right_per_device_batch(w, x):
    return lax.pmean((x @ w).sum() / PER_DEVICE, "d")


@called()
def wrong_per_device_batch(w, x):
    return lax.psum((x @ w).sum(), "d") / PER_DEVICE


@called(P(None, "d"))
def wrong_dim_in_out_specs(w, x):
    return x @ w


@called(ROWS)
def right_stack_of_blocks(w, x):
    return (x @ w)[None]


def right_four_under_grad(w, x):
    return lax.psum(loss(w, x), "d") / 4


def right_global_batch_under_grad(w, x):
    return lax.psum(((x @ w) ** 2).sum(), "d") / (6 * N)


def right_rows_under_grad(w, x):
    return lax.pmean(((x @ w) ** 2).sum() / 6, "d")


for body in right_four_under_grad, right_global_batch_under_grad, right_rows_under_grad:
    jax.jit(jax.value_and_grad(mapped(body)))(w, x)
