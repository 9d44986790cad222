"""For programs that know nothing of shardcheck. With `--stride 4` they meet the fault padded-conv-gradient."""

import argparse

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

parser = argparse.ArgumentParser()
parser.add_argument("--stride", type=int, default=1)
STRIDE = parser.parse_args().stride
MESH = Mesh(np.array(jax.devices()[:2]), ("time",))
AUDIO = np.random.default_rng(0).normal(size=(2, 8, 2)).astype("float32")


def put(values, *spec):
    return jax.device_put(values, NamedSharding(MESH, P(*spec)))
