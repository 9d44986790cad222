"""Each sharding construct, nested with each transform, agrees with the same program without sharding."""

import functools
from unittest import SkipTest

from absl.testing import absltest

from shardcheck.generators.stacks.covering import idiom_stacks, stack_with, triples_among
from shardcheck.generators.stacks.model import MESHES, Stack
from shardcheck.suite import Suite
from shardcheck.suite.cases import stack_case
from shardcheck.support.shipped import cases_folder

# tools/stacks.py writes this list, and only ever adds to it.
STACKS = list(map(Stack.parse, (cases_folder() / "known" / "stacks.txt").read_text().split()))


def listed(stage, mesh, full):
    return {each.label: each for each in STACKS if (each.stage, each.mesh) == (stage, mesh)}


def triples(mesh, full):
    return {"-".join(triple): triple for triple in triples_among(STACKS)} if full else {}


class Stacks(Suite):
    @stack_case(meshes=MESHES, each=functools.partial(listed, "lowered"))
    def test_lowered(self, stack):
        """A valid stack can be traced and lowered, and on Explicit axes its results have the correct types."""
        return stack

    @stack_case(meshes=MESHES, each=functools.partial(listed, "run"))
    def test_run(self, stack):
        """A valid stack gives the same values and gradients as without sharding, in the layout that was asked for."""
        return stack

    @stack_case(meshes=MESHES, each=functools.partial(listed, "eager"), modes=["eager"])
    def test_eager(self, stack):
        """Outside jit, a valid stack gives the same results as without sharding, in the layout that was asked for."""
        return stack

    @stack_case(meshes=MESHES[:1], each={stack.label: stack for stack in idiom_stacks()})
    def test_idiom(self, stack):
        """Gradients of common ways to index, make, reshape and contract arrays lower on Explicit and Manual axes."""
        return stack

    @stack_case(meshes=MESHES[:1], each=triples)
    def test_triple(self, kinds):
        """A construct and two transforms can be lowered in any order. One such stack in ten is run too."""
        stack = stack_with(kinds)
        if stack is None:
            raise SkipTest("no valid stack has these three kinds in this order")
        return stack


if __name__ == "__main__":
    absltest.main()
