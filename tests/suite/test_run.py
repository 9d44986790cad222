import contextlib
import signal
import subprocess
import sys
import time
from xml.etree import ElementTree

import psutil
import pytest
from helpers import COMMAND, DATA, assert_refused, cli, cli_here, heeding_signals, load

TROUBLES = ["--suite", DATA / "troubles.py", "-k"]
EXPECT = '[[expect]]\nid = "troubles/{}"\nstatus = "{}"\nmessage = "{}"\nreason = "Because <b> & so on."\n'


def test_aborts_and_hangs_are_results(tmp_path):
    outputs = ["--json", tmp_path / "r.json", "--junit", tmp_path / "r.xml"]
    done = cli_here("run", *TROUBLES, "troubles/", "--jobs", "1", *outputs)
    document = load(tmp_path / "r.json")
    abort, _, _, wrong, _ = results = document["results"]
    assert done.returncode == 1
    assert [result["status"] for result in results] == ["crash", "timeout", "timeout", "fail", "pass"]
    assert "spmd_partitioner.cc" in abort["message"] and "Check failed" in abort["message"]
    assert "device 0 holds [0:2], but should hold [0:4]" in wrong["message"]
    assert f"shardcheck run --suite {TROUBLES[1]} -k 'troubles/d_wrong[2-jit]'" in done.stdout
    assert document["format"] == 1 and document["environment"]["devices"] == 12
    suite = ElementTree.parse(tmp_path / "r.xml").find("testsuite")
    assert [suite.get(name) for name in ("tests", "failures", "errors")] == ["5", "1", "3"]


@pytest.mark.parametrize(
    ("entry", "options", "status", "words"),
    [
        (("a_abort", "crash", "Check failed"), ["--strict"], 0, "1  Because <b>"),
        (("a_abort", "crash", "another check"), [], 1, "CRASH"),
        (("e_right", "fail", "holds"), [], 0, "FIXED"),
        (("e_right", "fail", "holds"), ["--strict"], 1, "FIXED"),
    ],
)
def test_expectations_decide_the_exit_status(tmp_path, entry, options, status, words):
    (tmp_path / "e.toml").write_text(EXPECT.format(*entry))
    done = cli_here("run", *TROUBLES, f"troubles/{entry[0]}", "--expect", tmp_path / "e.toml", *options)
    assert (done.returncode, words in done.stdout) == (status, True), done.output


def test_fail_fast(tmp_path):
    cli_here("run", *TROUBLES, "troubles/", "--jobs", "1", "--fail-fast", "--json", tmp_path / "r.json")
    assert len(load(tmp_path / "r.json")["results"]) == 1


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.parametrize("interruption", [signal.SIGINT, signal.SIGHUP, signal.SIGKILL])
def test_interruption_leaves_no_worker(tmp_path, interruption):
    options = [*TROUBLES, "a_abort or c_hang", "--jobs", "1", "--timeout", "500", "--json", tmp_path / "r.json"]
    with subprocess.Popen(heeding_signals([*COMMAND, "run", *options]), stdout=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout if "again:" in line)
        time.sleep(1)
        workers = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(interruption)
        time.sleep(0.05)
        process.send_signal(interruption)
        process.communicate(timeout=60)
    deadline = time.monotonic() + 30
    while any(map(is_running, workers)) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert workers and not any(map(is_running, workers))
    if interruption != signal.SIGKILL:
        document = load(tmp_path / "r.json")
        assert (process.returncode, len(document["results"]), document["complete"]) == (130, 1, False)


SIGNALLED_TWICE = """
import os, sys
from shardcheck.cli import main

class Late:
    def __del__(self, kill=os.kill, pid=os.getpid(), number=int(sys.argv[1])):
        kill(pid, number)

late = Late()
main._execute = lambda argv: os.kill(os.getpid(), int(argv[0]))
sys.exit(main.main())
"""


