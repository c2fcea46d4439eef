"""`torch.ops.nodulenet` itself, which libtorch and compilers call without the Python checks."""

import os
import subprocess
import sys

import pytest
import torch
from support.paths import ROOT
from support.references import random_boxes, random_rois

from nodulenet.ops import layernorm, roi_align


@pytest.mark.slow
def test_opcheck(compiled, device):
    def leaf(*shape):
        return torch.randn(shape, device=device, requires_grad=True)

    rois, x, weight = random_rois(3, 2, (4, 5, 6)).to(device), torch.randn(4, 6, device=device), leaf(6)
    _, offset, rstd = compiled.layer_norm_forward(x, None, None, 1e-5, 0, True)
    last = torch.randn(2, 4, 5, 6, 3, device=device).permute(0, 4, 1, 2, 3).requires_grad_()
    for op, arguments in [
        (compiled.roi_align_3d_forward, (leaf(2, 3, 4, 5, 6), rois, 0.5, 2, 3, 2, 2)),
        (compiled.roi_align_3d_forward, (last, rois, 1.0, 2, 3, 2, 0, False)),
        (compiled.roi_align_3d_backward, (leaf(3, 3, 2, 3, 2), rois, 1.0, 2, 3, 2, 2, 3, 4, 5, 6, 2)),
        (compiled.layer_norm_forward, (leaf(4, 6), weight, leaf(6), 1e-5, 1, True)),
        (compiled.layer_norm_forward, (x.half(), None, None, 1e-5, 0, False)),
        (compiled.layer_norm_into, (x * 0, x, None, None, 1e-5, 0)),
        (compiled.layer_norm_backward, (x * 2, x, weight.detach(), None, offset, rstd, 0, True, True)),
        (compiled.nms_3d, (random_boxes(9, (4, 5, 6)).to(device), 0.1)),
    ]:
        assert set(torch.library.opcheck(op.default, arguments).values()) == {"SUCCESS"}


def test_the_kernels_check_their_own_arguments(compiled, device):
    volume, rois, rows = (torch.zeros(shape, device=device) for shape in [(1, 2, 3, 4, 5), (2, 7), (3, 4)])
    for op, arguments, message in [
        (compiled.roi_align_3d_forward, (volume[0], rois, 1.0, 2, 2, 2, 2), "input must"),
        (compiled.roi_align_3d_forward, (volume, rois[:, 1:], 1.0, 2, 2, 2, 2), "rois must"),
        (compiled.roi_align_3d_forward, (volume.int(), rois, 1.0, 2, 2, 2, 2), "float32"),
        (compiled.roi_align_3d_forward, (volume, rois, 1.0, 2, -2, 2, 2), "output_size"),
        (compiled.roi_align_3d_backward, (volume, rois, 1.0, 3, 4, 5, 1, 2, 3, 4, 5, 2), "grad must"),
        (compiled.layer_norm_forward, (rows, rows[:, 0], None, 1e-5, 0, True), "weight must"),
        (compiled.layer_norm_backward, (rows, rows, None, None, rows[0], rows[0], 0, True, True), "offset must"),
        (compiled.layer_norm_into, (rows[1:], rows, None, None, 1e-5, 0), "output must"),
        (compiled.nms_3d, (rois, 0.5), "boxes must"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            op(*arguments)


def test_the_inference_forward_keeps_no_statistics(compiled, device):
    x = torch.randn(5, 4, device=device)
    assert [len(compiled.layer_norm_forward(x, None, None, 1e-5, 0, keep)[1]) for keep in (True, False)] == [5, 0]


def test_results_do_not_depend_on_the_number_of_threads(compiled, device):
    features, rois = torch.randn(2, 8, 9, 20, 30, requires_grad=True), random_rois(40, 2, (9, 20, 30))
    weight, before, results = torch.randn(30, requires_grad=True), torch.get_num_threads(), []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        loss = roi_align(layernorm(features, weight, None), rois, 4, 1.0, 2)
        results.append(torch.autograd.grad(loss, (features, weight), loss))
    torch.set_num_threads(before)
    assert all(map(torch.equal, *results))


@pytest.mark.slow
@pytest.mark.release
def test_past_two_to_the_31_elements(compiled, device):
    volume = torch.empty(2, 8, 520, 512, 512, dtype=torch.bfloat16, device=device)  # Untouched pages cost nothing.
    volume[1, :, -4:, -4:, -4:] = torch.arange(8.0).view(8, 1, 1, 1)
    rois = torch.tensor([[1.0, 517, 509, 509, 519, 511, 511]], device=device)
    assert roi_align(volume, rois, 1, 1.0, 2).flatten().tolist() == list(range(8))
    grad = torch.ones(1, 8, 1, 1, 1, device=device)
    sums = compiled.roi_align_3d_backward(grad, rois, 1.0, 1, 1, 1, *volume.shape, 2)
    assert sums.numel() > 2**31 and sums[1, :, -4:, -4:, -4:].sum() == 8


@pytest.mark.slow
@pytest.mark.parametrize("capability", ["default", "avx2"])
def test_narrower_instruction_sets(capability):
    files = [f"tests/ops/test_{name}.py" for name in ("roi_align", "layer_norm", "nms", "cpu_only_kernels")]
    command = [sys.executable, "-m", "pytest", "-q", "-k", "compiled and cpu", *files]
    result = subprocess.run(
        command, cwd=ROOT, env=os.environ | {"ATEN_CPU_CAPABILITY": capability}, capture_output=True
    )
    assert result.returncode == 0, result.stdout.decode()
