"""Catching a call and sending its trace lean on jax's insides, so these run on every release."""

import pytest
from watched import table, verdicts, watch

from shardcheck.compat import since

EVERY_WAY = """
import copy, threading
from jax.experimental.pjit import pjit
def named(name):
    def step(x): return WRONG(x * 2)
    step.__name__ = name
    return step
plain = jax.jit(named("plain"))
plain(rows()), plain(rows()), plain(rows())
compiled = jax.jit(named("compiled")).lower(rows()).compile()
compiled(rows()), compiled(rows())
@jax.jit
def under_grad(x): return WRONG(x * 2)
jax.value_and_grad(under_grad)(rows())
@jax.jit
def under_vmap(x): return WRONG(x * 2)
jax.vmap(under_vmap)(np.arange(12.0).reshape(3, 4))
pjit(named("by_pjit"))(rows())
copy.deepcopy(jax.jit(named("copied")))(rows())
thread = threading.Thread(target=jax.jit(named("in_a_thread")), args=[rows()])
thread.start(), thread.join()
def eager(block): return COMBINE(jax.nn.relu(block).sum())
shard_map(eager, mesh, P("x"), P(), check=False)(rows())
"""
NAMES = ["plain", "compiled", "under_grad", "under_vmap", "by_pjit", "copied", "in_a_thread", "eager"]


@pytest.mark.parametrize("is_wrong", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_every_way_to_make_a_call_is_seen_and_counted(tmp_path, is_wrong):
    combine = "lambda part: part" if is_wrong else "lambda part: lax.psum(part, 'x')"
    opening = f"COMBINE = {combine}\nWRONG = shard_map(lambda b: COMBINE(b.sum()), mesh, P('x'), P(), check=False)"
    done = watch(tmp_path, opening + EVERY_WAY)
    assert done.returncode == is_wrong, done.output
    assert verdicts(done) == dict.fromkeys(NAMES, "WRONG" if is_wrong else "right"), done.output
    assert table(done)["plain"][:2] == (3, 1) and table(done)["compiled"][:2] == (2, 1)


def test_a_trace_arrives_whole_and_none_of_its_python_runs_again(tmp_path):
    text = """
    from jax.experimental import io_callback
    from shardcheck.compat import def_partition
    from jax.experimental.custom_partitioning import custom_partitioning
    def log(word, value=None):
        with open("log", "a") as file: print(word, file=file)
        return value
    double = jax.custom_vjp(lambda x: 2 * x)
    double.defvjp(lambda x: (2 * x, None), lambda _, g: (2 * g,))
    triple = custom_partitioning(lambda x: 3 * x)
    same = lambda mesh, args, result: args[0].sharding
    partition = lambda mesh, args, result: (mesh, lambda x: 3 * x, args[0].sharding, (args[0].sharding,))
    def_partition(triple, partition, same, "i -> i")
    scalar, weights = jax.ShapeDtypeStruct((), "float32"), rows()

    @functools.partial(jax.jit, donate_argnums=0)
    def step(x, key, rate):
        log("traced")
        jax.debug.callback(lambda: log("debug"))
        x = x + jax.pure_callback(lambda total: log("pure", np.sin(total)), scalar, x.sum())
        x = x + io_callback(lambda: log("io", np.float32(3)), scalar)
        x = jax.checkpoint(double, policy=lambda *_, **__: False)(triple(x)) * rate + jnp.fft.fft(weights).real
        return (x + jax.random.normal(key, x.shape)).astype(jnp.bfloat16), jax.random.split(key)

    @jax.jit
    def forgetful(x):
        return unsummed(x)  # guilty

    @functools.partial(jax.jit, donate_argnums=0)
    def narrow(x): return x + 1

    result, _ = step(rows(), jax.random.key(0), 0.5)
    narrow(result), forgetful(rows())
    assert result.is_deleted()
    """
    done = watch(tmp_path, text)
    assert verdicts(done) == {"forgetful": "WRONG", "step": "right", "narrow": "right"}, done.output
    assert sorted((tmp_path / "log").read_text().split()) == ["debug", "io", "pure", "traced"]
    assert "goes wrong:\n  program.py:9: unsummed = " in done.stderr and "itself failed" not in done.stderr
    guilty = (tmp_path / "program.py").read_text().splitlines().index("    return unsummed(x)  # guilty") + 1
    assert f"called from program.py:{guilty}" in done.stderr


def test_what_has_no_trace_is_named_and_is_no_pass(tmp_path):
    text = """
    from jax.experimental.serialize_executable import deserialize_and_load, serialize
    def stored(x): return x * 3
    deserialize_and_load(*serialize(jax.jit(stored).lower(rows()).compile()))(rows())
    def mapped(x): return lax.psum(x, "i")
    jax.pmap(mapped, "i")(np.ones(2))
    def constrained(x): return lax.with_sharding_constraint(x + 1, NamedSharding(mesh, P("x")))
    jax.jit(constrained)(np.ones(4))
    """
    done = watch(tmp_path, text)
    of_pmap = {"mapped": "right"} if since("0.8.0") else {"pmap": "not checked"}
    assert verdicts(done) == {"stored": "not checked", "constrained": "right", **of_pmap}, done.output
    assert done.returncode == 3 and "an executable with no jaxpr" in done.stderr
