"""A value can be moved from any layout to any other."""

import itertools
import math

from absl.testing import absltest
from jax.sharding import PartitionSpec as P

from shardcheck.generators.programs.choices import Choices
from shardcheck.generators.programs.model import Input, Program, Step
from shardcheck.meshes.placement import all_specs, spec_label, ways
from shardcheck.suite import StrictSuite, case, program_case


def spec_pairs(mesh, full):
    """Return every pair of specs at rank 2. On three or more axes, return a seeded sample at ranks 2 and 3.

    With --full the sample is larger, and a mesh of three axes also gets every pair at rank 2.
    """
    pairs = lambda rank: list(itertools.product(all_specs(mesh.names, rank), repeat=2))
    if len(mesh.names) < 3:
        chosen = pairs(2)
    else:
        choices, chosen = Choices.seeded("reshard", mesh.name), []
        for rank in (2, 3) * (150 if full else 12):
            chosen.append((choices.spec(mesh.sizes, [1] * rank), choices.spec(mesh.sizes, [1] * rank)))
        chosen += pairs(2) if full and len(mesh.names) == 3 else []
    return {f"{spec_label(source)}-to-{spec_label(target)}": (source, target) for source, target in chosen}


def shape_for(mesh, source, target):
    return tuple(2 * math.lcm(ways(mesh, a), ways(mesh, b)) for a, b in zip(source, target))


class Reshard(StrictSuite):
    one_mesh_in = 4

    @program_case(each=spec_pairs)
    def test_two_constraints(self, mesh, pair):
        """After two constraints in a row, the value is unchanged and laid out as the second says."""
        steps = (Step("increment", (0,), spec=pair[0]), Step("constrain", (1,), spec=pair[1]))
        return Program(mesh, (Input(shape_for(mesh, *pair)),), steps, out=None)

    @program_case(each=spec_pairs)
    def test_out_shardings(self, mesh, pair):
        """out_shardings moves a value that arrives with another layout."""
        return Program(mesh, (Input(shape_for(mesh, *pair), placed=pair[0]),), (Step("increment"),), out=pair[1])

    @case(modes=["eager"], each=spec_pairs)
    def test_device_put(self, on, pair):
        """device_put moves a value that already has a layout."""
        source, target = P(*pair[0]), P(*pair[1])
        x = on.fitting(source, target)
        self.assertSharded(on.put(on.put(x, source), target), x, target)


if __name__ == "__main__":
    absltest.main()
