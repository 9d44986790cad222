"""A call as jax has traced it. This is what goes to a worker, so that none of the user's Python runs there."""

import functools
import pickle
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import IO, Any

import jax

from ...compat.spellings import is_ref, is_unreduced, reduced, ref_contents
from ...jaxpr.reading import constants_in, size_in_bytes
from ...jaxpr.staging import (
    Params,
    as_compiled,
    as_jitted,
    hoisted_constants,
    params_of,
    refs_of,
    without_refs,
    without_static_arguments,
)
from ...workers.callbacks import Answers, callbacks_in
from ...workers.contexts import Contexts
from ...workers.pickling import LenientPickler, dump, pack
from ...workers.sending import Packed
from ...workers.trace_pickling import TracePickler, program_options
from .call import Call, arrays_in, is_array
from .paths import UPDATED, Keys


def _everything(leaf: Any) -> bool:
    return True


def _keys_of_closed_over(values: Sequence[Any]) -> list[Keys]:
    return [("closed over", f"[{number}]") for number in range(len(values))]


@dataclass
class Trace:
    """A traced function from `arguments` to a list of arrays.

    Attributes:
        params: The parameters of the jit around the function.
        arguments: The flat arguments. Each is an array, a Python number or a shape.
        has_own_jit: The jit is the user's own. Otherwise it is a plain one that adds nothing.
        caller: The traceback of the call.
        results: The results that the program itself got, if they were kept.
        answers: The stand-ins for the function's callbacks.
        staged: jax's own object for the trace, which is not sent to a worker.
        retraces: The same step traced for other meshes, if that is needed.
    """

    name: str
    params: Params
    arguments: list[Any]
    in_keys: list[Keys]
    out_keys: list[Keys]
    has_own_jit: bool = True
    contexts: Contexts = field(default_factory=Contexts.of_meshes)
    caller: Any = None
    results: list[Any] | None = None
    answers: list[Answers] = field(default_factory=list)
    staged: Any = None
    retraces: Any = None

    @property
    def in_paths(self) -> list[str]:
        return ["".join(keys) for keys in self.in_keys]

    @property
    def out_paths(self) -> list[str]:
        return ["".join(keys) for keys in self.out_keys]

    @functools.cached_property
    def callbacks(self) -> list[tuple[Any, Answers]]:
        return callbacks_in(self.params["jaxpr"])

    @property
    def nbytes(self) -> int:
        """The total size of the arguments, and of the arrays that the function closes over."""
        jaxpr = self.params["jaxpr"]
        constants = {id(constant): getattr(constant, "nbytes", 0) for constant in constants_in(jaxpr)}
        return sum(map(size_in_bytes, jaxpr.jaxpr.invars)) + sum(constants.values())

    def lower(self) -> Any:
        return (self.staged or as_jitted(self.params).trace(*self.arguments)).lower()

    def of_shapes(self) -> "Trace":
        """Return this trace with shapes in place of its arrays, which is enough to compile it."""
        return replace(self, arguments=[shape_of(value) if is_array(value) else value for value in self.arguments])

    def without_refs(self) -> "Trace":
        """Return an equivalent trace in which each ref is an array argument, and its new contents a further result."""
        refs = refs_of(self.params, self.arguments)
        if not refs:
            return self
        given = [keys for keys, argument in zip(self.in_keys, self.arguments) if is_ref(argument)]
        closed_over = refs[len(given) :]
        closed_keys = _keys_of_closed_over(closed_over)
        arrays = [ref_contents(value) if is_ref(value) else value for value in (*self.arguments, *closed_over)]
        staged = jax.jit(without_refs(self.params, self.arguments)).trace(*arrays)
        return replace(
            self,
            params=params_of(staged),
            arguments=arrays,
            in_keys=[*self.in_keys, *closed_keys],
            out_keys=[*self.out_keys, *((*keys, UPDATED) for keys in (*given, *closed_keys))],
            has_own_jit=False,
            staged=staged,
        )

    def to_send(self) -> "Trace":
        """Return this trace in the form that is pickled for a worker."""
        arguments = list(map(as_compiled, self.arguments, self.params["jaxpr"].in_avals))
        return replace(self, arguments=arguments, answers=[answers for _, answers in self.callbacks], staged=None)

    def write(self, file: IO[bytes]) -> None:
        dump(self.to_send(), TracePickler(file, self.callbacks), by_value=True, what="its trace")

    def pack_callbacks(self) -> None:
        """Pickle the callbacks themselves. The worker has to call them if no real call has recorded their answers."""
        for callback, answers in self.callbacks:
            answers.function = pack(callback, True, "a callback of the step", LenientPickler)

    def packed(self) -> Packed:
        self.pack_callbacks()
        pickler = functools.partial(TracePickler, callbacks=self.callbacks)
        return Packed(self.name, pack(self.to_send(), True, "the step", pickler), program_options())

    def write_ending(self, file: IO[bytes], results: Sequence[Any] | None) -> None:
        """Write what the real call has added to the trace: its results, and what its callbacks returned."""
        TracePickler(file).dump((results, [answers.given for _, answers in self.callbacks]))

    def read_ending(self, file: IO[bytes]) -> None:
        self.results, given = pickle.load(file)
        for answers, pairs in zip(self.answers, given, strict=True):
            answers.given = pairs


