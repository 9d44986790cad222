import contextlib
import os
import re
import threading

import custom_ops
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from faulty_ops import MATRIX, doubling, row_mean, shape
from helpers import DATA, assert_refused, cli, load
from jax.experimental.custom_partitioning import ArrayMapping, CompoundFactor, SdyShardingRule
from jax.sharding import PartitionSpec as P

from shardcheck import check


def failure(*args, **options):
    with pytest.raises(AssertionError) as caught:
        check(*args, **options)
    return str(caught.value)


def picky(react):
    def partition(mesh, args, result):
        if custom_ops.axes_by_dim(mesh, args[0])[1]:
            react()
        return mesh, lambda x: 2 * x, args[0].sharding, (args[0].sharding,)

    return custom_ops.partitioned(lambda x: 2 * x, partition, "i j -> i j")


def refuse():
    raise NotImplementedError("columns must stay whole")


def test_report_has_one_cause_and_a_line_that_runs_it_again():
    report = failure(row_mean("missing_psum"), MATRIX, budget=8)
    assert report.count("wrong value in") == 1 and "nearest passing layout:  mesh" in report
    assert re.search(r"smallest failing layout: mesh \{'\w+': 2\}, arguments P\(None, '\w+'\)", report)
    assert "on 1 layout(s)" in failure(row_mean("missing_psum"), MATRIX, only=re.search("only='(.*)' to", report)[1])


def test_the_authors_own_exception_comes_first():
    report = failure(picky(refuse), MATRIX, budget=4)
    assert report.split("\n")[3] == "  NotImplementedError: columns must stay whole"
    assert "test_options.py" in report


@pytest.mark.parametrize("refuses", ["stay whole", NotImplementedError, lambda layout: layout.specs[0][1]])
def test_refusals_are_counted(refuses):
    summary = check(picky(refuse), MATRIX, budget=3, refuses=refuses)
    assert summary.passed == 3 and summary.refused >= 2


def test_nothing_on_several_devices_is_an_error():
    assert "ran on several devices" in failure(doubling(), MATRIX, refuses=lambda layout: True)
    assert "ran on several devices" in failure(doubling(), MATRIX, meshes=["x=1"])


@pytest.mark.parametrize(("react", "kind"), [(os.abort, "crash in"), (lambda: threading.Event().wait(), "hang in")])
def test_an_abort_or_a_hang_is_a_finding(react, kind):
    assert kind in failure(picky(react), MATRIX, budget=3, timeout=2)


@pytest.mark.needs_fault("reshard-slice-abort")
def test_xlas_own_abort_is_not_the_authors_fault():
    op = lambda x: jax.shard_map(lambda b: 2 * b, in_specs=P(("x", "y")), out_specs=P(("x", "y")))(x)
    with pytest.warns(RuntimeWarning, match="XLA is at fault.*known fault reshard-slice-abort"):
        summary = check(op, MATRIX, meshes=["x=3,y=2"], specs=[P(), P(None, "x")])
    assert (summary.passed, summary.xla_faults) == (1, 1)


def test_trees_own_data_plain_leaves_and_a_numpy_reference():
    op = lambda tree, scale: {"log": jnp.log(tree["x"]) * scale, "n": (tree["ids"] * tree["mask"]).sum()}
    reference = lambda tree, scale: {
        "log": np.log(tree["x"].astype(float)) * scale,
        "n": np.sum(tree["ids"] * tree["mask"]),
    }
    tree = {"x": np.arange(1.0, 25).reshape(4, 6), "ids": shape(12, dtype="int32"), "mask": shape(12, dtype=bool)}
    assert check(op, tree, 3, reference=reference, budget=6).passed == 6


def test_a_rule_object_survives_the_trip():
    partition = lambda mesh, args, result: (mesh, jnp.ravel, custom_ops.on(mesh), (custom_ops.on(mesh),))
    rule = SdyShardingRule((ArrayMapping("i", "j"),), (ArrayMapping(CompoundFactor("i", "j")),))
    assert check(custom_ops.partitioned(lambda x: x.ravel(), partition, rule), MATRIX, budget=2).passed == 2


