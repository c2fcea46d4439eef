import io

import pytest
import torch
from support.references import random_rois
from torch import nn
from torch.testing import assert_close

from nodulenet.ops import NMS, FusedLayerNorm, ROIAlign3D, box_iou, layernorm, nms, roi_align, use_fallback_ops


class Head(nn.Module):
    def __init__(self, ratio):
        super().__init__()
        self.pool, self.norm, self.nms = (
            ROIAlign3D((2, 3, 2), 0.5, ratio),
            FusedLayerNorm(4, activation="silu"),
            NMS(0.1),
        )

    def forward(self, features, rois):
        pooled = self.norm(self.pool(features, rois).permute(0, 2, 3, 4, 1))
        return pooled, self.nms(rois[:, 1:], rois[:, 1]), box_iou(rois[:, 1:], rois[:, 1:])


def inputs(device, count, *shape):
    rois = random_rois(count, shape[0], [2 * side for side in shape[2:]], 14)
    return torch.randn(shape, device=device, requires_grad=True), rois.to(device)


def reloaded(module):
    buffer = io.BytesIO()
    torch.jit.save(module, buffer)
    return torch.jit.load(io.BytesIO(buffer.getvalue()))


def exported(module, example):
    dynamic = torch.export.Dim.DYNAMIC
    shapes = (dict.fromkeys((0, 2, 3, 4), dynamic), {0: dynamic})
    return torch.export.export(module, example, dynamic_shapes=shapes).module()


CONVERTERS = {
    "trace": lambda module, example: reloaded(torch.jit.trace(module, example)),
    "script": lambda module, example: reloaded(torch.jit.script(module)),
    "export": exported,
    "compile": lambda module, example: torch.compile(module, fullgraph=True, dynamic=True),
}


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
@pytest.mark.parametrize("ratio", [0, 1])
@pytest.mark.parametrize("fallback", [False, True], ids=["default", "fallback"])
@pytest.mark.parametrize(
    "way",
    [
        "trace",
        "script",
        pytest.param("export", marks=pytest.mark.slow),
        pytest.param("compile", marks=pytest.mark.release),
    ],
)
def test_right_at_other_sizes(device, way, fallback, ratio):
    torch.compiler.reset()
    eager, module = Head(ratio).to(device), Head(ratio).to(device)
    example = inputs(device, 9, 2, 4, 5, 6, 8)
    converted = CONVERTERS[way](use_fallback_ops(module) if fallback else module, example)
    others = [inputs(device, 13, 3, 4, 9, 5, 7)] + [inputs(device, 0, 1, 4, 2, 1, 3)] * (way in ("trace", "script"))
    for features, rois in [example, *others]:
        expected, actual = eager(features, rois), converted(features, rois)
        assert_close(actual, expected, atol=1e-3, rtol=1e-3)
        grads = [torch.autograd.grad(outputs[0].sum(), features)[0] for outputs in (actual, expected)]
        assert_close(*grads, atol=1e-3 * float(grads[1].abs().max()), rtol=0)


@pytest.mark.parametrize("way", ["trace", "script"])
def test_a_fallback_module_names_no_custom_op(way):
    module = CONVERTERS[way](use_fallback_ops(Head(2)), inputs("cpu", 3, 1, 4, 3, 4, 5))
    assert "nodulenet::" not in str(module.inlined_graph)


def test_the_functions_script():
    def head(features: torch.Tensor, rois: torch.Tensor):
        pooled = roi_align(features, rois, 2, 1.0, 2) + roi_align(features, rois, (2, 2, 2), 1.0, 0, False)
        return layernorm(pooled, None, None, [2, 2], activation="relu"), nms(rois[:, 1:], rois[:, 1], 0.2)

    example = inputs("cpu", 5, 2, 3, 4, 5, 6)
    assert_close(torch.jit.script(head)(*example), head(*example))
