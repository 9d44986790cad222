import functools

import jax
from common import AUDIO, STRIDE, put
from jax import lax

DIMS = ("NWC", "WIO", "NWC")


def loss(kernel, audio):
    x = lax.conv_general_dilated(audio, kernel, (STRIDE,), [(3, 0)], dimension_numbers=DIMS)  # guilty
    return (x**2).mean()


@functools.partial(jax.jit, donate_argnums=0)
def train_step(kernel, audio):
    return kernel - 0.1 * jax.grad(loss)(kernel, audio)


kernel = put(jax.random.normal(jax.random.key(0), (4, 2, 4)))
for _ in range(3):
    kernel = train_step(kernel, put(AUDIO, None, "time"))
print(kernel.sum())
