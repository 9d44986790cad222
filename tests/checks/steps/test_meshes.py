import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import real_steps
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from mesh_mistakes import MISTAKES, ROWS, WHOLE, halo_from_the_wrong_side, sum_for_mean

from shardcheck import Inconclusive, assert_matches_unsharded, assert_same_on_meshes, audit_on_mesh
from shardcheck.checks.engine.allowing import Allowed
from shardcheck.checks.engine.call import Call
from shardcheck.checks.steps.match import worker_for_steps
from shardcheck.checks.steps.meshes import same_in, traced_for_meshes
from shardcheck.meshes import parse_mesh

KINDS = [AxisType.Auto, pytest.param(AxisType.Explicit, marks=pytest.mark.slow)]


@pytest.fixture(scope="module")
def same(shardcheck_devices):
    """As `assert_same_on_meshes`, on one worker for all. It returns the summary and the warnings."""

    def check(step, *args, meshes=(), allow=()):
        allowed = Allowed.of(allow)
        match = same_in(worker, traced_for_meshes(Call(step, args, {}), meshes, allowed), allowed)
        return match, [match.text] if match.has_notes else []

    with worker_for_steps(12) as worker:
        yield check


@pytest.fixture
def mesh(shardcheck_devices):
    return parse_mesh("data=4").build()


def arguments(mesh, rows=24):
    rng = np.random.default_rng(0)
    values = [rng.normal(size=shape).astype("float32") for shape in ((6, 6), (rows, 6))]
    return *jax.device_put(values, [NamedSharding(mesh, WHOLE), NamedSharding(mesh, ROWS)]), jax.random.key(0)


def mapped(body, out_specs, **options):
    return jax.shard_map(body, in_specs=(WHOLE, ROWS, WHOLE), out_specs=out_specs, **options)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("body", MISTAKES)
def test_the_wrong_form_fails_at_its_line_and_the_right_one_passes(same, body, kind):
    mesh, (out_specs, words) = parse_mesh("data=4").build(axis_types=(kind,)), MISTAKES[body]
    lines, first = inspect.getsourcelines(body)
    (guilty,) = [first + at for at, line in enumerate(lines) if line.rstrip().endswith("# guilty")]
    with jax.set_mesh(mesh):
        with pytest.raises(AssertionError, match="depends on the size of 'data'") as caught:
            same(mapped(functools.partial(body, True), out_specs), *arguments(mesh))
        assert f"mesh_mistakes.py:{guilty}: " in str(caught.value) and words in str(caught.value), caught.value
        match, warnings = same(mapped(functools.partial(body, False), out_specs), *arguments(mesh))
    assert "1 of 1 results, on the meshes data=4; data=3" in match.text and not warnings


@pytest.mark.slow
@pytest.mark.parametrize("layer", [real_steps.plain_layer, real_steps.flax_layer])
@pytest.mark.parametrize("make", [real_steps.fsdp, real_steps.experts, real_steps.ring_attention, real_steps.pipeline])
def test_real_steps_pass(shardcheck_devices, recwarn, make, layer):
    step, args = make(parse_mesh("data=2,model=2").build(), layer)
    match = assert_same_on_meshes(step, *args)
    assert match.unclear == [] and "data=1,model=4" in match.text and "data=4,model=1" in match.text
    assert not [warning for warning in recwarn if warning.category is RuntimeWarning]


def test_the_axis_is_named_and_a_mistake_that_two_devices_hide_shows_on_more(same):
    mesh = parse_mesh("data=2,model=2").build()
    body = functools.partial(halo_from_the_wrong_side, True)
    with pytest.raises(AssertionError, match=r"the size of 'data'\. On mesh data=4,model=1"):
        same(mapped(body, ROWS, mesh=mesh), *arguments(mesh))


