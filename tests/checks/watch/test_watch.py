"""The verdicts of `shardcheck watch`, and its exit status."""

import re
import sys

import pytest
from helpers import DATA, assert_refused, cli, cli_here, load, run
from watched import TWO_DEVICES, table, verdicts, watch


@pytest.mark.needs_fault("padded-conv-gradient")
@pytest.mark.parametrize(
    "name",
    [
        "plain",
        pytest.param("in_flax", marks=[pytest.mark.slow, pytest.mark.needs_nnx]),
        pytest.param("in_equinox", marks=pytest.mark.slow),
        pytest.param("in_keras", marks=pytest.mark.slow),
    ],
)
def test_a_program_as_it_is_in_a_right_form_and_with_a_fault(tmp_path, name):
    script = DATA / "programs" / f"{name}.py"
    right = cli("watch", "--devices", "2", script, cwd=tmp_path)
    calls, _, verdict = table(right)["train_step"]
    assert (right.returncode, calls, verdict) == (0, 3, "right"), right.output
    assert right.stdout == run([sys.executable, script], **TWO_DEVICES).stdout
    wrong = cli("watch", "--devices", "2", script, "--stride", "4", cwd=tmp_path)
    (line,) = [at for at, text in enumerate(script.read_text().splitlines(), 1) if text.endswith("# guilty")]
    assert wrong.returncode == 1 and verdicts(wrong)["train_step"] == "WRONG", wrong.output
    assert re.search(rf"goes wrong:\n  \S*{name}.py:{line}: (.|\n)*padded-conv-gradient(.|\n)*script: ", wrong.stderr)


@pytest.mark.slow
@pytest.mark.needs_nnx
def test_nnx_shard_map_and_pmap(tmp_path):
    text = """
    from flax import nnx
    model, x = nnx.Linear(8, 4, rngs=nnx.Rngs(0)), np.arange(16, dtype="float32").reshape(2, 8)
    def mapped(model, x): return model(x)
    def pmapped(model, x): return model(x)
    nnx.shard_map(mapped, mesh=mesh, in_specs=(P(), P("x")), out_specs=P("x"))(model, x)
    nnx.pmap(pmapped, in_axes=(None, 0))(model, x)
    """
    done = watch(tmp_path, text)
    assert (done.returncode, verdicts(done)) == (0, {"mapped": "right", "pmapped": "right"}), done.output


LIMITS = """
@jax.jit
def small(x): return x + 1
@jax.jit
def large(x, weights): return x + weights.sum()
@jax.jit
def reads(x):
    draw = lambda *_: (0, jax.experimental.io_callback(lambda: np.float32(next(numbers)), x[0]))
    return x + lax.scan(draw, 0, length=4)[1]
@jax.jit
def no_rate(w): return w - 0 * jax.grad(lambda w: (w * w).sum())(w)
@jax.jit
def undefined(x): return x * jnp.nan
@jax.jit
def fills(x): return x + 1, jnp.full(4, -jnp.inf)
numbers = iter(range(9))
small(rows()), large(rows(), np.ones(2**19, "float32")), reads(rows())
no_rate(rows()), undefined(rows()), fills(rows())
jax.jit(abs)(np.ones(2)), jax.jit(lambda x: None)(rows())
"""


def test_exit_0_needs_every_function_checked_or_accepted(tmp_path):
    done = watch(tmp_path, LIMITS, "--max-mib", "1", "--accept", "reads", "--json", "r.json")
    unchecked = ["large", "reads", "no_rate", "undefined"]
    assert list(verdicts(done).items()) == [
        *((name, "not checked") for name in unchecked),
        *((name, "right") for name in ("small", "fills")),
    ], done.output
    reasons = "2.0 MiB, and --max-mib allows 1.0 MiB", "several answers", "learning rate above 0", "only NaN"
    assert_refused(done, 3, "3 of the checks", "--accept watch/program.py::large", *reasons)
    skipped = [result["id"] for result in load(tmp_path / "r.json")["results"] if result["status"] == "skip"]
    assert skipped == [f"watch/program.py::{name}" for name in unchecked]


@pytest.mark.slow
def test_accept_and_only(tmp_path):
    accepted = [f"--accept={entry}" for entry in ("watch/*::large", "reads", "no_rate", "watch/program.py::undefined")]
    done = watch(tmp_path, LIMITS, "--max-mib", "1", *accepted)
    assert done.returncode == 0 and "no longer needed" not in done.stderr, done.output
    done = watch(tmp_path, LIMITS, "--only", "sm*", "--only", "program.py::fills")
    assert (done.returncode, list(verdicts(done))) == (0, ["small", "fills"]) and "left out large, reads" in done.stderr
    assert_refused(watch(tmp_path, LIMITS, "--only", "smal"), 3, "matches no function", "left out small")


