"""The worker's side of a diagnosis: runs each op alone, in the layouts that it had and on correct operands.

Looking at an intermediate of the whole function would change what the compiler chooses, and can hide the fault.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from shardcheck.meshes.placement import Spec, divides, used_axes

from ...compat.spellings import axis_kinds
from ...faults.known import Fault
from ...faults.outcomes import Outcome, outcome_of
from ...hlo.partitioned import can_stop_early, compile_if
from ...hlo.propagation import dump_options
from ...jaxpr.interpreter import bind
from ...jaxpr.reading import Equation, is_key, jaxpr_of, name_of, uses_refs
from ...jaxpr.unsharding import HAND_PARTITIONED, Unsharded
from ...judging.allowances import one_op_rounding
from ...judging.judge import bits_of, check_values
from ...judging.shards import disagreeing_replicas, passes
from ...workers.server import ask
from ..engine.comparison import Reason, compare
from ..engine.reference import Reference
from ..engine.session import traced
from ..engine.traced import TracedCall
from .layouts import Numbering, in_whole_axes, number_of, op_numbers, read_layouts
from .suspects import Specs, Suspect, suspect_at, with_disagreeing_replicas, with_parts_as_axes

# An op with no other parameters than these treats every element alike.
_ELEMENTWISE_PARAMS = re.compile("accuracy|new_dtype|weak_type|out_dtype|y|(out_|dst_)?sharding")


def observe_layouts(layout: Any, folder: str) -> Outcome:
    """Make the compiler dump the layouts that it chooses to `folder`.

    Errors are ignored, because the caller only needs the dump, and checks whether it was written.
    """
    call = traced(layout)
    with call.context(), contextlib.suppress(Exception):
        lowered = Numbering(call.jaxpr).jitted(call.jaxpr).lower(*call.arguments)
        compile_now = lambda: lowered.compile(dump_options(folder))
        compile_if(lambda text: False, compile_now) if can_stop_early() else compile_now()
    return Outcome("pass")


def pinned_to(value: Any, spec: Spec | None, mesh: Any) -> Any:
    """Constrain a value to a spec. Keys, and values whose spec is None, are returned unchanged."""
    if spec is None or is_key(value):
        return value
    return lax.with_sharding_constraint(value, NamedSharding(mesh, PartitionSpec(*spec)))


def _needs_partitioning(equation: Equation, specs: tuple[Specs, Specs]) -> bool:
    """Return whether an op has a split operand or result, and is not just elementwise in a single layout."""
    variables = (*equation.invars, *equation.outvars)
    laid_out = {(v.aval.shape, spec) for v, spec in zip(variables, (*specs[0], *specs[1])) if v.aval.shape and spec}
    is_elementwise = len(laid_out) == 1 and all(map(_ELEMENTWISE_PARAMS.fullmatch, equation.params))
    return any(used_axes(spec) for _, spec in laid_out) and not is_elementwise


def _is_plainly_right(result: Any, want: Any) -> bool:
    """Compare with a fixed tolerance, which saves compiling a reference for most ops."""
    result, want = bits_of(result), np.asarray(bits_of(want))
    if result.shape != want.shape or disagreeing_replicas(result):
        return False
    return passes(check_values, result, want, one_op_rounding(want))


def _key_of(equation: Equation) -> str:
    return repr((name_of(equation), equation.params, [variable.aval for variable in equation.invars]))


class _Found(BaseException):
    """Ends the replay. Nothing in jax may catch it."""


class _Replay(Unsharded):
    """Runs the function on one device, an op at a time, and also runs each op sharded."""

    def __init__(self, call: TracedCall, folder: str, cleared: Collection[int], known: Sequence[Fault]):
        super().__init__()
        self.call, self.cleared, self.known = call, cleared, known
        self.layouts, self.numbers = read_layouts(folder, call.mesh_spec), op_numbers(call.jaxpr)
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
                    self._try_sharded(number, f"{key}{specs}", specs, operands, plain, results)
        return results

    def _sharded_op(self, equation: Equation, specs: tuple[Specs, Specs]) -> Callable:
        """Return a function that runs one op alone, with its operands and results in these specs."""
        call = self.call
        context: Callable[[], Any]
        mesh_spec, specs = with_parts_as_axes(call.mesh_spec, specs)
        if name_of(equation) not in HAND_PARTITIONED:
            apply, context, mesh = Unsharded().apply, contextlib.nullcontext, mesh_spec.build()
        else:
            apply, context, mesh = bind, call.context, call.mesh
            specs = in_whole_axes(call.mesh_spec, specs[0]), in_whole_axes(call.mesh_spec, specs[1])
        typed = "Explicit" in axis_kinds(mesh)

        def sharded(*values: Any) -> list[Any]:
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
        jitted, homes = jax.jit(sharded, out_shardings=pins), list(map(boundary, equation.invars, specs[0]))

        def run(operands: list[Any]) -> list[Any]:
            placed = jax.device_put(operands, homes)
            with context():
                return jax.block_until_ready(jitted(*placed))

        return run

    def _try_sharded(
        self, number: int, key: str, specs: Any, operands: list[Any], plain: Any, wanted: list[Any]
    ) -> None:
        """Run the current op sharded, and report it if it fails or differs from `wanted`, its single-device results."""
        equation = self.place[-1]
        describe = functools.partial(suspect_at, self.call, self.place, number, specs, operands)
        if key not in self._compiled or name_of(equation) in HAND_PARTITIONED:
            ask(describe())  # Tell the owner first, in case the op aborts the worker.
        try:
            results = self._once(key, lambda: self._sharded_op(equation, specs))(operands)
        except Exception as error:
            self._report(describe(), outcome_of(error))
            return
        if all(map(_is_plainly_right, results, wanted)):
            return
        alone = TracedCall(jaxpr_of(plain.trace(*operands)), operands, None)
        leaves = compare(results, Reference.of(alone), traced=None)
        errors = [leaf.error for leaf in leaves if leaf.error and leaf.is_beyond_usual_rounding]
        if not errors:
            return

        def goes_wrong_on(others: list[Any]) -> bool:
            return not all(map(_is_plainly_right, self._compiled[key](others), plain(*others)))

        suspect = describe(goes_wrong_on)
        disagreeing = [at for at, leaf in enumerate(leaves) if leaf.reason is Reason.REPLICAS]
        if disagreeing and name_of(equation) in HAND_PARTITIONED:
            suspect = with_disagreeing_replicas(suspect, self.call, self.place, disagreeing)
        self._report(suspect, outcome_of(errors[0]))

    def _report(self, suspect: Suspect, outcome: Outcome) -> None:
        """End the replay with this op, unless one of the `known` faults explains its failure."""
        if suspect.known_fault(outcome, self.known) is None:
            raise _Found(suspect, outcome)


def first_wrong_op(
    layout: Any, folder: str, cleared: Collection[int], known: Sequence[Fault]
) -> tuple[Suspect, Outcome] | None:
    """Return the first op that goes wrong when it is run alone, with its outcome, or None if no op does.

    It skips the ops whose numbers are in `cleared`, and those whose failure one of the `known` faults explains. Each op
    is sent to the worker's owner before it is compiled, so that the owner can name it after an abort.
    """
    call = traced(layout)
    replay = _Replay(call, folder, cleared, known)
    try:
        with jax.disable_jit():  # Loops and branches then run in Python, so every iteration is seen.
            replay.run(call.jaxpr, call.values)
    except _Found as found:
        return found.args[0], found.args[1]
    return None
