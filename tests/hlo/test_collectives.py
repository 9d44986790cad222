import jax
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

from shardcheck.compat import shard_map
from shardcheck.hlo.collectives import read_collectives
from shardcheck.meshes import parse_mesh

MESH = parse_mesh("2x3")


def described(*lines):
    text = "\n".join(["ENTRY %main (p: f32[2]) -> f32[2] {", *(f"  {line}" for line in lines), "}"])
    return [collective.describe() for collective in read_collectives(text, MESH)]


@pytest.mark.parametrize(
    ("groups", "axes"),
    [
        ("{{0,1,2},{3,4,5}}", "y"),
        ("{}", "x+y"),
        ("[2,3]<=[6]", "y"),
        ("[3,2]<=[2,3]T(1,0)", "x"),
        ("mesh['a'=2,'b'=3] {'a'}", "x"),
        ("mesh['a'=6] {'a':(2)3}", "y"),
        ("mesh['a'=3,'b'=2], device_ids=([2,3]T(1,0)) {'b'}", "x"),
    ],
)
def test_every_syntax_of_groups(groups, axes):
    line = f"%sum = bf16[4,2]{{1,0}} all-reduce(%p), replica_groups={groups}, to_apply=%add"
    assert described(line) == [f"all-reduce over {axes}, 16 bytes"]


def test_opcodes_count_and_names_do_not():
    assert not described('%all-gather.1 = f32[2] add(%p, %p), metadata={op_name="x = f32[2] all-gather("}')
    assert not described("%r = f32[2] all-reduce(%p), replica_groups={{0},{1},{2},{3},{4},{5}}")


def test_start_and_done_are_one():
    start = "%s = (f32[2], f32[6]) all-gather-start(%p), replica_groups=[2,3]<=[6]"
    assert described(start, "%d = f32[6] all-gather-done(%s)") == ["all-gather over y, 24 bytes"]


def test_real_collectives_on_every_mesh(shardcheck_mesh):
    axis = shardcheck_mesh.axis_names[-1]
    # No `fori_loop`: jax 0.4.30 fails to compile this one with a counter that starts at a constant.
    body = lambda a: lax.while_loop(lambda b: b.sum() < 100, lambda b: lax.psum(b, axis), a)
    mapped = shard_map(body, shardcheck_mesh, P(), P(), check=False)
    text = jax.jit(mapped).lower(np.ones(5, "float32")).compile().as_text()
    (found,) = read_collectives(text, type(MESH).of(shardcheck_mesh))
    assert found.describe() == f"all-reduce over {axis}, 20 bytes, in a loop"