@pytest.mark.parametrize("reduce", [lax.pmean, lax.psum])
def test_noise_for_each_device_is_said_and_the_rest_is_judged(same, mesh, reduce):
    def body(w, x, key):
        kept = jax.random.bernoulli(jax.random.fold_in(key, lax.axis_index("data")), 0.9, x.shape)
        return reduce(jnp.mean((kept * x @ w) ** 2), "data")

    if reduce is lax.psum:
        with pytest.raises(AssertionError, match="4 times too large"):
            same(mapped(body, WHOLE, mesh=mesh), *arguments(mesh))
    else:
        match, (warning,) = same(mapped(body, WHOLE, mesh=mesh), *arguments(mesh))
        assert "per-device random numbers" in warning and match.unclear == []


@pytest.mark.parametrize("reduce", [lax.pmean, lax.psum])
def test_a_sample_that_each_device_picks_for_itself_hides_no_wrong_factor(same, mesh, reduce):
    def body(w, x, key):
        rows = jax.random.randint(jax.random.fold_in(key, lax.axis_index("data")), (2,), 0, len(x))
        return reduce(x[rows].mean(), "data"), lax.psum(x.sum(), "data")

    if reduce is lax.psum:
        with pytest.raises(AssertionError, match=r"(?s)1 of 2 results differ.*4 times too large"):
            same(mapped(body, WHOLE, mesh=mesh), *arguments(mesh))
    else:
        assert same(mapped(body, WHOLE, mesh=mesh), *arguments(mesh))[0].unclear == []


def test_a_key_that_is_folded_with_one_axis_of_two_is_a_mistake(same):
    mesh = parse_mesh("data=2,model=2").build()
    body = lambda key, x: x + jax.random.normal(jax.random.fold_in(key, lax.axis_index("data")), x.shape)
    step = jax.shard_map(body, mesh=mesh, in_specs=(P(), P("data", "model")), out_specs=P("data", "model"))
    with pytest.raises(AssertionError, match="the size of 'model'"):
        same(step, jax.random.key(0), arguments(mesh)[1])


@pytest.mark.parametrize("wrong", [False, True])
def test_sizes_that_were_read_beforehand_are_not_called_wrong(same, mesh, wrong):
    count = mesh.shape["data"]
    shift = [(at, (at + 1) % count) for at in range(count)]

    def body(w, x, key):
        moved = jnp.concatenate([lax.ppermute(x[-1:], "data", shift), x[:-1]])
        return lax.psum(jnp.mean(moved * x), "data") / (count**2 if wrong else count)

    if wrong:
        with pytest.raises(AssertionError, match="too small"):
            same(mapped(body, WHOLE, mesh=mesh), *arguments(mesh))
    else:
        _, (warning,) = same(mapped(body, WHOLE, mesh=mesh), *arguments(mesh))
        assert "come from the mesh size: count = 4, shift" in warning


def test_a_size_that_fits_no_formula_could_not_be_told(same, mesh):
    divisor = 7 * mesh.shape["data"] + 1
    with pytest.raises(ValueError, match=r"divisor = 29 was computed from the mesh.*lax\.axis_size"):
        same(mapped(lambda w, x, key: lax.psum(x.mean(), "data") / divisor, WHOLE, mesh=mesh), *arguments(mesh))


def test_a_rate_that_happens_to_be_one_over_the_size_excuses_nothing(same, mesh):
    rate = 0.25
    with pytest.raises(AssertionError):
        same(mapped(lambda w, x, key: rate * lax.psum(x.mean(), "data"), WHOLE, mesh=mesh), *arguments(mesh))


def test_one_row_for_each_device_could_not_be_told(same, mesh):
    step = mapped(lambda w, x, key: lax.psum(x[0] @ w, "data"), WHOLE, mesh=mesh)
    with pytest.raises(ValueError, match="takes the first row of a block"):
        same(step, *arguments(mesh, rows=4))


