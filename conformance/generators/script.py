"""Writes a generated program as a script that needs only jax and NumPy, and can be pasted into a bug report.

A script has a header, the program, the checking functions that it calls, and the lines that run and check it. The
script of a failure leaves out the checks that this kind of failure does not need.
"""

import math
import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from packaging.version import Version

from shardcheck.meshes import MeshSpec
from shardcheck.meshes.placement import show_spec

from ..judging.allowances import exactly
from ..workers.backends import TPU_VARIABLES, tpu_topology
from ..workers.target import Target
from .bundle import Bundle
from .runner import Source

EVERY_CHECK = frozenset({"values", "placement", "collectives"})
# By the kind of a failure. An error, an abort or a hang shows before there is anything to check.
_CHECKS_FOR = {
    **dict.fromkeys(("wrong-value", "wrong-shape"), frozenset({"values"})),
    **dict.fromkeys(("crash", "timeout", "error"), frozenset[str]()),
    "misplaced": frozenset({"placement"}),
    "communication": frozenset({"collectives"}),
}
# These variables would silently change what a script does. Other settings are the reader's to choose.
_FAKE_DEVICES = 'os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="{count}", JAX_DISABLE_JIT="0"{more})'
_OLD_FLAG = 'os.environ["XLA_FLAGS"] = os.getenv("XLA_FLAGS", "") + " --xla_force_host_platform_device_count={count}"'
_FIRST_WITHOUT_OLD_FLAG = Version("0.5.3")
_FIRST_WITH_SET_MESH = Version("0.7.1")
_ANY_SET_MESH = '(getattr(jax, "set_mesh", None) or jax.sharding.use_mesh)'
# Starts the script once for each process, as backends.join_processes does for a worker.
_JOIN_PROCESSES = """\
import functools, socket, subprocess
if len(sys.argv) == 1:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{{probe.getsockname()[1]}}"
    runs = [subprocess.Popen([sys.executable, __file__, address, str(index)]) for index in range({processes})]
    sys.exit(max(abs(run.wait()) for run in runs))
from jax._src.lib import _jax
_jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
jax.config.update("jax_cpu_collectives_implementation", "gloo")
jax.distributed.initialize(sys.argv[1], {processes}, int(sys.argv[2]), cluster_detection_method="deactivate",
                           coordinator_bind_address=sys.argv[1])
devices = np.array(jax.devices()).reshape({processes}, -1).T.ravel()"""
_TPU_DEVICES = """\
from jax.experimental import topologies
devices = np.array(topologies.get_topology_desc({!r}, "tpu", **{!r}).devices)"""
_REFUSABLE = """\
try:
{stages}
except Exception as error:
    if not re.search({pattern}, f"{{type(error).__name__}}: {{error}}", re.DOTALL): raise
    sys.exit(print("jax refuses it, as it may:", error))"""
_KEYS = re.compile(r"(?i)key|rng|jax\.random")  # Only a program that says one of these can return a random key.
_LONGEST_LITERAL = 100  # Characters.


def checks_for(*kinds: str) -> frozenset[str]:
    """Returns the checks that reveal failures of these kinds. With no kind, or an unknown one, that is every check."""
    return frozenset().union(*(_CHECKS_FOR.get(kind, EVERY_CHECK) for kind in kinds)) if kinds else EVERY_CHECK


def _comments(text: str) -> str:
    """Turns text into comment lines. Unprintable characters are replaced, so that none of it can become code."""
    printable = "".join(char if char.isprintable() or char == "\n" else " " for char in text)
    return "\n".join(f"# {line}" for line in printable.split("\n") if line)


def _indented(lines: Sequence[str]) -> str:
    return textwrap.indent("\n".join(lines), "    ")


def _literal(array: np.ndarray) -> str:
    return f"np.array({array.tolist()}, jnp.{array.dtype})"


class Needs(NamedTuple):
    """What a script asks of jax before its program starts."""

    devices: int
    mesh_size: int
    first_release: str
    jax_options: dict[str, Any]


