import jax
import jax.numpy as jnp
import numpy as np
import pytest
from custom_ops import axes_by_dim, on, partitioned
from faulty_ops import MATRIX, shape
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from shardcheck import check
from shardcheck.meshes import parse_mesh


def test_an_explicit_mesh_stays_explicit(shardcheck_devices):
    def doubled(x):
        spec = jax.typeof(x).sharding.spec
        mesh = jax.sharding.get_abstract_mesh()
        assert mesh.explicit_axes == mesh.axis_names, "an axis is Auto"
        return jax.shard_map(lambda block: 2 * block, in_specs=spec, out_specs=spec)(x)

    mesh = parse_mesh("2x3").build(axis_types=(AxisType.Explicit,) * 2)
    options = {"reference": lambda x: 2 * x, "budget": 3}
    assert check(doubled, MATRIX, axis_types="explicit", **options).passed == 3
    assert check(doubled, MATRIX, specs=NamedSharding(mesh, P("x", "y")), **options).passed == 1
    with pytest.raises((AssertionError, ValueError), match="an axis is Auto"):
        check(doubled, MATRIX, axis_types="auto", **options)


def test_an_abstract_key_and_mixed_precision():
    def op(key, x, w):
        product = jnp.matmul(x.astype("bfloat16"), w.astype("bfloat16")).astype("float32")
        return product * jax.random.bernoulli(key, 0.5, product.shape)

    assert check(op, jax.eval_shape(jax.random.key, 0), MATRIX, shape(48, 12), budget=4).passed == 4


def test_a_reference_may_see_the_layout():
    op = lambda x: jax.shard_map(lambda block: block + lax.axis_size("x"), in_specs=P("x"), out_specs=P("x"))(x)
    reference = lambda x, *, layout: x + layout.mesh.sizes["x"]
    assert check(op, MATRIX, reference=reference, meshes=["x=2", "x=3"], specs=P("x")).passed == 2


def test_a_rule_that_loses_the_row_dim_gathers_under_plain_data_parallelism():
    def partition(mesh, args, result):
        rows = axes_by_dim(mesh, args[0])[0]
        return mesh, jnp.matmul, on(mesh, rows), (on(mesh, rows), on(mesh))

    options = {"communication": "like-reference", "budget": 1, "meshes": ["x=2"]}
    with_rule = lambda rule: check(partitioned(lambda x, w: x @ w, partition, rule), MATRIX, shape(48, 12), **options)
    with pytest.raises(AssertionError, match=r"all-gather(.|\n)*P\('x', None\), P\(None, None\)"):
        with_rule("i k, k j -> m j")


@pytest.mark.needs_fault("max-pool-gradient")
def test_plain_jax_is_not_blamed_for_a_known_fault():
    pool = lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (1, 2), (1, 1), "VALID")
    with pytest.warns(RuntimeWarning, match="test_real_ops.py.*max-pool-gradient.*Workaround"):
        summary = check(pool, MATRIX, grad=True, meshes=["x=2"], specs=[P("x"), P(None, "x")])
    assert (summary.passed, summary.xla_faults) == (1, 1)


def test_data_that_could_show_no_mistake_is_an_error():
    with pytest.raises(ValueError, match="a wrong op would pass"):
        check(lambda x: x.sum(1), np.zeros((24, 48), "float32"), budget=2)


def test_a_mask_excuses_nothing_beside_it():
    def partition(mesh, args, result):
        columns = axes_by_dim(mesh, args[0])[1]
        return mesh, lambda q: lax.pmean(q @ q.T, columns), on(mesh), (on(mesh, (), columns),)

    scores = partitioned(lambda q: q @ q.T, partition, "i k -> i j")
    with pytest.raises(AssertionError, match="wrong value"):
        check(lambda q: jnp.where(np.tri(24, dtype=bool), scores(q), -1e9), MATRIX, meshes=["x=2"], specs=P(None, "x"))


def test_an_op_that_gathers_its_weights_is_told_from_one_that_sums_its_results():
    def gathering(x, w):
        body = lambda x, w: lax.all_gather(x, "x", axis=1, tiled=True) @ lax.all_gather(w, "x", tiled=True)
        return jax.shard_map(body, in_specs=(P(None, "x"), P("x")), out_specs=P(), check_vma=False)(x, w)

    def summing(x, w):
        return jax.shard_map(lambda x, w: lax.psum(x @ w, "x"), in_specs=(P(None, "x"), P("x")), out_specs=P())(x, w)

    shapes = shape(2, 48), shape(48, 24)
    options = {"reference": jnp.matmul, "meshes": ["x=2"], "specs": (P(None, "x"), P("x"))}
    assert check(summing, *shapes, communication="reference-bytes", **options).passed == 1
    with pytest.warns(RuntimeWarning, match="26 times the reference's"):
        check(gathering, *shapes, communication="like-reference", **options)
    with pytest.raises(AssertionError, match="26 times the reference's"):
        check(gathering, *shapes, communication="reference-bytes", **options)
