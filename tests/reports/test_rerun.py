"""The page's "Run it again" must choose the release that failed, whichever command wrote the results."""

import pytest

from shardcheck.faults.results import Environment, Result, RunResults
from shardcheck.reports.rerun import rerun_command

RUN = "shardcheck run -k 'a/b[2]'"
AGAIN = "--out=shardcheck-results/again -- -k 'a/b[2]'"
OVERLAY = "uv run --no-project --with jax==0.9.2 --with jaxlib==0.9.2 python -m"


def command_for(stored, case_id="a/b[2]", label="", **environment):
    fields = {"jax": "0.9.2", "jaxlib": "0.9.2", "python": "3.12.1", "devices": 2, "partitioner": "shardy"}
    result = Result("fail", "", case_id, False, command=stored)
    return rerun_command(result, RunResults(environment=Environment(**fields | environment), results=[], label=label))


@pytest.mark.parametrize(
    ("stored", "fields", "command"),
    [
        ("", {}, ""),
        (RUN, {"libraries": {"optax": "1"}}, f"shardcheck releases 0.9.2 {AGAIN}"),
        (RUN, {"case_id": "flax/b", "libraries": {"flax": "1"}}, f"shardcheck releases 0.9.2 --with=flax==1 {AGAIN}"),
        (RUN, {"jaxlib": "0.9.1"}, f"shardcheck releases 0.9.2 --with=jaxlib==0.9.1 {AGAIN}"),
        (RUN, {"settings": {"XLA_FLAGS": "-a -b"}}, f"env 'XLA_FLAGS=-a -b' shardcheck releases 0.9.2 {AGAIN}"),
        ("shardcheck releases fork.whl -- -k b", {"label": "fork"}, "shardcheck releases fork.whl -- -k b"),
        ("shardcheck watch train.py", {}, f"{OVERLAY} shardcheck watch train.py"),
        ("shardcheck run --suite s.py -k b", {}, f"{OVERLAY} shardcheck run --suite s.py -k b"),
        ("shardcheck run --no-suite --pytest=t.py", {}, f"{OVERLAY} shardcheck run --no-suite --pytest=t.py"),
    ],
)
def test_the_command_chooses_the_release(stored, fields, command):
    assert command_for(stored, **fields) == command


@pytest.mark.parametrize("fields", [{"jax": "0.9.3.dev1+abc"}, {"jax": "mine\nrm x"}, {"label": "fork"}])
def test_a_jax_that_no_index_has_is_named_in_a_comment(fields):
    comment, command = command_for(RUN, **fields).splitlines()
    assert comment.startswith("# Run this in an environment with jax ") and command == RUN
