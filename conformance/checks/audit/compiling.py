"""Compiles a step without running it, and keeps the compiler's log and dump."""

import math
import tempfile
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from ...compat import configured
from ...compat.spellings import entries_of, is_unreduced, unreduced_axes
from ...hlo.logs import copy_of_stderr
from ...hlo.propagation import dump_options, read_dump
from ...jaxpr.reading import donated_arguments, opened
from ...jaxpr.staging import donated_positions
from ...judging.shards import subtrees
from ..engine.call import is_array
from ..engine.paths import Keys
from ..engine.trace import Trace


@dataclass(frozen=True)
class Value:
    """One array among a step's arguments or results.

    `is_whole_by_type` says that its type is reduced or unreduced over an axis, so it cannot be split along that axis.
    """

    position: int
    keys: Keys
    shape: tuple[int, ...]
    dtype: Any
    sharding: Any
    donated: bool = False
    is_whole_by_type: bool = False

    @property
    def path(self) -> str:
        return "".join(self.keys)

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Compiled:
    """A compiled step. `dump` is the HLO module with every value's layout, as the partitioner received it."""

    inputs: list[Value]
    outputs: list[Value]
    jaxpr: Any
    executable: Any
    log: str
    dump: str


def _as_blocks(sharding: Any) -> Any:
    """Drop the unreduced axes from a sharding, because jax gives no shard bounds for the parts of a sum.

    Each part is as large as a replica would be.
    """
    spec = getattr(sharding, "spec", None)
    return sharding.update(spec=PartitionSpec(*entries_of(spec))) if unreduced_axes(spec) else sharding


def _is_typed_so(value: Any) -> bool:
    """Return whether a value's spec has reduced or unreduced axes."""
    spec = getattr(getattr(value, "sharding", None), "spec", None)
    return bool(unreduced_axes(spec) or getattr(spec, "reduced", None))


def _inputs(trace: Trace, lowered: Any, executable: Any) -> list[Value]:
    """Describe the step's array arguments. The Python numbers that a jitted function also traces are skipped."""
    donated = donated_positions(trace.params) if trace.has_own_jit else donated_arguments(trace.params["jaxpr"])
    chosen = subtrees(jax.tree.structure(lowered.args_info), executable.input_shardings)
    hoisted = [None] * (len(trace.arguments) - len(chosen))
    values = []
    for position, (keys, leaf, home) in enumerate(zip(trace.in_keys, trace.arguments, [*hoisted, *chosen])):
        if is_array(leaf):
            sharding = getattr(leaf, "sharding", None) or home
            values.append(
                Value(
                    position,
                    keys,
                    leaf.shape,
                    leaf.dtype,
                    _as_blocks(sharding),
                    position in donated,
                    _is_typed_so(leaf),
                )
            )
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
    outputs = []
    for position, (keys, variable, sharding) in enumerate(results):
        aval = variable.aval
        sharding = NamedSharding(sharding.mesh, aval.sharding.spec) if is_unreduced(aval) else sharding
        outputs.append(Value(position, keys, aval.shape, aval.dtype, _as_blocks(sharding), False, _is_typed_so(aval)))
    return Compiled(_inputs(trace, lowered, executable), outputs, jaxpr, executable, log[0], dump)
