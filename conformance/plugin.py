"""The pytest plugin. It loads no jax and changes nothing until an option or a fixture asks."""

import contextlib
import os
from collections.abc import Sequence
from typing import Any

import pytest

_FIXTURES = {"shardcheck_devices", "shardcheck_mesh"}


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("shardcheck").addoption
    add("--shardcheck-devices", type=int, metavar="N", help="start jax with N fake CPU devices before collection")
    add(
        "--shardcheck-mesh",
        action="append",
        default=[],
        metavar="x=2,y=3",
        help="use this mesh in place of the built-in ones",
    )
    add(
        "--shardcheck-expect",
        action="append",
        default=[],
        metavar="FILE",
        help="read expected failures from this TOML file",
    )
    add("--shardcheck-full", action="store_true", help="add the exhaustive and the slow variants of Suite cases")
    add("--shardcheck-strict", action="store_true", help="fail a Suite case that is expected to fail but passes")
    add("--shardcheck-watch", action="store_true", help="fail a test that makes a sharded call with a wrong result")
    add(
        "--shardcheck-accept",
        action="append",
        default=[],
        metavar="NAME",
        help="do not fail because of this known fault, function or id pattern",
    )
    add(
        "--shardcheck-audit",
        action="store_true",
        help="also audit the layout of each watched call, and fail on a finding",
    )
    add(
        "--shardcheck-allow",
        action="append",
        default=[],
        metavar="PATH[=KIND]",
        help="allow this result, source line or function to depend on the mesh, or to have an audit finding",
    )
    add(
        "--shardcheck-max-mib",
        type=int,
        default=1024,
        metavar="N",
        help="do not copy a watched call whose arguments or results exceed N MiB (default: 1024)",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Start watching before any conftest.py is loaded, as one may import code that makes its jitted functions."""
    options = early_config.known_args_namespace
    if getattr(options, "shardcheck_watch", False):
        _start_watching(early_config, options.shardcheck_max_mib)


def _start_watching(config: pytest.Config, most_mib: int) -> None:
    from .checks.watch.under_pytest import WatchPlugin

    if not config.pluginmanager.has_plugin("shardcheck-watch"):
        config.pluginmanager.register(WatchPlugin(config, most_mib * 2**20), "shardcheck-watch")


def _meshes(config: pytest.Config) -> list[Any]:
    from shardcheck.meshes import CATALOGUE, parse_mesh

    return [parse_mesh(text) for text in config.getoption("shardcheck_mesh")] or list(CATALOGUE)


def _start_devices(config: pytest.Config, further_meshes: Sequence[Any] = ()) -> None:
    from shardcheck.meshes import MeshSpec
    from shardcheck.meshes.catalogue import devices_needed

    from .workers.backends import use_fake_devices

    meshes = map(MeshSpec.of, [*_meshes(config), *further_meshes])
    use_fake_devices(config.getoption("shardcheck_devices") or devices_needed(meshes))


def pytest_configure(config: pytest.Config) -> None:
    """Validate the options, start what they ask for, and pass them on to `Suite` cases in environment variables."""
    if config.getoption("shardcheck_audit") and not config.getoption("shardcheck_watch"):
        raise pytest.UsageError(
            "shardcheck: --shardcheck-audit audits the calls that are watched: add --shardcheck-watch"
        )
    if config.getoption("shardcheck_watch"):
        _start_watching(config, config.getoption("shardcheck_max_mib"))
    try:
        if config.getoption("shardcheck_watch") and (entries := config.getoption("shardcheck_accept")):
            from .checks.watch.rows import read_accepted

            watching: Any = config.pluginmanager.get_plugin("shardcheck-watch")
            watching.accepted = read_accepted(entries)
        if entries := config.getoption("shardcheck_allow"):
            from .checks.engine.allowing import Allowed

            Allowed.of(entries)
        if config.getoption("shardcheck_mesh"):
            os.environ["SHARDCHECK_MESHES"] = " ".join(mesh.name for mesh in _meshes(config))
        if files := config.getoption("shardcheck_expect"):
            from .faults.expectations import load_expectations

            load_expectations(files)
            os.environ["SHARDCHECK_EXPECT"] = os.pathsep.join(map(os.path.abspath, files))
        if config.getoption("shardcheck_devices"):
            _start_devices(config)
    except (ValueError, RuntimeError) as error:
        raise pytest.UsageError(f"shardcheck: {error}") from None
    for flag in ("full", "strict"):
        if config.getoption(f"shardcheck_{flag}"):
            os.environ[f"SHARDCHECK_{flag.upper()}"] = "1"


def _is_parametrized_by_user(metafunc: pytest.Metafunc) -> bool:
    for mark in metafunc.definition.iter_markers("parametrize"):
        names = mark.args[0] if mark.args else mark.kwargs["argnames"]
        if "shardcheck_mesh" in (names.replace(",", " ").split() if isinstance(names, str) else names):
            return True
    return False


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "shardcheck_mesh" in metafunc.fixturenames and not _is_parametrized_by_user(metafunc):
        meshes = _meshes(metafunc.config)
        metafunc.parametrize("shardcheck_mesh", meshes, indirect=True, ids=[mesh.name for mesh in meshes])


def pytest_collection_finish(session: pytest.Session) -> None:
    """Start the fake devices if a selected test needs them, before an earlier test can start jax with just one."""
    users = [item for item in session.items if _FIXTURES & set(getattr(item, "fixturenames", ()))]
    if not users or session.config.option.collectonly:
        return
    with contextlib.suppress(RuntimeError, TypeError, ValueError):  # The fixtures report any failure.
        given = [item.callspec.params.get("shardcheck_mesh") for item in users if hasattr(item, "callspec")]
        _start_devices(session.config, [value for value in given if value is not None])


@pytest.fixture(scope="session")
def shardcheck_devices(pytestconfig: pytest.Config) -> list[Any]:
    """The list of fake CPU devices. There are 12, unless an option or a larger mesh asks for another number."""
    import jax

    _start_devices(pytestconfig)
    return jax.devices()


@pytest.fixture
def shardcheck_mesh(request: pytest.FixtureRequest, shardcheck_devices: list[Any]) -> Any:
    """Each mesh of the catalogue in turn, as a `jax.sharding.Mesh` with Auto axes.

    To choose the meshes, use `@pytest.mark.parametrize("shardcheck_mesh", ["x=2,y=3"], indirect=True)`.
    """
    from shardcheck.meshes import MeshSpec

    return MeshSpec.of(request.param).build()