@pytest.mark.parametrize("interruption", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_second_signal_while_python_shuts_down_keeps_the_exit_status(interruption):
    command = [sys.executable, "-c", SIGNALLED_TWICE, str(interruption.value)]
    done = subprocess.run(heeding_signals(command), capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (130, "shardcheck: interrupted\n")


def test_a_large_mesh_in_a_folder_with_the_users_own_modules(tmp_path):
    (tmp_path / "cases").mkdir()
    for name in ("cases/__init__.py", "meshes.py", "conftest.py"):
        (tmp_path / name).write_text("raise SystemExit('the wrong module')")
    options = ["--mesh", "data=16,model=16", "-k", "add_constrain_double and not eager", "--json", "r.json"]
    done = cli("run", *options, cwd=tmp_path, JAX_NUM_CPU_DEVICES=2, PYTHONPATH=tmp_path)
    assert done.returncode == 0, done.output
    assert load(tmp_path / "r.json")["environment"]["devices"] == 256


def test_shards_merge_into_the_whole(tmp_path):
    for index in (1, 2):
        cli_here(
            "run", "-k", "rank/while", "--jobs", "1", "--shard", f"{index}/2", "--json", tmp_path / f"{index}.json"
        )
    assert cli_here("report", tmp_path / "1.json", tmp_path / "2.json", "--json", tmp_path / "all.json").returncode == 0
    listed = cli_here("list", "--variants", "-k", "rank/while").stdout.split()
    assert [result["id"] for result in load(tmp_path / "all.json")["results"]] == sorted(listed)


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["run", "--mesh", "x=two"], 2, "x=2,y=3"),
        (["run", "--mesh", "x=300"], 2, "at most 256"),
        (["run", "--shard", "3/2"], 2, "I/N"),
        (["run", "--jobs", "100000"], 2, "--jobs"),
        (["run", "-k", "(" * 5000 + "a" + ")" * 5000], 2, "too long"),
        (["run", "--target", "tpu:v9"], 2, "v5e"),
        (["run", "--target", "tpu:v5e", "--processes", "2"], 2, "never run"),
        (["faults", "max-pool"], 2, "did you mean max-pool"),
        (["run", "--json", "/no/such/folder/r.json"], 2, "cannot write"),
        (["run", "--expect", "missing.toml"], 2, "missing.toml"),
        (["run", "--suite", "missing.py"], 2, "missing.py"),
        (["run", "-k", "rank and"], 2, "malformed"),
        (["run", "-k", "nothing_is_called_this"], 3, "selects no case"),
        (["run", "-k", "xmap_axis_refused[2-"], 3, "skipped"),
        (["run", "-k", "rank/scalar", "--partitioner", "gspmd"], 2, "lowers for shardy"),
        (["repro", "rank/scaler"], 2, "did you mean rank/scalar"),
    ],
)
def test_bad_input(arguments, status, words):
    assert_refused(cli_here(*arguments), status, words)


def test_a_flag_that_xla_lacks_is_a_broken_environment():
    assert_refused(cli("run", "-k", "rank/scalar", XLA_FLAGS="--xla_no_such_flag=1"), 3, "xla_no_such_flag")


def test_one_failed_output_keeps_the_others(tmp_path):
    done = cli_here("run", *TROUBLES, "/e_right", "--json", "/dev/full", "--junit", tmp_path / "r.xml")
    assert_refused(done, 2, "/dev/full")
    assert ElementTree.parse(tmp_path / "r.xml").find("testsuite").get("tests") == "1"


def test_plain_tests_beside_a_suite_are_run_and_an_abort_is_their_result(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plain = "\ndef test_aborts(): __import__('os').abort()\ndef test_after(): pass\n"
    (tmp_path / "test_both.py").write_text((DATA / "troubles.py").read_text() + plain)
    cli_here(
        "run", "--no-suite", "--suite", "test_both.py", "-k", "e_right or test_both.py::test_a", "--json", "r.json"
    )
    assert [result["status"] for result in load("r.json")["results"]] == ["pass", "crash", "pass"]
    (tmp_path / "test_plain.py").write_text(plain)
    assert_refused(cli_here("run", "--suite", "test_plain.py"), 2, "--pytest")


@pytest.mark.needs_fault("reshard-slice-abort")
def test_a_known_abort_in_a_users_test_is_named_and_fails_until_it_is_accepted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = cli_here("repro", "reshard-slice-abort").stdout
    wording = "raise ValueError('must be divisible by feature_group_count, or to be a multiple of batch group count')"
    (tmp_path / "test_own.py").write_text(f"def test_abort(): exec({script!r}, {{}})\ndef test_mistake(): {wording}\n")
    done = cli_here("run", "--no-suite", "--pytest", "test_own.py", "--json", "r.json")
    assert done.returncode == 1 and "known fault: reshard-slice-abort" in done.stdout
    named = [(result.get("fault"), result["expected"]) for result in load("r.json")["results"]]
    assert named == [("reshard-slice-abort", False), (None, False)]
    assert cli_here("report", "r.json", "--accept", "*mistake").returncode == 1
    assert cli_here("report", "r.json", "--accept", "*mistake", "--accept", "reshard-slice-abort").returncode == 0
