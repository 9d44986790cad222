"""Convolutions and pools are correct along a sharded dimension, where each device needs its neighbours' edges."""

from absl.testing import absltest

from shardcheck.cases.test_ops import along_widest, grid, widest
from shardcheck.generators.programs.model import Step, Transform
from shardcheck.suite import Suite, program_case

PADDINGS = {"low": (2, 0), "high": (0, 2), "cropped": (-1, 0)}
TRANSFORMS = {"value": (), "input_gradient": (Transform("grad", 0),), "kernel_gradient": (Transform("grad", 1),)}
MESHES = ["3p", "6"]
SIDES = ("input", "result")


def sliding(mesh, op, params, of, side, stride, padding, kernels=()):
    """Shards hold one or two elements, so that a window of three may reach past the next device."""
    _, devices = widest(mesh)
    leading = (1, 1) if kernels else ()
    shapes = [(*leading, devices * (2 if devices < 6 else 1)), *kernels]
    params |= {"strides": (stride,), "padding": (PADDINGS[padding],), "base_dilation": (1,), "dilation": (1,)}
    step = Step(op, tuple(range(len(shapes))), params)
    return along_widest(mesh, shapes, step, dim=len(leading), side=side, transforms=TRANSFORMS[of])


class Windows(Suite):
    @program_case(meshes=MESHES, each=grid(of=TRANSFORMS, side=SIDES, stride=(1, 3), padding=PADDINGS))
    def test_convolution(self, mesh, row):
        """A convolution along a sharded dimension and its gradients are correct, for any stride and padding."""
        return sliding(mesh, "conv", {"groups": 1}, *row, kernels=[(1, 1, 3)])

    @program_case(
        meshes=MESHES,
        each=grid(
            op=("sum", "max"), of=("value", "input_gradient"), side=SIDES, stride=(1, 3), padding=("low", "high")
        ),
    )
    def test_pool(self, mesh, row):
        """A pool along a sharded dimension and its gradient are correct, for any stride and padding."""
        return sliding(mesh, f"window_{row[0]}", {"window": (3,)}, *row[1:])


if __name__ == "__main__":
    absltest.main()