@dataclass(frozen=True)
class ScriptWriter:
    """Writes scripts. `title` becomes the opening comment, and `checks` is the part of `EVERY_CHECK` to make."""

    title: str
    checks: frozenset[str] = EVERY_CHECK
    target: Target = field(default_factory=Target)
    partitioner: str | None = None

    @property
    def devices(self) -> str:
        """The source for the array of devices that a mesh's ids index."""
        return "np.array(jax.devices())" if self.target.runs and self.target.processes == 1 else "devices"

    def mesh_line(self, mesh: MeshSpec, kinds: Sequence[str] = ()) -> str:
        order = f"[:{mesh.size}]" if mesh.in_order else f"[{list(mesh.ids)}]"
        types = "".join(f"jax.sharding.AxisType.{kind}, " for kind in kinds).rstrip()
        options = f", axis_types=({types})" if kinds else ""
        return f"mesh = Mesh({self.devices}{order}.reshape{mesh.shape}, {mesh.names}{options})"

    def _settings(self, needs: Needs) -> str:
        """The lines that come before jax is imported."""
        variables = {} if self.target.runs else dict(TPU_VARIABLES)
        if self.partitioner:
            variables["JAX_USE_SHARDY_PARTITIONER"] = str(self.partitioner == "shardy")
        more = "".join(f", {name}={value!r}" for name, value in variables.items())
        is_old = Version(needs.first_release) < _FIRST_WITHOUT_OLD_FLAG
        lines = f"{_OLD_FLAG}\n{_FAKE_DEVICES}" if is_old else _FAKE_DEVICES
        return lines.format(count=math.ceil(needs.devices / self.target.processes), more=more)

    def _opening(self, needs: Needs) -> list[str]:
        """The lines between the imports and the program. They exit with 77 on a release that is too old."""
        lines = [f"jax.config.update({name!r}, {value!r})" for name, value in needs.jax_options.items()]
        if needs.first_release != "0":
            lines.insert(0, f"if jax.__version_info__ < {Version(needs.first_release).release}: sys.exit(77)")
        if self.target.processes > 1:
            lines.append(_JOIN_PROCESSES.format(processes=self.target.processes))
        if not self.target.runs:
            lines.append(_TPU_DEVICES.format(*tpu_topology(self.target.generation, needs.mesh_size)))
        return lines

    def assemble(self, needs: Needs, program: str, ending: str, modules: Sequence[str] = ()) -> str:
        """Returns the whole script. `program` and `ending` may use the globals of `modules` and of stand_ins.py."""
        verdict = "OK" if self.checks == EVERY_CHECK else "This fault does not show"
        ending += f'\nprint("{verdict} on jax", jax.__version__)'
        bundle = Bundle(modules, "\n".join([*self._opening(needs), program]), ending)
        head = [
            _comments(self.title),
            bundle.imports(standard=True),
            self._settings(needs),
            bundle.imports(standard=False),
        ]
        return "\n\n".join(["\n".join(head), *bundle.paragraphs]) + "\n"

    def write(self, *sources: Source) -> str:
        """Returns a script that does what a `Runner` does with each source in turn. The sources share one mesh."""
        source, *others = sources
        parts = [self._run_and_check(source), *(f"{other.text}{self._run_and_check(other)}" for other in others)]
        program = f"{self.mesh_line(source.mesh, source.axis_kinds)}\n{source.text.rstrip()}"
        needs = Needs(max(source.mesh.ids) + 1, source.mesh.size, source.first_release, source.jax_options)
        return self.assemble(needs, program, "\n\n".join(parts))

    def _run_and_check(self, source: Source) -> str:
        checks = set() if source.only_traced else set(self.checks)
        checks -= {
            "values" if not self.target.runs else "",
            "placement" if source.result_spec is None and set(source.result_specs) <= {None} else "",
            "collectives" if source.collectives == "any" else "",
        }
        place = "jax.device_put(a, {})" if self.target.runs else "jax.ShapeDtypeStruct(a.shape, a.dtype, sharding={})"
        lines = [f"placed = jax.tree.map(lambda a, spec: {place.format('NamedSharding(mesh, spec)')}, args, specs)"]
        if "values" in checks and source.want is not None and len(_literal(source.want)) <= _LONGEST_LITERAL:
            lines.append(f"want = {_literal(source.want)}  # What NumPy gives.")
        elif "values" in checks:
            lines.append(f"want = jax.jit({source.unsharded})(*args)")
        elif source.want is None:
            lines.append(f"jax.jit({source.unsharded}).lower(*args)  # It works on one device.")
        stages = self._stages(source, needs_compiled=bool(checks - {"values"}) and not source.result_specs)
        context = _ANY_SET_MESH if Version(source.first_release) < _FIRST_WITH_SET_MESH else "jax.set_mesh"
        lines += [f"with {context}(mesh):", _indented(stages)] if source.axis_kinds else stages
        return "\n".join([*lines, *_check_lines(source, checks)])

    def _stages(self, source: Source, needs_compiled: bool) -> list[str]:
        """Returns the lines that run the program and leave its results in `got`.

        If a check failed, jax did not reject the program, so the script for that failure allows no refusal.
        """
        jitted = f"jax.jit({', '.join(filter(None, [source.sharded, source.jit_options]))})"
        jitted = source.sharded if source.is_eager else jitted
        may_be_refused = source.refusals and self.checks in (EVERY_CHECK, frozenset())
        has_two_patterns = may_be_refused and source.refusals != source.late_refusals
        runs = self.target.runs and not source.only_traced
        if runs and not needs_compiled and not has_two_patterns:
            stages = [f"got = jax.block_until_ready({jitted}(*placed))"]
        elif source.only_traced:
            stages = [f"{jitted}.lower(*placed)"]
        elif runs and not needs_compiled:
            stages = [
                f"traced = {jitted}.trace(*placed)",
                "got = jax.block_until_ready(traced.lower().compile()(*placed))",
            ]
        else:
            stages = [f"traced = {jitted}.trace(*placed)", "compiled = traced.lower().compile()"]
            stages += ["got = jax.block_until_ready(compiled(*placed))"] if runs else []
        if not may_be_refused:
            return stages
        if not has_two_patterns:
            return [_REFUSABLE.format(stages=_indented(stages), pattern=repr(source.refusals))]
        stages.insert(1, f"refusal = {source.late_refusals!r}")
        return [f"refusal = {source.refusals!r}", _REFUSABLE.format(stages=_indented(stages), pattern="refusal")]


