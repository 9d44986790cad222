"""jax agrees with the placement model on seeded random meshes, shapes and specs."""

import functools
import math

import jax
from absl.testing import absltest
from jax.sharding import PartitionSpec as P

from shardcheck.generators.programs.choices import Choices
from shardcheck.meshes.placement import entry_of, spec_problem, ways
from shardcheck.suite import (
    StrictSuite,
    case,
)

MESHES = list(dict.fromkeys(Choices.seeded("specs", number).mesh(min_devices=1).name for number in range(16)))
REFUSALS = {"rank": "rank at least", "undefined-axis": "axis: ghost", "duplicate-axis": "duplicate entries"}


def valid_examples(mesh, full):
    """A shape, and two specs that divide it."""
    examples = {}
    for number in range(25 if full else 2):
        choices = Choices.seeded("valid", mesh.name, number)
        rank = choices.integer(1, 3)
        first, second = (choices.spec(mesh.sizes, [1] * rank) for _ in range(2))
        shape = tuple(math.lcm(ways(mesh, a), ways(mesh, b)) * choices.integer(1, 2) for a, b in zip(first, second))
        examples[number] = shape, first, second
    return examples


def any_examples(mesh, full):
    """A shape and a spec drawn with no regard for each other or for the rules."""
    examples = {}
    for number in range(100 if full else 10):
        choices = Choices.seeded("any", mesh.name, number)
        entry = lambda c: entry_of([c.pick([*mesh.names * 8, "ghost"]) for _ in range(c.pick((0, 0, 1, 1, 1, 2)))])
        shape = tuple(choices.pick((mesh.size, mesh.size, 2, 3, 5)) for _ in range(choices.integer(1, 3)))
        examples[number] = shape, tuple(entry(choices) for _ in range(choices.integer(1, 3)))
    return examples


# `where` lets --mesh add to the random meshes.
on_random_meshes = functools.partial(case, meshes=MESHES, where=lambda mesh: True)


class Specs(StrictSuite):
    @on_random_meshes(modes=["eager"], each=any_examples)
    def test_accepts_what_the_model_accepts(self, on, example):
        """jax accepts exactly the specs that the model accepts, and places values where the model says."""
        shape, spec = example
        x, problem = on.counting(*shape), spec_problem(on.mesh_spec, shape, spec)
        constrain = lambda: on.run(lambda a: on.constrain(a, P(*spec)), x)
        if problem is None:
            self.assertSharded(constrain(), x, P(*spec))
        else:  # A spec can break two rules, and jax may name either.
            with self.assertRefused(
                Exception, "|".join(REFUSALS.values()) if problem in REFUSALS else "divisible|evenly"
            ):
                constrain()

    @on_random_meshes(modes=["jit"], each=valid_examples)
    def test_idempotent(self, on, example):
        """Applying the same constraint twice has the same effect as applying it once."""
        x, spec = on.counting(*example[0]), P(*example[1])
        self.assertSharded(on.run(lambda a: on.constrain(on.constrain(a + 1, spec), spec), x), x + 1, spec)

    @on_random_meshes(modes=["jit"], each=valid_examples)
    def test_last_wins(self, on, example):
        """Of two constraints in a row, the last decides."""
        x, first, second = on.counting(*example[0]), P(*example[1]), P(*example[2])
        self.assertSharded(on.run(lambda a: on.constrain(on.constrain(a + 1, first), second), x), x + 1, second)

    @on_random_meshes(modes=["jit"], each=valid_examples)
    def test_commutes_with_vmap(self, on, example):
        """vmap of a constraint equals a constraint on the batch with None for the batch dimension."""
        shape, spec, _ = example
        dim = len(shape) // 2
        x = on.counting(*shape[:dim], 3, *shape[dim:])
        result = on.run(jax.vmap(lambda a: on.constrain(a + 1, P(*spec)), dim, dim), x)
        self.assertSharded(result, x + 1, P(*spec[:dim], None, *spec[dim:]))

    @on_random_meshes(modes=["jit"], each=valid_examples)
    def test_commutes_with_transposition(self, on, example):
        """Transposing a constrained value transposes its spec, and so does transposing the linear map."""
        shape, spec, _ = example
        x, step = on.counting(*shape), lambda a: on.constrain(a * 2, P(*spec)).T
        self.assertSharded(on.run(step, x), 2 * x.T, P(*spec[::-1]))
        self.assertSharded(on.run(lambda a: jax.linear_transpose(step, x)(a)[0], x.T), 2 * x, P(*spec))


if __name__ == "__main__":
    absltest.main()
