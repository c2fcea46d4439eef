"""Loading the libraries, in a copy of `nodulenet.ops` with none or with a broken one."""

import json
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.native import copy_of_ops

from nodulenet.ops import library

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


@pytest.mark.slow
def test_a_missing_library_is_one_warning_with_the_builds_reason(tmp_path):
    (copy_of_ops(tmp_path) / "build_report.json").write_text(json.dumps({"cpu": "no compiler here"}))
    result = run(tmp_path, "")
    assert result.stdout == "1.0\n[]\n"
    assert result.stderr.count("no compiler here") == 1


@pytest.mark.parametrize(("mode", "status", "message"), [("compiled", 1, "does not load"), ("fast", 1, "set it to")])
@pytest.mark.slow
def test_modes_that_fail(tmp_path, mode, status, message):
    (copy_of_ops(tmp_path) / "libnodulenet_cpu.so").write_text("not a library")
    result = run(tmp_path, mode)
    assert result.returncode == status and message in result.stderr


@pytest.mark.slow
def test_asking_for_the_fallbacks_is_silent(tmp_path):
    copy_of_ops(tmp_path)
    result = run(tmp_path, "fallback")
    assert result.stdout.startswith("1.0") and "nodulenet" not in result.stderr


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64" or not library.CPU, reason="it reads the x86-64 build")
def test_every_kernel_is_compiled_for_each_instruction_set():
    """A kernel that is called, and not inlined, keeps the portable instructions, and is many times slower."""
    path = Path(library.__file__).with_name("libnodulenet_cpu.so")
    listing = subprocess.check_output(["objdump", "--disassemble", "--demangle", "--no-show-raw-insn", path], text=True)
    entries = [
        function for function in listing.split("\n\n") if re.match(r"\w+ <void nodulenet::cpu::run_avx", function)
    ]
    called = set(re.findall(r"\b(?:call|jmp) +\w+ <(?:void |auto )?nodulenet::(?:\w+::)*(\w+)", "".join(entries)))
    assert called >= {"run_avx2", "run_avx512"}
    assert called <= {"run_avx2", "run_avx512", "activate_each"}  # The last is scalar on purpose.
