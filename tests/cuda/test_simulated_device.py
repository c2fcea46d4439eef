import subprocess
import sys
from pathlib import Path

import pytest
from support.paths import ROOT


@pytest.mark.slow
def test_detection_and_training_on_a_simulated_device():
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("on_the_simulated_device.py")]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-8000:]
