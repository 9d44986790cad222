import re
import sys

import pytest
from helpers import DATA, cli, load, run


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("properties")
    options = "--no-suite", "--suite", DATA / "properties.py", "--jobs", "1", "--json", "r.json"
    done = cli("run", *options, cwd=folder, LOG=folder / "log")
    assert done.returncode == 1 and "Warning" not in done.output, done.output
    return folder


def result_of(folder, case):
    return next(result for result in load(folder / "r.json")["results"] if case in result["id"])


def test_a_failure_moves_to_the_smallest_mesh_that_has_it(folder):
    assert "the mesh: MeshSpec(('x', 'y'), (3, 2)" in result_of(folder, "needs_two_axes")["message"]


def test_an_example_runs_once(folder):
    assert sorted((folder / "log").read_text().split()) == ["0", "1", "2"]


def test_a_wrong_value_does_not_shrink_to_an_error(folder):
    result = result_of(folder, "wrong_value_beside_an_error")
    assert result["status"] == "fail" and result["message"].endswith("number: 3")


@pytest.mark.slow
@pytest.mark.needs_fault("reshard-slice-abort")
def test_the_properties_find_a_reshard_abort_and_shrink_it(tmp_path):
    options = "-k", "properties/any_spec", "--no-known", "--examples", "100", "--seed", "3"
    done = cli("run", *options, cwd=tmp_path)
    meshes = re.findall(r"CRASH.*?the mesh: MeshSpec\(.*?\(([\d, ]+)\)\)\n", done.stdout, re.DOTALL)
    assert meshes and all(len(devices.split(",")) <= 6 for devices in meshes), done.output


def test_examples_and_parameters_mean_what_they_mean_on_a_plain_test(tmp_path):
    plain = run([sys.executable, "-m", "pytest", "-q", "-rA", f"{DATA}/like_plain.py::Plain"], cwd=tmp_path)
    failing = set(re.findall(r"^FAILED .*::test_([a-z_]+)", plain.stdout, re.MULTILINE))
    assert failing == {"xfail_that_passes", "xfail_of_another_kind", "failing_example", "too_few_values"}, plain.output
    cli("run", "--no-suite", "--suite", DATA / "like_plain.py", "-k", "like_plain/", "--json", "r.json", cwd=tmp_path)
    results = [result for result in load(tmp_path / "r.json")["results"] if result["id"].startswith("like_plain/")]
    assert {re.findall(r"/(\w+)", result["id"])[0] for result in results if result["status"] != "pass"} == failing
    assert len(results) == len(re.findall("^(PASSED|FAILED)", plain.stdout, re.MULTILINE))
