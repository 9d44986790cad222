"""A spec may name each axis of its mesh at most once, and may not name any other axis."""

import jax
import jax.numpy as jnp
from absl.testing import absltest
from jax.sharding import PartitionSpec as P

from shardcheck.cases.common import on_one_mesh
from shardcheck.cases.constructs import CONSTRUCTS
from shardcheck.compat import since
from shardcheck.suite import BARE, NAMED, StrictSuite, case


def duplicate_error():
    return "DuplicateSpecError" if since("0.5.3") else "ValueError"


def constrain_or_keep(on, value, spec):
    """The idiom with which libraries make a constraint optional."""
    try:
        return on.constrain(value, spec)
    except ValueError:
        return value


class Axes(StrictSuite):
    one_mesh_in = 4

    def check_refused(self, on, valid, invalid, kind, culprit):
        x = on.array(rank=2)
        self.assertSharded(on.run(lambda a: on.constrain(a + 1, valid), x), x + 1, valid)
        with self.assertRefused(kind, culprit):
            on.run(lambda a: on.constrain(a + 1, invalid), x)

    @case
    def test_undefined(self, on):
        """An axis that the mesh lacks is rejected with an error that names it."""
        self.check_refused(on, P(on.widest), P("ghost"), ValueError, "axis: ghost")

    @case
    def test_undefined_in_tuple(self, on):
        """An undefined axis is also rejected when it follows valid axes, in a tuple and in a later dimension."""
        self.check_refused(on, P(None, on.axes), P(None, (*on.axes, "ghost")), ValueError, "axis: ghost")

    @case
    def test_used_in_two_dims(self, on):
        """An axis cannot shard two dimensions, even if its size is 1. The error has its own type from 0.5.3."""
        axis = on.axes[0]
        self.check_refused(on, P(axis, None), P(axis, axis), duplicate_error(), f"duplicate entries for `{axis}`")

    @case(modes=NAMED)
    def test_used_twice_in_tuple(self, on):
        """An axis cannot appear twice in one tuple."""
        axis = on.axes[-1]
        self.check_refused(on, P(on.axes), P((*on.axes, axis)), duplicate_error(), f"duplicate entries for `{axis}`")

    @case(modes=BARE)
    def test_no_mesh(self, on):
        """A bare spec needs a mesh in context, also after one has been entered and left."""
        x, spec = on.array(rank=2), P(on.widest)
        step = lambda a: on.constrain(a + 1, spec)
        self.assertSharded(on.run(step, x), x + 1, spec)
        with self.assertRefused(RuntimeError, "mesh", "PartitionSpec"):
            (jax.jit(step) if on.jitted else step)(jnp.asarray(x))

    @case(modes=NAMED)
    def test_idiom_swallows(self, on):
        """Catching ValueError hides an undefined axis and a wrong rank, and the value keeps its layout."""
        x, spec = on.array(rank=2), P(on.widest)
        attempts = lambda a: [constrain_or_keep(on, a + 1, s) for s in (P("ghost"), P(None, None, on.widest))]
        self.assertSharded(on.run(attempts, on.put(x, spec)), [x + 1, x + 1], spec)
        self.assertSharded(on.run(lambda a: constrain_or_keep(on, a + 1, spec), x), x + 1, spec)

    @case(modes=BARE)
    def test_idiom_misses_no_mesh(self, on):
        """Catching ValueError does not hide a missing mesh."""
        x, spec = on.array(rank=2), P(on.widest)
        step = lambda a: constrain_or_keep(on, a + 1, spec)
        self.assertSharded(on.run(step, x), x + 1, spec)
        with self.assertRefused(RuntimeError, "mesh"):
            (jax.jit(step) if on.jitted else step)(jnp.asarray(x))

    @case(modes=NAMED)
    def test_idiom_and_duplicates(self, on):
        """Catching ValueError hides an axis that is used twice before jax 0.5.3, but not in later releases."""
        x, axis = on.array(rank=2), on.widest
        attempt = lambda spec: on.run(lambda a: constrain_or_keep(on, a + 1, spec), on.put(x, P()))
        self.assertSharded(attempt(P(axis)), x + 1, P(axis))
        if since("0.5.3"):
            with self.assertRefused("DuplicateSpecError", f"`{axis}`"):
                attempt(P(axis, axis))
        else:
            self.assertSharded(attempt(P(axis, axis)), x + 1, P())

    @on_one_mesh(modes=["jit"], each=list(CONSTRUCTS))
    def test_every_construct(self, on, name):
        """Every API that takes a spec rejects an undefined or a repeated axis, with an error that names it."""
        construct = CONSTRUCTS[name]
        on, x, axis = construct.on(on), on.array(rank=2), on.widest
        self.assertSharded(construct.apply(on, x, P(axis)), x, P(axis))
        with self.assertRefused(duplicate_error(), f"duplicate entries for `{axis}`"):
            construct.apply(on, x, P(axis, axis))
        with self.assertRefused(ValueError, "ghost"):
            construct.apply(on, x, P("ghost"))


if __name__ == "__main__":
    absltest.main()
