import jax
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from shardcheck.compat import shard_map
from shardcheck.jaxpr.manual import is_fully_manual
from shardcheck.jaxpr.reading import is_backward, name_of, walk


@pytest.mark.parametrize(("manual", "expected"), [(("x", "y"), ["shard_map"]), (("x",), [])])
def test_a_body_is_fully_manual_only_if_no_axis_is_left(shardcheck_devices, manual, expected):
    mesh = Mesh(np.array(jax.devices()[:4]).reshape(2, 2), ("x", "y"))
    mapped = shard_map(lambda block: -block, mesh, P("x"), P("x"), manual, check=False)
    jaxpr = jax.make_jaxpr(jax.jit(mapped))(np.ones(4, "float32"))
    assert [name_of(place[-1]) for place in walk(jaxpr) if is_fully_manual(place[-1])] == expected


def test_only_the_ops_of_a_backward_pass_are_backward():
    jaxpr = jax.make_jaxpr(jax.jit(jax.grad(lambda x: jax.lax.sin(x).sum())))(np.ones(4, "float32"))
    backward = {name_of(place[-1]) for place in walk(jaxpr) if is_backward(place)}
    assert "mul" in backward and not backward & {"sin", "cos"}
