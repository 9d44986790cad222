import runpy
import sys
from dataclasses import replace

import pytest
from helpers import ROOT, cli, cli_here, load, planting, run

from shardcheck.cases.test_stacks import STACKS
from shardcheck.faults.excusing import Excuses
from shardcheck.faults.known import known_faults
from shardcheck.faults.matching import fault_while_tracing, fitting
from shardcheck.faults.outcomes import Outcome
from shardcheck.faults.results import Environment
from shardcheck.faults.stacks import fault_in_stack, outcome_of_stack
from shardcheck.generators.programs.choices import Choices
from shardcheck.generators.script import ScriptWriter, checks_for
from shardcheck.generators.stacks.constructs import CONSTRUCTS
from shardcheck.generators.stacks.cores import CORES
from shardcheck.generators.stacks.covering import stack_with, triples_among
from shardcheck.generators.stacks.generate import kinds_of, random_stack_for
from shardcheck.generators.stacks.idioms import IDIOMS
from shardcheck.generators.stacks.model import LAYERS, Stack, StackLevel
from shardcheck.generators.stacks.operands import OPERANDS
from shardcheck.generators.stacks.shrink import shrink_stack
from shardcheck.generators.stacks.source import source_of, stack_script
from shardcheck.generators.stacks.transforms import TRANSFORMS
from shardcheck.workers.worker import Worker


def stack(text):
    return Stack.parse(f"3x2p-{text}")


def test_the_list_has_every_pair_that_can_be_drawn():
    tool = runpy.run_path(str(ROOT / "tools" / "stacks.py"))
    assert tool["pairs_lacking"](STACKS, draws=3000) == {}, "run tools/stacks.py"
    assert tool["pairs_lacking"](STACKS[::2], draws=300)


def test_every_choice_is_run():
    run_stacks = [each for each in STACKS if each.stage != "lowered"]
    levels = [level for each in run_stacks for level in each.levels]
    assert {level.name for level in levels} == set(LAYERS)
    assert {level.operands for level in levels} == {"", *OPERANDS}
    assert {each.core for each in run_stacks} == set(CORES)


def test_each_construct_meets_each_transform_with_its_values_checked():
    kinds = [{level.layer.kind for level in each.levels} for each in STACKS if each.stage != "lowered"]
    pairs = [{c, t} for c in kinds_of(CONSTRUCTS.values()) for t in kinds_of(TRANSFORMS.values())]
    never = [pair for pair in pairs if not any(pair <= each for each in kinds)]
    assert never == [{"custom_partitioning", "export"}]  # jax exports no such custom call.


def test_a_triple_has_its_kinds_in_their_order():
    triples = list(triples_among(STACKS))
    assert len(triples) > 0.85 * 3 * len(kinds_of(CONSTRUCTS.values())) * len(kinds_of(TRANSFORMS.values())) ** 2
    drawn = {triple: stack_with(triple) for triple in triples[::97]}
    assert sum(map(bool, drawn.values())) > 0.9 * len(drawn)
    for triple, each in drawn.items():
        kinds = iter(level.layer.kind for level in each.levels) if each else iter(triple)
        assert all(kind in kinds for kind in triple)


def test_drawn_stacks_survive_their_text_and_have_no_construct_in_their_reference():
    for number in range(300):
        each = random_stack_for("99", Choices.seeded(number))
        source = source_of(each)
        assert Stack.parse(str(each)) == each
        plain = [name for name in CONSTRUCTS if name != "partitioned_jvp"]  # That keeps its custom_jvp.
        assert not any(f"under_{name}(" in source.unsharded or f"under_{name})" in source.unsharded for name in plain)


@pytest.mark.parametrize(
    "text",
    [
        "3x2p-run-auto-forward-reshard-matmul",  # It has no Explicit axis.
        "3x2p-run-auto-grad-while-constraint-matmul",
        "3x2p-run-explicit-forward-shard_map-auto_axes-matmul",
        "3x2p-run-auto-forward-exit()-matmul",
        "3x2p-run-auto+x-forward-matmul",
        "5x5-run-auto-forward-matmul",
        "matmul",
    ],
)
def test_what_is_no_valid_stack_is_refused(text):
    with pytest.raises(ValueError):
        Stack.parse(text)


def test_a_stack_shrinks_to_what_its_failure_needs():
    large = Stack.parse("3x1-run-mixed+checks-grad_grad-scan_x-jit+dict-shard_map+keys-remat_dots-softmax")
    needs = lambda each: {"remat", "shard_map"} <= {level.layer.kind for level in each.levels}
    assert shrink_stack(large, needs) == stack("run-auto-forward-shard_map-remat-matmul")


