"""Programs of a trial as a standalone script, which judges them as `check.py` does."""

from collections.abc import Sequence

from ...compat.snippets import exit_before
from ..scripts import NO_COLLECTIVE, mesh_source, script_opening
from .check import COMMON_SHARE, OWN_SHARE
from .trial import Attempt, Trial

_TRACES = """\
def check():
    jax.jit(unsharded).lower(*args)
    placed = jax.tree.map(lambda a, spec: jax.device_put(a, NamedSharding(mesh, spec)), args, specs)
    {context}jax.jit(sharded).lower(*placed)
"""
_COMPARES = f"""\
def check():
    want = jax.jit(unsharded)(*args)
    placed = jax.tree.map(lambda a, spec: jax.device_put(a, NamedSharding(mesh, spec)), args, specs)
    {{context}}results, traced = jax.jit(sharded)(*placed), jax.jit(sharded).trace(*placed)
    bits = lambda a: jax.random.key_data(a) if jnp.issubdtype(a.dtype, jax.dtypes.prng_key) else a
    for got, due in zip(map(bits, results), map(np.asarray, map(bits, want)), strict=True):
        rounds = jnp.issubdtype(due.dtype, jnp.inexact)
        slack = {COMMON_SHARE} * np.abs(due[np.isfinite(due)]).max(initial=1) if rounds else 0
        for s in got.addressable_shards:
            same_type = (s.data.dtype, s.data.shape) == (due.dtype, due[s.index].shape)
            if not same_type or not np.allclose(s.data, due[s.index], {OWN_SHARE} * rounds, slack, equal_nan=True):
                sys.exit("%s holds\\n%s\\nbut should hold\\n%s" % (s.device, s.data, due[s.index]))
    {{context}}return results, traced, traced.lower().compile()
"""
_PLACEMENT = """\
for got, due in zip(results, traced.jaxpr.out_avals):
    if not got.sharding.is_equivalent_to(NamedSharding(mesh, due.sharding.spec), got.ndim):
        sys.exit(f"the result is misplaced: it is {got.sharding.spec}, but its type says {due.sharding.spec}")
"""


def script(trial: Trial, attempts: Sequence[Attempt], title: str, partitioner: str | None = None) -> str:
    text = script_opening(title, trial.mesh, None, partitioner)
    if trial.first_release != "0":
        text += exit_before(trial.first_release)
    text += f"mesh = {mesh_source(trial.mesh, trial.axis_kinds)}\n\n"
    context = "with jax.set_mesh(mesh):\n        " if trial.explicit else ""
    text += (_COMPARES if trial.values else _TRACES).format(context=context)
    for attempt in attempts:
        text += f"\n{trial.operands(attempt.call)}{trial.programs(attempt)}"
        text += "results, traced, compiled = check()\n" if trial.values else "check()\n"
        if trial.values and trial.explicit:
            text += _PLACEMENT
        if attempt.local:
            text += NO_COLLECTIVE
    return text + 'print("OK on jax", jax.__version__)\n'
