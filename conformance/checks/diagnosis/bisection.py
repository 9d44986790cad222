"""The worker's side of the bisection for a fault that needs several ops: runs a call with only some ops sharded."""

import contextlib
import functools
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from shardcheck.meshes.placement import spec_of

from ...faults.known import Fault
from ...faults.matching import fitting
from ...faults.outcomes import Outcome, outcome_of_call
from ...jaxpr.reading import Equation, uses_refs, walk
from ...jaxpr.replicating import Replicating
from ...jaxpr.unsharding import Unsharded
from ...judging.errors import ShardingError
from ...judging.judge import blocks_of
from ..engine.comparison import Verdict, compare
from ..engine.reference import Reference
from ..engine.session import traced
from ..engine.traced import TracedCall
from .layouts import OpLayouts, in_whole_axes, number_of, op_numbers, read_layouts
from .replay import pinned_to
from .suspects import Suspect, describer_of, suspect_at


class _PartlySharded(Unsharded):
    """Replays a call with the ops before number `end` pinned to their layouts, and the later ones replicated."""

    def __init__(self, call: TracedCall, layouts: dict[int, OpLayouts], end: int):
        super().__init__()
        self.layouts, self.end, self.mesh_spec = layouts, end, call.mesh_spec
        self.numbers, self.mesh = op_numbers(call.jaxpr), call.mesh_spec.build()

    def apply(self, equation: Equation, operands: list[Any]) -> list[Any]:
        number = number_of(self.place, self.numbers)
        if number not in self.layouts or uses_refs(equation) or self._manual:
            return super().apply(equation, operands)
        specs: list[Any] = in_whole_axes(self.mesh_spec, self.layouts[number].of(equation)[1])
        if number >= self.end:
            operands, specs = [pinned_to(operand, (), self.mesh) for operand in operands], [()] * len(specs)
        return [pinned_to(result, spec, self.mesh) for result, spec in zip(super().apply(equation, operands), specs)]


_reference = functools.lru_cache(maxsize=1)(Reference.of)


def compiled_ops(layout: Any, folder: str) -> list[int]:
    """Return the numbers of the ops that appear in the compiler's dump in `folder`."""
    return sorted(read_layouts(folder, traced(layout).mesh_spec))


def try_sharded_up_to(layout: Any, folder: str, end: int, pinned: bool) -> Outcome:
    """Run the whole function with the ops before number `end` sharded, and the others replicated.

    If `pinned`, the sharded ops keep the layouts from the dump. Otherwise the compiler chooses their layouts anew.
    """
    call = traced(layout)
    if pinned:
        return _try(call, _PartlySharded(call, read_layouts(folder, call.mesh_spec), end))
    numbers = op_numbers(call.jaxpr)
    return _try(call, Replicating(lambda place: number_of(place, numbers) >= end, call.mesh))


def is_fixed_by_replicating(layout: Any, fault: Fault) -> bool:
    """Return whether the function has ops with the fault's trigger, and is correct once just those are replicated."""
    call = traced(layout)
    describer = describer_of(call)
    chosen = {id(place[-1]) for place in describer.places if fitting([fault], operations=[describer.traits_of(place)])}
    return bool(chosen) and _try(call, Replicating(lambda place: id(place[-1]) in chosen, call.mesh)).status == "pass"


def _try(call: TracedCall, interpreter: _PartlySharded | Replicating) -> Outcome:
    """Run the call as `interpreter` rewrites it, and compare the results with the reference."""
    pinned = isinstance(interpreter, _PartlySharded)

    def placed(argument: Any, value: Any) -> Any:
        sharding = getattr(argument, "sharding", None)
        spec = sharding and spec_of(call.mesh_spec, value.shape, blocks_of(sharding, value.shape))
        return jax.device_put(value, NamedSharding(interpreter.mesh, PartitionSpec(*spec or ())))

    def check() -> None:
        step = jax.jit(lambda *flat: interpreter.run(call.jaxpr, flat)) if pinned else interpreter.jitted(call.jaxpr)
        arguments = list(map(placed, call.arguments, call.values))
        with contextlib.nullcontext() if pinned else call.context():
            results = step(*arguments)
        for leaf in compare(results, _reference(call), traced=None):
            if leaf.verdict is Verdict.WRONG:
                raise leaf.error or ShardingError("wrong values")

    return outcome_of_call(check)


def describe_op(layout: Any, folder: str, number: int) -> Suspect:
    call = traced(layout)
    place = list(walk(call.jaxpr))[number]
    specs = read_layouts(folder, call.mesh_spec)[number].of(place[-1])
    return suspect_at(call, place, number, specs, ())
