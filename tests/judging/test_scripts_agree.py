"""A case and its script give one verdict, on right values and on wrong ones on either side of each allowance."""

import contextlib
import io
import os
from dataclasses import replace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from shardcheck.checks.diagnosis.op_script import op_source
from shardcheck.faults.outcomes import outcome_of_call
from shardcheck.generators.library.sample import Sample
from shardcheck.generators.library.trial import Attempt, Setting, Trial
from shardcheck.generators.programs.model import Input, Program, Step, Transform
from shardcheck.generators.programs.source import source_of
from shardcheck.generators.runner import Runner, Source
from shardcheck.generators.script import ScriptWriter, checks_for
from shardcheck.judging import allowances
from shardcheck.meshes import parse_mesh
from shardcheck.suite.collect import find_variant
from shardcheck.suite.execution import execute
from shardcheck.suite.repro import reproducer

pytestmark = pytest.mark.usefixtures("shardcheck_devices")

MESH = parse_mesh("2")
EPS = float(np.finfo("float32").eps)


def script_passes(script):
    """In this process, which has the devices already."""
    with mock.patch.dict(os.environ), contextlib.redirect_stdout(io.StringIO()):
        try:
            exec(script, {"__name__": "__main__"})
        except AssertionError:
            return False
    return True


def verdicts(source, checks=("wrong-value",)):
    """Of the run, of the script that makes every check, and of the one that makes only these."""
    outcome = outcome_of_call(Runner(source).check)
    assert outcome.status in ("pass", "fail"), outcome.message
    writers = ScriptWriter("all"), ScriptWriter("some", checks_for(*checks))
    return [outcome.status == "pass", *(script_passes(writer.write(source)) for writer in writers)]


def program_source(op, *transforms, **params):
    steps = (Step("negate", (0,)), Step(op, (1,), params))
    return source_of(Program(MESH, (Input((4,), ("x",)),), steps, transforms=transforms))


def op_alone():
    operands = [np.ones(4, "float32")] * 2
    (equation,) = jax.make_jaxpr(jax.lax.add)(*operands).eqns
    return op_source(equation, MESH, ([("x",), ("x",)], [("x",)]), operands)[0]


# For each allowance: a source that has it, and by its formula how far that source's first element may be off.
GENERATED = {
    allowances.inexact_op_rounding: (lambda: program_source("fft", axis=0), 2**-6),
    allowances.derivative_rounding: (lambda: program_source("negate", Transform("grad")), 2**-6),
    allowances.library_rounding: (
        lambda: Trial(Sample("ones", "0 * u + 8"), MESH, Setting.BODY, values=True).source(Attempt("0 * u + 8")),
        8 * (1e-3 + 2e-5),
    ),
    allowances.one_op_rounding: (op_alone, 128 * EPS * (13 + 8 * 13)),
}


def off_by(source, error):
    """The sharded program gives one element that much too large."""
    nudge = f"lambda r: r + (jnp.arange(r.size).reshape(r.shape) == 0) * np.array({error}, r.dtype)"
    return replace(source, sharded=f"lambda *a: jax.tree.map({nudge}, ({source.sharded})(*a))")


@pytest.mark.parametrize("allowance", GENERATED, ids=lambda allowance: allowance.__name__)
@pytest.mark.parametrize(("share", "is_right"), [(0, True), (0.9, True), (1.1, False), (-1.1, False), ("'nan'", False)])
def test_generated_programs(allowance, share, is_right):
    make, bound = GENERATED[allowance]
    source = make()
    assert source.allowance is allowance
    error = share if isinstance(share, str) else share * bound
    assert verdicts(off_by(source, error)) == [is_right] * 3


@pytest.mark.parametrize(("error", "is_right"), [(0, True), (2**-20, False)])
def test_a_program_of_whole_numbers_has_no_allowance(error, is_right):
    source = program_source("negate")
    assert source.allowance is allowances.exactly
    assert verdicts(off_by(source, error)) == [is_right] * 3


TEXT = "args, specs = [np.arange(4, dtype='float32')], [P('x')]\nunsharded = lambda a: a + 1\n"
ONE_WRONG_REPLICA = "jax.shard_map(lambda a: a + 1 + lax.axis_index('x'), mesh=mesh, in_specs=P(), out_specs=P(), "
GATHERED = "lambda a: lax.with_sharding_constraint(a + 1, NamedSharding(mesh, P()))"


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"sharded": f"{ONE_WRONG_REPLICA}check_vma=False)"}, "wrong-value"),
        ({"sharded": "lambda a: (a + 1).astype('float16')"}, "wrong-value"),
        ({"sharded": "lambda a: (a + 1)[None]"}, "wrong-value"),
        ({"sharded": GATHERED, "result_spec": ("x",)}, "misplaced"),
        ({"sharded": GATHERED, "collectives": "none"}, "communication"),
    ],
)
def test_replicas_types_placement_and_collectives(options, kind):
    right = Source(MESH, TEXT, "unsharded", want=np.float32([1, 2, 3, 4]), result_spec=("x",), collectives="none")
    wrong = replace(right, **{"result_spec": None, "collectives": "any", **options})
    assert verdicts(right, [kind]) == [True] * 3
    assert verdicts(wrong, [kind]) == [False] * 3


HAND_WRITTEN = """
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P
from shardcheck import Suite, case

class Near(Suite):
    @case(modes=["jit"], meshes=["2"])
    def test_plain(self, on):
        self.assertSharded(on.put(np.array({got}, {dtype}), P("x")), np.array({want}, {dtype}), P("x"))

    @case(modes=["jit"], meshes=["2"])
    def test_with_a_helper(self, on):
        self.compare(on.put(np.array({got}, {dtype}), P("x")))

    def compare(self, got):
        self.assertValues(got, np.array({want}, {dtype}))
"""


@pytest.mark.parametrize("case", ["plain", "with_a_helper"])
@pytest.mark.parametrize(
    ("got", "want", "dtype", "is_right"),
    [
        ([1.5, 0.25], [1.5, 0.25], "jnp.float32", True),
        ([1.5 * (1 + 115 * EPS), 0.25], [1.5, 0.25], "jnp.float32", True),
        ([1.5 * (1 + 141 * EPS), 0.25], [1.5, 0.25], "jnp.float32", False),
        ([1.5 + 3 * float(jnp.finfo(jnp.bfloat16).eps), 0.25], [1.5, 0.25], "jnp.bfloat16", True),
        ([1.5 + 4 * float(jnp.finfo(jnp.bfloat16).eps), 0.25], [1.5, 0.25], "jnp.bfloat16", False),
        ([100.5, -1e9], [0.5, -1e9], "jnp.float32", False),
        ([100_001, 3], [100_000, 3], "jnp.float32", False),
        ([2**30 + 1, 3], [2**30, 3], "jnp.int32", False),
    ],
)
def test_hand_written_cases(tmp_path, case, got, want, dtype, is_right):
    (tmp_path / "test_near.py").write_text(HAND_WRITTEN.format(got=got, want=want, dtype=dtype))
    variant = find_variant(f"near/{case}[2-jit]", [str(tmp_path / "test_near.py")])
    script = reproducer(variant)
    assert ("class Case" in script) == (case == "with_a_helper")
    assert (execute(variant).status, script_passes(script)) == (("pass", True) if is_right else ("fail", False))
