"""Each workaround for a known wrong value works on a program that triggers the fault."""

import functools
import itertools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest
from jax import lax
from jax.sharding import PartitionSpec as P

from shardcheck.cases.common import aligned, on_three_devices
from shardcheck.cases.test_callbacks import CALLS
from shardcheck.cases.test_findings import PROGRAMS
from shardcheck.cases.test_varying import BRANCHES
from shardcheck.compat import library, need, shard_map, since, skip_before, typed_mesh_context
from shardcheck.generators.programs.model import Input, Program, Step
from shardcheck.meshes import parse_mesh
from shardcheck.meshes.placement import ways
from shardcheck.suite import Suite, case, program_case, several_axes

# For each fault, a program of the family `findings` that triggers it.
FOUND = {
    "strided-slice-wrong-value": "strided_slice_value",
    "max-pool-gradient": "max_pool_gradient",
    "max-pool-tangent-wrong-value": "max_pool_tangent_value",
    "grouped-conv-gradient": "grouped_conv_gradient",
    "grouped-conv-wrong-value": "grouped_conv_value",
    "dilated-conv-gradient": "dilated_conv_gradient",
    "padded-conv-gradient": "padded_conv_gradient",
    "strided-conv-wrong-value": "cropped_conv_value",
    "pad-wrong-value": "pad_interior_value",
    "padded-window-wrong-value": "padded_window",
    "matmul-gradient": "matmul_gradient",
    "pointwise-conv-wrong-value": "pointwise_conv_value",
    "gather-scatter-wrong": "sort_slice_gradient",
}
FAULTY = {fault: PROGRAMS[name] for fault, name in FOUND.items()}
FAULTY["contraction-wrong-value"] = Program(
    parse_mesh("2x3x2"),
    (Input((6, 12, 12), (None, "x", "z")), Input((12, 6, 12), (None, None, "z"))),
    (Step("einsum", (0, 1), {"formula": "ijk,kiz->jkz"}, (None, None, "z")),),
    out=None,
)
FAULTY["three-dim-contraction"] = Program(
    parse_mesh("2x2"),
    (Input((2, 2, 2), (None, "x", "y")), Input((2, 2, 2), ("y", "x", None))),
    (Step("einsum", (0, 1), {"formula": "ijk,ijk->"}),),
)
FAULTY["negative-pad-concatenate"] = Program(
    parse_mesh("3"),
    (Input((3,), placed=("x",)),),
    (
        *(Step("pad_negative", (0,), {"widths": (widths,), "value": 0}) for widths in ((-2, 0, 0), (0, -1, 0))),
        Step("concatenate", (1, 2), {"axis": 0}),
        *(Step("pad_negative", (0,), {"widths": (widths,), "value": 0}) for widths in ((-1, 0, 0), (0, -2, 0))),
        Step("concatenate", (4, 5), {"axis": 0}),
        Step("add", (3, 6)),
    ),
    out=("x",),
)


def with_whole_operands(program):
    """Each op gets replicated operands and gives a replicated result, which is then laid out as before."""
    steps, renumbered = [], list(range(len(program.inputs)))
    latest = lambda: len(program.inputs) + len(steps) - 1
    for step in program.steps:
        operands = []
        for number in step.args:
            steps.append(Step("constrain", (renumbered[number],), spec=()))
            operands.append(latest())
        steps.append(replace(step, args=tuple(operands), spec=()))
        steps.append(Step("constrain", (latest(),), spec=step.spec))
        renumbered.append(latest())
    return replace(program, steps=tuple(steps))


def faulty_on(mesh, full):
    return {fault: program for fault, program in FAULTY.items() if program.mesh == mesh}


class Workarounds(Suite):
    @program_case(meshes=sorted({program.mesh.name for program in FAULTY.values()}), each=faulty_on)
    def test_replicated(self, mesh, program):
        """An op whose operands and result are constrained to be replicated is correct."""
        return with_whole_operands(program)

    @on_three_devices
    def test_clipped_start(self, on):
        """clamped-update-dropped, clamped-read-wrong: a start that is clipped first reads and writes the last rows."""
        x, spec = on.counting(2 * on.mesh.size), P(on.axes)

        def last_two_negated(a, start):
            start = jnp.clip(start, 0, len(a) - 2)
            return on.constrain(lax.dynamic_update_slice(a, -lax.dynamic_slice(a, [start], [2]), [start]), spec)

        self.assertSharded(on.run(last_two_negated, on.put(x, spec), np.int32(99)), np.append(x[:-2], -x[-2:]), spec)

    @on_three_devices
    def test_varying_before_the_branch(self, on):
        """cond-varying-gradient, cond-result-replicated: a value cast to varying first has the correct gradient."""
        skip_before("0.6.1", "jax.shard_map")

        def gradient_through(branch):
            def body(w):
                w = need("jax.lax.pcast")(w, on.axes, to="varying") if since("0.8.2") else lax.pvary(w, on.axes)
                return branch(lax.axis_index(on.axes), lambda v: 10 * v, lambda v: -v, w)

            return on.run(jax.grad(lambda w: shard_map(body, on.mesh, P(), P(on.axes))(w).sum()), on.counting(2))

        for branch in BRANCHES.values():
            self.assertValues(gradient_through(branch), np.full(2, 11.0 - on.mesh.size, "float32"))

    @on_three_devices
    def test_sparse_without_the_check(self, on):
        """sparse-gradient-summed: with check_vma=False, each device keeps its own sparse gradient."""
        skip_before("0.6.1", "jax.shard_map")
        library("scipy", "1.11")
        sparse, x, spec = need("jax.experimental.sparse"), on.counting(on.mesh.size), P(on.axes)
        body = lambda a: sparse.grad(lambda m: m.todense().sum() * a[0])(sparse.BCOO.fromdense(a, nse=1)).data
        self.assertSharded(on.run(shard_map(body, on.mesh, spec, spec, check=False), on.put(x, spec)), x, spec)

    @on_three_devices
    def test_constrained_answer(self, on):
        """callback-answer-on-one-device: a callback's result that is constrained reaches every device."""
        on.require_values()
        on.require_one_process("only one of them would make the call")
        x = on.counting(on.mesh.size)
        for call in (CALLS["pure"], CALLS["io"]):
            with typed_mesh_context(on.mesh):
                result = on.run(lambda a, call=call: on.constrain(call(np.negative, a), P()), on.put(x, P()))
            self.assertSharded(result, -x, P())

    @on_three_devices
    def test_copied_source(self, on):
        """device-put-aliases-numpy: later writes to a NumPy array do not reach the shards of its copy."""
        on.require_values()
        x = on.counting(on.mesh.size, 1024)
        options = {"may_alias": False} if since("0.4.34") else {}
        for spec in (P(on.axes), P()):
            source = aligned(x)
            placed = jax.block_until_ready(jax.device_put(source.copy(), on.sharding(spec), **options))
            source += 1
            self.assertSharded(placed, x, spec)

    @case(modes=["jit"], meshes=["3x2p"], where=several_axes)
    def test_axes_in_mesh_order(self, on):
        """ppermute-axis-order: ppermute numbers devices correctly over a tuple of axes in the mesh's own order."""
        for axes in itertools.combinations(on.axes, 2):
            size, spec = ways(on.mesh_spec, axes), P(axes)
            shift = functools.partial(lax.ppermute, axis_name=axes, perm=[(i, (i + 1) % size) for i in range(size)])
            x = on.counting(size, 2)
            self.assertSharded(on.run(shard_map(shift, on.mesh, spec, spec), x), np.roll(x, 1, 0), spec)


if __name__ == "__main__":
    absltest.main()
