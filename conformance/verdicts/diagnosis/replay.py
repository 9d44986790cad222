"""The worker's side of a diagnosis: runs each op alone, in the layouts that it had and on its right operands.

Looking at an intermediate of the whole function would change what the compiler chooses, and can hide the fault.
"""

import contextlib
import functools
from collections.abc import Callable, Collection
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from shardcheck.meshes.placement import Spec, divides, spec_of, used_axes

from ...comparing.reference import Reference
from ...comparing.shards import ShardingError, blocks_of, check_values, is_key
from ...compat.jaxprs import Equation, bind, jaxpr_of, name_of, uses_refs, walk
from ...compat.partitioned import can_stop_early, compile_if
from ...compat.propagation import Numbering, OpLayouts, dump_options, number_of, op_numbers, read_layouts
from ...compat.spellings import axis_kinds
from ...compat.unsharding import HAND_PARTITIONED, Unsharded
from ...isolation.server import ask
from ..outcomes import Outcome, outcome_of, outcome_of_call
from .subject import Subject, SubjectMaker
from .suspects import Specs, Suspect, suspect_at

REPLICAS_DISAGREE = "ReplicasDisagree"
# An op with no other parameters than these treats every element alike.
_ELEMENTWISE_PARAMS = {
    "accuracy",
    "new_dtype",
    "weak_type",
    "sharding",
    "out_sharding",
    "out_dtype",
    "y",
    "dst_sharding",
}


def observe_layouts(make: SubjectMaker, folder: str) -> Outcome:
    """Has the compiler write its choices to `folder`. Whatever the partitioner does next is of no interest."""
    subject = make()
    with subject.context(), contextlib.suppress(Exception):
        lowered = jax.jit(lambda *values: Numbering(subject.jaxpr).run(subject.jaxpr, values)).lower(*subject.arguments)
        compile_now = lambda: lowered.compile(dump_options(folder))
        compile_if(lambda text: False, compile_now) if can_stop_early() else compile_now()
    return Outcome("pass")


def _pinned(value: Any, spec: Spec | None, mesh: Any) -> Any:
    if spec is None or is_key(value):
        return value
    return lax.with_sharding_constraint(value, NamedSharding(mesh, PartitionSpec(*spec)))


def _needs_partitioning(equation: Equation, specs: tuple[Specs, Specs]) -> bool:
    variables = (*equation.invars, *equation.outvars)
    laid_out = {(v.aval.shape, spec) for v, spec in zip(variables, (*specs[0], *specs[1])) if v.aval.shape and spec}
    is_elementwise = len(laid_out) == 1 and set(equation.params) <= _ELEMENTWISE_PARAMS
    return any(used_axes(spec) for _, spec in laid_out) and not is_elementwise


def _replicas_disagree(result: Any) -> bool:
    copies: dict[str, set[bytes]] = {}
    for shard in result.addressable_shards:
        copies.setdefault(str(shard.index), set()).add(np.asarray(shard.data).tobytes())
    return any(len(distinct) > 1 for distinct in copies.values())


class _Found(BaseException):
    """Ends the replay. Nothing in jax may catch it."""


