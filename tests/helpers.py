import contextlib
import io
import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

from shardcheck.cli import main

ROOT = Path(__file__).parents[1]
DATA = ROOT / "tests" / "data"
COMMAND = [sys.executable, "-P", "-m", "shardcheck"]
PLANTING = """\
import jax, jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec as P
real = jax.lax.with_sharding_constraint
"""


def run(command, cwd=None, timeout=400, **variables):
    environment = {
        name: value
        for name, value in os.environ.items()
        if name not in ("XLA_FLAGS", "PYTEST_CURRENT_TEST", "SHARDCHECK_TRACEBACK")
    }
    environment |= {name: str(value) for name, value in variables.items()}
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True, timeout=timeout
    )
    done.output = done.stdout + done.stderr
    return done


def heeding_signals(command):
    """Tests that run in the background would pass on that Ctrl-C is ignored."""
    heed = "signal.signal(signal.SIGINT, signal.SIG_DFL); signal.signal(signal.SIGHUP, signal.SIG_DFL)"
    code = f"import os, signal, sys; {heed}; os.execv(sys.argv[1], sys.argv[1:])"
    return [sys.executable, "-c", code, *map(str, command)]


def cli(*arguments, **options):
    return run([*COMMAND, *arguments], **options)


def cli_here(*arguments):
    """Much quicker than `cli`, for what needs no process of its own."""
    out, errors = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(errors), mock.patch.object(main, "interrupt_once"):
        status = main.main(list(map(str, arguments)))
    done = subprocess.CompletedProcess(arguments, status, out.getvalue(), errors.getvalue())
    done.output = done.stdout + done.stderr
    return done


def assert_refused(done, status, *words):
    assert done.returncode == status, done.output
    assert "Traceback" not in done.output
    assert done.stderr.strip().splitlines()[-1].startswith("shardcheck: ")
    for word in words:
        assert word in done.stderr


def load(path):
    return json.loads(Path(path).read_text())


def results_file(path, jax, results, **fields):
    """`results` maps an id to its status, or to a dict of fields."""
    environment = {"jax": jax, "jaxlib": jax, "python": "3.12.1", "devices": 12, "partitioner": "shardy"}
    rows = [
        {"id": case_id, "expected": True, "message": "", **(row if isinstance(row, dict) else {"status": row})}
        for case_id, row in results.items()
    ]
    Path(path).write_text(json.dumps({"format": 1, "environment": environment, "results": rows, **fields}))
    return path


def planting(folder, code):
    """Variables under which every Python runs `code` first, with `real` as jax's own constraint."""
    Path(folder, "sitecustomize.py").write_text(PLANTING + code)
    return {"PYTHONPATH": folder}
