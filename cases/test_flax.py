"""Flax's sharding annotations place parameters and optimizer state, in NNX and in Linen."""

import jax
import numpy as np
from absl.testing import absltest, parameterized
from jax.sharding import PartitionSpec as P

from shardcheck.cases.common import on_one_mesh, once
from shardcheck.compat import library, skip_before
from shardcheck.suite import Suite


def nnx_layer(nnx, on, key):
    start = nnx.with_partitioning(nnx.initializers.ones, tuple(on.spec(rank=2)))
    return nnx.Linear(on.mesh.size, on.mesh.size, use_bias=False, kernel_init=start, rngs=nnx.Rngs(key))


def arrays(nnx, node):
    return [leaf for leaf in jax.tree.leaves(nnx.state(node)) if leaf.ndim]


def linen_layer(linen, on, box, names):
    return linen.Dense(on.mesh.size, use_bias=False, kernel_init=box(linen.initializers.ones, names))


class Flax(Suite):
    def setUp(self):
        skip_before("0.8.1", "what Flax 0.12 needs")
        self.on.require_values()

    @once
    def test_imports(self, on):
        """Flax can be imported on this jax."""
        self.assertTrue(library("flax.linen", "0.12", must_import=True).Dense)
        self.assertTrue(library("flax.nnx", "0.12", must_import=True).Linear)

    @on_one_mesh(modes=["eager-bare"], each=("Auto", "Explicit"))
    def test_nnx_annotated_parameter(self, on, kind):
        """An annotated NNX parameter is created with its layout, and so is its optimizer's state."""
        nnx, on, spec = library("flax.nnx", "0.12"), on.typed(kind), on.spec(rank=2)
        with on.context():
            model = nnx_layer(nnx, on, 0)
            optimizer = nnx.Optimizer(model, library("optax").adam(0.1), wrt=nnx.Param)
        ones = np.ones((on.mesh.size, on.mesh.size), "float32")
        self.assertSharded(arrays(nnx, model) + arrays(nnx, optimizer), [ones, 0 * ones, 0 * ones], spec)

    @on_one_mesh(modes=["eager-bare"])
    @parameterized.named_parameters(("declared", True), ("undeclared", False))
    def test_nnx_stacked_layers(self, on, declares_axis):
        """For layers stacked by nnx.vmap, the optimizer's state is laid out like the stacked parameter."""
        nnx, on = library("flax.nnx", "0.12"), on.typed("Auto")
        options = {"transform_metadata": {nnx.PARTITION_NAME: None}} if declares_axis else {}
        with on.context():
            model = nnx.vmap(lambda key: nnx_layer(nnx, on, key), **options)(jax.random.split(jax.random.key(0), 6))
            optimizer = nnx.Optimizer(model, library("optax").adam(0.1), wrt=nnx.Param)
        leaves = arrays(nnx, model) + arrays(nnx, optimizer)
        self.assertPlaced([leaf.sharding for leaf in leaves], leaves[0].shape, P(None, *on.spec(rank=2)))

    @on_one_mesh(modes=["jit-bare"])
    def test_nnx_step(self, on):
        """After an update in place under nnx.jit, the parameter and its momentum are correct and keep their layout."""
        nnx, on, spec = library("flax.nnx", "0.12"), on.typed("Auto"), on.spec(rank=2)
        x = on.counting(on.mesh.size, on.mesh.size)

        @nnx.jit
        def step(model, optimizer, batch):
            optimizer.update(model, nnx.grad(lambda m: m(batch).sum())(model))

        with on.context():
            model = nnx_layer(nnx, on, 0)
            optimizer = nnx.Optimizer(model, library("optax").sgd(1.0, momentum=0.5), wrt=nnx.Param)
            step(model, optimizer, on.put(x, P(on.widest)))
        gradient = x.sum(0)[:, None] + 0 * x
        self.assertSharded(arrays(nnx, model) + arrays(nnx, optimizer), [1 - gradient, gradient], spec)

    @on_one_mesh(modes=["jit-bare"], each=("mesh_axes", "logical_axes"))
    def test_linen_annotated_parameter(self, on, naming):
        """Linen's annotations give the specs with which a jitted init places each parameter."""
        linen, on, spec = library("flax.linen", "0.12"), on.typed("Auto"), on.spec(rank=2)
        names, rules = tuple(spec), ()
        if naming == "logical_axes":
            names, rules = ("rows", "columns"), tuple(zip(("rows", "columns"), spec))
        layer = linen_layer(linen, on, linen.with_logical_partitioning if rules else linen.with_partitioning, names)
        init = lambda: layer.init(jax.random.key(0), on.counting(1, on.mesh.size))
        with on.context(), linen.logical_axis_rules(rules):
            specs = linen.get_partition_spec(jax.eval_shape(init))
            specs = linen.logical_to_mesh(specs) if rules else specs
            placed = jax.jit(init, out_shardings=specs)()
        self.assertSharded(jax.tree.leaves(placed), [np.ones((on.mesh.size, on.mesh.size), "float32")], spec)

    @on_one_mesh(modes=["jit-bare"])
    def test_linen_stacked_layers(self, on):
        """Layers stacked by linen.vmap get a spec with one more entry, in front."""
        linen, on, spec = library("flax.linen", "0.12"), on.typed("Auto"), on.spec(rank=2)
        stack = linen.vmap(linen.Dense, {"params": 0}, {"params": True}, metadata_params={linen.PARTITION_NAME: None})
        layers = stack(
            on.mesh.size, use_bias=False, kernel_init=linen.with_partitioning(linen.initializers.ones, tuple(spec))
        )
        init = lambda: layers.init(jax.random.key(0), on.counting(2, 1, on.mesh.size))
        with on.context():
            placed = jax.jit(init, out_shardings=linen.get_partition_spec(jax.eval_shape(init)))()
        self.assertSharded(
            jax.tree.leaves(placed), [np.ones((2, on.mesh.size, on.mesh.size), "float32")], P(None, *spec)
        )


if __name__ == "__main__":
    absltest.main()
