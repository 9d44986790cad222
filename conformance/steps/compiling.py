"""Compiles a step without running it, and keeps what the compiler said."""

import contextlib
import itertools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from ..comparing.shards import subtrees
from ..compat import configured

_compiles = itertools.count(1000)


@dataclass(frozen=True)
class Value:
    """An argument or a result. `keys` is its pytree path, which starts with `args` or `out`."""

    keys: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: Any
    sharding: Any

    @property
    def path(self) -> str:
        return "".join(self.keys)


@dataclass(frozen=True)
class Compiled:
    inputs: list[Value]
    outputs: list[Value]
    jaxpr: Any
    executable: Any
    log: str


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | jax.ShapeDtypeStruct)


def _arrays(root: str, tree: Any, keep: Callable[[Any], bool] = _is_array) -> list[tuple[tuple[str, ...], Any]]:
    return [((root, *map(str, path)), leaf) for path, leaf in jax.tree_util.tree_leaves_with_path(tree) if keep(leaf)]


@contextlib.contextmanager
def _copy_of_stderr(into: list[str]) -> Iterator[None]:
    """XLA logs from C++. Another process does the copying, so that its last words survive an abort."""
    sys.stderr.flush()
    original = os.dup(2)
    with tempfile.NamedTemporaryFile("r", errors="replace") as copy:
        with subprocess.Popen(["tee", copy.name], stdin=subprocess.PIPE, stdout=original) as tee:
            assert tee.stdin is not None
            os.dup2(tee.stdin.fileno(), 2)
            try:
                yield
            finally:
                os.dup2(original, 2)
                os.close(original)
        into.append(copy.read())


def _abstract(leaf: Any) -> Any:
    """An array on one device is left for the compiler to place: jit would move it, or refuse it."""
    if not _is_array(leaf):
        return leaf
    sharding = getattr(leaf, "sharding", None)
    on_mesh = hasattr(sharding, "mesh") or (sharding is not None and len(sharding.device_set) > 1)
    if on_mesh:
        return leaf
    dtype = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
    weak = {"weak_type": True} if getattr(leaf, "weak_type", False) and hasattr(jax, "typeof") else {}
    return jax.ShapeDtypeStruct(leaf.shape, dtype, **weak)


def _trace(fn: Callable, args: tuple) -> tuple[Any, list[tuple[str, ...]]]:
    """Returns the traced function and the paths of its results."""
    if isinstance(fn, jax.stages.Wrapped):  # Already jitted: its own shardings, donations and static arguments count.
        traced = fn.trace(*args)
        return traced, [keys for keys, _ in _arrays("out", traced.out_info, lambda leaf: True)]
    leaves, structure = jax.tree.flatten(args)
    out_keys: list[tuple[str, ...]] = []

    def step(*arrays: Any) -> list[Any]:
        given = iter(arrays)
        results = _arrays(
            "out", fn(*jax.tree.unflatten(structure, [next(given) if _is_array(leaf) else leaf for leaf in leaves]))
        )
        out_keys[:] = [keys for keys, _ in results]
        return [result for _, result in results]

    return jax.jit(step).trace(*filter(_is_array, leaves)), out_keys


def _input_shardings(traced: Any, executable: Any, arrays: list[Any]) -> list[Any]:
    """What the compiler chose for each array. A jitted function also traces Python numbers, which are passed over."""
    infos, structure = jax.tree.flatten(traced.args_info)
    pairs = zip(infos, subtrees(structure, executable.input_shardings))
    return [next((sharding for info, sharding in pairs if info.shape == array.shape), None) for array in arrays]


def compile_step(fn: Callable, args: tuple) -> Compiled:
    traced, out_keys = _trace(fn, jax.tree.map(_abstract, args))
    lowered, log = traced.lower(), list[str]()
    # A compile that comes from a cache logs no warnings. This option does nothing, but is part of the cache's key.
    with configured(jax_enable_compilation_cache=False), _copy_of_stderr(log):
        executable = lowered.compile({"xla_dump_max_hlo_modules": next(_compiles)})
    given, jaxpr = _arrays("args", args), traced.jaxpr.jaxpr
    chosen = _input_shardings(traced, executable, [leaf for _, leaf in given])
    inputs = [
        Value(keys, leaf.shape, leaf.dtype, getattr(leaf, "sharding", None) or fallback)
        for (keys, leaf), fallback in zip(given, chosen)
    ]
    results = zip(out_keys, jaxpr.outvars, jax.tree.leaves(executable.output_shardings), strict=True)
    outputs = [Value(keys, variable.aval.shape, variable.aval.dtype, sharding) for keys, variable, sharding in results]
    return Compiled(inputs, outputs, jaxpr, executable, log[0])
