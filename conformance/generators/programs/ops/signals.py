"""Fourier transforms and random numbers."""

from .draw import one_axis
from .op import MATRICES, Op

_FOURIER = "sums floats inexact"


# fmt: off
OPS = (
    Op("fft", "jnp.fft.fft({a}, axis={axis})", one_axis, traits=_FOURIER, weight=1),
    Op("ifft", "jnp.fft.ifft({a}, axis={axis})", one_axis, traits=_FOURIER, weight=1, kind="fft"),
    Op("rfft", "jnp.fft.rfft({a})", traits=_FOURIER, weight=1, kind="fft"),
    Op("irfft", "jnp.fft.irfft({a}, 2 * {a}.shape[-1] - 1)", traits=_FOURIER, weight=1, kind="fft"),
    Op("fft2", "jnp.fft.fft2({a})", traits=_FOURIER, ranks=MATRICES, weight=1, kind="fft"),
    Op("random_bits", "{a} + (jax.random.bits(jax.random.key(5), {a}.shape, 'uint32') % 2).astype({dtype})",
       reference=lambda a: a + 1, traits="sums opaque", weight=1),
    Op("random_permutation", "jax.random.permutation(jax.random.key(5), {a}, {axis})", one_axis, lambda a, axis: a,
       "opaque", weight=1),
)
# fmt: on
