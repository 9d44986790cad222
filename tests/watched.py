"""Small programs under `shardcheck watch`, and their tables."""

import re
import textwrap

from helpers import cli

OPENING = """\
import functools, os, sys, time
import jax, jax.numpy as jnp, numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
mesh = Mesh(np.array(jax.devices()[:2]), ("x",))
rows = lambda: jax.device_put(np.arange(4.0, dtype="float32"), NamedSharding(mesh, P("x")))
wrong_update = lambda x: lax.dynamic_update_slice(x, -jnp.ones(1), (x.size + x[1].astype(int),))
from shardcheck.compat import shard_map
unsummed = lambda x: shard_map(jnp.sum, mesh, P("x"), P(), check=False)(x)
"""
TWO_DEVICES = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2"}


def written(folder, text, name="program.py"):
    (folder / name).write_text(OPENING + textwrap.dedent(text))
    return name


def watch(folder, text, *options, **variables):
    return cli("watch", "--devices", "2", *options, written(folder, text), cwd=folder, **variables)


def table(done):
    """For each function in the table's order: its calls, those that were checked, and its verdict."""
    lines = done.output.rpartition("\nfunction ")[2].splitlines()[1:]
    rows = [re.split(r"  +", line, maxsplit=4) for line in lines]
    return {row[0]: (int(row[2]), int(row[3]), row[4]) for row in rows if len(row) == 5}


def verdicts(done):
    """Of the program's own functions."""
    return {name: verdict for name, (_, _, verdict) in table(done).items() if name != "(ops outside jit)"}
