"""Takes a program through its stages on this process's devices: trace, compile, execute and verify."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import SkipTest

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from ...compat import axis_types, configured, skip_before, typed_mesh_context
from ...jaxpr.reading import result_specs
from ...judging.communication import check_collectives
from ...judging.refusals import is_deliberate_refusal
from ...judging.shards import WrongValue, check_array, check_values
from ...judging.tolerances import differs
from ...workers.backends import LACKS_AN_OP, compiles_only
from ..scripts import IMPORTS
from .model import Program
from .ops import OPS
from .reference import expected
from .source import arguments_source, axis_kinds, definitions, first_release

# A rule for Explicit axes also checks the ops that a lowering adds. Other errors at that stage are internal.
LATE_REFUSAL = "ShardingTypeError"


class Refused(Exception):
    """jax declined, in words, a program that it may decline."""


def refusal_types(program: Program) -> tuple[str, ...]:
    """The errors with which jax may decline the program while tracing it, if they have a message."""
    if program.explicit and not program.local:
        return "ShardingTypeError", "ValueError", "NotImplementedError", "TypeError", "DuplicateSpecError"
    return ("NotImplementedError",) if program.mode == "manual" else ()


def rounding_share(program: Program) -> float:
    """The tolerance, as a share of the largest value or of 1024: only derivatives and some ops round."""
    return 2.0**-16 if program.differentiates or _has_inexact_op(program) else 0.0


def _has_inexact_op(program: Program) -> bool:
    return any(OPS[name].has("inexact") for name in program.ops)


def _tolerance(program: Program, want: np.ndarray) -> float:
    share = rounding_share(program)
    return share * max(1024.0, float(np.abs(want).max())) if share else 0.0


@functools.cache
def _imported() -> dict[str, Any]:
    names: dict[str, Any] = {}
    exec(IMPORTS, names)
    return names


def _numpy_result(program: Program) -> np.ndarray | None:
    want = expected(program)
    if want is None:
        return None
    complex_dtype = "complex128" if program.dtype == "float64" else "complex64"
    return want.astype(complex_dtype if np.iscomplexobj(want) else getattr(jnp, program.dtype))


class Loaded:
    """A program's source, executed. `verify` also takes programs that differ from it in data and traced indices."""

    def __init__(self, program: Program):
        skip_before(first_release(program), "what this program uses")
        kinds = axis_kinds(program)
        self.program = program
        self.mesh = program.mesh.build(axis_types=axis_types(*kinds)) if kinds else program.mesh.build()
        self.names = {**_imported(), "mesh": self.mesh}
        exec(compile(definitions(program), "<program>", "exec"), self.names)
        self.unsharded = jax.jit(functools.partial(self.names["program"], sharded=False))
        self.result_spec: Any = program.result_spec

    def _context(self) -> Any:
        return typed_mesh_context(self.mesh) if self.program.explicit else contextlib.nullcontext()

    def trace(self, function: Callable | None = None) -> Any:
        """`function` takes the place of the program's own."""
        pairs = zip(self.names["args"], self.names["shardings"])
        shapes = [jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding) for array, sharding in pairs]
        with self._context():
            traced = jax.jit(function or self.names["program"], **self.names["options"]).trace(*shapes)
        if self.program.explicit:
            (self.result_spec,) = result_specs(traced)
        return traced

    def trace_or_refuse(self) -> Any:
        try:
            return self.trace()
        except Exception as error:
            may_refuse = type(error).__name__ in refusal_types(self.program)
            if (may_refuse and str(error)) or is_deliberate_refusal(str(error)):
                raise Refused(f"{type(error).__name__}: {error}") from error
            raise

    def compile(self, traced: Any) -> Any:
        try:
            with self._context():
                return traced.lower().compile()
        except Exception as error:
            may_refuse = type(error).__name__ == LATE_REFUSAL and LATE_REFUSAL in refusal_types(self.program)
            if may_refuse or is_deliberate_refusal(str(error)):
                raise Refused(f"{type(error).__name__}: {error}") from error
            if compiles_only() and not self._compiles_unsharded():
                raise SkipTest(LACKS_AN_OP) from None
            raise

    def _compiles_unsharded(self) -> bool:
        whole = NamedSharding(self.program.mesh.build(), PartitionSpec())
        shapes = [jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=whole) for array in self.names["args"]]
        with contextlib.suppress(Exception):
            return bool(self.unsharded.lower(*shapes).compile())
        return False

    def _on_one_device(self, arguments: list[Any]) -> np.ndarray:
        try:
            return np.asarray(self.unsharded(*arguments))
        except Exception as error:  # Its words are left out, so that no fault of sharding is taken to explain it.
            raise RuntimeError(f"the program raises {type(error).__name__} on one device") from error

    def verify(self, compiled: Any, program: Program) -> None:
        """Where programs are only compiled, values are left out."""
        if compiles_only():
            info = compiled.out_info
            want: Any
            got = want = jax.ShapeDtypeStruct(info.shape, info.dtype, sharding=compiled.output_shardings)
            tolerance = 0.0
        else:
            arguments = eval(arguments_source(program), self.names)
            want = _numpy_result(program)
            want = self._on_one_device(arguments) if want is None else want
            tolerance = _tolerance(program, want)
            with self._context():
                got = compiled(*jax.device_put(arguments, self.names["shardings"]))
        if program.mode == "mixed":  # The compiler places the Auto axes as it likes.
            check_values(got, want, tolerance, rounds=_has_inexact_op(program))
        else:
            check_array(got, want, program.mesh, self.result_spec, tolerance, rounds=_has_inexact_op(program))
        if program.local:
            check_collectives(compiled.as_text(), program.mesh, some=False)


@contextlib.contextmanager
def loaded(program: Program) -> Iterator[Loaded]:
    with configured(jax_enable_x64=program.x64):
        yield Loaded(program)


def check_program(program: Program) -> None:
    """Raises an `AssertionError` unless every device holds its block of the reference result. May raise `Refused`."""
    with loaded(program) as ready:
        ready.verify(ready.compile(ready.trace_or_refuse()), program)


def check_unsharded(program: Program) -> None:
    """Shows that the program runs on one device, and agrees with NumPy there."""
    with loaded(program) as ready:
        got, want = np.asarray(ready.unsharded(*ready.names["args"])), _numpy_result(program)
    if want is None:
        if not np.isfinite(got.astype(np.complex128)).all():
            raise WrongValue("on one device the program gives NaN or infinity")
    elif (got.shape, got.dtype) != (want.shape, want.dtype) or differs(got, want, _tolerance(program, want)).any():
        raise WrongValue(f"on one device the program gives {got!r}, but NumPy gives {want!r}")


def check_op_by_op(program: Program) -> None:
    """One device is the reference for a derivative, and it has faults too. Few of those give the same without jit."""
    with loaded(program) as ready:
        arguments = ready.names["args"]
        want = np.asarray(ready.unsharded(*arguments))
        got = np.asarray(ready.names["program"](*map(jnp.asarray, arguments), sharded=False))
    if differs(got, want, _tolerance(program, want)).any():
        raise WrongValue(f"on one device the program gives {want!r} under jit, but {got!r} op by op")
