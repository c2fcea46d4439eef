"""Loading the libraries, in a copy of `nodulenet.ops` with none or with a broken one."""

import json
import os
import subprocess
import sys

import pytest
from support.native import copy_of_ops

PROGRAM = """
import sys, torch
from nodulenet.ops import ROIAlign3D
pool = torch.jit.script(ROIAlign3D(1, 1.0, 2))
print(pool(torch.ones(1, 1, 2, 3, 4), torch.tensor([[0.0, 0, 0, 0, 2, 2, 2]])).item())
print([name for name in ("scipy", "SimpleITK", "pydantic", "pydicom", "rich", "yaml") if name in sys.modules])
"""


def run(folder, mode):
    environment = os.environ | {"NODULENET_OPS": mode}
    return subprocess.run([sys.executable, "-c", PROGRAM], cwd=folder, env=environment, capture_output=True, text=True)


def test_a_missing_library_is_one_warning_with_the_builds_reason(tmp_path):
    (copy_of_ops(tmp_path) / "build_report.json").write_text(json.dumps({"cpu": "no compiler here"}))
    result = run(tmp_path, "")
    assert result.stdout == "1.0\n[]\n"
    assert result.stderr.count("no compiler here") == 1


@pytest.mark.parametrize(("mode", "status", "message"), [("compiled", 1, "does not load"), ("fast", 1, "set it to")])
def test_modes_that_fail(tmp_path, mode, status, message):
    (copy_of_ops(tmp_path) / "libnodulenet_cpu.so").write_text("not a library")
    result = run(tmp_path, mode)
    assert result.returncode == status and message in result.stderr


def test_asking_for_the_fallbacks_is_silent(tmp_path):
    copy_of_ops(tmp_path)
    result = run(tmp_path, "fallback")
    assert result.stdout.startswith("1.0") and "nodulenet" not in result.stderr
