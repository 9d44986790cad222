"""Compiles a step without running it, and keeps what the compiler said."""

import math
import tempfile
from dataclasses import dataclass
from typing import Any

import jax

from ...compat import configured
from ...hlo.logs import copy_of_stderr
from ...hlo.propagation import dump_options, read_dump
from ...jaxpr.reading import donated_arguments, opened
from ...judging.shards import subtrees
from ..engine.call import is_array
from ..engine.paths import Keys
from ..engine.trace import Trace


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


def _inputs(trace: Trace, lowered: Any, executable: Any) -> list[Value]:
    """A jitted function also traces Python numbers, which are passed over."""
    if trace.has_own_jit:
        donated = {position for position, given_up in enumerate(trace.params["donated_invars"]) if given_up}
    else:
        donated = donated_arguments(trace.params["jaxpr"])
    chosen = subtrees(jax.tree.structure(lowered.args_info), executable.input_shardings)
    hoisted = [None] * (len(trace.arguments) - len(chosen))
    values = []
    for position, (keys, leaf, home) in enumerate(zip(trace.in_keys, trace.arguments, [*hoisted, *chosen])):
        if is_array(leaf):
            sharding = getattr(leaf, "sharding", None) or home
            values.append(Value(keys, leaf.shape, leaf.dtype, sharding, position in donated))
    return values


def compile_step(trace: Trace) -> Compiled:
    lowered, log = trace.lower(), list[str]()
    # A compile that comes from a cache logs no warnings. The fresh folder's name is part of the cache's key.
    with tempfile.TemporaryDirectory() as folder:
        with configured(jax_enable_compilation_cache=False), copy_of_stderr(log):
            executable = lowered.compile(dump_options(folder))
        dump = read_dump(folder)
    jaxpr = opened(trace.staged.jaxpr if trace.staged else trace.params["jaxpr"])  # With the types that the user sees.
    results = zip(trace.out_keys, jaxpr.outvars, jax.tree.leaves(executable.output_shardings), strict=True)
    outputs = [Value(keys, variable.aval.shape, variable.aval.dtype, sharding) for keys, variable, sharding in results]
    return Compiled(_inputs(trace, lowered, executable), outputs, jaxpr, executable, log[0], dump)
