"""A program as a standalone script, which judges it as `execute.py` does."""

from shardcheck.meshes.placement import show_spec

from ...compat.snippets import exit_before
from ...judging.refusals import DELIBERATE_REFUSALS
from ...workers.target import Target
from ..scripts import NO_COLLECTIVE, mesh_source, script_opening
from .execute import LATE_REFUSAL, refusal_types, rounding_share
from .model import Program
from .source import axis_kinds, definitions, first_release

_REFUSABLE = """\
refusals = {kinds}
try:
    traced = jax.jit(program, **options).trace(*placed)
    refusals = ({late!r},)
    traced.lower()
except Exception as refusal:
    if type(refusal).__name__ not in refusals or not str(refusal):
        raise
    sys.exit(print("refused in words:", refusal))
"""

_REFUSABLE_IN_A_BODY = f"""\
try:
    traced = jax.jit(program, **options).trace(*placed)
    traced.lower()
except Exception as refusal:
    on_purpose = any(words in str(refusal) for words in {DELIBERATE_REFUSALS})
    if not on_purpose and not (type(refusal) is NotImplementedError and str(refusal)):
        raise
    sys.exit(print("refused in words:", refusal))
"""

_VALUES = """\
got = compiled(*placed)
if (got.shape, got.dtype) != (want.shape, want.dtype):
    sys.exit(f"the result is {{got.dtype}}{{got.shape}}, but should be {{want.dtype}}{{want.shape}}")
for s in got.addressable_shards:
    if s.data.shape != want[s.index].shape or not {same}:
        sys.exit(f"device {{s.device.id}} holds\\n{{s.data}}\\nbut should hold\\n{{want[s.index]}}")
"""

_PLACEMENT = """\
if not compiled.output_shardings.is_equivalent_to(NamedSharding(mesh, {spec}), len(traced.out_info.shape)):
    sys.exit(f"the result is misplaced: {{compiled.output_shardings}}")
"""


def _verdict(program: Program, target: Target) -> str:
    text = ""
    if target.runs:
        text += "want = np.asarray(jax.jit(lambda *a: program(*a, sharded=False))(*args))\n"
    if program.explicit:
        text += "jax.set_mesh(mesh)\n"
    if target.runs:
        text += "placed = jax.device_put(args, shardings)\n"
    else:
        text += "placed = [jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=s) for a, s in zip(args, shardings)]\n"
    if program.mode == "manual":
        text += _REFUSABLE_IN_A_BODY
    elif refusal_types(program):
        text += _REFUSABLE.format(kinds=refusal_types(program), late=LATE_REFUSAL)
    else:
        text += "traced = jax.jit(program, **options).trace(*placed)\n"
    text += "compiled = traced.lower().compile()\n"
    if target.runs:
        tolerance = f"rtol=0, atol={rounding_share(program):.3g} * max(1024, np.abs(want).max())"
        rounds = rounding_share(program)
        same = f"np.allclose(s.data, want[s.index], {tolerance})" if rounds else "np.array_equal(s.data, want[s.index])"
        text += _VALUES.format(same=same)
    if program.mode != "mixed":
        spec = "traced.jaxpr.out_avals[0].sharding.spec" if program.explicit else show_spec(program.result_spec)
        text += _PLACEMENT.format(spec=spec)
    if program.local:
        text += NO_COLLECTIVE
    return text + 'print("OK on jax", jax.__version__)\n'


def script(program: Program, title: str, partitioner: str | None = None, target: Target | None = None) -> str:
    text = script_opening(title, program.mesh, target, partitioner)
    if first_release(program) != "0":
        text += exit_before(first_release(program))
    if program.x64:
        text += 'jax.config.update("jax_enable_x64", True)\n'
    text += f"mesh = {mesh_source(program.mesh, axis_kinds(program))}\n"
    return f"{text}\n{definitions(program)}\n{_verdict(program, target or Target())}"
