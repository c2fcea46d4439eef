"""Installing outside the checkout. Each has a folder of its own, and borrows this environment's dependencies."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import zipfile

import pytest
from support.paths import ROOT

ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "NODULENET_OPS"}


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    source = shutil.copytree(ROOT, folder / "source", ignore=shutil.ignore_patterns(".*", "out", "runs", "*.egg-info"))
    subprocess.run([sys.executable, "-m", "build", "--sdist", "--no-isolation", "-o", folder, source], check=True)
    return next(folder.glob("*.tar.gz"))


def install_and_run(sdist, folder, **variables):
    pip = [sys.executable, "-m", "pip"]
    options = {"cwd": folder, "check": True, "env": ENVIRONMENT | variables}
    subprocess.run([*pip, "wheel", "--no-deps", "--no-build-isolation", "--no-cache-dir", sdist], **options)
    wheel = next(folder.glob("*.whl"))
    subprocess.run([*pip, "install", "--no-deps", "--target", "site", wheel], **options)
    # Without `site`, the editable install of the checkout is out of sight.
    paths = [sysconfig.get_path("stdlib"), "site", sysconfig.get_path("purelib")]
    options["env"] = ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(paths)}
    demo, info = (
        subprocess.run([sys.executable, "-S", "-m", "nodulenet", *command], capture_output=True, text=True, **options)
        for command in (["demo"], ["info", "--json"])
    )
    assert "phantom: 3 nodules" in demo.stdout and str(folder) in json.loads(info.stdout)["bundled_model"]
    return wheel, demo.stderr, json.loads(info.stdout)


@pytest.mark.release
def test_a_wheel_from_the_sdist_has_the_compiled_ops(sdist, tmp_path):
    wheel, warnings, info = install_and_run(sdist, tmp_path)
    assert info["ops"]["cpu"] and "fallback" not in warnings and "abi3" in wheel.name
    assert "nodulenet/py.typed" in zipfile.ZipFile(wheel).namelist()
    with tarfile.open(sdist) as archive:
        assert not [name for name in archive.getnames() if name.endswith(".so")]


@pytest.mark.release
def test_without_a_compiler_the_fallbacks_run(sdist, tmp_path):
    _, warnings, info = install_and_run(sdist, tmp_path, CXX="no-such-compiler")
    assert not info["ops"]["cpu"] and "no-such-compiler" in info["ops_missing_because"]["cpu"]
    assert warnings.count("fallbacks run instead") == 1
