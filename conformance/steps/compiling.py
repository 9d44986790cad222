"""Compiles a step without running it, and keeps what the compiler said."""

import math
import tempfile
from dataclasses import dataclass
from typing import Any

import jax

from ..calls.call import Call, Keys, arrays_in
from ..comparing.shards import subtrees
from ..compat import configured
from ..compat.jaxprs import donated_arguments, donated_to_jit, opened
from ..compat.logs import copy_of_stderr
from ..compat.propagation import dump_options, read_dump


@dataclass(frozen=True)
class Value:
    """An argument or a result."""

    keys: Keys
    shape: tuple[int, ...]
    dtype: Any
    sharding: Any
    donated: bool = False

    @property
    def path(self) -> str:
        return "".join(self.keys)

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Compiled:
    """`dump` is the module with every value's layout, as the partitioner got it."""

    inputs: list[Value]
    outputs: list[Value]
    jaxpr: Any
    executable: Any
    log: str
    dump: str


def shape_of(array: Any) -> jax.ShapeDtypeStruct:
    """An array on one device is left for the compiler to place: jit would move it, or refuse it."""
    sharding = getattr(array, "sharding", None)
    on_mesh = hasattr(sharding, "mesh") or (sharding is not None and len(sharding.device_set) > 1)
    dtype = jax.dtypes.canonicalize_dtype(array.dtype, allow_extended_dtype=True)
    weak = {"weak_type": True} if getattr(array, "weak_type", False) and hasattr(jax, "typeof") else {}
    return jax.ShapeDtypeStruct(array.shape, dtype, sharding=sharding if on_mesh else None, **weak)


def _trace(call: Call) -> tuple[Any, list[Keys], list[bool]]:
    """Returns the traced function, the paths of its results, and whether each of its arguments is donated."""
    has_mesh = lambda leaf: hasattr(getattr(leaf, "sharding", None), "mesh")
    arrays = [leaf if has_mesh(leaf) else shape_of(leaf) for _, leaf in call.inputs]
    if call.has_own_jit:
        args, kwargs = call.with_arrays(arrays)
        traced = call.function.trace(*args, **kwargs)  # type: ignore[attr-defined]
        return (
            traced,
            [keys for keys, _ in arrays_in("out", traced.out_info, lambda leaf: True)],
            donated_to_jit(traced),
        )
    traced = jax.jit(call.flat).trace(*arrays)
    donated = donated_arguments(traced.jaxpr)
    return traced, call.out_keys, [position in donated for position in range(len(arrays))]


def _inputs(call: Call, traced: Any, executable: Any, donated: list[bool]) -> list[Value]:
    """A jitted function also traces Python numbers, which are passed over."""
    infos, structure = jax.tree.flatten(traced.args_info)
    compiled = zip(infos, subtrees(structure, executable.input_shardings), donated)
    values = []
    for keys, leaf in call.inputs:
        _, chosen, given_up = next((entry for entry in compiled if entry[0].shape == leaf.shape), (None, None, False))
        values.append(Value(keys, leaf.shape, leaf.dtype, getattr(leaf, "sharding", None) or chosen, given_up))
    return values


def compile_step(call: Call) -> Compiled:
    traced, out_keys, donated = _trace(call)
    lowered, log = traced.lower(), list[str]()
    # A compile that comes from a cache logs no warnings. The fresh folder's name is part of the cache's key.
    with tempfile.TemporaryDirectory() as folder:
        with configured(jax_enable_compilation_cache=False), copy_of_stderr(log):
            executable = lowered.compile(dump_options(folder))
        dump = read_dump(folder)
    jaxpr = opened(traced.jaxpr)
    results = zip(out_keys, jaxpr.outvars, jax.tree.leaves(executable.output_shardings), strict=True)
    outputs = [Value(keys, variable.aval.shape, variable.aval.dtype, sharding) for keys, variable, sharding in results]
    return Compiled(_inputs(call, traced, executable, donated), outputs, jaxpr, executable, log[0], dump)
