"""Derivatives pass through a constraint unchanged, and tangents and cotangents are constrained too."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest
from jax import lax
from jax.sharding import PartitionSpec as P

from shardcheck.suite import NAMED, StrictSuite, case


class Gradients(StrictSuite):
    one_mesh_in = 4

    @case
    def test_grad_of_sin(self, on):
        """The gradient of sin through a constraint is cos."""
        x, spec = on.array(rank=2) / 64, on.spec(rank=2)
        self.assertSharded(on.run(jax.grad(lambda a: jnp.sin(on.constrain(a, spec)).sum()), x), np.cos(x), spec)

    @case
    def test_cotangent_is_constrained(self, on):
        """A replicated cotangent comes back laid out like the primal."""
        x, spec = on.array(rank=2), on.spec(rank=2)

        def pull_back(x, cotangent):
            return jax.vjp(lambda a: on.constrain(a, spec), x)[1](cotangent)[0]

        self.assertSharded(on.run(pull_back, x, on.put(2 * x, P())), 2 * x, spec)

    @case(modes=NAMED)
    def test_cotangent_is_replicated(self, on):
        """A sharded cotangent comes back replicated through a constraint to P()."""
        x = on.array(rank=2)
        pull_back = lambda x, cotangent: jax.vjp(lambda a: on.constrain(a, P()), x)[1](cotangent + 1)[0]
        self.assertSharded(on.run(pull_back, x, on.put(2 * x, on.spec(rank=2))), 2 * x + 1, P())

    @case
    def test_tangent_is_constrained(self, on):
        """jvp constrains the primal and the tangent alike."""
        x, spec = on.array(rank=2), on.spec(rank=2)
        push = lambda x, tangent: jax.jvp(lambda a: on.constrain(a * 3, spec), (x,), (tangent,))
        self.assertSharded(on.run(push, x, on.put(2 * x, P())), (3 * x, 6 * x), spec)

    @case(modes=NAMED)
    def test_linearize(self, on):
        """The linear map from linearize keeps the constraint."""
        x, spec = on.array(rank=2), on.spec(rank=2)
        push = lambda x, tangent: jax.linearize(lambda a: on.constrain(a * 3, spec), x)[1](tangent)
        self.assertSharded(on.run(push, x, 2 * x), 6 * x, spec)

    @case(modes=NAMED)
    def test_linear_transpose(self, on):
        """A constraint is its own transpose, also when transposed twice."""
        x, spec = on.array(rank=2), on.spec(rank=2)
        transpose = lambda f: lambda a: jax.linear_transpose(f, a)(a)[0]
        once = transpose(lambda a: on.constrain(a * 3, spec))
        self.assertSharded(on.run(lambda a: (once(a), transpose(once)(a + 1)), x), (3 * x, 3 * x + 3), spec)

    @case(modes=["jit"], each=("jacfwd", "jacrev"))
    def test_jacobian(self, on, kind):
        """Jacobians are correct, and sharded along the dimension that the constraint names."""
        x, entry = on.array(rank=1), on.axes
        jacobian = on.run(getattr(jax, kind)(lambda a: on.constrain(a * 3, P(entry))), x)
        self.assertSharded(jacobian, 3 * np.eye(len(x), dtype="f"), P(entry) if kind == "jacfwd" else P(None, entry))

    @case(modes=NAMED)
    def test_second_order(self, on):
        """Second derivatives are correct and placed, reverse over reverse and forward over reverse."""
        x, spec = on.array(rank=2) / 64, on.spec(rank=2)
        first = jax.grad(lambda a: jnp.sin(on.constrain(a, spec)).sum())
        both = lambda a: (jax.grad(lambda b: first(b).sum())(a), jax.jvp(first, (a,), (jnp.ones_like(a),))[1])
        self.assertSharded(on.run(both, x), (-np.sin(x), -np.sin(x)), spec)

    @case
    def test_remat(self, on):
        """jax.checkpoint keeps the constraint in the backward pass."""
        x, spec = on.array(rank=2), on.spec(rank=2)
        pull_back = lambda x, cotangent: jax.vjp(jax.checkpoint(lambda a: on.constrain(a, spec) * 3), x)[1](cotangent)
        self.assertSharded(on.run(pull_back, x, 2 * x), (6 * x,), spec)

    @case(modes=NAMED)
    def test_scan(self, on):
        """A constraint in a scan body also holds for the cotangent of the carry."""
        x, spec = on.array(rank=2), on.spec(rank=2)
        loop = lambda a: lax.scan(lambda carry, _: (on.constrain(carry, spec) * 2, None), a, None, length=3)[0]
        self.assertSharded(on.run(lambda a, cotangent: jax.vjp(loop, a)[1](cotangent)[0], x, x + 1), 8 * x + 8, spec)

    @case(modes=NAMED)
    def test_custom_vjp(self, on):
        """A custom rule can give the cotangent another layout than the primal's."""
        x, forward, backward = on.array(rank=2), P(on.widest), P(None, on.widest)
        op = jax.custom_vjp(lambda a: on.constrain(a + 1, forward))
        op.defvjp(lambda a: (op(a), None), lambda _, cotangent: (on.constrain(cotangent * 5, backward),))

        def both(a, cotangent):
            y, pull_back = jax.vjp(op, a)
            return y, pull_back(cotangent)[0]

        self.assertSharded(on.run(both, x, 2 * x), (x + 1, 10 * x), (forward, backward))

    @case(modes=NAMED)
    def test_two_constraints(self, on):
        """In the backward pass, the first of two constraints decides the cotangent's layout."""
        x, first, second = on.array(rank=2), P(on.widest), P(None, on.widest)
        chain = lambda a: on.constrain(on.constrain(a, first) * 3, second)
        self.assertSharded(on.run(lambda a, cotangent: jax.vjp(chain, a)[1](cotangent)[0], x, x), 3 * x, first)

    @case(modes=["jit"])
    def test_unconstrained_cotangent(self, on):
        """An UNCONSTRAINED dimension is open for the cotangent too."""
        x, spec = on.array(rank=2), P(P.UNCONSTRAINED, on.others)
        pull_back = lambda a, cotangent: jax.vjp(lambda b: on.constrain(b, spec), a)[1](cotangent + 1)[0]
        self.assertSharded(on.run(pull_back, x, on.put(x, P(on.widest))), x + 1, P(on.widest, on.others))

    @case(modes=NAMED)
    def test_integer_and_unused_leaves(self, on):
        """A constrained tree can be differentiated although some leaves are integers or unused."""
        x, spec = on.array(rank=2), on.spec(rank=2)

        def loss(a, unused):
            a, _, counts = on.constrain((a, unused, a.astype("int32")), spec)
            return (a * counts).sum()

        used, unused = on.run(jax.grad(loss, (0, 1)), x, x)
        self.assertSharded(used, x, spec)
        self.assertValues(unused, 0 * x)


if __name__ == "__main__":
    absltest.main()
