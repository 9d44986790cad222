import os

os.environ["KERAS_BACKEND"] = "jax"

import jax
import keras
import numpy as np
from common import AUDIO, MESH, STRIDE
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

DIMS = ("NWC", "WIO", "NWC")


class Down(keras.layers.Layer):
    def build(self, shape):
        self.kernel = self.add_weight((4, 2, 4))

    def compute_output_shape(self, shape):
        return shape[0], shape[1] // STRIDE, 4

    def call(self, x):
        x = jax.lax.with_sharding_constraint(x, NamedSharding(MESH, P(None, "time")))
        x = jax.lax.conv_general_dilated(x, self.kernel.value, (STRIDE,), [(3, 0)], None, None, DIMS)  # guilty
        return jax.lax.with_sharding_constraint(x, NamedSharding(MESH, P()))


keras.utils.set_random_seed(0)
devices = keras.distribution.DeviceMesh((2,), ["time"], jax.devices()[:2])
keras.distribution.set_distribution(keras.distribution.DataParallel(devices))
model = keras.Sequential([keras.Input((8, 2)), Down(), keras.layers.Dropout(0.1)])
model.compile("sgd", "mse")
print(model.fit(AUDIO, np.zeros((2, 8 // STRIDE, 4)), epochs=3, verbose=0).history)
