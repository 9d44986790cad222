"""Common ops give NumPy's result under constraints, also with the index patterns that have failed before."""

import dataclasses
import itertools
import math

from absl.testing import absltest

from shardcheck.generators.programs.generate import one_op_program
from shardcheck.generators.programs.model import Index, Input, Program, Step, Transform
from shardcheck.generators.programs.ops import OPS
from shardcheck.meshes import CATALOGUE
from shardcheck.suite import Suite, program_case, several_axes

FORMS = (("even", False), ("uneven", False), ("even", True), ("uneven", True))
# An op's place here decides which forms the default run gives it. The family `primitives` takes the remaining ops.
ROTATION = """
    constrain increment negate add multiply maximum where broadcast_subtract iota transpose reshape flatten broadcast
    flip tile repeat roll dynamic_roll tril diagonal concatenate stack slice dynamic_slice dynamic_update_slice pad
    pad_negative pad_interior pad_mode take take_fill take_along_axis gather_points scatter_add scatter_max scatter_set
    sum max min all argmax argmin cumsum cummax associative_scan scan_rows cond sort argsort sort_by top_k matmul
    einsum conv grouped_conv window_sum window_max fft ifft rfft fft2 random_bits psum all_gather ppermute axis_index
""".split()  # noqa: SIM905


def op_forms(grad):
    """By default each op takes one form on each mesh, in rotation. --full takes every form, with more draws."""

    def table(mesh, full):
        turn, forms = CATALOGUE.index(mesh) if mesh in CATALOGUE else 0, {}
        for number, name in enumerate(ROTATION):
            for place, (split, is_grad) in enumerate(FORMS):
                if is_grad == grad and not (grad and OPS[name].has("flat")) and (full or (number + turn) % 4 == place):
                    for seed in range(2 if full else 1):
                        forms[f"{name}-{split}-{seed}"] = name, split == "even", seed
        return forms

    return table


def wide_ops(mesh, full):
    turn = CATALOGUE.index(mesh) if mesh in CATALOGUE else 0
    return [name for number, name in enumerate(ROTATION) if full or (number + turn) % 8 == 0]


def widest(mesh):
    """The largest axis, and its size."""
    return max(mesh.sizes.items(), key=lambda item: item[1])


def along_widest(mesh, shapes, step, dim=0, side="both", **options):
    """Return a program that is split along one dimension. `side` is "input" (the first one), "result" or "both"."""
    spec = (None,) * dim + (widest(mesh)[0],)
    inputs = (Input(shapes[0], None if side == "result" else spec), *map(Input, shapes[1:]))
    return Program(mesh, inputs, (dataclasses.replace(step, spec=None if side == "input" else spec),), **options)


def one_of_each_size(mesh):
    """Index arithmetic along one axis depends on its size alone, so the default meshes need not repeat a size."""
    return mesh not in CATALOGUE or mesh.name in ("2", "3p", "4x2")


def grid(**axes):
    """Every combination, labelled by its values."""
    return {"-".join(str(value).replace("-", "m") for value in row): row for row in itertools.product(*axes.values())}


def layouts_on_two_axes(mesh, full):
    specs = itertools.permutations((None, *mesh.names[:2]))
    return {",".join(entry or "_" for entry in spec): spec for spec in specs}