class _Replay(Unsharded):
    """Runs the function on one device, an op at a time, and beside each op its sharded twin."""

    def __init__(self, subject: Subject, layouts: dict[int, OpLayouts], cleared: Collection[int]):
        super().__init__()
        self.subject, self.layouts, self.cleared = subject, layouts, cleared
        self.numbers, self.auto_mesh = op_numbers(subject.jaxpr), subject.mesh_spec.build()
        self._compiled: dict[str, Any] = {}  # Layers repeat their ops, so each distinct one is compiled once.

    def _once(self, key: str, make: Callable[[], Any]) -> Any:
        if key not in self._compiled:
            self._compiled[key] = make()
        return self._compiled[key]

    def apply(self, equation: Equation, operands: list[Any]) -> list[Any]:
        if uses_refs(equation):
            return super().apply(equation, operands)
        key = repr((name_of(equation), equation.params, [variable.aval for variable in equation.invars]))
        with jax.disable_jit(False):
            plain = self._once(key, lambda: jax.jit(lambda *values: Unsharded().apply(equation, list(values))))
            results = plain(*operands)
            number = number_of(self.place, self.numbers)
            if number in self.layouts and number not in self.cleared and results:
                specs = self.layouts[number].of(equation)
                if name_of(equation) in HAND_PARTITIONED or _needs_partitioning(equation, specs):
                    self._try_twin(number, f"{key}{specs}", specs, operands, plain, results)
        return results

    def _twin(self, equation: Equation, specs: tuple[Specs, Specs]) -> Callable:
        subject, mesh = self.subject, self.auto_mesh
        if name_of(equation) not in HAND_PARTITIONED:
            apply, context = Unsharded().apply, contextlib.nullcontext
        else:
            apply, context, mesh = bind, subject.context, subject.mesh
        typed = "Explicit" in axis_kinds(mesh)

        def twin(*values: Any) -> list[Any]:
            if typed:
                return apply(equation, list(values))
            results = apply(equation, [_pinned(value, spec, mesh) for value, spec in zip(values, specs[0])])
            return [_pinned(result, spec, mesh) for result, spec in zip(results, specs[1])]

        def boundary(variable: Any, spec: Spec | None) -> Any:
            if typed:
                return NamedSharding(mesh, variable.aval.sharding.spec)
            fits = spec and not is_key(variable.aval) and divides(subject.mesh_spec, variable.aval.shape, spec)
            return NamedSharding(mesh, PartitionSpec(*spec) if fits and spec else PartitionSpec())

        # A hand-partitioned op's results are left where it puts them, so that replicas that disagree stay apart.
        pins = None if name_of(equation) == "shard_map" else list(map(boundary, equation.outvars, specs[1]))
        jitted, homes = jax.jit(twin, out_shardings=pins), list(map(boundary, equation.invars, specs[0]))

        def run(operands: list[Any]) -> list[Any]:
            placed = jax.device_put(operands, homes)
            with context():
                return jax.block_until_ready(jitted(*placed))

        return run

    def _try_twin(self, number: int, key: str, specs: Any, operands: list[Any], plain: Any, wanted: list[Any]) -> None:
        equation = self.place[-1]
        describe = functools.partial(suspect_at, self.place, number, self.subject.mesh_spec, specs, operands)
        if key not in self._compiled or name_of(equation) in HAND_PARTITIONED:
            ask(describe())  # In case this is the worker's last act.
        try:
            results = self._once(key, lambda: self._twin(equation, specs))(operands)
        except Exception as error:
            raise _Found(describe(), outcome_of(error)) from None
        if all(outcome_of_call(check_values, got, want).status == "pass" for got, want in zip(results, wanted)):
            return
        reference = Reference(jaxpr_of(plain.trace(*operands)), operands)
        for position, result in enumerate(results):
            comparison = reference.compare(position, result)
            if comparison.standing in ("wrong", "doubtful") and comparison.error:
                outcome = outcome_of(comparison.error)
                if name_of(equation) in HAND_PARTITIONED and _replicas_disagree(result):
                    outcome.error_type = REPLICAS_DISAGREE
                raise _Found(describe(), outcome)


def first_wrong_op(make: SubjectMaker, folder: str, cleared: Collection[int]) -> tuple[Suspect, Outcome] | None:
    """Asks its owner with each op that it is about to compile. The ops in `cleared` are passed over."""
    subject = make()
    replay = _Replay(subject, read_layouts(folder, subject.mesh_spec), cleared)
    try:
        with jax.disable_jit():  # Loops and branches then run in Python, so every trip is seen.
            replay.run(subject.jaxpr, subject.values)
    except _Found as found:
        return found.args[0], found.args[1]
    return None


class _PartlySharded(Unsharded):
    def __init__(self, subject: Subject, layouts: dict[int, OpLayouts], end: int):
        super().__init__()
        self.layouts, self.end = layouts, end
        self.numbers, self.mesh = op_numbers(subject.jaxpr), subject.mesh_spec.build()

    def apply(self, equation: Equation, operands: list[Any]) -> list[Any]:
        number = number_of(self.place, self.numbers)
        if number not in self.layouts or uses_refs(equation) or self._manual:
            return super().apply(equation, operands)
        specs: list[Any] = self.layouts[number].of(equation)[1]
        if number >= self.end:
            operands, specs = [_pinned(operand, (), self.mesh) for operand in operands], [()] * len(specs)
        return [_pinned(result, spec, self.mesh) for result, spec in zip(super().apply(equation, operands), specs)]


def compiled_ops(make: SubjectMaker, folder: str) -> list[int]:
    return sorted(read_layouts(folder, make().mesh_spec))


def try_sharded_up_to(make: SubjectMaker, folder: str, end: int) -> Outcome:
    """Runs the whole function with the ops before number `end` in their layouts, and the others replicated."""
    subject = make()
    interpreter = _PartlySharded(subject, read_layouts(folder, subject.mesh_spec), end)

    def placed(argument: Any, value: Any) -> Any:
        sharding = getattr(argument, "sharding", None)
        spec = sharding and spec_of(subject.mesh_spec, value.shape, blocks_of(sharding, value.shape))
        return jax.device_put(value, NamedSharding(interpreter.mesh, PartitionSpec(*spec or ())))

    def check() -> None:
        step = jax.jit(lambda *values: interpreter.run(subject.jaxpr, values))
        for number, result in enumerate(step(*map(placed, subject.arguments, subject.values))):
            comparison = subject.reference.compare(number, result)
            if comparison.standing == "wrong":
                raise comparison.error or ShardingError("wrong values")

    return outcome_of_call(check)


def describe_op(make: SubjectMaker, folder: str, number: int) -> Suspect:
    subject = make()
    place = list(walk(subject.jaxpr))[number]
    specs = read_layouts(folder, subject.mesh_spec)[number].of(place[-1])
    return suspect_at(place, number, subject.mesh_spec, specs, ())