def _check_lines(source: Source, checks: set[str]) -> list[str]:
    """Returns the lines that make the same checks as `Runner.verify`."""
    lines = []
    allowed = "" if source.allowance is exactly else f", {source.allowance.__name__}(want)"
    if "placement" in checks:
        known = [(number, spec) for number, spec in enumerate(source.result_specs) if spec is not None]
        lines += [f"check_placement(got[{n}].sharding, got[{n}].shape, mesh, {show_spec(spec)})" for n, spec in known]
    if "values" in checks and source.returns_list:
        got, want = ("map(bits_of, got)", "map(bits_of, want)") if _KEYS.search(source.text) else ("got", "want")
        lines.append(f"for got, want in zip({got}, map(np.asarray, {want}), strict=True):")
        lines.append(f"    check_values(got, want{allowed})")
    elif "values" in checks:
        lines.append(f"check_values(got, want := np.asarray(want){allowed})" if allowed else "check_values(got, want)")
    if "placement" in checks and not source.result_specs:
        spec = "result.sharding.spec" if source.result_spec == "typed" else show_spec(source.result_spec or ())
        lines.append("for sharding, result in zip(jax.tree.leaves(compiled.output_shardings), traced.jaxpr.out_avals):")
        lines.append(f"    check_placement(sharding, result.shape, mesh, {spec})")
    if "collectives" in checks:
        lines.append(f"check_collectives(compiled.as_text(){', may_vote=True' * (source.collectives == 'votes')})")
    return lines
