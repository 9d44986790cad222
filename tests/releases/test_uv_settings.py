"""Which of the user's uv settings apply. The index is a folder of empty wheels, so nothing here needs a network."""

import os
import sys
import zipfile

import pytest

from shardcheck.releases import index
from shardcheck.releases.naming import parse_release

OWN_INDEX = 'no-index = true\nfind-links = ["wheels"]\n'
LONG_AGO = "2001-01-01T00:00:00Z"


def write_wheel(folder, name, version, requires=""):
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        info = f"{name}-{version}.dist-info"
        needs = f"Requires-Dist: {requires}\n" if requires else ""
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")


@pytest.fixture
def project(tmp_path, monkeypatch):
    folder = tmp_path / "project"
    (folder / "wheels").mkdir(parents=True)
    for version in ("0.4.30", "0.12.2"):
        write_wheel(folder / "wheels", "jax", version, requires="jaxlib")
        write_wheel(folder / "wheels", "jaxlib", version)
    (folder / "requirements.txt").write_text("jax==0.4.30\njaxlib==0.4.30\n")
    for name in [name for name in os.environ if name.startswith("UV_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("UV_NO_SYSTEM_CONFIG", "1")
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.chdir(folder)
    index.index_settings.cache_clear()
    yield folder
    index.index_settings.cache_clear()


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_gets_the_latest_and_touches_nothing(project):
    before, environment = files_in(project), project.parent / "environment"
    assert parse_release("latest").name == "0.12.2"
    index.uv("venv", "-q", "--no-project", "--python", sys.executable, str(environment))
    index.uv("pip", "install", "--python", str(environment / "bin/python"), "jax")
    installed = sorted(path.name for path in environment.glob("lib/*/site-packages/*.dist-info"))
    assert installed == ["jax-0.12.2.dist-info", "jaxlib-0.12.2.dist-info"]
    assert files_in(project) == before


@pytest.mark.parametrize(
    "setting",
    [
        'resolution = "lowest"',
        'constraint-dependencies = ["jax<0.5"]',
        'override-dependencies = ["jaxlib==0.4.30"]',
        'required-version = "==0.0.1"',
        'pip.output-file = "requirements.txt"',
        'pip.resolution = "lowest-direct"',
        'pip.no-emit-package = ["jax"]',
        "pip.no-deps = true",
        "pip.require-hashes = true",
        'pip.target = "vendored"',
        'pip.prefix = "vendored"',
    ],
)
@pytest.mark.parametrize("file", ["pyproject.toml", "uv.toml", "../config/uv/uv.toml"])
def test_a_setting_that_is_not_about_sources_does_not_apply(project, file, setting):
    (project / "pyproject.toml").write_text(f"[tool.uv]\n{OWN_INDEX}")
    path = project / file
    path.parent.mkdir(parents=True, exist_ok=True)
    opening = {"pyproject.toml": f"[tool.uv]\n{OWN_INDEX}", "uv.toml": OWN_INDEX}.get(file, "")
    path.write_text(opening + setting)
    assert_gets_the_latest_and_touches_nothing(project)


@pytest.mark.parametrize(
    ("name", "value"),
    [("UV_RESOLUTION", "lowest"), ("UV_CONSTRAINT", "requirements.txt"), ("UV_REQUIRE_HASHES", "1")],
)
def test_nor_does_such_a_variable(project, monkeypatch, name, value):
    (project / "uv.toml").write_text(OWN_INDEX)
    monkeypatch.setenv(name, value)
    assert_gets_the_latest_and_touches_nothing(project)


@pytest.mark.parametrize("where", ["project", "index", "variable"])
def test_a_cutoff_date_does_not_apply(project, monkeypatch, where):
    """Only an index has dates. Under a cutoff, uv skips its files that have none."""
    for wheel_name in ("jax", "jaxlib"):
        page = project / "simple" / wheel_name / "index.html"
        page.parent.mkdir(parents=True)
        wheels = project.glob(f"wheels/{wheel_name}-*")
        page.write_text("".join(f'<a href="{wheel.as_uri()}">{wheel.name}</a>' for wheel in wheels))
    cutoff = f'exclude-newer = "{LONG_AGO}"\n'
    own_index = '[[index]]\nurl = "simple"\ndefault = true\n'
    text = {"project": cutoff + own_index, "index": own_index + cutoff, "variable": own_index}[where]
    (project / "uv.toml").write_text(text)
    if where == "variable":
        monkeypatch.setenv("UV_EXCLUDE_NEWER", LONG_AGO)
    assert_gets_the_latest_and_touches_nothing(project)


def test_sources_are_found_from_a_folder_inside_the_project(project, monkeypatch):
    (project / "pyproject.toml").write_text(f"[tool.uv]\n{OWN_INDEX}")
    (project / "tests").mkdir()
    monkeypatch.chdir(project / "tests")
    assert_gets_the_latest_and_touches_nothing(project)
