"""Tracing, widening and moving lean on jax's insides, so these run on every release."""

import jax
import numpy as np
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from shardcheck import assert_matches_unsharded, assert_same_on_meshes
from shardcheck.compat import shard_map
from shardcheck.meshes import parse_mesh


def training(reduce, dtype):
    mesh, rng = parse_mesh("4").build(), np.random.default_rng(0)
    loss = shard_map(lambda w, x: reduce(((x @ w[np.array([0, 0, 1])]) ** 2).mean(), "x"), mesh, (P(), P("x")), P())
    values = [rng.normal(size=shape).astype(jax.numpy.dtype(dtype)) for shape in ((3, 3), (24, 3))]
    arguments = jax.device_put(values, [NamedSharding(mesh, P()), NamedSharding(mesh, P("x"))])
    return jax.jit(lambda w, x: w - 1e-3 * jax.grad(loss)(w, x)), *arguments


def test_a_manual_region_is_widened(shardcheck_devices):
    match = assert_matches_unsharded(*training(lax.pmean, "bfloat16"))
    assert match.unclear == [] and "widened to float32" in match.text


def test_a_step_is_moved(shardcheck_devices):
    assert "x=4; x=3" in assert_same_on_meshes(*training(lax.pmean, "float32")).text
    with pytest.raises(AssertionError, match=r"test_steps\.py:\d+(.|\n)*4 times too large"):
        assert_same_on_meshes(*training(lax.psum, "float32"))
