"""The TPU target. Only the tests marked `tpu` need libtpu: in the others, CPU devices stand in for a topology."""

import math
import socket
import sys

import jax
import numpy as np
import pytest
from helpers import DATA, assert_refused, cli, load, planting, run
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from shardcheck import audit
from shardcheck.generators.script import Needs, ScriptWriter
from shardcheck.workers.backends import tpu_topology, use_tpu_compiler
from shardcheck.workers.target import Target
from shardcheck.workers.worker import Worker

TARGET = "--target", "tpu:v5e"
CPU_AS_TOPOLOGY = """
import math
from jax.experimental import topologies
from shardcheck.workers.target import Target

def topology(name, platform, **options):
    count = math.prod(map(int, name.partition(":")[2].split("x")))
    return topologies.TopologyDescription(jax.devices()[:count])

topologies.get_topology_desc = topology
Target.require_installed = lambda target: None
"""
COMPILED_CASES = """
import numpy as np
from jax.sharding import PartitionSpec as P
from shardcheck import Suite, case

class Compiled(Suite):
    def add_one(self, on):
        return on.run(lambda a: on.constrain(a + 1, P("x")), on.put(on.counting(4), P()))

    @case(modes=["eager", "jit"], meshes=["2"])
    def test_misplaced(self, on):
        self.assertSharded(self.add_one(on), on.counting(4) + 1, P())

    @case(modes=["eager", "jit"], meshes=["2"])
    def test_wrong_in_values_alone(self, on):
        self.assertSharded(self.add_one(on), on.counting(4) + 2, P("x"))

    @case(modes=["eager", "jit"], meshes=["2"])
    def test_reads_values(self, on):
        self.assertEqual(np.asarray(self.add_one(on))[0], 2)
"""


@pytest.fixture
def step_and_arguments(shardcheck_devices):
    mesh = Mesh(np.array(jax.devices()[4:10]).reshape(2, 3), ("data", "model"))
    by_both = NamedSharding(mesh, P("data", "model"))

    def step(x, w, total):
        total[...] = jax.lax.with_sharding_constraint(x @ w, by_both)

    x = jax.ShapeDtypeStruct((256, 384), "float32", sharding=by_both)
    w = jax.ShapeDtypeStruct((384, 768), "float32", sharding=NamedSharding(mesh, P("model")))
    total = jax.new_ref(jax.device_put(np.zeros((256, 768), "float32"), by_both))
    return step, x, w, total


@pytest.mark.tpu
def test_the_tpu_target_opens_no_socket_and_says_that_values_are_not_checked(tmp_path):
    (tmp_path / "watch.c").write_text(
        "#include <stdlib.h>\n#include <sys/socket.h>\n#include <sys/syscall.h>\n#include <unistd.h>\n"
        "int socket(int family, int kind, int protocol) {\n"
        "  if (family == AF_INET || family == AF_INET6) abort();\n"
        "  return syscall(SYS_socket, family, kind, protocol);\n}\n"
    )
    assert run(["cc", "-shared", "-fPIC", "-o", tmp_path / "watch.so", tmp_path / "watch.c"]).returncode == 0
    watched = {"LD_PRELOAD": tmp_path / "watch.so"}
    assert run([sys.executable, "-c", f"import socket; socket.socket({int(socket.AF_INET)})"], **watched).returncode < 0
    options = "--suite", DATA / "troubles.py", "-k", "d_wrong or /e_right", "--jobs", "1", "--json", tmp_path / "r.json"
    done = cli("run", *TARGET, *options, **watched)
    results = load(tmp_path / "r.json")
    assert [result["status"] for result in results["results"]] == ["fail", "pass"], done.output
    assert results["values_checked"] is False and "values were not checked" in done.stdout


@pytest.mark.tpu
def test_the_tpu_compiler_reports_its_own_collectives(step_and_arguments):
    report = audit(*step_and_arguments, target="tpu:v5e")
    assert "compiled for 6 TPU v5" in str(report) and "for CPU" not in str(report)
    assert {collective.axes for collective, _ in report.collectives} == {("model",)}


def test_a_run_that_only_compiles_judges_layouts_and_says_that_values_are_not_checked(tmp_path):
    (tmp_path / "test_compiled.py").write_text(COMPILED_CASES)
    options = "--no-suite", "--suite", tmp_path / "test_compiled.py", "--jobs", "1", "--json", tmp_path / "r.json"
    done = cli("run", *TARGET, *options, **planting(tmp_path, CPU_AS_TOPOLOGY))
    results = load(tmp_path / "r.json")
    due = {"misplaced": "fail", "wrong_in_values_alone": "pass", "reads_values": "skip"}
    assert {result["id"]: result["status"] for result in results["results"]} == {
        f"compiled/{name}[2-{mode}]": status for name, status in due.items() for mode in ("eager", "jit")
    }
    assert results["values_checked"] is False and results["environment"]["target"] == "tpu:v5e"
    assert done.returncode == 1 and "values were not checked" in done.stdout


@pytest.mark.parametrize(("generation", "cores"), [("v3", 2), ("v4", 1), ("v5e", 1), ("tpu7x", 2)])
@pytest.mark.parametrize("devices", [2, 6, 12])
def test_a_topology_has_as_many_devices_as_the_mesh(generation, cores, devices):
    name, _ = tpu_topology(generation, devices)
    named, _, chips = name.partition(":")
    assert named == generation
    assert cores * math.prod(map(int, chips.split("x"))) == devices


def test_the_compiler_is_not_loaded_where_it_could_ask_a_metadata_server(monkeypatch):
    monkeypatch.delenv("TPU_SKIP_MDS_QUERY")
    monkeypatch.setattr("shardcheck.workers.backends._Topologies", lambda _: pytest.fail("it was loaded"))
    with pytest.raises(RuntimeError, match="TPU_SKIP_MDS_QUERY"):
        use_tpu_compiler("v5e")


def test_workers_and_scripts_forbid_the_metadata_query_themselves(monkeypatch):
    monkeypatch.delenv("TPU_SKIP_MDS_QUERY")
    with Worker(flags=()) as worker:
        assert worker.call(eval, "__import__('os').environ['TPU_SKIP_MDS_QUERY']") == "1"
    opening = ScriptWriter("A fault", target=Target("tpu:v5e")).assemble(Needs(2, 2, "0", {}), "", "")
    before_jax = opening.partition("\nimport jax")[0]
    assert run([sys.executable, "-c", f"{before_jax}\nprint(os.environ['TPU_SKIP_MDS_QUERY'])"]).stdout == "1\n"


def test_without_libtpu_the_message_says_what_to_install(tmp_path, monkeypatch, step_and_arguments):
    hidden = planting(tmp_path, "import sys; sys.modules['libtpu'] = None")
    assert_refused(cli("run", *TARGET, "-k", "rank/scalar", **hidden), 3, "[tpu]")
    monkeypatch.setitem(sys.modules, "libtpu", None)
    with pytest.raises(RuntimeError, match=r"extra \[tpu\]"):
        audit(*step_and_arguments, target="tpu:v5e")


def test_an_audit_refuses_a_generation_that_does_not_exist(step_and_arguments):
    with pytest.raises(ValueError, match="no target 'tpu:v9'"):
        audit(*step_and_arguments, target="tpu:v9")
