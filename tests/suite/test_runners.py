"""The cases under pytest, xdist and absltest, and the plugin in other people's projects."""

import socket
import subprocess
import sys

import pytest
from helpers import DATA, ROOT, run

PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]


def test_pytest_survives_aborts_and_hangs():
    done = run([*PYTEST, DATA / "troubles.py"], cwd=ROOT)
    assert "4 failed, 1 passed" in done.stdout and "Check failed" in done.stdout, done.output


@pytest.mark.needs_fault("reshard-slice-abort")
def test_a_known_abort_is_an_xfail():
    done = run([*PYTEST, "cases/test_reshard.py::Reshard::test_two_constraints[3x2p-jit-x,_-to-_,x+y]"], cwd=ROOT)
    assert done.returncode == 0 and "1 xfailed" in done.stdout, done.output


def test_a_file_runs_by_itself():
    done = run([sys.executable, "cases/test_rank.py", "--", "-k", "trailing_none"], cwd=ROOT, SHARDCHECK_MESHES="3x2p")
    assert done.returncode == 0 and "Ran 4 tests" in done.stderr, done.output


@pytest.mark.slow
def test_a_remote_xdist_worker_on_loopback(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, "-u", "-m", "execnet.script.socketserver", address]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as server:
        try:
            next(line for line in server.stdout if "Entering Accept loop" in line)
            options = ["-d", "--tx", f"socket={address}", "--shardcheck-mesh", "x=5", "-k", "trailing_none"]
            done = run([*PYTEST, *options, "--pyargs", "shardcheck.cases.test_rank"], cwd=tmp_path)
        finally:
            server.kill()
    assert done.returncode == 0 and "4 passed" in done.stdout, done.output


def test_the_plugin_does_nothing_unasked(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import os, sys, shardcheck\n"
        "def test_it(pytestconfig):\n"
        "    assert pytestconfig.pluginmanager.has_plugin('shardcheck')\n"
        "    assert 'jax' not in sys.modules and 'XLA_FLAGS' not in os.environ\n"
    )
    assert run(PYTEST, cwd=tmp_path).returncode == 0


def test_the_plugin_gives_meshes_even_after_a_test_that_uses_jax(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import jax\n"
        "def test_first(): jax.numpy.ones(2)\n"
        "def test_mesh(shardcheck_mesh): assert shardcheck_mesh.size > 1 and jax.device_count() == 12\n"
    )
    assert "9 passed" in run(PYTEST, cwd=tmp_path).stdout


def test_the_plugin_reports_a_backend_that_started_too_early(tmp_path):
    (tmp_path / "test_it.py").write_text("import jax\njax.devices()\ndef test_it(shardcheck_devices): pass\n")
    assert "should have 12 CPU devices" in run(PYTEST, cwd=tmp_path).stdout
    assert run([*PYTEST, "--shardcheck-devices", "12"], cwd=tmp_path).returncode == 0


def test_a_deselected_test_starts_no_devices_and_meshes_can_be_chosen(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import os, pytest\n"
        "def test_plain(): assert 'XLA_FLAGS' not in os.environ\n"
        "@pytest.mark.parametrize('shardcheck_mesh', ['a=4,b=4'], indirect=True)\n"
        "def test_mesh(shardcheck_mesh): assert dict(shardcheck_mesh.shape) == {'a': 4, 'b': 4}\n"
    )
    for keyword in ("test_plain", "test_mesh"):
        assert "1 passed" in run([*PYTEST, "-k", keyword], cwd=tmp_path).stdout
