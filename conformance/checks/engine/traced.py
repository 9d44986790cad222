"""A call as a jaxpr, from which references, runs in higher precision and diagnoses are made."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from shardcheck.meshes import MeshSpec

from ...compat import configured
from ...compat.spellings import reduced
from ...jaxpr.interpreter import Interpreter
from ...jaxpr.reading import dtypes_in, is_key, jaxpr_of
from ...jaxpr.unsharding import Unsharded
from ...jaxpr.widening import Widening, wider
from ...judging.judge import bits_of
from ...judging.measures import is_float
from .rounding import NO_NOISE, Noise, run_noisily
from .trace import is_a_placement


def on_host(value: Any) -> Any:
    """Return a value without its sharding: as a NumPy array, or as typed keys on the default device."""
    if is_key(value):
        bits: Any = np.asarray(jax.random.key_data(value))
        return jax.random.wrap_key_data(bits, impl=jax.random.key_impl(value))
    return np.asarray(reduced(value))


def _numbers(value: Any) -> np.ndarray:
    """Convert to a NumPy array. The gradient of an integer, whose dtype has no values, becomes all False."""
    values = np.asarray(value)
    return np.zeros(values.shape, bool) if values.dtype == jax.dtypes.float0 else values


def as_results(values: Sequence[Any]) -> list[Any]:
    """Wait for these values, and return them as jax arrays whose shards can be read.

    jit may return a constant as it is, which has no shards. Unreduced values are added up.
    """
    arrays = [value if hasattr(value, "addressable_data") else jax.device_put(_numbers(value)) for value in values]
    return jax.block_until_ready(list(map(reduced, arrays)))


def widened_value(value: Any, least: str) -> Any:
    """Convert an array or a shape to floats at least as wide as `least`, and keep its place on the mesh."""
    dtype = wider(value.dtype, least)
    if dtype == value.dtype:
        return value
    if isinstance(value, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(value.shape, dtype, sharding=value.sharding)
    values = np.asarray(value).astype(dtype)
    is_placed = isinstance(value, jax.Array) and hasattr(value.sharding, "mesh")
    return jax.device_put(values, value.sharding) if is_placed else values


@dataclass(eq=False)
class TracedCall:
    """A function from arrays to a list of arrays, traced for its placed `arguments` under `context`."""

    jaxpr: Any
    arguments: Sequence[Any]
    mesh: Any
    context: Callable[[], Any] = contextlib.nullcontext
    needs_x64: bool = False
    # These two are shared by the calls of one jaxpr on other arguments, so that nothing is compiled twice.
    _wider: dict[str, "TracedCall"] = field(default_factory=dict)
    _jitted: dict[str, Callable] = field(default_factory=dict)

    def with_arguments(self, arguments: Sequence[Any]) -> "TracedCall":
        """Return this call with other arguments, which must have the same types and shardings."""
        return replace(self, arguments=arguments)

    def placed_like(self, position: int, values: np.ndarray) -> Any:
        """Put `values` on the devices that hold the argument at this position, in the same sharding."""
        sharding = getattr(self.arguments[position], "sharding", None)
        with self.options():
            return jax.device_put(values, sharding) if is_a_placement(sharding) else values

    @functools.cached_property
    def mesh_spec(self) -> MeshSpec:
        return MeshSpec.of(self.mesh)

    @functools.cached_property
    def values(self) -> list[Any]:
        """The arguments, without their shardings."""
        return list(map(on_host, self.arguments))

    @functools.cached_property
    def floats(self) -> set[Any]:
        """The dtypes of the floats that the call computes."""
        return set(filter(is_float, dtypes_in(self.jaxpr)))

    def options(self) -> Any:
        return configured(jax_enable_x64=True) if self.needs_x64 else contextlib.nullcontext()

    @property
    def _noisy(self) -> Callable:
        if "noisy" not in self._jitted:
            jaxpr = self.jaxpr
            self._jitted["noisy"] = jax.jit(lambda noise, values: list(map(bits_of, run_noisily(jaxpr, noise, values))))
        return self._jitted["noisy"]

    def on_one_device(self, values: Sequence[Any], noise: Noise) -> list[np.ndarray]:
        """Run the call unsharded on `values`, with `noise` injected. Keys are returned as their raw data."""
        with self.options():
            return list(map(_numbers, self._noisy(noise, list(values))))

    def without_noise(self, values: Sequence[Any]) -> list[np.ndarray]:
        """Like `on_one_device` with no noise, but quicker to compile."""
        if "plain" not in self._jitted:
            jaxpr = self.jaxpr
            self._jitted["plain"] = jax.jit(lambda values: list(map(bits_of, Unsharded().run(jaxpr, values))))
        with self.options(), jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            return list(map(_numbers, self._jitted["plain"](list(values))))

    def can_be_unsharded(self) -> bool:
        """Return whether `on_one_device` can replay this call. It only traces, so it is cheap."""
        shapes = [jax.ShapeDtypeStruct(argument.shape, argument.dtype) for argument in self.arguments]
        try:
            jax.eval_shape(self._noisy, NO_NOISE, shapes)
        except Exception:
            return False
        return True

    def run(self) -> list[Any]:
        """Run the call sharded, on its own arguments."""
        if "sharded" not in self._jitted:
            self._jitted["sharded"] = Interpreter().jitted(self.jaxpr)
        with self.options(), self.context():
            return as_results(self._jitted["sharded"](*self.arguments))

    def rewritten(self, interpreter: Interpreter, arguments: Sequence[Any], needs_x64: bool = False) -> "TracedCall":
        """Return the call that results from tracing this one through `interpreter`."""
        other = TracedCall(None, arguments, self.mesh, self.context, needs_x64 or self.needs_x64)
        with other.options(), self.context(), jax.numpy_dtype_promotion("standard"):
            jitted = interpreter.jitted(self.jaxpr)
            other.jaxpr = jaxpr_of(jax.jit(lambda *values: jitted(*values)).trace(*arguments))
        return other

    def widened(self, least: str) -> "TracedCall":
        """Return this call with `least`, which is float32 or float64, in place of narrower floats."""
        with configured(jax_enable_x64=True):
            arguments = [widened_value(argument, least) for argument in self.arguments]
        if least not in self._wider:
            self._wider[least] = self.rewritten(Widening(least), arguments, needs_x64=least == "float64")
        return self._wider[least].with_arguments(arguments)