@pytest.mark.needs_fault("clamped-update-dropped")
@pytest.mark.needs_fault("strided-slice-wrong-value")
@pytest.mark.slow
def test_accepting_one_fault_hides_no_other(tmp_path):
    text = """
    @functools.partial(jax.jit, static_argnums=1)
    def in_two_calls(x, late): return unsummed(x) if late else wrong_update(x)
    @jax.jit
    def in_one_call(x, y): return wrong_update(x), lax.slice(y, [1], [2], [3])
    @jax.jit
    def just_that(x): return wrong_update(x)
    pair = jax.device_put(np.float32([1, 2]), NamedSharding(mesh, P("x")))
    in_two_calls(rows(), False), in_two_calls(rows(), True), in_one_call(rows(), pair), just_that(rows())
    """
    for name, status in (("in_two_calls", 1), ("in_one_call", 1), ("just_that", 0)):
        done = watch(tmp_path, text, "--accept", "clamped-update-dropped", "--only", name)
        assert (done.returncode, verdicts(done)) == (status, {name: "WRONG"}), done.output


@pytest.mark.needs_fault("clamped-update-dropped")
@pytest.mark.slow
def test_later_calls_and_results(tmp_path):
    text = """
    @jax.jit
    def only_later(x, start): return lax.dynamic_update_slice(x, -jnp.ones(1), (start,))
    only_later(rows(), 1), only_later(rows(), 9), only_later(rows(), 1)
    """
    done = watch(tmp_path, text, "--json", "first.json")
    assert (done.returncode, table(done)["only_later"]) == (0, (3, 1, "right")), done.output
    done = watch(tmp_path, text, "--first", "2", "--json", "second.json")
    assert (done.returncode, table(done)["only_later"]) == (1, (3, 2, "WRONG")), done.output
    changes = cli_here("diff", tmp_path / "first.json", tmp_path / "second.json")
    assert changes.returncode == 1 and "clamped-update-dropped" in changes.stdout.partition("Regressions")[2]
    assert cli_here("report", tmp_path / "second.json", "--html", tmp_path / "page.html").returncode == 1


@pytest.mark.needs_fault("clamped-update-dropped")
def test_what_really_ran_is_what_is_judged(tmp_path):
    text = """
    os.environ["SKIP_SUM"] = "1"
    @jax.jit
    def by_variable(x): return unsummed(x) if os.environ.get("SKIP_SUM") else x.sum()
    @jax.jit
    @jax.shard_map(in_specs=P(("a", "b")), out_specs=P(), check_vma=False)
    def by_mesh(x): return lax.psum(x.sum(), "a")
    def by_smap(x): return x * 2
    def body(w, x, rate): return w - rate * jax.grad(lambda w: (w * x).sum())(w)
    @jax.jit
    def warms_up(w, x, count): return shard_map(body, mesh, (P(), P("x"), P()), P(), check=False)(w, x, count / 10)
    by_variable(rows()), warms_up(np.ones(2), rows(), 0)
    lax.dynamic_update_slice(rows(), -jnp.ones(1), (9,))
    for shape in (2, 1), (1, 2):
        with jax.set_mesh(Mesh(mesh.devices.reshape(shape), ("a", "b"))): by_mesh(np.arange(4.0))
    with jax.set_mesh(mesh): jax.smap(by_smap, in_axes=0, out_axes=0, axis_name="x")(rows())
    """
    done = watch(tmp_path, text)
    wrong = dict.fromkeys(["by_variable", "warms_up", "by_mesh", "dynamic_update_slice"], "WRONG")
    assert (done.returncode, verdicts(done)) == (1, {**wrong, "by_smap": "right"}), done.output


@pytest.mark.slow
def test_the_programs_own_results_are_judged_and_not_a_rerun(tmp_path):
    text = """
    from jax.interpreters import mlir
    mlir.register_lowering(lax.sin_p, mlir.lower_fun(lax.cos, multiple_results=False))  # In this process alone.
    def step(x): return lax.sin(x)
    jax.jit(step)(rows())
    """
    done = watch(tmp_path, text)
    assert (done.returncode, verdicts(done)) == (1, {"step": "WRONG"}), done.output


@pytest.mark.slow
def test_strict_options_and_a_loop_of_slices_leave_nothing_unchecked(tmp_path):
    text = """
    for name, value in {"explicit_x64_dtypes": "allow", "numpy_dtype_promotion": "strict", "debug_nans": True}.items():
        jax.config.update(f"jax_{name}", value)
    def wide(x): return 1e9 + x.astype("float64").sum()
    jax.jit(wide)(rows())
    data = jax.device_put(np.arange(240.0), rows().sharding)
    batches = [data[start : start + 2] for start in range(0, 240, 2)]
    """
    done = watch(tmp_path, text)
    assert (done.returncode, verdicts(done)) == (0, {"wide": "right"}), done.output
    assert table(done)["(ops outside jit)"][0] >= 120


