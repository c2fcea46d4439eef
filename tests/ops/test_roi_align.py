import pytest
import torch
from support.references import random_rois, roi_align_by_grid_sample
from torch.testing import assert_close

from nodulenet.ops import ROIAlign3D, roi_align

pytestmark = pytest.mark.usefixtures("backend")
TOLERANCES = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
AWKWARD = [
    [0, 2, 2, 2, 2, 2, 2],  # empty
    [1, 9, 8, 7, 2, 3, 1],  # inverted
    [0, -30, -30, -30, -20, -20, -20],  # outside
    [1, -5.1, -4.1, -3.1, 20.2, 25.2, 30.2],  # around the whole volume
]


def check(features, rois, size, scale, ratio, aligned=True):
    features = features.detach().requires_grad_()
    exact = features.detach().double().cpu().requires_grad_()
    actual = roi_align(features, rois.to(features.device), size, scale, ratio, aligned)
    expected = roi_align_by_grid_sample(exact, rois, size, scale, ratio, aligned)
    grad = torch.randn(actual.shape).to(actual)
    actual.backward(grad)
    expected.backward(grad.double().cpu())
    tolerance = TOLERANCES[features.dtype]
    assert actual.dtype == features.dtype
    assert_close(actual.double().cpu(), expected, atol=tolerance, rtol=tolerance)
    assert_close(features.grad.double().cpu(), exact.grad, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("aligned", [True, False])
@pytest.mark.parametrize("ratio", [-1, 0, 1, 2, 3, 5])
def test_matches_grid_sample(device, ratio, aligned):
    rois = torch.cat([random_rois(8, 2, (10, 14, 18), 16), torch.tensor(AWKWARD)]).double()
    check(torch.randn(2, 3, 5, 7, 9, dtype=torch.float64, device=device), rois, (2, 3, 4), 0.5, ratio, aligned)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("layout", ["contiguous", "channels_last", "strided", "expanded"])
def test_dtypes_and_layouts(device, dtype, layout):
    features = torch.randn(2, 19, 4, 10, 7, device=device).to(dtype)
    features = {
        "contiguous": features,
        "channels_last": features.contiguous(memory_format=torch.channels_last_3d),
        "strided": features.transpose(2, 4)[:, 1:, :, ::2],
        "expanded": features[:, :, :1].expand_as(features),
    }[layout]
    check(features, random_rois(4, 2, features.shape[2:]), (3, 2, 2), 1.0, 2)


@pytest.mark.parametrize("shape", [(1, 1, 1, 1, 1), (1, 1, 3, 1, 5), (3, 8, 1, 4, 1)])
def test_sides_of_one(device, shape):
    check(torch.randn(shape, device=device), random_rois(5, shape[0], shape[2:], 3), (1, 2, 3), 1.0, 0)


@pytest.mark.parametrize("ratio", [0, 2])
def test_deterministic_backward(device, ratio):
    rois = torch.cat([random_rois(6, 2, (5, 7, 9)), torch.tensor(AWKWARD)]).double()
    features = torch.randn(2, 2, 5, 7, 9, dtype=torch.float64, device=device, requires_grad=True)
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        check(features, rois, (2, 3, 2), 1.0, ratio)
        loss = roi_align(features, rois.to(device), 2, 1.0, ratio).square().sum()
        assert torch.equal(*(torch.autograd.grad(loss, features, retain_graph=True)[0] for _ in range(2)))
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    ("aligned", "expected"),
    [
        (True, [[4.5, 5, 5.5, 6], [7, 7.5, 8, 8.5], [9.5, 10, 10.5, 11], [12, 12.5, 13, 13.5]]),
        (False, [[7.5, 8, 8.5, 9], [10, 10.5, 11, 11.5], [12.5, 13, 13.5, 14], [15, 15.5, 16, 16.5]]),
    ],
)
def test_a_depth_constant_ramp_gives_the_2d_result(device, aligned, expected):
    ramp = torch.arange(25.0, device=device).view(5, 5).expand(1, 1, 3, 5, 5)
    pooled = roi_align(ramp, torch.tensor([[0.0, 0, 1, 1, 2, 3, 3]], device=device), (1, 4, 4), 1.0, 0, aligned)
    assert pooled[0, 0, 0].tolist() == expected


@pytest.mark.parametrize("ratio", [0, 2])
def test_no_rois_give_a_zero_gradient(device, ratio):
    features = torch.randn(1, 2, 3, 4, 5, device=device, requires_grad=True)
    pooled = roi_align(features, torch.zeros(0, 7, device=device), 3, 1.0, ratio)
    pooled.sum().backward()
    assert pooled.shape == (0, 2, 3, 3, 3)
    assert torch.equal(features.grad, torch.zeros_like(features))