DOUBLED_BACKWARDS = """
@jax.custom_vjp
def doubled(x): return x
doubled.defvjp(lambda x: (x, None), lambda _, ct: (2 * ct,))
jax.lax.with_sharding_constraint = lambda x, s: doubled(real(x, s))
"""
PLANTED = {
    "wrong-value": ("run-auto-grad-scan_carry-constraint-matmul", DOUBLED_BACKWARDS),
    "misplaced": ("run-mixed-forward-remat-constraint-matmul", "jax.lax.with_sharding_constraint = lambda x, s: x"),
    "misplaced eagerly": (
        "eager-auto-forward-constraint_tuple-exp",
        "jax.lax.with_sharding_constraint = lambda x, s: x",
    ),
    "misplaced by its type": (
        "lowered-explicit-forward-reshard_columns-matmul",
        "reshard = jax.sharding.reshard\njax.sharding.reshard = lambda x, s: reshard(x, P())",
    ),
    "error": ("lowered-auto-jvp-constraint-matmul", "jax.lax.with_sharding_constraint = lambda x, s: x[:, :, 0]"),
}
OUTCOME = """
from shardcheck.workers.backends import use_fake_devices
use_fake_devices(6)
from shardcheck.faults.stacks import Stack, outcome_of_stack
print(outcome_of_stack(Stack.parse({!r})).kind)
"""


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_fault_fails_the_stack_and_its_script(shardcheck_devices, tmp_path, name):
    each, kind, planted = stack(PLANTED[name][0]), name.split()[0], planting(tmp_path, PLANTED[name][1])
    assert outcome_of_stack(each).status == "pass"
    assert run([sys.executable, "-c", OUTCOME.format(str(each))], **planted).stdout.strip() == kind
    (tmp_path / "script.py").write_text(stack_script(each, ScriptWriter("A stack.", checks_for(kind))))
    done = run([sys.executable, tmp_path / "script.py"], JAX_NUM_CPU_DEVICES=6, **planted)
    assert done.returncode == 1 and ("IndexError" if kind == "error" else "but should hold") in done.stderr


def test_what_fails_without_its_constructs_too_is_a_skip_and_no_pass(shardcheck_devices, monkeypatch):
    monkeypatch.setattr("jax.lax.scan", lambda *args, **options: 1 / 0)
    outcome = outcome_of_stack(stack("lowered-auto-forward-scan_carry-constraint-matmul"))
    assert outcome.status == "skip" and "ZeroDivisionError" in outcome.message


def test_a_wrong_value_is_known_only_if_it_goes_with_the_levels_of_the_trigger():
    fault = known_faults()["nested-shard-map-wrong-gradient"]
    wrong = Outcome("fail", error_type="WrongValue", facts=["values"])
    nested = stack("run-auto-grad-partial-nested-matmul")
    with Worker() as worker:
        assert fault_in_stack(worker, nested, wrong, [fault]) == fault
        assert fault_in_stack(worker, replace(nested, top="forward"), wrong, [fault]) is None
        # Without its inner map this one fails too, so the inner map does not explain it.
        assert fault_in_stack(worker, stack("run-auto-grad-partial-nested-vmap_named-matmul"), wrong, [fault]) is None


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("vmap-axis-in-shard-map", "TypeError: mul: arrays must have the same number of dimensions"),
        ("partitioner-under-auto-axes", "XlaRuntimeError: INTERNAL: custom_partitioner: Traceback"),
        ("product-of-reduced", "TypeError: cond branches must have equal output types"),
    ],
)
def test_a_users_own_mistake_is_not_named_after_a_fault_of_stacks(name, message):
    assert fault_while_tracing([known_faults()[name]], Outcome("error", message)) is None


def test_errors_of_stacks_are_grouped_by_the_line_that_raised(tmp_path):
    planted = planting(tmp_path, "jax.lax.with_sharding_constraint = lambda x, s: jnp.ones(2) + jnp.ones(3)")
    selection = "stacks/lowered[3x1-jit-auto- and constraint"
    done = cli("run", "-k", selection, "--jobs", "1", "--json", tmp_path / "r.json", **planted)
    failures = [each for each in load(tmp_path / "r.json")["results"] if "broadcasting" in each["message"]]
    assert done.returncode == 1 and len(failures) > 1
    assert len({each["site"] for each in failures}) == 1 and failures[0]["site"].startswith("jax/_src/lax/")


@pytest.mark.slow
def test_a_campaign_shrinks_a_stack_saves_it_and_replays_it(tmp_path):
    planted = planting(tmp_path, "jax.smap = jax.shard_map = lambda *a, **k: jnp.ones(2) + jnp.ones(3)")
    options = ["fuzz", "--seed", "1", "--out", tmp_path / "out", "--json", tmp_path / "f.json", "--jobs", "1"]
    done = cli(*options, "--programs", "24", **planted)
    results = load(tmp_path / "f.json")
    (finding,) = [each for each in results["findings"] if each["site"] and not each["known"]]
    assert (done.returncode, results["stacks"], finding["transforms"], len(finding["ops"])) == (1, 12, ["forward"], 2)
    assert f"no longer fails: {finding['reproducer']}" in cli_here(*options, "--programs", "1").stdout


@pytest.mark.slow
@pytest.mark.parametrize("place", ["reduced_w", "reduced_both", "explicit-shard_map-pcast_varying"])
def test_no_idiom_breaks_jaxs_type_rules_itself(place):
    """The default run does not try them there, but the fuzzer does, and would report such an error as new."""
    types, *levels = place.split("-")
    candidates = [Stack(tuple(map(StackLevel, levels)), idiom, types=types, stage="lowered") for idiom in IDIOMS]
    valid = [each for each in candidates if each.is_valid()]
    with Worker() as worker:
        faults = Excuses(Environment.of(worker)).live_faults
        failures = {each: outcome for each in valid if (outcome := worker.call(outcome_of_stack, each)).failed}
        unknown = [
            str(each)
            for each, outcome in failures.items()
            if not fault_in_stack(worker, each, outcome, fitting(faults, outcome))
        ]
    assert len(valid) > 40 and unknown == []
