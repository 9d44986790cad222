"""A call as a jaxpr: what references, wider runs and diagnoses are made from."""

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
    if is_key(value):
        bits: Any = np.asarray(jax.random.key_data(value))
        return jax.random.wrap_key_data(bits, impl=jax.random.key_impl(value))
    return np.asarray(reduced(value))


def _numbers(value: Any) -> np.ndarray:
    """The gradient of an integer has a dtype without values."""
    values = np.asarray(value)
    return np.zeros(values.shape, bool) if values.dtype == jax.dtypes.float0 else values


def as_results(values: Sequence[Any]) -> list[Any]:
    """Finished, and with shards that can be read. jit may hand back a constant as it is."""
    arrays = [value if hasattr(value, "addressable_data") else jax.device_put(_numbers(value)) for value in values]
    return jax.block_until_ready(list(map(reduced, arrays)))


def widened_value(value: Any, least: str) -> Any:
    """In the same place. Shapes stay shapes."""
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
        """Others of the same types, in the same places."""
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
        return list(map(on_host, self.arguments))

    @functools.cached_property
    def floats(self) -> set[Any]:
        """The dtypes of those that it computes."""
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
        """Keys come back as their bits."""
        with self.options():
            return list(map(_numbers, self._noisy(noise, list(values))))

    def without_noise(self, values: Sequence[Any]) -> list[np.ndarray]:
        """Like `on_one_device`, and quicker to compile."""
        if "plain" not in self._jitted:
            jaxpr = self.jaxpr
            self._jitted["plain"] = jax.jit(lambda values: list(map(bits_of, Unsharded().run(jaxpr, values))))
        with self.options(), jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            return list(map(_numbers, self._jitted["plain"](list(values))))

    def can_be_unsharded(self) -> bool:
        """Cheap: it only traces."""
        shapes = [jax.ShapeDtypeStruct(argument.shape, argument.dtype) for argument in self.arguments]
        try:
            jax.eval_shape(self._noisy, NO_NOISE, shapes)
        except Exception:
            return False
        return True

    def run(self) -> list[Any]:
        if "sharded" not in self._jitted:
            self._jitted["sharded"] = Interpreter().jitted(self.jaxpr)
        with self.options(), self.context():
            return as_results(self._jitted["sharded"](*self.arguments))

    def rewritten(self, interpreter: Interpreter, arguments: Sequence[Any], needs_x64: bool = False) -> "TracedCall":
        """The call that `interpreter` makes of this one."""
        other = TracedCall(None, arguments, self.mesh, self.context, needs_x64 or self.needs_x64)
        with other.options(), self.context(), jax.numpy_dtype_promotion("standard"):
            jitted = interpreter.jitted(self.jaxpr)
            other.jaxpr = jaxpr_of(jax.jit(lambda *values: jitted(*values)).trace(*arguments))
        return other

    def widened(self, least: str) -> "TracedCall":
        """With floats of `least`, which is float32 or float64, in place of narrower ones."""
        with configured(jax_enable_x64=True):
            arguments = [widened_value(argument, least) for argument in self.arguments]
        if least not in self._wider:
            self._wider[least] = self.rewritten(Widening(least), arguments, needs_x64=least == "float64")
        return self._wider[least].with_arguments(arguments)