class Ops(Suite):  # Broadcasting is one of the ops.
    @program_case(each=op_forms(grad=False))
    def test_forward(self, mesh, form):
        """With constraints on its operands and result, an op gives what NumPy gives."""
        name, even, seed = form
        return one_op_program(OPS[name], mesh, even=even, grad=False, seed=seed)

    @program_case(each=op_forms(grad=True))
    def test_gradient(self, mesh, form):
        """With constraints on its operands and result, an op's gradient is what one device gives."""
        name, even, seed = form
        return one_op_program(OPS[name], mesh, even=even, grad=True, seed=seed)

    @program_case(each=wide_ops)
    def test_x64(self, mesh, name):
        """An op is correct in float64, with 64-bit indices."""
        return one_op_program(OPS[name], mesh, even=True, grad=False, dtype="float64")

    @program_case(
        where=one_of_each_size,
        each=grid(op=("read", "write"), start=("below", "last", "beyond"), index=("constant", "traced"), length=(1, 3)),
    )
    def test_clamped_start(self, mesh, row):
        """An out-of-range start of a dynamic slice or update is clamped, as on one device."""
        (op, start, index, length), size = row, 2 * widest(mesh)[1] + 2 * (widest(mesh)[1] == 1)
        starts = Index(({"below": -size - 2, "last": size - 1, "beyond": size + 3}[start],), traced=index == "traced")
        if op == "read":
            return along_widest(mesh, [(size,)], Step("dynamic_slice", (0,), {"sizes": (length,), "starts": starts}))
        return along_widest(mesh, [(size,), (length,)], Step("dynamic_update_slice", (0, 1), {"starts": starts}))

    @program_case(
        where=lambda mesh: one_of_each_size(mesh) and max(mesh.shape) < 32,
        each=grid(dtype=("int8", "uint8", "int16", "uint32", "int64"), index=("constant", "traced")),
    )
    def test_index_dtype(self, mesh, row):
        """A start of any integer type places an update correctly."""
        starts, shapes = Index((1,), row[0], row[1] == "traced"), [(4 * widest(mesh)[1],), (2,)]
        step = Step("dynamic_update_slice", (0, 1), {"starts": starts})
        return along_widest(mesh, shapes, step, x64=row[0] == "int64")

    @program_case(where=one_of_each_size, each=grid(per_device=(1, 3), start=(0, 1), stride=(2, 3, 5)))
    def test_strided_slice(self, mesh, row):
        """A strided slice of a sharded dimension is correct, also when it keeps one element."""
        size = max(2, row[0] * widest(mesh)[1])
        step = Step("slice", (0,), {"starts": (row[1],), "limits": (size,), "strides": (row[2],)})
        return Program(mesh, (Input((size,), (widest(mesh)[0],)),), (step,))

    @program_case(
        where=one_of_each_size, each=grid(side=("result", "both"), low=(-1, 4), high=(-1, 1), interior=(0, 1, 2))
    )
    def test_pad(self, mesh, row):
        """Negative, positive and interior padding of a sharded dimension is correct."""
        step = Step("pad_interior", (0,), {"widths": (row[1:],), "value": 7})
        return along_widest(mesh, [(2 * widest(mesh)[1] + 2,)], step, side=row[0])

    @program_case(where=one_of_each_size, each=grid(shift=(-1, 1), interior=(0, 1), side=("result", "both")))
    def test_pad_shifts_other_dim(self, mesh, row):
        """Padding that shifts a replicated dimension is not lost while a sharded dimension is padded."""
        widths = ((row[0], -row[0], 0), (2, 3, row[1]))
        return along_widest(mesh, [(3, 3)], Step("pad_interior", (0,), {"widths": widths, "value": 0}), 1, row[2])

    @program_case(where=lambda mesh: one_of_each_size(mesh) and mesh.size > 1, each=(1, 2))
    def test_rotations_from_pads(self, mesh, per_device):
        """Two rotations built from negative pads and concatenation add up to what np.roll gives."""
        axis, devices = widest(mesh)
        size, steps = per_device * devices, []
        for shift in (1, size - 1):
            steps += [
                Step("pad_negative", (0,), {"widths": (w,), "value": 0}) for w in ((shift - size, 0, 0), (0, -shift, 0))
            ]
            steps.append(Step("concatenate", (len(steps) - 1, len(steps)), {"axis": 0}))
        return Program(mesh, (Input((size,), placed=(axis,)),), (*steps, Step("add", (3, 6))), out=(axis,))

    @program_case(
        where=one_of_each_size, each=grid(op=("fft", "ifft"), dtype=("float32", "float64"), split=("even", "uneven"))
    )
    def test_fft_along_sharded_dim(self, mesh, row):
        """An FFT along a sharded dimension is correct, in single and double precision."""
        (name, dtype, split), (axis, devices) = row, widest(mesh)
        shape, spec = (7, 2 * devices**2 + (split == "uneven")), (None, axis)
        step = Step(name, (0,), {"axis": 1}, spec)
        return Program(mesh, (Input(shape, spec),), (step,), dtype=dtype, x64=dtype == "float64")

    @program_case(meshes=["2", "3p", "4"], each=grid(op=("fft", "ifft"), dtype=("float32", "float64")))
    def test_distributed_fft(self, mesh, row):
        """An FFT whose input and result both stay split along the transformed dimension is correct."""
        (name, dtype), spec = row, (None, None, "x")
        inputs, step = (Input((2, 2, 2 * mesh.size**2), placed=spec),), Step(name, (0,), {"axis": 2})
        return Program(mesh, inputs, (step,), out=spec, dtype=dtype, x64=dtype == "float64")

    @program_case(where=several_axes, each=("even", "uneven"))
    def test_sort_gradient(self, mesh, split):
        """The gradient of a sort along a sharded dimension is correct while another dimension is sharded too."""
        (first, second), uneven = mesh.names[:2], split == "uneven"
        shape = (4, 2, 2 * mesh.sizes[first] - uneven)
        step = Step("sort", (0,), {"axis": 2}, (None, second, first))
        return Program(mesh, (Input(shape),), (step,), transforms=(Transform("grad"),))

    @program_case(where=several_axes, each=grid(stride=(1, 3), padding=(0, 3)))
    def test_conv_with_sharded_kernel(self, mesh, row):
        """A pool and then a convolution are correct when the kernel is split along its window."""
        (stride, padding), (first, second) = row, mesh.names[:2]
        pool = {"window": (1, 2, 1), "strides": (2, 2, 2), "padding": ((0, 0), (1, 1), (0, 0))}
        conv = {"strides": (stride,), "padding": ((padding, padding),), "groups": 1}
        undilated = lambda rank: dict.fromkeys(("base_dilation", "dilation"), (1,) * rank)
        steps = Step("window_max", (0,), pool | undilated(3)), Step("conv", (2, 1), conv | undilated(1))
        return Program(mesh, (Input((6, 12, 9), (None, first)), Input((3, 7, 2), (None, None, second))), steps)

    @program_case(
        where=lambda mesh: len(mesh.names) == 3 and mesh.size <= 48,
        each=lambda mesh, full: {"+".join(p): p for p in itertools.permutations(mesh.names, 2)},
    )
    def test_contraction_with_unused_axis(self, mesh, axes):
        """A batched contraction is correct when the mesh has an axis that no spec uses."""
        size, (first, second) = mesh.size, axes
        step = Step("einsum", (0, 1), {"formula": "ijk,kiz->jkz"}, (None, None, second))
        inputs = Input((6, size, size), (None, first, second)), Input((size, 6, size), (None, None, second))
        return Program(mesh, inputs, (step,), out=None)

    @program_case(meshes=["4x2", "3x2p"], where=several_axes, each=layouts_on_two_axes)
    def test_contraction_over_three_dims(self, mesh, spec):
        """A sum of products over three dimensions is correct, whichever two of them each operand has sharded."""
        shape = (math.lcm(*mesh.shape[:2]),) * 3
        inputs = Input(shape, (None, *mesh.names[:2])), Input(shape, spec)
        return Program(mesh, inputs, (Step("einsum", (0, 1), {"formula": "ijk,ijk->"}),))


if __name__ == "__main__":
    absltest.main()
