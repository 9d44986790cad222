"""Each check of a trial can fail, and its script agrees with it."""

import sys
from unittest import SkipTest

import pytest
from helpers import cli, cli_here, load, planting, results_file, run

from shardcheck.generators.library.check import TrialLog, check_trial
from shardcheck.generators.library.sample import Sample
from shardcheck.generators.library.trial import Setting, Trial
from shardcheck.generators.script import ScriptWriter
from shardcheck.judging.errors import Misplaced, WrongCommunication, WrongValue
from shardcheck.meshes import parse_mesh

pytestmark = pytest.mark.usefixtures("shardcheck_devices")

HELPERS = """\
running_sum = lambda a, b: lax.scan(lambda total, row: (total + row, None), b, a)[0]
in_a_body = lambda: "x" in jax.sharding.get_abstract_mesh().manual_axes
on_a_mesh = lambda: not jax.sharding.get_abstract_mesh().empty
@jax.custom_vjp
def steep(a):
    return a
steep.defvjp(lambda a: (a, None), lambda _, g: (g * (1.01 if in_a_body() else 1),))
"""


def trial(call, setting=Setting.BODY, others=(), **options):
    return Trial(Sample("made_up", call, others, HELPERS), parse_mesh("3p"), setting, **options)


def checked(one):
    check_trial(one, log := TrialLog())
    return log


FAULTY = {
    "a carry that turns per-device": (trial("running_sum(x, jnp.zeros(6))"), TypeError),
    "only with a replicated operand": (trial("running_sum(x, u)", shared=-1), TypeError),
    "only on integers": (trial("x", others=("running_sum(x_int, jnp.zeros(6, int))",)), TypeError),
    "one element a little off": (trial("x.at[2, 3].mul(1.01 if in_a_body() else 1)", values=True), WrongValue),
    "only the gradient off": (trial("steep(x)", values=True), WrongValue),
    "another dtype": (trial("x.astype('float16' if in_a_body() else 'float32')", values=True), WrongValue),
    "off on an Explicit mesh": (trial("x + on_a_mesh()", Setting.DIRECT, explicit=True, values=True), WrongValue),
    "gathered rows": (trial("lax.top_k(x, 2)", Setting.DIRECT, explicit=True, values=True), WrongCommunication),
    "a type that lacks the axis": (trial("jnp.frexp(x)", Setting.DIRECT, explicit=True, values=True), Misplaced),
    "a gathered batch": (trial("lax.top_k(x, 2)", Setting.VMAP, values=True), WrongCommunication),
}


@pytest.mark.parametrize("name", FAULTY)
def test_a_fault_is_caught(name):
    faulty, error = FAULTY[name]
    with pytest.raises(error):
        checked(faulty)


@pytest.mark.parametrize(
    "name",
    ["only with a replicated operand", "only the gradient off", "a gathered batch", "a type that lacks the axis"],
)
def test_the_script_of_the_program_that_failed_fails(tmp_path, name):
    faulty, error = FAULTY[name]
    with pytest.raises(error):
        check_trial(faulty, log := TrialLog())
    (tmp_path / "r.py").write_text(ScriptWriter(name).write(faulty.source(log.current)))
    done = run([sys.executable, tmp_path / "r.py"])
    words = {TypeError: "carry input and carry output", WrongValue: "should hold", WrongCommunication: "all-gather"}
    words[Misplaced] = "is misplaced"
    assert done.returncode == 1 and words[error] in done.stderr, done.output


@pytest.mark.parametrize("setting", Setting)
def test_a_right_function_passes_with_its_gradient(setting):
    log = checked(trial("jnp.tanh(x) * y", setting, explicit=setting is not Setting.BODY, values=True))
    assert [attempt.gradient for attempt in log.passed] == [False, True] and not log.unchecked


@pytest.mark.parametrize("call", ["jnp.all(x, axis=0)", "jnp.linalg.norm(spd, axis=0)"])
def test_a_reduction_of_the_split_dim_may_communicate_whatever_the_data(call):
    assert checked(trial(call, Setting.DIRECT, explicit=True, values=True)).passed


def test_the_script_of_a_right_function_passes(tmp_path):
    right = trial("jax.random.normal(key, (6,)) * u", Setting.VMAP, explicit=True, values=True)
    (tmp_path / "r.py").write_text(ScriptWriter("right").write(*map(right.source, checked(right).passed)))
    assert run([sys.executable, tmp_path / "r.py"]).stdout.startswith("OK on jax")


@pytest.mark.parametrize(("call", "values"), [("jnp.cross(x, y)", False), ("jnp.log(-x)", True)])
def test_what_fails_unsharded_too_is_neither_a_fault_nor_a_pass(call, values):
    with pytest.raises(SkipTest, match="made_up is not reached"):
        checked(trial(call, values=values))


def test_a_gradient_that_does_not_exist_is_said_to_be_unchecked():
    log = checked(trial("lax.while_loop(lambda a: a.max() < 4, lambda a: a * 2, x)"))
    assert len(log.passed) == 1 and log.unchecked == "the gradient gives ValueError unsharded too"


def test_only_a_direct_call_may_be_refused_for_its_layout():
    assert checked(trial("x.reshape(4, 9)", Setting.DIRECT, explicit=True)).refusals
    with pytest.raises(Exception, match="This reshape is not supported"):
        checked(trial("x.reshape(4, 9)", Setting.VMAP, explicit=True))


def test_functions_that_share_a_broken_helper_are_one_cause(tmp_path):
    plant = "import jax._src.nn.functions as nn\nnn.lax = type(jax)('lax')\nvars(nn.lax).update(vars(jax.lax))\n"
    plant += "nn.lax.logistic = lambda x: jax.lax.cond(True, lambda: x, lambda: jnp.zeros(x.shape))\n"
    names = "nn_sigmoid", "nn_silu", "nn_swish", "nn_glu", "nn_relu"
    keyword = " or ".join(f"library/in_body[3p-jit-{name}]" for name in names)
    done = cli("run", "-k", keyword, "--jobs", 1, "--json", tmp_path / "new.json", **planting(tmp_path, plant))
    results = load(tmp_path / "new.json")["results"]
    (site,) = {result["site"] for result in results if result["status"] == "error"}
    assert site.startswith("jax/_src/nn/functions.py:") and site.endswith(" in sigmoid")
    assert done.returncode == 1 and f"... and 1 more of {site}" in done.stdout and "call: jax.nn.glu(x)" in done.stdout

    old = results_file(tmp_path / "old.json", "0.12.0", {result["id"]: "pass" for result in results})
    assert f"Regressions: 1 cause(s), 4 variant(s)\n  at {site}" in cli_here("diff", old, tmp_path / "new.json").stdout
