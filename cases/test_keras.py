"""On Keras's JAX backend, a variable is created with its layout, and optimizer state gets the same layout."""

import numpy as np
from absl.testing import absltest
from jax.sharding import PartitionSpec as P

from shardcheck import assert_state_follows
from shardcheck.cases.common import once, two_axes
from shardcheck.compat import library
from shardcheck.suite import Suite, case

OPTIMIZERS = (
    *("Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW", "Adamax", "Ftrl", "Lamb", "Lion", "Muon", "Nadam"),
    *("RMSprop", "SGD", "ScheduleFreeAdamW", "LossScaleOptimizer"),
)


ADDED_IN = {"Lamb": "3.5", "Muon": "3.10", "ScheduleFreeAdamW": "3.14"}


def device_mesh(on):
    return library("keras").distribution.DeviceMesh(on.mesh_spec.shape, list(on.axes), on.mesh.devices)


def model_parallel(on, spec):
    distribution = library("keras").distribution
    layouts = distribution.LayoutMap(device_mesh(on))
    layouts[".*kernel"] = tuple(spec)
    return distribution.ModelParallel(layout_map=layouts, batch_dim_name=on.axes[0]).scope()


def dense_layer(on):
    layer = library("keras").layers.Dense(on.mesh.size, name="dense", kernel_initializer="ones")
    layer.build((None, 2 * on.mesh.size))
    return layer


def make_optimizer(name):
    optimizers = library("keras").optimizers
    if name == "LossScaleOptimizer":
        return optimizers.LossScaleOptimizer(optimizers.Adam())
    if not hasattr(optimizers, name):
        library("keras", ADDED_IN.get(name, "0"))
    return getattr(optimizers, name)(**({"momentum": 0.9} if name == "SGD" else {}))


class Keras(Suite):  # Keras relies on rank promotion.
    one_mesh_in = 4

    def setUp(self):
        self.on.require_values()

    def assertFollows(self, params, state):
        assert_state_follows(params, state)

    @once
    def test_imports(self, on):
        """Keras can be imported on this jax."""
        self.assertTrue(library("keras", must_import=True).distribution)

    @case(modes=["eager"])
    def test_variable_is_born_placed(self, on):
        """A variable given a layout has it from the start, and keeps it when assigned to."""
        keras, x, spec = library("keras", "3.11"), on.array(rank=2), P(None, on.widest)
        variable = keras.Variable(x, layout=keras.distribution.TensorLayout(tuple(spec), device_mesh(on)))
        self.assertSharded(variable.value, x, spec)
        variable.assign(x + 1)
        self.assertSharded(variable.value, x + 1, spec)

    @case(modes=["eager"])
    def test_layout_map(self, on):
        """Under ModelParallel, the mapped weight is sharded and the other is replicated."""
        x, spec = on.array(rank=2), P(None, on.widest)
        with model_parallel(on, spec):
            layer = dense_layer(on)
        self.assertSharded([layer.kernel.value, layer.bias.value], [np.ones_like(x), 0 * x[0]], [spec, P()])

    @case(modes=["eager"], meshes=["2"])
    def test_every_optimizer_is_listed(self, on):
        """The optimizer cases of this family cover every built-in optimizer of the installed Keras."""
        optimizers = library("keras").optimizers
        classes = {name: value for name, value in vars(optimizers).items() if isinstance(value, type)}
        built_in = {name for name, value in classes.items() if issubclass(value, optimizers.Optimizer)}
        self.assertEqual(built_in - {"Optimizer", "MultiOptimizer", *OPTIMIZERS}, set())

    def check_optimizer(self, on, name, variable, spec):
        x, optimizer = on.array(rank=2), make_optimizer(name)
        optimizer.build([variable])
        self.assertFollows([variable], optimizer)
        if name == "LossScaleOptimizer":  # On the JAX backend it only steps statelessly.
            state = [slot.value for slot in optimizer.variables]
            values, state = optimizer.stateless_apply(state, [on.put(x * 2**15, spec)], [variable.value])
            stepped = [value.sharding for value in (*values, *state) if value.shape == x.shape]
        else:
            optimizer.apply([on.put(x, spec)], [variable])
            self.assertFollows([variable], optimizer)
            values, stepped = [variable.value], [variable.value.sharding]
        self.assertPlaced(stepped, x.shape, spec)
        self.assertTrue((np.asarray(values[0]) != 1).any(), "the step left the variable as it was")

    @case(modes=["eager"], each=OPTIMIZERS, where=two_axes)
    def test_optimizer_state(self, on, name):
        """Optimizer state has the layout that its variable was given, before and after a step."""
        keras, spec = library("keras", "3.11"), P(None, on.axes[-1])
        layout = keras.distribution.TensorLayout(tuple(spec), device_mesh(on))
        self.check_optimizer(
            on, name, keras.Variable(np.ones_like(on.array(rank=2)), name="kernel", layout=layout), spec
        )

    @case(modes=["eager"], each=OPTIMIZERS, where=two_axes)
    def test_optimizer_state_under_layout_map(self, on, name):
        """Under ModelParallel, optimizer state has its variable's layout, before and after a step."""
        spec = P(None, on.axes[-1])
        with model_parallel(on, spec):
            self.check_optimizer(on, name, dense_layer(on).kernel, spec)


if __name__ == "__main__":
    absltest.main()
