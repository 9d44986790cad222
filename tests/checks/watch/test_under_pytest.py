import re
import sys

import pytest
from helpers import cli, load, run
from watched import TWO_DEVICES, written

TESTS = """
import unittest
from shardcheck import audit
step = jax.jit(wrong_update)
def test_right(): jax.jit(jnp.sin)(rows())
def test_weak(): assert step(rows()).shape == (4,)
class Old(unittest.TestCase):
    def test_weak_too(self): step(rows())
"""
LARGE = """
def large(x, weights): return x + weights.sum()
def test_small(): jax.jit(lambda x: x + 1)(rows())
def test_large(): jax.jit(large)(rows(), np.ones(2**19, "float32"))
def test_wrong(): jax.jit(unsummed)(rows())
"""


def watched_tests(folder, text, *options):
    command = [sys.executable, "-m", "pytest", written(folder, text, "test_it.py"), "--shardcheck-watch", *options]
    return run(command, cwd=folder, **TWO_DEVICES)


@pytest.mark.parametrize("options", [[], pytest.param(["-n", "2"], marks=pytest.mark.slow)])
@pytest.mark.needs_fault("clamped-update-dropped")
def test_a_wrong_call_fails_the_test_that_made_it(tmp_path, options):
    done = watched_tests(tmp_path, TESTS, *options)
    assert "2 failed, 1 passed" in done.stdout and "clamped-update-dropped" in done.stdout, done.output
    assert re.search(r"<lambda> +test_it.py:7 +2 +2 +WRONG", done.stdout)


@pytest.mark.slow
def test_a_function_that_was_not_checked_makes_it_exit_3_unless_accepted(tmp_path):
    options = "--shardcheck-max-mib", "1", "--shardcheck-accept", "<lambda>"
    done = watched_tests(tmp_path, LARGE, *options)
    assert done.returncode == 3 and "3 passed" in done.stdout, done.output
    assert "--max-mib allows" in done.stdout and "--shardcheck-accept watch/test_it.py::large" in done.stdout
    assert watched_tests(tmp_path, LARGE, *options, "--shardcheck-accept", "large").returncode == 0


@pytest.mark.slow
def test_watch_of_a_pytest_that_watches_too(tmp_path):
    options = "-m", "pytest", written(tmp_path, LARGE, "test_it.py"), "--shardcheck-watch"
    done = cli("watch", "--devices", "2", *options, cwd=tmp_path)
    assert "1 failed, 2 passed" in done.stdout and "WRONG" in done.stderr, done.output


@pytest.mark.needs_fault("clamped-update-dropped")
@pytest.mark.slow
def test_the_gate_can_watch_and_is_not_green_if_it_saw_nothing(tmp_path):
    name = written(tmp_path, TESTS, "test_it.py")
    options = "run", "--no-suite", "--pytest", f"{name}::test_weak"
    assert cli(*options, "--watch", "--json", "r.json", cwd=tmp_path, **TWO_DEVICES).returncode == 1
    assert load(tmp_path / "r.json")["results"][0]["fault"] == "clamped-update-dropped"
    (tmp_path / name).write_text("def test_weak(): pass")
    done = cli(*options, "--watch", cwd=tmp_path)
    assert done.returncode == 1 and "nothing was checked" in done.stdout, done.output


MISTAKES = """
def loss(x): return lax.psum(x.mean(), "x")
def replicates(x): return lax.with_sharding_constraint(x.sum() + jnp.ones(2**19), NamedSharding(mesh, P()))
def test_one(): jax.jit(shard_map(loss, mesh, P("x"), P()))(rows())
def test_two(): jax.jit(shard_map(loss, mesh, P("x"), P()))(2 * rows())
def test_layout(): jax.jit(replicates)(rows())
"""


@pytest.mark.slow
def test_a_dependence_and_an_audits_finding_fail_their_tests_unless_allowed(tmp_path):
    done = watched_tests(tmp_path, MISTAKES, "--shardcheck-audit", "-rN")
    assert "3 failed" in done.stdout and done.stdout.count("The first value that depends") == 1, done.output
    assert "See test_it.py::test_one for the full report" in done.stdout
    allowed = "--shardcheck-allow", "loss=mesh", "--shardcheck-allow", "replicates:out=replicated"
    assert watched_tests(tmp_path, MISTAKES, "--shardcheck-audit", *allowed).returncode == 0
    assert "the unknown kinds ['mush']" in watched_tests(tmp_path, MISTAKES, "--shardcheck-allow", "out=mush").stderr
