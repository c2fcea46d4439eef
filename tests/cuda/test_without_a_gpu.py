"""The CUDA source: compiled by nvcc, and run on the CPU through the shim under AddressSanitizer."""

import os
import re
import shutil
import subprocess
import sys

import pytest
from support.native import STABLE_ABI, TORCH, copy_of_ops
from support.paths import ROOT

pytestmark = pytest.mark.slow
SHIM = ROOT / "tests/cuda/shim"
OP_TESTS = ("roi_align", "layer_norm", "nms")


@pytest.mark.skipif(not shutil.which("nvcc"), reason="there is no nvcc")
def test_nvcc_spills_no_registers(tmp_path):
    targets = [f"-gencode=arch=compute_{number},code=sm_{number}" for number in (80, 90)]
    flags = ["-O3", "--expt-relaxed-constexpr", "-Xptxas=-v", "-Werror=all-warnings", *STABLE_ABI, *targets]
    command = ["nvcc", *flags, "-c", ROOT / "csrc/cuda/backend.cu", "-o", tmp_path / "backend.o"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    spills = re.findall(r"(\d+) bytes spill (?:stores|loads)", result.stderr)
    assert "sm_80" in result.stderr and "sm_90" in result.stderr and set(spills) == {"0"}


def build(folder, *edits):
    """Builds the shim's library from a copy of the source, with (file, old, new) edits."""
    source = shutil.copytree(ROOT / "csrc", folder / "csrc")
    for name, old, new in edits:
        text = (source / "cuda" / name).read_text()
        assert text.count(old) == 1
        (source / "cuda" / name).write_text(text.replace(old, new))
    flags = ["-O1", "-fsanitize=address", "-shared", "-fPIC", "-Wl,-Bsymbolic", f"-I{SHIM}", f"-I{source}", *STABLE_ABI]
    files = [SHIM / "library.cpp", source / "schemas.cpp", f"-L{TORCH / 'lib'}", "-ltorch_cpu"]
    subprocess.run(["g++", *flags, *files, "-o", copy_of_ops(folder) / "libnodulenet_cpu.so"], check=True)
    return folder


def run_op_tests(folder, order, *names):
    runtimes = [subprocess.getoutput(f"g++ -print-file-name={name}") for name in ("libasan.so", "libstdc++.so")]
    environment = {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0", "SHIM_ORDER": order}
    files = [ROOT / f"tests/ops/test_{name}.py" for name in names]
    command = [sys.executable, "-m", "pytest", "-q", "-s", "--tb=line", "-k", "compiled and cpu", *files]
    environment = os.environ | environment | {"NODULENET_OPS": "compiled"}
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    return result.returncode, result.stdout + result.stderr


@pytest.mark.release
def test_the_kernels_match_the_references_in_any_thread_order(tmp_path):
    build(tmp_path)
    for order, names in (("shuffled", OP_TESTS), ("forward", OP_TESTS[1:]), ("reverse", OP_TESTS[1:])):
        status, output = run_op_tests(tmp_path, order, *names)
        assert status == 0 and " passed" in output and "skipped" not in output, output


@pytest.mark.release
def test_planted_faults_are_caught(tmp_path):
    """One build has a fault in each op, and each op's tests run apart."""
    build(
        tmp_path,
        ("roi_align.cuh", "index < element_count(output)", "index <= element_count(output)"),
        ("layer_norm.cuh", "__syncthreads();  // The next sum", "// The next sum"),
        ("nms.cuh", "__syncthreads();  // `within`", "// `within`"),
    )
    status, output = run_op_tests(tmp_path, "forward", "roi_align")
    assert status != 0 and "AddressSanitizer: heap-buffer-overflow" in output, output
    status, output = run_op_tests(tmp_path, "forward", "layer_norm", "nms")
    assert re.search(r"FAILED .*test_layer_norm.py::test_sizes.*1500", output), output
    assert re.search(r"FAILED .*test_nms.py", output), output
