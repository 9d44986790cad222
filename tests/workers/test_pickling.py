"""Ops reach the worker however they are wrapped. Releases differ in what pickles, so this runs on older ones too."""

import collections
import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import Primitive
from primitive_op import decorated, triple

from shardcheck import check
from shardcheck.workers.sending import send
from shardcheck.workers.worker import Worker

MATRIX = jax.ShapeDtypeStruct((24, 12), "float32")


def with_vjp():
    op = jax.custom_vjp(lambda scale, x: scale * x, nondiff_argnums=(0,))
    op.defvjp(lambda scale, x: (op(scale, x), None), lambda scale, _, g: (scale * g,))
    return functools.partial(op, 3)


def with_jvp():
    op = jax.custom_jvp(lambda x: 3 * x)
    op.defjvp(lambda xs, ts: (op(*xs), 3 * ts[0]))
    return op


def with_vmap():
    op = jax.custom_batching.custom_vmap(lambda x: 3 * x)
    op.def_vmap(lambda size, batched, x: (3 * x, True))
    return op


def with_array():
    scale = jnp.full((1, 12), 3.0)
    return lambda x: scale * x


WRAPPED = {
    "custom_vjp": with_vjp,
    "custom_jvp": with_jvp,
    "custom_vmap": with_vmap,
    "custom_gradient": lambda: jax.custom_gradient(lambda x: (3 * x, lambda g: (3 * g,))),
    "jit": lambda: jax.jit(with_vjp()),
    "checkpoint": lambda: jax.checkpoint(lambda x: 3 * x),
    "vmap": lambda: jax.vmap(lambda x: 3 * x),
    "Partial": lambda: jax.tree_util.Partial(jnp.multiply, np.float32(3)),
    "array": with_array,
    "primitive": lambda: lambda x: triple.bind(x),
    "primitive under custom_vjp": lambda: decorated,
}


def test_wrapped_ops_arrive_whole():
    ops = {name: make() for name, make in WRAPPED.items()}
    each = lambda x: {name: op(x) for name, op in ops.items()}
    reference = lambda x: dict.fromkeys(ops, 3 * x)
    assert check(each, MATRIX, reference=reference, budget=2).passed == 2
    del ops["primitive"], ops["custom_vmap"]  # These have no gradient.
    assert check(each, MATRIX, reference=reference, grad=True, budget=2).passed == 2


def test_a_rule_changed_after_import_is_the_one_checked(monkeypatch):
    monkeypatch.setattr(decorated, "bwd", lambda _, g: (2 * g,))
    with pytest.raises(AssertionError, match="gradient"):
        check(decorated, MATRIX, reference=lambda x: 3 * x, grad=True, budget=2)


def test_a_primitive_that_cannot_be_imported_is_refused():
    local = Primitive("local")
    with pytest.raises(TypeError, match=r"primitive 'local'.*top level"):
        check(lambda x: local.bind(x), MATRIX)


def pytree_classes():
    @functools.partial(jax.tree_util.register_dataclass, data_fields=["weights"], meta_fields=["name"])
    @dataclasses.dataclass
    class Declared:
        name: str
        weights: Any

    @jax.tree_util.register_pytree_node_class
    class WithMethods:
        def __init__(self, weights):
            self.weights = weights

        tree_flatten = lambda self: ((self.weights,), None)
        tree_unflatten = classmethod(lambda cls, _, children: cls(*children))

    class ByFunctions(dict):
        pass

    jax.tree_util.register_pytree_node(ByFunctions, lambda d: ([d["w"]], None), lambda _, w: ByFunctions(w=w[0]))

    @jax.tree_util.register_static
    @dataclasses.dataclass(frozen=True)
    class Settings:
        rate: int = 9

    return [Declared("a", 1), WithMethods(2), ByFunctions(w=3), Settings(), collections.namedtuple("Pair", "a")(4)]


def library_classes():
    eqx, struct = pytest.importorskip("equinox"), pytest.importorskip("flax.struct")

    class Layer(eqx.Module):
        weights: Any
        name: str = eqx.field(static=True)

    class Base(struct.PyTreeNode):
        step: Any

    class State(Base):
        statistics: Any
        name: str = struct.field(pytree_node=False)

    return [Layer(1, "a"), State(2, 3, "b"), struct.dataclass(type("Plain", (), {"__annotations__": {"a": int}}))(4)]


@pytest.mark.parametrize("make", [pytree_classes, library_classes])
def test_a_class_that_goes_by_value_is_still_a_pytree(make):
    with Worker() as worker:
        send(worker, functools.partial(lambda tree: jax.tree.leaves(jax.tree.map(lambda x: -x, tree)), make()), "it")
        code = "__import__('sys').modules['shardcheck.workers.sending'].received.value()"
        assert worker.call(eval, code) == [-1, -2, -3, -4]