def test_a_shape_that_follows_the_mesh_is_named_and_allow_takes_what_may_differ(same, mesh):
    body = lambda w, x, key: {"each": x.std()[None], "sum": lax.psum(x.sum(), "data"), "top": lax.pmax(x.min(), "data")}
    step = mapped(body, {"each": ROWS, "sum": WHOLE, "top": WHOLE}, mesh=mesh)
    with pytest.raises(AssertionError, match=r"allow=\[\"out\['top'\]\"\]"):
        same(step, *arguments(mesh))
    match, warnings = same(step, *arguments(mesh), allow=["out['top']"])
    assert match.unclear == ["out['each']"] and "shape depends on the mesh" in warnings[0]
    assert same(step, *arguments(mesh), allow=["*top*", "out['each']"])[1] == []
    with pytest.raises(ValueError, match=r"but the results are out\['each'\]"):
        same(step, *arguments(mesh), allow=["loss"])


def test_if_no_other_mesh_fits_that_is_no_pass(same):
    mesh = parse_mesh("data=5").build()
    with pytest.raises(ValueError, match="no mesh but data=5 fits"):
        same(mapped(functools.partial(sum_for_mean, False), WHOLE, mesh=mesh), *arguments(mesh, rows=5))


def test_a_mesh_that_is_a_global_of_an_imported_module_moves_too(tmp_path, monkeypatch, mesh):
    (tmp_path / "their_model.py").write_text(
        "import jax\nfrom jax.sharding import Mesh, PartitionSpec as P\nMESH = Mesh(jax.devices()[:4], ('data',))\n"
        "@jax.jit\n@jax.shard_map(mesh=MESH, in_specs=P('data'), out_specs=P())\n"
        "def step(x): return jax.lax.psum(x.sum(), 'data')\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    step = __import__("their_model").step
    assert "data=4; data=2." in assert_same_on_meshes(step, arguments(mesh)[1], meshes=["data=2"]).text
    with pytest.raises(ValueError, match="own axes"):
        assert_same_on_meshes(step, arguments(mesh)[1], meshes=["x=2"])


def test_the_unsharded_comparison_fails_a_result_that_depends_on_the_device_count(mesh, recwarn):
    step = lambda wrong: mapped(functools.partial(sum_for_mean, wrong), WHOLE, mesh=mesh)
    assert "on the meshes data=4" in assert_matches_unsharded(step(False), *arguments(mesh)).text
    with pytest.raises(AssertionError, match=r"(?s)depends on the size of 'data'.*# guilty.*allow=\['out'\]"):
        assert_matches_unsharded(step(True), *arguments(mesh))
    assert assert_matches_unsharded(step(True), *arguments(mesh), allow=["out"]).leaves == 1
    assert not [warning for warning in recwarn if warning.category is RuntimeWarning]


def test_allowing_a_line_hides_no_other(same, mesh):
    def body(w, x, key):
        centred = x - x.mean(0)
        return centred, lax.psum(w.sum() * x.mean(), "data")

    step, line = mapped(body, (ROWS, WHOLE), mesh=mesh), body.__code__.co_firstlineno + 1
    with pytest.raises(AssertionError, match=rf"(?s)1 of 2 results.*test_meshes.py:{line + 1}: "):
        same(step, *arguments(mesh), allow=[f"test_meshes.py:{line}"])
    assert same(step, *arguments(mesh), allow=[f"test_meshes.py:{at}=mesh" for at in (line, line + 1)])[1] == []


def test_allowing_a_line_leaves_the_other_results_their_other_meshes(same):
    def body(w, x, key):
        centred = x - x.mean(0)
        return centred, halo_from_the_wrong_side(True, w, x, key)

    mesh, line = parse_mesh("data=2").build(), body.__code__.co_firstlineno + 1
    with pytest.raises(AssertionError, match=r"(?s)On mesh data=4.*ppermute"):
        same(mapped(body, ROWS, mesh=mesh), *arguments(mesh), allow=[f"test_meshes.py:{line}"])


def test_a_state_for_each_device_is_unclear_and_weights_of_that_length_are_not(same, mesh):
    state, x = jax.device_put(np.ones(4, "float32"), NamedSharding(mesh, ROWS)), arguments(mesh)[1]
    body = lambda state, x: (state + x.sum(), lax.psum(x.sum(), "data"))
    assert same(jax.shard_map(body, mesh=mesh, in_specs=ROWS, out_specs=(ROWS, WHOLE)), state, x)[0].unclear == [
        "out[0]"
    ]
    body = lambda w, x: lax.psum(jnp.mean(jnp.tanh(x[:, :4] @ w) ** 2), "data")
    loss = jax.shard_map(body, mesh=mesh, in_specs=(WHOLE, ROWS), out_specs=WHOLE)
    with pytest.raises(AssertionError, match="4 times too large"):
        same(jax.grad(loss), np.ones(4, "float32"), x)


def test_no_result_that_is_confirmed_is_no_pass(same, mesh):
    with pytest.raises(Inconclusive, match="no result could be confirmed"):
        same(mapped(lambda w, x, key: x.std()[None], ROWS, mesh=mesh), *arguments(mesh))


@pytest.mark.parametrize("reduce", [lax.pmean, lax.psum])
def test_a_blocks_length_that_is_written_out_follows_the_mesh(mesh, reduce):
    step = mapped(lambda w, x, key: reduce(x.reshape(8, 2, 3).sum(0) / 8, "data"), WHOLE, mesh=mesh)
    with pytest.raises(AssertionError, match="4 times") if reduce is lax.psum else pytest.warns(match="number = 8"):
        assert_matches_unsharded(step, *arguments(mesh, rows=32))


def test_a_stage_for_each_device_is_held_to_its_unsharded_run_with_a_warning(mesh):
    step = mapped(lambda w, x, key: lax.psum(x[0] @ w, "data"), WHOLE, mesh=mesh)
    with pytest.warns(match="takes the first row of a block"):
        assert assert_matches_unsharded(step, *arguments(mesh, rows=4)).is_partial


def test_a_step_that_cannot_be_traced_for_one_device_is_inconclusive_unless_allowed(mesh):
    step = mapped(lambda w, x, key: lax.pmean(x.reshape(36).mean(), "data"), WHOLE, mesh=mesh)
    with pytest.raises(Inconclusive, match=r"(?s)cannot reshape.*test_meshes.py:\d+.*allow='\*=mesh'"):
        assert_matches_unsharded(step, *arguments(mesh))
    assert assert_matches_unsharded(step, *arguments(mesh), allow="*=mesh").leaves == 1


def shapes(mesh, rows):
    shape = lambda size, *spec: jax.ShapeDtypeStruct(size, "float32", sharding=NamedSharding(mesh, P(*spec)))
    return shape((1024, 4096), None, "model"), shape((rows, 1024), "data")


@pytest.mark.parametrize("abstract", [False, True])
def test_an_audit_on_a_larger_mesh(shardcheck_devices, abstract):
    mesh = parse_mesh("data=1,model=1").build()
    mesh = mesh.abstract_mesh if abstract else mesh
    step = lambda w, x: lax.with_sharding_constraint(x @ w, NamedSharding(mesh, P("data", "model")))
    report = audit_on_mesh("data=64,model=4", step, *shapes(mesh, 2**16))
    assert report.mesh.sizes == {"data": 64, "model": 4} and len(report.device_bytes) == 256
    assert report.device_bytes[255] == (2 * 4 * 2**20, 4 * 2**20)
    assert [finding.where for finding in report.findings if finding.kind == "unused-axis"] == ["args[0]", "args[1]"]


@pytest.mark.parametrize(
    ("mesh", "words"),
    [
        ("data=48,model=4", r"args\[1\] has shape \(64, 1024\): dim 0, of size 64, does not divide by 48.*'data'"),
        ("data=4096,model=4", "256"),
        ("x=2", "the same names"),
    ],
)
def test_a_mesh_that_does_not_fit_is_refused(shardcheck_devices, mesh, words):
    with pytest.raises(ValueError, match=words):
        audit_on_mesh(mesh, jnp.matmul, *shapes(parse_mesh("data=1,model=1").build(), 64))
