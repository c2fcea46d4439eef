import os
import subprocess
import sys

import pytest
from support.paths import ROOT

NOT_ON_A_GPU_MACHINE = (
    *("pydicom", "nibabel", "SimpleITK", "highdicom", "imagecodecs", "matplotlib", "contourpy", "PIL"),
    *("platformdirs", "zlib_ng", "tensorboard"),
)


def check(tmp_path, **variables):
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({NOT_ON_A_GPU_MACHINE}))")
    environment = os.environ | {"PYTHON": sys.executable, "PYTHONPATH": str(tmp_path), "OUT": str(tmp_path)} | variables
    status = subprocess.run([ROOT / "scripts/check_gpu.sh", "cpu"], env=environment).returncode
    report = (tmp_path / "check_cpu.txt").read_text()
    return status, report, report.split("== summary\n")[1].splitlines()


@pytest.mark.slow
@pytest.mark.release
def test_it_runs_to_its_end_on_the_cpu(tmp_path):
    status, report, summary = check(tmp_path, PATIENCE="10")  # Only a hang may fail, not a slow machine.
    assert status == 0 and len(summary) == 13, report[-8000:]


def test_a_failure_stops_no_other_step(tmp_path):
    status, _, summary = check(tmp_path, PYTHON="false")
    assert status == 1 and sum("FAILED with status 1" in line for line in summary) == 13
