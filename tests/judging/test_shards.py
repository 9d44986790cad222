import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from shardcheck import assert_sharded
from shardcheck.meshes import parse_mesh

X = np.arange(36, dtype="float32").reshape(6, 6)


@pytest.fixture
def mesh(shardcheck_devices):
    return parse_mesh("2x3").build()


def put(mesh, spec, values=X):
    return jax.device_put(values, NamedSharding(mesh, spec))


def test_one_wrong_replica_is_found(mesh):
    copies = [jax.device_put(X + (device.id == 5), device) for device in mesh.devices.flat]
    array = jax.make_array_from_single_device_arrays(X.shape, NamedSharding(mesh, P()), copies)
    assert np.array_equal(array, X)
    with pytest.raises(AssertionError, match=r"device 5 holds \[1.0, .*but should hold \[0.0, .*spec P\(\)"):
        assert_sharded(array, X, P())


@pytest.mark.parametrize(
    ("values", "spec", "words"),
    [
        (X, P(("y", "x")), r"device 1 holds \[1:2, 0:6\], but should hold \[2:3, 0:6\]"),
        (X.astype("int32"), P(("x", "y")), "should hold int32"),
        (X[:, :3], P(("x", "y")), "shape is"),
        (np.where(X == 35, np.nan, X), P(("x", "y")), "device 5 holds"),
        (X + 0.01, P(("x", "y")), "should hold"),
    ],
)
def test_each_difference_fails(mesh, values, spec, words):
    array = put(mesh, P(("x", "y")))
    assert_sharded(array, X, P(("x", "y")))
    with pytest.raises(AssertionError, match=words):
        assert_sharded(array, values, spec)


def test_rounding_passes_unless_exact(mesh):
    assert_sharded(put(mesh, P("x")), X + 1e-5, P("x"))
    with pytest.raises(AssertionError):
        assert_sharded(put(mesh, P("x")), X + 1e-5, P("x"), exact=True)


@pytest.mark.parametrize("mask", [-1e9, -np.inf, np.finfo("float32").min, 1e6])
@pytest.mark.parametrize("masked", [1, 18, 35])
@pytest.mark.parametrize("error", [100, 1e-2])
def test_a_mask_excuses_nothing_beside_it(mesh, mask, masked, error):
    want = np.where(masked > X, mask, X / 7 + 0.25).astype("float32")
    assert_sharded(put(mesh, P("x"), want * np.float32(1 - 1e-6)), want, P("x"))
    with pytest.raises(AssertionError, match=r"from index \[5, 5\]"):
        assert_sharded(put(mesh, P("x"), np.where(X == 35, want + error, want)), want, P("x"))


@pytest.mark.parametrize("mask", [-1e4, -1e9, np.finfo("float32").min])
def test_a_mask_excuses_nothing_among_tiny_values(mesh, mask):
    want = np.where(X < 18, mask, X * 1e-8).astype("float32")
    assert_sharded(put(mesh, P("x"), want * np.float32(1 - 1e-6)), want, P("x"))
    with pytest.raises(AssertionError, match=r"from index \[5, 5\]"):
        assert_sharded(put(mesh, P("x"), np.where(X == 35, want / 2, want)), want, P("x"))


@pytest.mark.parametrize("mask", [-1e4, -3e4, -1e6])
def test_a_mask_that_is_added_to_most_logits_excuses_nothing(mesh, mask):
    want = (X / 7 + 0.25 + np.where(X < 34, mask, 0)).astype("float32")
    assert_sharded(put(mesh, P("x"), want * np.float32(1 - 1e-6)), want, P("x"))
    with pytest.raises(AssertionError, match=r"from index \[5, 5\]"):
        assert_sharded(put(mesh, P("x"), np.where(X == 35, want + 0.01, want)), want, P("x"))


@pytest.mark.parametrize("scale", [1e-6, 1, 1e4])
@pytest.mark.parametrize("terms", [12, 1536])
def test_sums_that_cancel_are_no_alarm(mesh, scale, terms):
    rng = np.random.default_rng(0)
    a, b = (rng.normal(size=shape).astype("float32") for shape in [(48, terms), (terms, 48)])
    product = jax.jit(lambda a, b: scale * a @ b, out_shardings=NamedSharding(mesh, P("x")))
    got = product(put(mesh, P(None, ("x", "y")), a), put(mesh, P(("x", "y")), b))
    assert_sharded(got, (scale * a.astype(float) @ b).astype("float32"), P("x"))


def test_a_tolerance_is_a_share_of_the_largest_value(mesh):
    assert_sharded(put(mesh, P("x"), X + 0.3), X, P("x"), tolerance=0.01)
    with pytest.raises(AssertionError):
        assert_sharded(put(mesh, P("x"), X + 0.4), X, P("x"), tolerance=0.01)


def test_device_order_counts(mesh):
    with pytest.raises(AssertionError, match="misplaced"):
        assert_sharded(put(mesh, P("x")), X, P("x"), mesh=parse_mesh("2x3p"))


def test_trees_name_the_leaf(mesh):
    tree, values = {"a": put(mesh, P("x")), "b": [put(mesh, P("y")), put(mesh, P())]}, {"a": X, "b": [X, X]}
    with pytest.raises(AssertionError, match=r"\['b'\]\[1\]: device 0"):
        assert_sharded(tree, values, {"a": P("x"), "b": P("y")})


def test_an_array_on_one_device_fails(mesh):
    with pytest.raises(AssertionError, match="one device"):
        assert_sharded(jax.numpy.asarray(X), X, P("x"))


@pytest.mark.parametrize(("tree", "specs"), [([], P()), (None, P()), (X, "x"), (X, None)])
def test_wrong_usage_is_no_pass(tree, specs):
    with pytest.raises((ValueError, TypeError)):
        assert_sharded(tree, tree, specs)
