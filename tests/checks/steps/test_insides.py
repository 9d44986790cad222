"""Tracing, widening and moving lean on jax's insides, so these run on every release."""

import jax
import numpy as np
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from shardcheck import assert_matches_unsharded, assert_same_on_meshes
from shardcheck.compat import axis_types, reshard, shard_map, skip_before
from shardcheck.meshes import parse_mesh


def training(reduce, dtype):
    mesh, rng = parse_mesh("4").build(), np.random.default_rng(0)
    loss = shard_map(lambda w, x: reduce(((x @ w[np.array([0, 0, 1])]) ** 2).mean(), "x"), mesh, (P(), P("x")), P())
    values = [rng.normal(size=shape).astype(jax.numpy.dtype(dtype)) for shape in ((3, 3), (24, 3))]
    arguments = jax.device_put(values, [NamedSharding(mesh, P()), NamedSharding(mesh, P("x"))])
    return jax.jit(lambda w, x: w - 1e-3 * jax.grad(loss)(w, x)), *arguments


def test_a_manual_region_is_widened(shardcheck_devices):
    match = assert_matches_unsharded(*training(lax.pmean, "bfloat16"))
    assert match.unclear == [] and "checked again in float32" in match.text


def test_the_gradient_of_an_integer(shardcheck_devices):
    x = jax.device_put(np.arange(4.0), NamedSharding(parse_mesh("2").build(), P("x")))
    step = jax.jit(jax.grad(lambda x, counts: (x * counts).sum(), (0, 1), allow_int=True))
    assert assert_matches_unsharded(step, x, np.arange(4)).unclear == []


def test_unreduced_and_reduced_arguments(shardcheck_devices):
    skip_before("0.9.0", "reduced values in shard_map")
    with jax.set_mesh(parse_mesh("2").build(axis_types=axis_types("Explicit"))):
        x, w = jax.device_put([np.arange(8.0).reshape(4, 2), np.eye(2)], [P("x"), P(reduced={"x"})])
        loss = lambda w, x: jax.shard_map(jax.numpy.dot, out_specs=P("x"))(x, w).sum()
        assert assert_matches_unsharded(jax.grad(loss), w, x).unclear == []
        parts = jax.jit(jax.grad(loss))(w, x)
        assert assert_matches_unsharded(lambda parts: reshard(parts, P()) * 2, parts).unclear == []


def test_a_step_is_moved(shardcheck_devices):
    assert "x=4; x=3" in assert_same_on_meshes(*training(lax.pmean, "float32")).text
    with pytest.raises(AssertionError, match=r"test_insides\.py:\d+(.|\n)*4 times too large"):
        assert_same_on_meshes(*training(lax.psum, "float32"))
