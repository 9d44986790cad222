"""What standalone scripts share: what was seen, the devices of a target, and the search for collectives."""

import textwrap

from shardcheck.meshes import MeshSpec

from ..compat.snippets import JOIN_PROCESSES, TPU_DEVICES
from ..workers.backends import TPU_VARIABLES, tpu_topology
from ..workers.target import Target
from ..workers.variables import SCRIPT_SETUP

IMPORTS = """\
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
"""
NO_COLLECTIVE = """\
for kind in ("all-gather", "all-reduce", "all-to-all", "collective-permute", "reduce-scatter"):
    if f" {kind}(" in compiled.as_text():
        sys.exit(f"only the batch dim is sharded, but the compiled program has {kind}")
"""


def _comments(text: str) -> str:
    """No text can become code."""
    printable = "".join(char if char.isprintable() or char == "\n" else " " for char in text)
    return "".join(f"# {line}\n" for part in printable.split("\n") for line in textwrap.wrap(part, 110))


def script_opening(title: str, mesh: MeshSpec, target: Target | None = None, partitioner: str | None = None) -> str:
    """Ends with `IMPORTS` done and the array `devices` defined."""
    target = target or Target()
    legend = (
        "Exit 0: right. Exit 77: this release lacks the feature. Anything else, an abort included: the fault shows."
    )
    text = _comments(f"{title}\n{legend}")
    text += SCRIPT_SETUP.format(devices=-(-(max(mesh.ids) + 1) // target.processes))
    if partitioner:
        text += f'os.environ["JAX_USE_SHARDY_PARTITIONER"] = "{partitioner == "shardy"}"\n'
    if not target.runs:
        name, options = tpu_topology(target.generation, mesh.size)
        return (
            f"{text}os.environ.update({TPU_VARIABLES})\n\n{IMPORTS}\n{TPU_DEVICES.format(name=name, options=options)}"
        )
    if target.processes > 1:
        return f"{text}\n{IMPORTS}\n{JOIN_PROCESSES.format(processes=target.processes)}"
    return f"{text}\n{IMPORTS}\ndevices = np.array(jax.devices())\n"


def mesh_source(mesh: MeshSpec, kinds: tuple[str, ...] = ()) -> str:
    """An expression for the mesh, over `devices`. `kinds` names its axis types."""
    order = f"[:{mesh.size}]" if mesh.in_order else f"[{list(mesh.ids)}]"
    types = "".join(f"jax.sharding.AxisType.{kind}, " for kind in kinds)
    options = f", axis_types=({types})" if kinds else ""
    return f"Mesh(devices{order}.reshape({mesh.shape}), {mesh.names}{options})"