def is_a_placement(sharding: Any) -> bool:
    """Return whether a sharding is on a mesh or on several devices, and not just where jax happened to put an array."""
    return hasattr(sharding, "mesh") or (sharding is not None and len(sharding.device_set) > 1)


def shape_of(array: Any) -> jax.ShapeDtypeStruct:
    """Return an array's shape and dtype, with its sharding if that `is_a_placement`.

    Any other array is left for the compiler to place, since jit would move it or reject it.
    """
    sharding = getattr(array, "sharding", None)
    dtype = jax.dtypes.canonicalize_dtype(array.dtype, allow_extended_dtype=True)
    weak = {"weak_type": True} if getattr(array, "weak_type", False) and hasattr(jax, "typeof") else {}
    return jax.ShapeDtypeStruct(array.shape, dtype, sharding=sharding if is_a_placement(sharding) else None, **weak)


def _to_trace_with(array: Any) -> Any:
    is_kept = hasattr(getattr(array, "sharding", None), "mesh") or getattr(array, "weak_type", False)
    return array if is_kept else shape_of(array)


def _through_own_jit(call: Call, arrays: Sequence[Any]) -> Trace | None:
    """Trace a jitted function through its own jit, which keeps its shardings, donations and static arguments.

    Return None if jax flattens the arguments or results differently than shardcheck does, as for a user's own type.
    """
    args, kwargs = call.with_arrays(arrays)
    staged = call.function.trace(*args, **kwargs)  # type: ignore[attr-defined]
    dynamic_args, dynamic_kwargs = without_static_arguments(call.function, call.args, call.kwargs)
    hoisted = hoisted_constants(staged)
    inputs = list(zip(_keys_of_closed_over(hoisted), hoisted))
    inputs += arrays_in("args", dynamic_args, _everything) + arrays_in("kwargs", dynamic_kwargs, _everything)
    out_keys = [keys for keys, _ in arrays_in("out", staged.out_info, _everything)]
    params = params_of(staged)
    if (len(inputs), len(out_keys)) != (len(params["in_shardings"]), len(params["out_shardings"])):
        return None
    arguments, in_keys = [value for _, value in inputs], [keys for keys, _ in inputs]
    return Trace(call.name, params, arguments, in_keys, out_keys, staged=staged)


def trace_of(call: Call, summed: bool = False) -> Trace:
    """Trace a call under the current contexts. jax does not trace a jitted function again for the same shapes.

    With `summed`, an unreduced result is returned with its parts added up.
    """
    in_keys, arguments = [keys for keys, _ in call.inputs], [value for _, value in call.inputs]
    arrays = list(map(_to_trace_with, arguments))
    trace = _through_own_jit(call, arrays) if call.has_own_jit else None
    if trace is None or (summed and any(map(is_unreduced, trace.staged.jaxpr.out_avals))):
        staged = jax.jit(lambda *values: [reduced(x) if summed else x for x in call.flat(*values)]).trace(*arrays)
        hoisted = hoisted_constants(staged)
        in_keys = [*_keys_of_closed_over(hoisted), *in_keys]
        trace = Trace(
            call.name, params_of(staged), [*hoisted, *arguments], in_keys, call.out_keys, False, staged=staged
        )
    return trace.without_refs()
