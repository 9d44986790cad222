"""The worker's side of a diagnosis: runs each op alone, in the layouts that it had and on its right operands.

Looking at an intermediate of the whole function would change what the compiler chooses, and can hide the fault.
"""

import contextlib
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from shardcheck.meshes.placement import Spec, divides, used_axes

from ...comparing.reference import Reference
from ...comparing.shards import check_values, is_key
from ...comparing.tolerances import is_float
from ...compat.jaxprs import Equation, bind, is_literal, jaxpr_of, name_of, uses_refs, walk
from ...compat.partitioned import can_stop_early, compile_if
from ...compat.propagation import Numbering, OpLayouts, dump_options, in_whole_axes, number_of, op_numbers, read_layouts
from ...compat.spellings import axis_kinds
from ...compat.unsharding import HAND_PARTITIONED, Unsharded
from ...isolation.server import ask
from ..faults import Fault
from ..outcomes import Outcome, outcome_of, outcome_of_call
from .subject import Subject, SubjectMaker
from .suspects import Specs, Suspect, suspect_at, traits_as_laid_out, with_parts_as_axes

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
        lowered = Numbering(subject.jaxpr).jitted(subject.jaxpr).lower(*subject.arguments)
        compile_now = lambda: lowered.compile(dump_options(folder))
        compile_if(lambda text: False, compile_now) if can_stop_early() else compile_now()
    return Outcome("pass")


def pinned_to(value: Any, spec: Spec | None, mesh: Any) -> Any:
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


def _key_of(equation: Equation) -> str:
    return repr((name_of(equation), equation.params, [variable.aval for variable in equation.invars]))


class _Found(BaseException):
    """Ends the replay. Nothing in jax may catch it."""


class _Replay(Unsharded):
    """Runs the function on one device, an op at a time, and beside each op its sharded twin."""

    def __init__(self, subject: Subject, layouts: dict[int, OpLayouts], cleared: Collection[int]):
        super().__init__()
        self.subject, self.layouts, self.cleared = subject, layouts, cleared
        self.numbers = op_numbers(subject.jaxpr)
        self._compiled: dict[str, Any] = {}  # Layers repeat their ops, so each distinct one is compiled once.

    def _once(self, key: str, make: Callable[[], Any]) -> Any:
        if key not in self._compiled:
            self._compiled[key] = make()
        return self._compiled[key]

    def apply(self, equation: Equation, operands: list[Any]) -> list[Any]:
        if uses_refs(equation):
            return super().apply(equation, operands)
        key = _key_of(equation)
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
        subject = self.subject
        context: Callable[[], Any]
        mesh_spec, specs = with_parts_as_axes(subject.mesh_spec, specs)
        if name_of(equation) not in HAND_PARTITIONED:
            apply, context, mesh = Unsharded().apply, contextlib.nullcontext, mesh_spec.build()
        else:
            apply, context, mesh = bind, subject.context, subject.mesh
            specs = in_whole_axes(subject.mesh_spec, specs[0]), in_whole_axes(subject.mesh_spec, specs[1])
        typed = "Explicit" in axis_kinds(mesh)

        def twin(*values: Any) -> list[Any]:
            if typed:
                return apply(equation, list(values))
            results = apply(equation, [pinned_to(value, spec, mesh) for value, spec in zip(values, specs[0])])
            return [pinned_to(result, spec, mesh) for result, spec in zip(results, specs[1])]

        def boundary(variable: Any, spec: Spec | None) -> Any:
            if typed:
                return NamedSharding(mesh, variable.aval.sharding.spec)
            fits = spec and not is_key(variable.aval) and divides(mesh_spec, variable.aval.shape, spec)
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


def _made_up_operands(equation: Equation) -> list[Any] | None:
    """None for an op whose integer operands must keep a promise, such as being unique."""
    avals, rng = [variable.aval for variable in equation.invars], np.random.default_rng(0)
    promises = equation.params.get("unique_indices") or equation.params.get("indices_are_sorted")
    takes_any_index = name_of(equation) in ("gather", "scatter-add") and not promises
    if not takes_any_index and not all(is_float(aval.dtype) for aval in avals):
        return None
    bound = min(avals[0].shape, default=1)
    draw = lambda aval: rng.standard_normal(aval.shape) if is_float(aval.dtype) else rng.integers(0, bound, aval.shape)
    given = zip(equation.invars, avals)
    return [np.asarray(variable.val if is_literal(variable) else draw(aval), aval.dtype) for variable, aval in given]


def wrong_op_with_trigger(make: SubjectMaker, folder: str, faults: Sequence[Fault]) -> tuple[Suspect, Outcome] | None:
    """Much cheaper than `first_wrong_op`: it tries only ops that trigger one of `faults`, and on made-up data."""
    subject = make()
    layouts = read_layouts(folder, subject.mesh_spec)
    replay, tried = _Replay(subject, layouts, ()), set()
    for number, place in enumerate(walk(subject.jaxpr)):
        if number not in layouts:
            continue
        equation, specs = place[-1], layouts[number].of(place[-1])
        key = _key_of(equation), repr(specs)
        if key in tried or not any(
            fault.is_triggered_by([traits_as_laid_out(place, subject.mesh_spec, specs)]) for fault in faults
        ):
            continue
        tried.add(key)
        if operands := _made_up_operands(equation):
            replay.place = place
            try:
                replay.apply(equation, operands)
            except _Found as found:
                if found.args[1].status == "fail":
                    return found.args[0], found.args[1]
    return None
