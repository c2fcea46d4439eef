import pytest
import torch
from support.references import random_rois

from nodulenet.ops import ROIAlign3D, box_iou, float_function, to_float32, use_fallback_ops


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)
def test_casts_nested_arguments_and_turns_autocast_off(device, half):
    @float_function
    def seen(first, nested, *, named):
        tensors = [first @ first, nested["pair"][0], nested["pair"][1], named[0]]
        return [tensor.dtype for tensor in tensors], nested["text"], torch.is_autocast_enabled(device.type)

    x = torch.ones(2, 2, dtype=half, device=device)
    with torch.autocast(device.type, half):
        result = seen(x, {"pair": (x, x.double()), "text": "kept"}, named=[x.long()])
        assert (x.float() @ x).dtype == half
    assert result == ([torch.float32, torch.float32, torch.float64, torch.int64], "kept", False)


def test_a_users_function_scripts_with_its_own_names():
    @float_function
    def doubled(x: torch.Tensor) -> torch.Tensor:
        return to_float32(x) * 2

    assert torch.jit.script(doubled)(torch.ones(1).half()).dtype == torch.float32


@pytest.mark.parametrize("scripted", [False, True])
@pytest.mark.parametrize("fallback", [False, True])
@pytest.mark.parametrize("ratio", [0, 2])
def test_pooling_and_box_arithmetic_stay_exact_under_autocast(device, scripted, fallback, ratio):
    module = ROIAlign3D(2, 1.0, ratio)
    features, rois = torch.randn(1, 3, 4, 5, 6, device=device).bfloat16(), random_rois(3, 1, (4, 5, 6)).to(device)
    expected = module(features.float(), rois)
    module = use_fallback_ops(module) if fallback else module
    module, overlap = (torch.jit.script(module), torch.jit.script(box_iou)) if scripted else (module, box_iou)
    large = torch.tensor([[0, 0, 0, 300, 300, 300]], dtype=torch.float16, device=device)  # Its volume overflows.
    with torch.autocast(device.type, torch.bfloat16):
        for _ in range(3):
            torch.testing.assert_close(module(features, rois), expected)
        assert overlap(large, large).tolist() == [[1.0]]
