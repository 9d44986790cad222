"""The unsharded reference: replays a jaxpr on one device, so that no partitioner affects its result.

An op that only places a value becomes the identity, and any other op loses its sharding parameters. A
`custom_partitioning` becomes its plain body. A `shard_map` is simulated by one `vmap` for each manual axis: every
simulated device slices its own blocks out of the whole operands and runs the body, and the stacked results are joined
as `out_specs` says. A collective gathers its operand over the `vmap`, and is then computed from that stack by plain
array ops, since some of vmap's own rules for collectives are wrong.

The invariant is that the body sees the same blocks as on real devices. So the reference shares any mistake in the body,
and only another mesh can reveal such a mistake (checks/steps/across.py).
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..compat.spellings import is_ref
from .interpreter import Interpreter, bind
from .manual import Cuts, cuts_of, manual_axes, unreduced_of
from .reading import (
    CONSTRAINTS,
    CONTROL_FLOW,
    Equation,
    Place,
    collective_axes,
    inner_jaxprs,
    is_call,
    name_of,
    walk,
    walk_inside,
)

# They change where a value lives, or what its type says about that.
_PLACING = (
    *("sharding_constraint", "reshard", "mesh_cast", "layout_constraint", "device_put", "pvary", "pbroadcast"),
    *("vary_unreduced_cast", "reduced_vary_cast", "vary_unreduced_cast_p", "reduced_vary_cast_p", "preduced"),
)
_WATCHING = ("inspect_sharding", "debug_callback", "debug_print")
_SUMS = ("psum", "psum2", "psum_invariant", "unreduced_psum")
_GATHERS = ("all_gather", "all_gather_invariant", "all_gather_reduced")
_SCATTERS = ("reduce_scatter", "unreduced_reduce_scatter")
COLLECTIVES = (*_SUMS, *_GATHERS, *_SCATTERS, "pmax", "pmin", "ppermute", "all_to_all")
# Ops whose author, and not the compiler, says what each device does.
HAND_PARTITIONED = ("shard_map", "custom_partitioning")
# vmap draws other bits from an rbg key than a loop does, and runs these others only if their author says how.
_ONE_DEVICE_AT_A_TIME = ("rng_bit_generator", "pure_callback", "io_callback", "ffi_call", "pallas_call")
# vmap takes these with only some of their operands batched.
_PARTLY_BATCHED = ("ragged_dot", "bcoo_", "bcsr_", "coo_", "csr_", "spsolve")
_DRAWING = ("random_bits", "random_split", "random_fold_in", "random_gamma")


def _needs_a_loop(equation: Equation) -> bool:
    if name_of(equation) in _DRAWING:
        return "rbg" in str(equation.invars[0].aval.dtype)
    return name_of(equation) in _ONE_DEVICE_AT_A_TIME or name_of(equation).startswith(_PARTLY_BATCHED)


def _apply_unplaced(equation: Equation, operands: Sequence[Any]) -> list[Any]:
    """Apply an op with its sharding parameters set to None."""
    params = equation.params
    if name_of(equation) != "io_callback":
        return bind(equation, operands, {key: None if key.endswith("sharding") else params[key] for key in params})
    # The callback has been replaced by a stand-in, whose calls need no order.
    shapes = [jax.ShapeDtypeStruct(result.aval.shape, result.aval.dtype) for result in equation.outvars]
    return jax.pure_callback(params["callback"], shapes, *operands)


def collectives_in(jaxpr: Any) -> list[Place]:
    return [place for place in walk(jaxpr) if name_of(place[-1]) in COLLECTIVES]


def stays_sharded(equation: Equation) -> bool:
    """Return whether `Unsharded` cannot look into this primitive, although an op inside it asks for a layout."""
    if is_call(equation) or name_of(equation) in (*CONTROL_FLOW, *HAND_PARTITIONED):
        return False
    inside = [place[-1] for place in walk_inside((equation,))]
    return any(name_of(inner) in (*CONSTRAINTS, *HAND_PARTITIONED, "device_put") for inner in inside)


def takes_parts_of_a_sum(equation: Equation) -> bool:
    """Return whether this is a `shard_map` with unreduced values that one device cannot simulate reliably.

    With an unreduced operand, an unchecked body may depend on how the sum was split among the devices, which one device
    does not know. Results that are the parts of a maximum or a minimum are not simulated either.
    """
    if name_of(equation) != "shard_map":
        return False
    kinds = {getattr(spec, "unreduced_kind", None) for spec in equation.params.get("out_specs", ())}
    return any(unreduced_of(equation, "in")) or any(kind and kind.name != "sum" for kind in kinds)


def _joined(stacked: Any, cuts: Cuts, summed: Any, manual: Sequence[str]) -> Any:
    """Assemble a `shard_map`'s result from its blocks, which are stacked with one leading dimension per manual axis.

    The blocks are added up over the axes in `summed`. Where they are replicas, the first is taken.
    """
    used, labels = {axis for axes in cuts.values() for axis in axes}, list[Any](manual)
    for axis in manual:
        if axis not in used:
            at = labels.index(axis)
            stacked = (
                stacked.sum(at, stacked.dtype) if axis in summed else lax.index_in_dim(stacked, 0, at, keepdims=False)
            )
            labels.remove(axis)
    dims = range(stacked.ndim - len(labels))
    labels += dims
    groups = [[labels.index(label) for label in (*cuts.get(dim, ()), dim)] for dim in dims]
    shape = [math.prod(stacked.shape[at] for at in group) for group in groups]
    return stacked.transpose([at for group in groups for at in group]).reshape(shape)


class Unsharded(Interpreter):
    """Replays a jaxpr on one device, with its sharding removed and each `shard_map` simulated."""

    def __init__(self) -> None:
        super().__init__()
        self._manual: dict[str, tuple[int, Any]] = {}  # Inside shard_map: each axis's size, and this device's index.

    def literal(self, variable: Any) -> Any:
        return np.asarray(variable.val, variable.aval.dtype)  # jax's own remembers the mesh that it was made on.

    def constant(self, value: Any) -> Any:
        return np.asarray(value) if isinstance(getattr(value, "dtype", None), np.dtype) and not is_ref(value) else value

    def at_call_boundary(self, value: Any, sharding: Any) -> Any:
        return value

    def apply(self, equation: Equation, operands: list[Any]) -> list[Any]:
        name = name_of(equation)
        if name in _PLACING:
            return operands
        if name in _WATCHING or (name == "io_callback" and not equation.outvars):
            return []
        if name == "custom_partitioning":
            return self.run(inner_jaxprs(equation)[0], operands)
        if name == "shard_map":
            return self._shard_map(equation, operands)
        if name == "axis_index":
            return [self._rank(collective_axes(equation))]
        if name in COLLECTIVES:
            return [self._collective(equation, operand) for operand in operands]
        if self._manual and _needs_a_loop(equation):
            return jax.custom_batching.sequential_vmap(lambda *values: _apply_unplaced(equation, values))(*operands)
        return _apply_unplaced(equation, operands)

    def _rank(self, axes: Sequence[str]) -> Any:
        """Return the simulated device's index along these axes, as `lax.axis_index` does."""
        rank = jnp.int32(0)
        for axis in axes:
            rank = rank * self._manual[axis][0] + self._manual[axis][1]
        return rank

    def block(self, value: Any, cuts: Cuts) -> Any:
        """Slice the simulated device's block out of a whole operand."""
        for dim, axes in cuts.items():
            if axes:
                size = value.shape[dim] // math.prod(self._manual[axis][0] for axis in axes)
                value = lax.dynamic_slice_in_dim(value, self._rank(axes) * size, size, dim)
        return value

    def _part_of_sum(self, value: Any, unreduced: frozenset[str]) -> Any:
        """Return this device's part of an unreduced value. Any split is valid, so the first device gets all of it."""
        axes = [axis for axis in self._manual if axis in unreduced]
        return jnp.where(self._rank(axes) == 0, value, jnp.zeros_like(value)) if axes else value

    def body(self, equation: Equation, blocks: list[Any]) -> list[Any]:
        """Run the body of a `shard_map` on one device's blocks."""
        return self.run(equation.params["jaxpr"], blocks)

    def on_every_device(self, equation: Equation, operands: list[Any]) -> list[Any]:
        """Run `body` for every simulated device. Each result has one leading dimension for each manual axis."""
        manual, outside = manual_axes(equation), self._manual

        def over(axes: list[str]) -> list[Any]:
            if not axes:
                blocks = list(map(self.block, operands, cuts_of(equation, "in")))
                blocks = list(map(self._part_of_sum, blocks, unreduced_of(equation, "in")))
                return [jnp.asarray(result) for result in self.body(equation, blocks)]

            def on_device(place: Any) -> list[Any]:
                self._manual = {**self._manual, axes[0]: (manual[axes[0]], place)}
                return over(axes[1:])

            if manual[axes[0]] == 1:  # A vmap would double the time to trace.
                return [result[None] for result in on_device(np.int32(0))]
            return jax.vmap(on_device, axis_name=axes[0])(np.arange(manual[axes[0]], dtype="int32"))

        stacked = over(list(manual))
        self._manual = outside
        return stacked

    def _shard_map(self, equation: Equation, operands: list[Any]) -> list[Any]:
        stacked, manual = self.on_every_device(equation, operands), list(manual_axes(equation))
        summed = unreduced_of(equation, "out")
        return [_joined(*parts, manual) for parts in zip(stacked, cuts_of(equation, "out"), summed)]

    def _group(self, equation: Equation, value: Any) -> tuple[Any, Any]:
        """Return the stacked values of all devices in this device's group, and this device's index in the group."""
        axes = collective_axes(equation)
        rank = self._rank(axes)
        stack = jnp.where(rank >= 0, value, value)  # Some of vmap's collectives are wrong for an unbatched operand.
        for axis in reversed(axes):
            stack = lax.all_gather(stack, axis) if self._manual[axis][0] > 1 else stack[None]
        stack = stack.reshape(math.prod(stack.shape[: len(axes)]), *np.shape(value))
        if groups := equation.params.get("axis_index_groups"):
            own = [next(list(group) for group in groups if member in group) for member in range(len(stack))]
            return stack[jnp.array(own)[rank]], jnp.array([group.index(n) for n, group in enumerate(own)])[rank]
        return stack, rank

    def _collective(self, equation: Equation, value: Any) -> Any:
        """Compute this device's result of a collective with plain array ops."""
        name, params = name_of(equation), equation.params
        stack, rank = self._group(equation, value)
        my_part = lambda array, dim: jnp.stack(jnp.split(array, len(stack), dim))[rank]
        if name in _SUMS:
            positional = [axis + 1 for axis in params.get("axes", ()) if isinstance(axis, int)]
            return stack.sum((0, *positional), dtype=stack.dtype)
        if name in ("pmax", "pmin"):
            return stack.max(0) if name == "pmax" else stack.min(0)
        if name in _GATHERS:
            dim = params["all_gather_dimension"]
            return jnp.concatenate(list(stack), dim) if params["tiled"] else jnp.moveaxis(stack, 0, dim)
        if name in _SCATTERS:
            part = my_part(stack.sum(0, dtype=stack.dtype), params["scatter_dimension"])
            return part if params["tiled"] else part.squeeze(params["scatter_dimension"])
        if name == "all_to_all":
            return jnp.concatenate(list(my_part(stack, params["split_axis"] + 1)), params["concat_axis"])
        senders = {target: source for source, target in params["perm"]}
        sender = jnp.array([senders.get(place, -1) for place in range(len(stack))])[rank]
        return jnp.where(sender >= 0, stack[sender], jnp.zeros_like(value))