def test_own_axis_names_and_context():
    current = []

    @contextlib.contextmanager
    def context(mesh):
        current.append(mesh)
        yield

    op = lambda x: jax.shard_map(
        lambda b: jax.lax.psum(b.sum(), "rows"), mesh=current[-1], in_specs=P("rows"), out_specs=P()
    )(x)
    assert check(op, MATRIX, axis_names=["rows", "spare"], context=context, budget=5).passed == 5


def test_communication_rules():
    gathering = doubling("needless_gather")
    check(doubling(), MATRIX, communication="none", budget=4)
    assert "should need no collective" in failure(gathering, MATRIX, communication="none", budget=1)
    check(custom_ops.rms_norm, MATRIX, shape(48), communication="like-reference", budget=3)
    assert "reference needs no" in failure(jax.jit(gathering), MATRIX, communication="like-reference", budget=1)
    no_gathers = lambda layout, found: all(collective.kind != "all-gather" for collective in found)
    assert "your rule" in failure(gathering, MATRIX, communication=no_gathers, budget=1)


def test_snapshot(tmp_path, monkeypatch):
    options = {"snapshot": tmp_path / "op.json", "budget": 2}
    monkeypatch.setenv("CI", "true")
    assert "is missing" in failure(doubling(), MATRIX, **options)
    monkeypatch.delenv("CI")
    check(doubling(), MATRIX, **options)
    assert load(tmp_path / "op.json") == load(DATA / "format1.snapshot.json")
    assert "+ values: all-gather over x" in failure(doubling("needless_gather"), MATRIX, **options)
    monkeypatch.setenv("SHARDCHECK_UPDATE_SNAPSHOTS", "1")
    check(doubling("needless_gather"), MATRIX, **options)
    assert "all-gather" in (tmp_path / "op.json").read_text()


@pytest.mark.parametrize(
    ("op", "options", "words"),
    [
        (lambda x, lock=threading.Lock(): x, {}, "cannot be sent"),  # noqa: B008
        (lambda x: x, {"reference": lambda x: x.T}, "the reference's have"),
        (lambda x: x, {"communication": "some"}, "communication must be"),
        (lambda x: x, {"specs": P("x"), "axis_names": ["y"]}, "no mesh has them"),
        (lambda x: x * jnp.nan, {}, "only NaN"),
        (lambda x, y: x, {}, "fails on one device"),
        (doubling(), {"grad": True}, "custom_vjp"),
    ],
)
def test_bad_input(op, options, words):
    with pytest.raises((ValueError, TypeError), match=words):
        check(op, MATRIX, **options)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["nowhere:op", "f32[2]"], "does not import"),
        (["math:nope", "f32[2]"], "no 'nope'"),
        (["math:sin", "f32(2)"], "f32[24,48]"),
    ],
)
def test_bad_command_line(arguments, words):
    assert_refused(cli("check", *arguments), 2, words)


@pytest.mark.slow
def test_jaxdecomp():
    import jaxdecomp

    cube, meshes = shape(12, 12, 12, dtype="complex64"), ["x=2,y=2", "x=2,y=3", "x=4,y=3"]
    reference = lambda x: jnp.fft.fftn(x).transpose(1, 2, 0)
    assert check(jaxdecomp.pfft3d, cube, reference=reference, meshes=meshes, specs=P("x", "y")).passed == 3
    options = {"meshes": meshes[:1], "specs": [P("x", "y"), P("y", "x")]}
    assert check(jaxdecomp.pfft3d, cube, refuses="does not match mesh", **options).refused == 1
    assert "\n  ValueError: Spec P('y', 'x', None) does not match" in failure(jaxdecomp.pfft3d, cube, **options)