@pytest.mark.slow
def test_an_error_that_only_the_worker_meets_is_no_alarm(tmp_path):
    text = """
    from jax.experimental.custom_partitioning import custom_partitioning
    numbers = (number for number in range(9))  # It cannot be copied.
    op = custom_partitioning(lambda x: x)
    rule = lambda mesh, args, _: (next(numbers), (mesh, lambda x: x, args[0].sharding, (args[0].sharding,)))[1]
    op.def_partition(rule, sharding_rule="i -> i")
    def step(x, zeros): return op(x) + zeros
    jax.jit(step)(rows(), np.zeros(4))
    """
    done = watch(tmp_path, text)
    assert (done.returncode, verdicts(done)) == (0, {"step": "right, with the note above"}), done.output
    assert "in place of its zeros: it raises when it is run again" in done.stderr


@pytest.mark.needs_fault("hyp1f1-in-shard-map")
@pytest.mark.needs_fault("xor-reduction")
@pytest.mark.slow
def test_a_call_that_raises_is_explained(tmp_path):
    text = """
    def uneven(x): return x[:3]
    def mistake(x): return x @ np.ones(7)
    def special(x): return shard_map(lambda b: jax.scipy.special.hyp1f1(1.0, 2.0, b), mesh, P("x"), P("x"))(x)
    def internal(x): return x + lax.reduce_xor(x.astype("int32"), (0,))
    for step in (uneven, mistake, special, internal):
        try: jax.block_until_ready(jax.jit(step, out_shardings=rows().sharding)(rows()))
        except Exception: print("caught")
    """
    done = watch(tmp_path, text)
    raised = dict.fromkeys(["uneven", "mistake", "special"], "raised")
    assert verdicts(done) == {"internal": "WRONG", **raised} and done.stdout.count("caught\n") == 4, done.output
    assert re.search(r"uneven raised .*\n.*program.py:\d+.*\nIt works unsharded", done.stderr)
    assert re.search(r"mistake raised TypeError.*\n.*\nIt fails unsharded too", done.stderr)
    assert "known fault hyp1f1-in-shard-map" in done.stderr and "known fault xor-reduction" in done.stderr


@pytest.mark.slow
def test_the_audit_and_other_meshes(tmp_path):
    text = """
    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=P("x"), out_specs=P())
    def sum_of_means(x): return lax.psum(x.mean(), "x")
    @jax.jit
    def replicates(x): return lax.with_sharding_constraint(x.sum() + jnp.ones(2**19), NamedSharding(mesh, P()))
    @jax.shard_map(mesh=mesh, in_specs=P("x"), out_specs=P())
    def eager(x): return lax.psum(x.mean(), "x")
    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    def backwards(x):
        count = lax.axis_size("x")
        return jnp.append(lax.ppermute(x[-1], "x", [(at, (at - 1) % count) for at in range(count)]), x[:-1])
    sum_of_means(rows()), replicates(rows()), eager(rows()), backwards(rows())
    """
    done = watch(tmp_path, text, "--audit", "--meshes", "x=4")
    others = {name: verdict for name, verdict in verdicts(done).items() if verdict != "right"}
    wrong = dict.fromkeys(["sum_of_means", "eager", "backwards [meshes]", "replicates [audit]"], "WRONG")
    assert (done.returncode, others) == (1, wrong), done.output


@pytest.mark.slow
def test_a_child_process_is_watched_too(tmp_path):
    text = """
    import subprocess
    if sys.argv[1:]: jax.jit(unsummed)(rows())
    else: jax.jit(jnp.sin)(rows()), subprocess.run([sys.executable, __file__, "child"], env={**os.environ})
    """
    assert watch(tmp_path, text).returncode == 1


@pytest.mark.parametrize(
    ("planted", "words"),
    [
        ("jax.process_count = lambda: 2", "several processes is not supported yet"),
        ("import shardcheck.checks.engine.trace as t; t.Trace.without_refs = lambda _: 1 / 0", "an internal error"),
        ("sys.modules['shardcheck.checks.watch.watcher'] = None", "some calls were missed"),
        ("import shutil, types; shutil.disk_usage = lambda _: types.SimpleNamespace(free=0)", "would fill"),
    ],
)
@pytest.mark.slow
def test_what_we_cannot_do_is_called_that(tmp_path, planted, words):
    done = watch(tmp_path, f"{planted}\nprint(jax.jit(lambda x: x + 1)(rows()))")
    assert (done.returncode, done.stdout) == (3, "[1. 2. 3. 4.]\n") and words in done.stderr, done.output


def test_nothing_sharded_is_no_pass(tmp_path):
    assert_refused(cli("watch", "-m", "this", cwd=tmp_path), 3, "nothing was checked", "--devices 8")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "name the program"),
        (["python", "a.py"], "no script python"),
        (["-m", "absent"], "no module absent"),
        (["--accept", "no-such-fault", "-m", "this"], "no fault is called"),
    ],
)
def test_bad_input(words, message):
    assert_refused(cli_here("watch", "--meshes", *words), 2, message)
