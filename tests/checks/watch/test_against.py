"""`watch --against`: two runs of one program."""

import re

import pytest
from helpers import DATA, assert_refused, cli, cli_here, load
from watched import verdicts, watch

SCRIPT = DATA / "programs" / "two_runs.py"


def two_runs(folder, baseline, *words, options=()):
    """The baseline has one device, or all four without tensor parallelism."""
    if baseline == "one device":
        return cli("watch", "--devices", "4", "--against-devices", "1", *options, SCRIPT, *words, cwd=folder)
    against = " ".join(["--tp=1", *words])
    return cli("watch", "--devices", "4", "--against", against, *options, SCRIPT, "--tp", "2", *words, cwd=folder)


def not_right(done):
    return {name: verdict for name, verdict in verdicts(done).items() if not verdict.startswith("right")}


@pytest.mark.parametrize("baseline", ["one device", pytest.param("no tp", marks=pytest.mark.slow)])
def test_the_right_form_passes(tmp_path, baseline):
    done = two_runs(tmp_path, baseline, options=["--json", "r.json"])
    names = ["train_step", "train_step [against]", "evaluate", "evaluate [against]"]
    assert (done.returncode, verdicts(done)) == (0, dict.fromkeys(names, "right")), done.output
    assert done.stdout.count("loss") == 1 and "running the baseline\nloss" in done.stderr
    ids = [result["id"] for result in load(tmp_path / "r.json")["results"]]
    assert ids[-1] == "watch/baseline" and ids[1].endswith("two_runs.py::train_step[against]")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mistake", "baseline", "options", "row", "words"),
    [
        ("local_batch", "one device", [], "evaluate [against]", r"mesh:\n.*# local_batch\n(.*\n)*.*4 times too large"),
        ("local_batch", "no tp", [], "evaluate [against]", r"mesh:\n.*# local_batch"),
        ("sum_of_means", "one device", [], "train_step [against]", r"mesh:\n.*# sum_of_means"),
        ("bias", "no tp", [], "train_step", r"mesh:\n.*# bias"),
        ("loader", "one device", ["--only", "train*"], "train_step [arguments]", "x: .*block 1 repeats block 0"),
        ("checkpoint", "no tp", [], "train_step [arguments]", r"weights\['up'\]: .*dim 1 in the order \[.*, 0"),
    ],
)
def test_a_mistake_is_caught(tmp_path, mistake, baseline, options, row, words):
    done = two_runs(tmp_path, baseline, "--mistake", mistake, options=options)
    assert (done.returncode, not_right(done)) == (1, {row: "WRONG"}) and re.search(words, done.stderr), done.output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("habit", "words"),
    [("unseeded", "not seeded"), ("strided_rows", "x, y in another order"), ("scaled_rate", "the 0.04 at")],
)
def test_what_differs_for_a_good_reason_gets_a_note(tmp_path, habit, words):
    done = two_runs(tmp_path, "one device", "--habit", habit)
    assert done.returncode == 0 and words in done.stderr, done.output


@pytest.mark.slow
def test_allow_and_accept(tmp_path):
    for options in (["--allow", "x=arguments", "--allow", "y"], ["--accept", "watch/*[arguments]"]):
        assert two_runs(tmp_path, "one device", "--mistake", "loader", options=options).returncode == 0


@pytest.mark.slow
def test_a_batch_that_follows_the_device_count_is_named(tmp_path):
    done = two_runs(tmp_path, "one device", "--habit", "growing_batch")
    assert_refused(done, 3, "x is float32[24, 5] here, and float32[6, 5]", "global batch size seems to depend")


PARTS = """
def step(x): return x * 2
def only_here(x): return x + 1
if sys.argv[1:] == ["fail"]: sys.exit(4)
split = NamedSharding(mesh, P() if sys.argv[1:] else P("x"))
jax.jit(step)(np.ones(6)), jax.jit(step)(jax.device_put(rows(), split))
if not sys.argv[1:]: jax.jit(only_here)(rows())
"""


@pytest.mark.slow
def test_what_has_no_partner_or_does_not_differ_is_no_pass(tmp_path):
    done = watch(tmp_path, PARTS, "--against", "whole")
    assert (done.returncode, not_right(done)) == (3, {"only_here [against]": "not checked"}), done.output
    assert verdicts(done)["step [against]"] == "right" and "no call number 1" in done.stderr
    assert_refused(watch(tmp_path, PARTS, "--against", ""), 3, "the two runs show nothing")
    assert_refused(watch(tmp_path, PARTS, "--against", "", "--allow", "step=mesh"), 3, "the two runs show nothing")
    done = watch(tmp_path, PARTS, "--against", "whole", "--allow", "only_here=mesh")
    assert (done.returncode, not_right(done)) == (3, {"only_here [arguments]": "not checked"}), done.output
    assert watch(tmp_path, PARTS, "--against", "whole", "--allow", "only_here").returncode == 0
    done = watch(tmp_path, PARTS, "--against", "fail")
    assert done.returncode == 1 and "The baseline itself failed, with exit status 4" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("reduce", "status"), [("pmean", 0), ("psum", 1)])
def test_it_settles_what_a_second_trace_could_not(tmp_path, reduce, status):
    text = f"""
    mesh = Mesh(jax.devices(), ("x",))
    table = np.ones(8 // len(jax.devices()), "float32")
    def step(x): return lax.{reduce}((x * table).mean(), "x")
    jax.jit(shard_map(step, mesh, P("x"), P()))(np.arange(8.0))
    weights, batch = np.ones((len(mesh.devices), 3)), np.arange(24.0).reshape(len(mesh.devices), -1, 3)
    def mapped(w, x): return lax.pmean((x @ w).mean(), "i")
    jax.pmap(mapped, "i")(weights, batch)
    """
    assert watch(tmp_path, text).returncode == 3
    done = watch(tmp_path, text, "--against-devices", "1")
    assert (done.returncode, verdicts(done)["step"], verdicts(done)["mapped [against]"]) == (status, "right", "right")


def test_arguments_that_cannot_be_split():
    assert_refused(cli_here("watch", "--against", "--name 'open", "-m", "this"), 2, "quote them")
