"""Source text for standalone scripts, where it has to know how releases differ."""

PER_DEVICE = """\
def per_device(f, axis, sharded, manual):
    if not sharded:
        return jax.vmap(f, axis_name=axis)
    body = lambda *xs: f(*(x[0] for x in xs))[None]
    if hasattr(jax, "shard_map"):
        return jax.shard_map(body, mesh=mesh, in_specs=P(axis), out_specs=P(axis), axis_names=manual, check_vma=False)
    from jax.experimental.shard_map import shard_map
    return shard_map(body, mesh, P(axis), P(axis), check_rep=False, auto=frozenset(mesh.axis_names) - manual)
"""

# The CPU's own LAPACK routine stands in for a user's foreign code. jaxlib loads it when it is first needed.
FOREIGN_CHOLESKY = """\
jnp.linalg.cholesky(np.eye(2))
def foreign_cholesky(ffi_call, a):
    results = jax.eval_shape(lambda: (a, a[..., 0, 0].astype("int32")))
    return ffi_call("lapack_spotrf_ffi", results, vmap_method="broadcast_all")(a, uplo=np.uint8(ord("L")))[0]
"""

INNER_MESH = '(jax.sharding.get_abstract_mesh() if hasattr(jax, "shard_map") else mesh)'

# Starts this script once for each process, as compat.backends.join_processes does for a worker.
JOIN_PROCESSES = """\
if len(sys.argv) == 1:
    import socket, subprocess
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{{probe.getsockname()[1]}}"
    runs = [subprocess.Popen([sys.executable, __file__, address, str(index)]) for index in range({processes})]
    sys.exit(max(abs(run.wait()) for run in runs))
import functools
from jax._src.lib import _jax
_jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
jax.config.update("jax_cpu_collectives_implementation", "gloo")
jax.distributed.initialize(sys.argv[1], {processes}, int(sys.argv[2]), cluster_detection_method="deactivate",
                           coordinator_bind_address=sys.argv[1])
devices = np.array(jax.devices()).reshape({processes}, -1).T.ravel()
"""

TPU_DEVICES = """\
from jax.experimental import topologies
devices = np.array(topologies.get_topology_desc({name!r}, "tpu", **{options!r}).devices)
"""


def exit_before(release: str) -> str:
    numbers = tuple(map(int, release.split(".")))
    return f"if jax.__version_info__ < {numbers}:\n    sys.exit(77)\n"
