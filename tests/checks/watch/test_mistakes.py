"""A user's own mistakes fail plain `watch`, and the usual idioms do not."""

import re

import pytest
from helpers import DATA, assert_refused, cli, cli_here
from watched import verdicts, watch

DUE = {"right": "right", "wrong": "WRONG", "unknown": "in part not checked"}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["idioms", "pmaps"])
def test_each_step_gets_the_verdict_in_its_name(tmp_path, name):
    script = DATA / "programs" / f"{name}.py"
    done = cli("watch", "--devices", "4", script, cwd=tmp_path)
    due = {step: DUE[kind] for step, kind in re.findall(r"^def ((right|wrong|unknown)_\w+)", script.read_text(), re.M)}
    got = {step: verdict.partition(",")[0] for step, verdict in verdicts(done).items() if step in due}
    assert (done.returncode, got) == (1, due), done.output
    assert "No value could be blamed" not in done.stderr and "unknown line" not in done.stderr
    if name == "idioms":
        named = ["N = 4", "jax.device_count()", "shards = 4", "the 4 at", "the 0.04 at", "LOCAL = 6", "ACCUM = 4"]
        assert [
            number for number in named if not re.search(f"verdict assumes .*{re.escape(number)}", done.stderr)
        ] == []


MISTAKES = """
def mapped(body, out_specs): return jax.jit(shard_map(body, mesh, P("x"), out_specs))
def loss(x): return {"mean": lax.psum(x.mean(), "x"), "sum": lax.psum(x.sum(), "x")}
def written_out(x): return x * np.ones(len("ab"))
step = mapped(loss, P())
step(rows()), step(jnp.tile(rows(), 2)), mapped(written_out, P("x"))(rows())
"""


def test_a_dependence_is_wrong_and_is_told_once(tmp_path):
    done = watch(tmp_path, MISTAKES)
    assert (done.returncode, verdicts(done)) == (1, {"loss": "WRONG", "written_out": "in part not checked"})
    assert done.stderr.count("depends on the size of 'x'") == 1 and "--allow 'written_out=mesh'" in done.stderr
    assert re.search(r"depends on the mesh:\n  program.py:\d+: def loss", done.stderr), done.output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("entries", "status"),
    [
        (["loss:out['mean']", "written_out=mesh"], 0),
        (["*=mesh"], 0),
        (["out['mean']"], 3),
        (["out['sum']", "written_out"], 1),
        (["*=drift,replicated"], 1),
        (["written_out:out"], 1),
    ],
)
def test_allow(tmp_path, entries, status):
    done = watch(tmp_path, MISTAKES, *(word for entry in entries for word in ("--allow", entry)))
    assert done.returncode == status, done.output


def test_allow_refuses_an_unknown_kind():
    assert_refused(cli_here("watch", "--allow", "out=mush", "-m", "this"), 2, "mush", "mesh, drift")


@pytest.mark.slow
def test_meshes_that_name_no_axis_are_no_pass_and_hide_nothing(tmp_path):
    text = """
    def total(x): return lax.psum(x.sum(), "x")
    def mean(x): return lax.psum(x.mean(), "x")
    for body in total, mean: jax.jit(shard_map(body, mesh, P("x"), P()))(rows())
    """
    done = watch(tmp_path, text, "--meshes", "y=4", "--")
    assert verdicts(done) == {"mean": "WRONG", "total [meshes]": "not checked", "total": "right"}, done.output


@pytest.mark.slow
@pytest.mark.needs_fault("clamped-update-dropped")
def test_accepting_a_fault_of_jax_hides_no_dependence(tmp_path):
    text = """
    @jax.jit
    def both(x): return wrong_update(x), shard_map(lambda b: lax.psum(b.mean(), "x"), mesh, P("x"), P())(x)
    both(rows())
    """
    done = watch(tmp_path, text, "--accept", "clamped-update-dropped")
    assert done.returncode == 1 and "depends on the size of 'x'" in done.stderr, done.output


@pytest.mark.slow
def test_the_line_where_blocks_may_differ_from_the_whole(tmp_path):
    text = """
    def experts(tokens, weights):
        mine = jnp.arange(len(tokens))[:, None] % 4 == lax.axis_index("x") * len(weights) + jnp.arange(len(weights))
        order = jnp.argsort(tokens[:, 0])
        done = jnp.einsum("te,td,edf->tf", mine[order], tokens[order], weights)
        done *= len(weights)  # first
        return lax.psum(done[jnp.argsort(order)], "x")
    def crossed(tokens, weights):
        return lax.psum(jnp.einsum("td,edf->tef", tokens, weights).sum(1), "x")
    normal = lambda *shape: np.random.default_rng(0).normal(size=shape).astype("float32")
    split = P("x")  # second
    jax.jit(jax.shard_map(experts, mesh=mesh, in_specs=(P(), P("x")), out_specs=P()))(normal(8, 3), normal(4, 3, 3))
    layer = jax.shard_map(crossed, mesh=mesh, in_specs=(split, P("x")), out_specs=P("x"))
    jax.jit(layer)(normal(8, 3), normal(4, 3, 3))
    """
    done = watch(tmp_path, text)
    assert re.search(r"depends on the mesh:\n.*# first", done.stderr), done.output
    assert re.search(r"specs decide.*\n.*layer = .*\n.*# second", done.stderr), done.output


def test_no_psum_is_suggested_where_there_is_none(tmp_path):
    done = watch(tmp_path, 'jax.jit(shard_map(lambda b: b * len(b), mesh, P("x"), P("x")))(rows())')
    assert done.returncode == 1 and "2 times too small" in done.stderr and "psum" not in done.stderr, done.output
