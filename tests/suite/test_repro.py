import ast
import builtins
import re
import symtable
import sys

import jax
import pytest
from helpers import DATA, cli, cli_here, planting, run

from shardcheck.faults.known import known_faults
from shardcheck.faults.occurrences import faults_seen_in
from shardcheck.suite.catalogue import take_census, variants_showing
from shardcheck.suite.collect import collect, find_variant
from shardcheck.suite.repro import reproducer

needs_fault = pytest.mark.needs_fault


def undefined_names(script):
    top = symtable.symtable(script, "script", "exec")
    defined = {s.get_name() for s in top.get_symbols() if s.is_assigned() or s.is_imported()} | set(dir(builtins))
    tables, used = [top], set()
    while tables:
        tables += (table := tables.pop()).get_children()
        used |= {s.get_name() for s in table.get_symbols() if s.is_global() and s.is_referenced()}
    return used - defined


def test_every_case_has_a_script_that_needs_only_jax_and_numpy():
    for variant in {variant.case: variant for variant in collect(full=True).variants}.values():
        script = reproducer(
            variant, example=[("the mesh", "MeshSpec(('x',), (2,), (0, 1))")] if not variant.mesh else ()
        )
        nodes = list(ast.walk(ast.parse(script)))
        modules = [n.module for n in nodes if isinstance(n, ast.ImportFrom)]
        modules += [alias.name for n in nodes if isinstance(n, ast.Import) for alias in n.names]
        allowed = {"jax", "numpy", "absl", *sys.stdlib_module_names}
        if trial := variant.trial():
            allowed.add(trial.sample.library.partition(".")[0])
        assert {name.partition(".")[0] for name in modules} <= allowed, variant.id
        assert not undefined_names(script), variant.id


@pytest.mark.parametrize(
    ("case_id", "status"),
    [
        ("trees/custom_nodes[3x2p-jit]", 0),
        ("communication/batch_sharded[5x3-jit-sort]", 0),
        ("reshard/two_constraints[3x2p-jit-x,_-to-y,_]", 0),
        pytest.param("reshard/two_constraints[3x2p-jit-x,_-to-_,x+y]", -6, marks=needs_fault("reshard-slice-abort")),
        pytest.param(
            "divisibility/returned_from_jit[4x2-jit-common_factor]", 1, marks=needs_fault("unnameable-layout")
        ),
        pytest.param("ops/strided_slice[2-jit-1-1-3]", 1, marks=needs_fault("strided-slice-wrong-value")),
        ("manual/xmap_axis_refused[2-eager]", 77),
        ("options/no_collectives[3x2p-jit-bare]", 0),  # What it needs is an option, which has no truth value.
        ("troubles/d_wrong[2-jit]", 1),
    ],
)
def test_script_fails_exactly_where_the_fault_shows(tmp_path, case_id, status):
    (tmp_path / "r.py").write_text(reproducer(find_variant(case_id, [str(DATA / "troubles.py")])))
    done = run([sys.executable, tmp_path / "r.py"], JAX_NUM_CPU_DEVICES=1, JAX_DISABLE_JIT=1, PYTHONOPTIMIZE=1)
    assert done.returncode == status and "NameError" not in done.stderr, done.output


def test_script_sees_a_planted_fault(tmp_path):
    (tmp_path / "r.py").write_text(reproducer(find_variant("placement/add_constrain_double[3x2p-jit]")))
    done = run(
        [sys.executable, tmp_path / "r.py"], **planting(tmp_path, "jax.lax.with_sharding_constraint = lambda x, s: x")
    )
    assert done.returncode == 1 and "but should hold" in done.stderr


@needs_fault("spmd-axis-name-closure")
def test_a_hand_written_case_is_short_and_says_what_was_seen():
    script = cli_here("repro", "manual/closure_under_spmd_axis_name[2-jit]").stdout
    assert len(script.splitlines()) < 80
    assert f"# Seen on jax {jax.__version__}, jaxlib {jax.__version__} (shardy, cpu): error" in script


@needs_fault("pad-wrong-value")
def test_a_faults_name_gives_a_script_that_shows_it(tmp_path):
    (tmp_path / "r.py").write_text(cli_here("repro", "pad-wrong-value").stdout)
    done = run([sys.executable, tmp_path / "r.py"])
    assert done.returncode == 1 and "but should hold" in done.stderr
    assert "pad-wrong-value shows on jax 0.4.30 to " in (tmp_path / "r.py").read_text()


SERIOUS = [fault for fault in take_census(jax.__version__).jax_bugs if fault.kind in ("wrong-value", "crash", "error")]


@pytest.mark.slow
@pytest.mark.parametrize("fault", SERIOUS, ids=lambda fault: fault.name)
def test_a_live_fault_has_a_script_that_fits_into_an_issue(tmp_path, fault):
    (tmp_path / "r.py").write_text(script := cli_here("repro", fault.name).stdout)
    assert len(script.splitlines()) <= 40
    done = run([sys.executable, tmp_path / "r.py"])
    status, first_word = re.search(r"# Seen on .*?\): (\w+): (\w+)", script).groups()
    assert done.returncode not in (0, 77) and (done.returncode < 0) == (status == "crash"), done.output
    assert {"fail": "AssertionError", "crash": "", "error": first_word}[status] in done.stderr


def faults_named_in(script):
    return re.findall(r"^# The known fault (\S+)", script, re.MULTILINE)


@needs_fault("needless-gather-conv")
def test_a_script_names_only_the_fault_that_it_shows():
    by_name = cli_here("repro", "needless-gather-conv").stdout
    showing = variants_showing(known_faults()["needless-gather-conv"], jax.__version__)
    case_id = next(variant.id for variant, _ in showing if len(faults_seen_in(variant.id)) > 1)
    assert faults_named_in(by_name) == faults_named_in(cli_here("repro", case_id).stdout) == ["needless-gather-conv"]


def test_the_script_of_a_new_failure_names_no_known_fault(tmp_path):
    planted = planting(tmp_path, "jax.lax.with_sharding_constraint = lambda x, s: 1 / 0")
    script = cli("repro", "ops/strided_slice[2-jit-1-1-3]", **planted).stdout
    assert "ZeroDivisionError" in script and faults_named_in(script) == []
