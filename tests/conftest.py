"""Fixtures for the whole suite. Imports are late, so that the op tests run with torch and pytest alone."""

import os
from importlib.util import find_spec

import pytest
import torch
from support.paths import CONFIGS, SHARED_DATA


def pytest_configure():
    if find_spec("hypothesis"):
        from hypothesis import HealthCheck, settings

        settings.register_profile(
            "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
        )
        settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "acceptance":
            item.add_marker("acceptance")


@pytest.fixture(autouse=True)
def _canned_findings(request):
    if request.path.parent.name in (
        "cli",
        "evaluation",
        "followup",
        "releases",
        "reporting",
        "results",
        "review",
        "service",
    ):
        from support.canned import replay_network

        with pytest.MonkeyPatch.context() as monkeypatch:
            replay_network(monkeypatch)
            yield
    else:
        yield


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    return torch.device(request.param)


@pytest.fixture(scope="session")
def shared():
    if not SHARED_DATA.is_dir():
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop(f"there is no real CT in {SHARED_DATA}; see docs/contributing.md")
    return SHARED_DATA


@pytest.fixture(scope="session")
def real_scan(shared):
    from nodulenet import read_scan

    return read_scan(shared / "lidc/images/scan-0001")


@pytest.fixture(scope="session")
def detector():
    from nodulenet import Detector

    return Detector.load(device="cpu")


@pytest.fixture(scope="session")
def chest():
    """Small, but with lungs that the lung finder accepts."""
    from nodulenet.core.phantom import make_phantom

    return make_phantom(3, (14, 9), extent_mm=(110, 130, 190), spacing_zyx=(2.0, 0.9, 1.1))


@pytest.fixture(scope="session")
def crop():
    from nodulenet.core.phantom import make_phantom

    return make_phantom(2, (10,), extent_mm=(48, 60, 90), spacing_zyx=(2.0, 0.8, 1.2))


@pytest.fixture
def smoke():
    """Makes the smoke config, with overrides."""
    from nodulenet.io.config_file import load_config

    return lambda *overrides: load_config(CONFIGS / "smoke.yaml", ["device=cpu", *overrides])


@pytest.fixture
def cli(capsys):
    """Runs a command in this process; gives its status, stdout and stderr."""
    from nodulenet.cli import main

    def run(*arguments):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run
