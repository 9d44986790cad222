# mypy: allow-untyped-defs
# ruff: noqa: F401
"""The names that a script may use: its imports, the checking functions, and short stand-ins for the rest of shardcheck.

A script gets only those that it mentions. A name that is defined here takes the place of ours in every module.
Nothing here decides whether a value is correct.
"""

import contextlib
import importlib
import importlib.util
import os
import pkgutil
import re
import sys
from collections import namedtuple
from typing import TYPE_CHECKING
from unittest import SkipTest, TestCase

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from ..compat.spellings import mesh_context
from ..judging.allowances import (
    bfloat16_rounding,
    derivative_rounding,
    exactly,
    inexact_op_rounding,
    library_rounding,
    one_op_rounding,
    ordinary_rounding,
)
from ..judging.judge import bits_of, check_collectives, check_placement, check_values
from ..judging.refusals import assert_refused

SpecTree = namedtuple("SpecTree", "shapes specs")
InvalidSpec = namedtuple("InvalidSpec", "shape spec error")
ShardingError = AssertionError

if TYPE_CHECKING:
    devices = np.array([])  # A script that needs them defines them.


def find(*paths):
    for path in paths:
        with contextlib.suppress(ImportError, AttributeError):
            return pkgutil.resolve_name(path)


def need(*paths):
    return sys.exit(77) if find(*paths) is None else find(*paths)


def library(name, oldest="0", must_import=False):
    os.environ["KERAS_BACKEND"] = "jax"
    return importlib.import_module(name) if importlib.util.find_spec(name.split(".")[0]) else sys.exit(77)


def since(release):
    return jax.__version_info__ >= tuple(map(int, release.split(".")))


def skip_before(release, feature):
    return since(release) or sys.exit(77)


def typed_mesh_context(mesh):
    return (getattr(jax, "set_mesh", None) or getattr(jax.sharding, "use_mesh", None) or sys.exit(77))(mesh)


def id_of(device):
    return device.id


class MeshSpec:
    def __init__(self, names, shape, ids):
        self.names, self.shape, self.ids, self.size, self.sizes = names, shape, ids, len(ids), dict(zip(names, shape))

    def build(self, **options):
        return Mesh(devices[list(self.ids)].reshape(self.shape), self.names, **options)


def assert_values(tree, values, allowance=lambda want: 0, where=""):
    jax.tree.map(lambda a, b: check_values(bits_of(a), want := np.asarray(bits_of(b)), allowance(want)), tree, values)


def assert_placed(sharding, shape, mesh, spec):
    check_placement(sharding, shape, mesh.build() if hasattr(mesh, "build") else mesh, getattr(spec, "spec", spec))


def assert_sharded(tree, values, specs, mesh=None, exact=False):
    assert_values(tree, values, exactly if exact else ordinary_rounding)
    leaf_specs = jax.tree.map(lambda spec, part: [spec] * len(jax.tree.leaves(part)), specs, tree)
    for array, spec in zip(jax.tree.leaves(tree), jax.tree.leaves(leaf_specs)):
        assert_placed(array.sharding, array.shape, mesh or getattr(spec, "mesh", None) or array.sharding.mesh, spec)
        if getattr(spec, "memory_kind", None) not in (None, array.sharding.memory_kind):
            raise AssertionError(f"the value is in {array.sharding.memory_kind} memory, but should be in {spec}")


def assert_collectives(compiled_text, mesh, some):
    check_collectives(compiled_text, some)
