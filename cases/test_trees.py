"""A pytree of specs is applied as a prefix of the pytree of values."""

import collections
import dataclasses

import jax
from absl.testing import absltest
from jax.sharding import PartitionSpec as P

from shardcheck.cases.common import on_one_mesh
from shardcheck.cases.constructs import CONSTRUCTS
from shardcheck.suite import NAMED, StrictSuite, case

Pair = collections.namedtuple("Pair", "left right")


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass
class Layer:
    weight: object
    bias: object
    name: str = "dense"

    def tree_flatten(self):
        return (self.weight, self.bias), self.name

    @classmethod
    def tree_unflatten(cls, name, children):
        return cls(children[0], children[1], name)


def incremented(tree):
    return jax.tree.map(lambda leaf: leaf + 1, tree)


class Trees(StrictSuite):
    one_mesh_in = 4

    def check_tree(self, on, tree, specs):
        self.assertSharded(on.run(lambda t: on.constrain(incremented(t), specs), tree), incremented(tree), specs)

    @case
    def test_list_of_dicts(self, on):
        """[P('x','y'), P('y','x')] covers a list of dicts, and a leaf changed afterwards keeps its layout."""
        x, specs = on.array(rank=2), [on.spec(rank=2), on.other_spec(rank=2)]

        def step(tree):
            tree = on.constrain(tree, specs)
            tree[0]["a"] *= 2
            return tree

        result = on.run(step, [{"a": x, "b": x + 1}, {"a": x + 2}])
        self.assertSharded(result, [{"a": 2 * x, "b": x + 1}, {"a": x + 2}], specs)

    @case(modes=NAMED)
    def test_one_spec_for_all(self, on):
        """A single spec reaches every leaf, of any rank that fits."""
        self.check_tree(on, {"a": [on.array(rank=1), (on.array(rank=2),)], "b": 2 * on.array(rank=1)}, P(on.axes))

    @case
    def test_prefix(self, on):
        """Specs at several depths each cover their own subtree, matched by key and not by order."""
        x, axis = on.array(rank=2), on.widest
        tree = {"b": {"d": x, "c": [x + 1, x + 2]}, "a": (x + 3, x + 4)}
        self.check_tree(on, tree, {"a": P(axis), "b": {"c": P(None, axis), "d": P()}})

    @case(modes=NAMED)
    def test_custom_nodes(self, on):
        """Registered classes and named tuples work as values and as trees of specs."""
        x, axis = on.array(rank=2), on.widest
        self.check_tree(on, Pair(Layer(x, x[0]), Layer(x + 1, x[1])), Pair(Layer(P(None, axis), P(axis)), P()))

    @case
    def test_none_and_empty_subtrees(self, on):
        """None and empty containers come back as they were, and do not shift the specs of their neighbours."""
        x, axis = on.array(rank=2), on.widest
        tree = {"a": None, "b": x, "c": [], "d": {"e": (), "f": x + 1}}
        self.check_tree(on, tree, {"a": P(), "b": P(axis), "c": P(), "d": P(None, axis)})
        self.assertEqual(on.run(lambda t: on.constrain(t, P(axis)), {"a": None, "b": []}), {"a": None, "b": []})

    @case(modes=NAMED, each=("length", "key", "container", "depth"))
    def test_mismatch(self, on, kind):
        """A tree of specs that is not a prefix of the values is rejected."""
        x, spec = on.array(rank=2), P(on.widest)
        tree = [x, {"a": x + 1}]
        self.check_tree(on, tree, [spec, {"a": spec}])
        wrong = {"length": [spec], "key": [spec, {"b": spec}], "container": (spec, spec), "depth": [[spec], spec]}
        with self.assertRefused(ValueError, "prefix", "with_sharding_constraint"):
            on.run(lambda t: on.constrain(t, wrong[kind]), tree)

    @case(modes=NAMED, each=("whole", "leaf"))
    def test_none_as_sharding(self, on, place):
        """None in place of a sharding is rejected with a clear error, and never with an AttributeError."""
        x, spec = on.array(rank=2), P(on.widest)
        self.check_tree(on, [x, x + 1], [spec, spec])
        with self.assertRefused(ValueError, "None"):
            on.run(lambda t: on.constrain(t, None if place == "whole" else [spec, None]), [x, x + 1])

    @on_one_mesh(modes=["jit"], each=[name for name, construct in CONSTRUCTS.items() if construct.takes_trees])
    def test_every_construct(self, on, name):
        """Every API that takes a tree of specs applies it as a prefix, and rejects a tree that is not a prefix."""
        construct = CONSTRUCTS[name]
        on, x, spec = construct.on(on), on.array(rank=2), P(on.widest)
        tree = [x, {"a": x + 1, "b": x + 2}]
        self.assertSharded(construct.apply(on, tree, [spec, spec]), tree, spec)
        with self.assertRefused(ValueError, "prefix"):
            construct.apply(on, tree, [spec, spec, spec])


if __name__ == "__main__":
    absltest.main()