@pytest.mark.parametrize("ratio", [0, 2])
@pytest.mark.parametrize(
    ("column", "value"), [(0, 2), (0, -1), (0, 0.5), (0, torch.nan), (1, torch.nan), (5, torch.inf), (6, 1e30)]
)
def test_an_invalid_roi_gives_nan_and_no_gradient(device, ratio, column, value):
    features = torch.randn(2, 2, 3, 4, 5, device=device, requires_grad=True)
    rois = random_rois(2, 2, (3, 4, 5)).to(device)
    rois[0, column] = value
    pooled, alone = roi_align(features, rois, 2, 1.0, ratio), roi_align(features, rois[1:], 2, 1.0, ratio)
    assert pooled[0].isnan().all()
    assert_close(pooled[1:], alone)
    assert_close(*(torch.autograd.grad(output.sum(), features) for output in (pooled, alone)))


@pytest.mark.parametrize(
    ("start", "end", "ratio", "expected"),
    [(0, 168, 3, [1, 0]), (0, 700, 3, [1 / 3, 0]), (-5, 1, 2, [0, 0, 0, 0, 0, 1, 1]), (0, 21, 64, [1] * 7)],
    ids=["wide steps", "wider steps", "on the border", "the largest ratio"],
)
def test_which_samples_count(device, start, end, ratio, expected):
    rois = torch.tensor([[0.0, 0, 0, start, 1, 1, end]], device=device)
    pooled = roi_align(torch.ones(1, 1, 1, 1, 21, device=device), rois, (1, 1, 7), 1.0, ratio)
    assert pooled.flatten()[: len(expected)].tolist() == pytest.approx(expected, abs=1e-4)


def test_whole_bins_and_large_ones(device):
    features = torch.rand(1, 1, 21, 42, 49, device=device)
    for size in (7, 1):
        check(features, torch.tensor([[0.0, 0, 0, 0, 21, 42, 49]]), (size,) * 3, 1.0, 0)


@pytest.mark.parametrize("ratio", [0, 2])
def test_an_empty_batch_has_no_valid_roi(device, ratio):
    assert (
        roi_align(torch.ones(0, 1, 4, 4, 4, device=device), torch.zeros(1, 7, device=device), 2, 1.0, ratio)
        .isnan()
        .all()
    )


def test_a_huge_box_costs_only_the_volume(device):
    rois = torch.tensor([[0, *[-(2.0**19)] * 3, *[2.0**19] * 3]], dtype=torch.float64, device=device)
    pooled = roi_align(torch.ones(1, 1, 3, 4, 5, dtype=torch.float64, device=device), rois, 1, 1.0, 0)
    assert pooled.item() * 2.0**60 == pytest.approx(5 * 6 * 7)  # the samples from -1 to each side's length


@pytest.mark.parametrize("ratio", [0, 2])
def test_gradcheck(device, ratio):
    features = torch.randn(2, 2, 3, 4, 3, dtype=torch.float64, device=device, requires_grad=True)
    rois = random_rois(3, 2, (3, 4, 3), 4).to(device)
    for checker in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert checker(lambda x: roi_align(x, rois, 2, 1.0, ratio), (features,), nondet_tol=1e-12, fast_mode=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input": torch.zeros(2, 3, 4, 5)}, r"\[N, C, D, H, W\]"),
        ({"input": torch.zeros(1, 1, 0, 4, 5)}, "hold voxels"),
        ({"input": torch.zeros(1, 1, 3, 4, 5, dtype=torch.int16)}, "floating point"),
        ({"rois": torch.zeros(2, 6)}, r"\[K, 7\]"),
        ({"rois": torch.zeros(2, 7, device="meta")}, "same device"),
        ({"output_size": (2, 2)}, "output_size"),
        ({"output_size": 0}, "output_size"),
        ({"spatial_scale": float("nan")}, "spatial_scale"),
        ({"sampling_ratio": 10**6}, "at most 64"),
    ],
)
def test_bad_arguments(change, message):
    good = {"input": torch.zeros(1, 1, 3, 4, 5), "rois": torch.zeros(2, 7), "output_size": 2}
    with pytest.raises((ValueError, TypeError), match=message):
        roi_align(**good | {"spatial_scale": 1.0, "sampling_ratio": 2} | change)


def test_repr():
    expected = "ROIAlign3D(output_size=(7, 7, 7), spatial_scale=0.25, sampling_ratio=2, aligned=True)"
    assert repr(ROIAlign3D(7, 0.25, 2)) == expected


def test_a_list_of_boxes_for_each_image():
    features, boxes = (
        torch.randn(3, 2, 5, 6, 7),
        torch.tensor([[0.0, 1, 2, 3, 4, 5], [1, 1, 1, 4, 3, 6], [2, 0, 1, 5, 5, 5]]),
    )
    expected = roi_align(features, torch.cat([torch.tensor([[0.0], [2], [2]]), boxes], 1), 2, 1.0, 2)
    listed = [boxes[:1], boxes[:0], boxes[1:]]
    assert torch.equal(roi_align(features, listed, 2, 1.0, 2), expected)
    assert_close(torch.jit.script(ROIAlign3D(2, 1.0, 2))(features, listed), expected)
    with pytest.raises(ValueError, match=r"shape \[K, 6\]"):
        roi_align(features, [boxes[:, :4]], 2, 1.0, 2)
