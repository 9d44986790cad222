# mypy: allow-untyped-defs
"""The harness in few lines, for reproducers. A script gets only what its case mentions, so nothing here is shared.

These say less than the real ones when they fail. tests/test_repro.py holds the two to the same verdicts.
"""

import collections
import contextlib
import importlib
import importlib.util
import math
import os
import pkgutil
import re
import sys
from typing import TYPE_CHECKING, Any
from unittest import SkipTest, TestCase  # noqa: F401

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

if TYPE_CHECKING:
    devices: Any = None  # A script's opening defines it.

SpecTree = collections.namedtuple("SpecTree", "shapes specs")
InvalidSpec = collections.namedtuple("InvalidSpec", "shape spec error")


def find(*paths):
    for path in paths:
        with contextlib.suppress(ImportError, AttributeError):
            return pkgutil.resolve_name(path)


def need(*paths):
    return find(*paths) or sys.exit(77)


def library(name, oldest="0", must_import=False):
    os.environ["KERAS_BACKEND"] = "jax"
    return importlib.import_module(name) if importlib.util.find_spec(name.split(".")[0]) else sys.exit(77)


def since(release):
    return jax.__version_info__ >= tuple(map(int, release.split(".")))


def skip_before(release, feature):
    if not since(release):
        sys.exit(77)


def id_of(device):
    return list(devices).index(device)


def compiles_only():
    return False


class MeshSpec:
    def __init__(self, names, shape, ids):
        self.names, self.shape, self.ids, self.size, self.sizes = names, shape, ids, len(ids), dict(zip(names, shape))

    def build(self, **options):
        return Mesh(devices[list(self.ids)].reshape(self.shape), self.names, **options)


class On:
    def __init__(self, mesh_spec, mode, **types):
        self.mesh_spec, self.mode, self.mesh, self.types = mesh_spec, mode, mesh_spec.build(**types), types
        self.axes, self.sizes, self.jitted, self.bare = mesh_spec.names, mesh_spec.sizes, "jit" in mode, "bare" in mode

    @property
    def widest(self):
        return max(self.axes, key=self.sizes.__getitem__)

    @property
    def others(self):
        return tuple(axis for axis in self.axes if axis != self.widest) or None

    def typed(self, *kinds):
        types = [getattr(need("jax.sharding.AxisType"), kind) for kind in kinds + kinds[-1:] * len(self.axes)]
        return On(self.mesh_spec, self.mode, axis_types=tuple(types[: len(self.axes)]))

    def spec(self, rank):
        return P(*(self.axes[dim::rank] or None for dim in range(rank)))

    def other_spec(self, rank):
        return P(*tuple(self.spec(rank))[::-1])

    def counting(self, *shape):
        return np.arange(1, np.prod(shape) + 1, dtype="float32").reshape(shape)

    def array(self, rank):
        if rank > 2:
            return self.fitting(self.spec(rank), self.other_spec(rank))
        return self.counting(*(2 * self.mesh.size, self.mesh.size)[:rank])

    def fitting(self, *specs):
        ways = lambda entry: math.prod(self.sizes[axis] for axis in jax.tree.leaves(entry))
        return self.counting(*(2 * math.lcm(*map(ways, dim)) for dim in zip(*specs)))

    def sharding(self, spec):
        return NamedSharding(self.mesh, spec)

    def target(self, specs):
        return specs if self.bare else jax.tree.map(self.sharding, specs, is_leaf=lambda node: isinstance(node, P))

    def constrain(self, tree, specs):
        return jax.lax.with_sharding_constraint(tree, self.target(specs))

    def put(self, tree, spec):
        return jax.device_put(tree, self.sharding(spec))

    def watch(self, value, seen):
        jax.debug.inspect_array_sharding(value, callback=seen.append)
        return value

    def context(self):
        enter = getattr(jax, "set_mesh", None) or (jax.sharding.use_mesh if self.types else lambda mesh: mesh)
        return enter(self.mesh) if self.types or self.bare else contextlib.nullcontext()

    def run(self, fn, *args, **options):
        on_device = lambda leaf: jnp.asarray(leaf) if isinstance(leaf, np.ndarray) else leaf
        with self.context():
            return jax.jit(fn, **options)(*args) if self.jitted else fn(*jax.tree.map(on_device, args))

    def compiled_text(self, fn, *args, **options):
        with self.context():
            return jax.jit(fn, **options).lower(*args).compile().as_text()

    def require_values(self):
        pass

    def require_one_process(self, because):
        pass


class Asserts:
    on: Any

    def skipTest(self, reason):
        sys.exit(77)

    def assertValues(self, tree, values, exact=False):
        bits = lambda a: jax.random.key_data(a) if "key" in str(getattr(a, "dtype", "")) else a
        for got, want in zip(jax.tree.leaves(tree), jax.tree.structure(tree).flatten_up_to(values)):
            got, want = bits(got), np.asarray(bits(want))
            assert (got.shape, got.dtype) == (want.shape, jax.dtypes.canonicalize_dtype(want.dtype)), (got, want)
            for s in got.addressable_shards:
                held, due = np.asarray(s.data).astype(complex), want[s.index].astype(complex)
                whole = exact or ((held == held.round()).all() and abs(due).max(initial=0) < 2**23)
                slack = 0 if whole else 2.0 ** (-16 if got.itemsize > 2 else -6) * abs(np.nan_to_num(want)).max()
                close = held.shape == due.shape and np.allclose(held, due, 0, slack, equal_nan=True)
                assert close, f"{s.device} holds\n{s.data}\nbut should hold\n{want[s.index]}"

    def assertPlaced(self, shardings, shape, spec, mesh=None):
        due = spec if isinstance(spec, NamedSharding) else NamedSharding(mesh or self.on.mesh, spec)
        blocks = lambda s: {d: list(map(slice.indices, at, shape)) for d, at in s.devices_indices_map(shape).items()}
        assert shardings and all(blocks(s) == blocks(due) for s in shardings), f"{shardings}, but should hold {due}"
        assert due is not spec or all(s.memory_kind == due.memory_kind for s in shardings), f"{shardings}, not {due}"

    def assertSharded(self, tree, values, specs, mesh=None, exact=False):
        self.assertValues(tree, values, exact)
        check = lambda spec, part: [self.assertPlaced([a.sharding], a.shape, spec, mesh) for a in jax.tree.leaves(part)]
        jax.tree.map(check, specs, tree, is_leaf=lambda node: isinstance(node, P))

    def assertCollectives(self, text, *, some):
        found = re.findall(r" (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)\(", text)
        assert bool(found) == some, f"the compiled program has {found or 'no collective'}"

    @contextlib.contextmanager
    def assertRefused(self, kind, *patterns):
        try:
            yield
        except Exception as error:
            is_kind = getattr(kind, "__name__", kind) in [base.__name__ for base in type(error).__mro__]
            assert is_kind and all(re.search(pattern, str(error), re.S) for pattern in patterns), (kind, patterns)
        else:
            raise AssertionError(f"nothing was raised, but {kind} should be")

    @contextlib.contextmanager
    def assertWorksOrRefused(self, pattern):
        try:
            yield
        except Exception as error:
            if isinstance(error, AssertionError) or not re.search(pattern, f"{type(error).__name__}: {error}", re.S):
                raise


def assert_sharded(tree, values, specs, mesh=None, exact=False):
    mesh = mesh.build() if isinstance(mesh, MeshSpec) else mesh
    Asserts().assertSharded(tree, values, specs, mesh or jax.tree.leaves(tree)[0].sharding.mesh, exact)
