import pytest
import torch
from support.references import greedy_nms, iou, random_boxes

from nodulenet.ops import box_iou, nms

pytestmark = pytest.mark.usefixtures("backend")


@pytest.mark.parametrize(("count", "threshold"), [(0, 0.1), (1, 0.1), (64, 0.0), (65, 0.3), (130, 1.0), (600, 0.1)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_matches_a_plain_loop(device, count, threshold, dtype):
    boxes, scores = random_boxes(count, (10, 20, 30)).to(dtype), torch.rand(count).round(decimals=2)  # with ties
    assert nms(boxes.to(device), scores.to(device), threshold).tolist() == greedy_nms(boxes, scores, threshold)


def test_a_suppressed_box_suppresses_nothing(device):
    row = torch.tensor([[0, 0, start, 1, 1, start + 2] for start in range(200)], dtype=torch.float16, device=device)
    assert nms(row, -row[:, 2], 0.2).tolist() == list(range(0, 200, 2))


def test_degenerate_boxes_overlap_nothing(device):
    boxes = torch.tensor([[torch.nan, 0, 0, 4, 4, 4], [0, 0, 0, 4, 4, 4], [1, 1, 1, 1, 1, 1], [3, 3, 0, 1, 1, 4]] * 2)
    assert nms(boxes.to(device), -torch.arange(8.0, device=device), 0.0).tolist() == [0, 1, 2, 3, 4, 6, 7]


def test_box_iou(device):
    first, second = random_boxes(5, (4, 5, 6)), torch.cat([random_boxes(6, (4, 5, 6)), torch.zeros(1, 6)])
    expected = torch.tensor([[iou(a, b) for b in second.tolist()] for a in first.tolist()])
    torch.testing.assert_close(box_iou(first.to(device), second.to(device)).cpu(), expected)


@pytest.mark.parametrize(
    ("boxes", "scores", "threshold", "message"),
    [((3, 4), 3, 0.5, r"\[K, 6\]"), ((3, 6), 2, 0.5, "one for each box"), ((3, 6), 3, -0.1, "from 0 to 1")],
)
def test_bad_arguments(boxes, scores, threshold, message):
    with pytest.raises(ValueError, match=message):
        nms(torch.zeros(boxes), torch.zeros(scores), threshold)
