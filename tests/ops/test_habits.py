"""What people who know torchvision expect."""

import pytest
import torch
from support.references import greedy_nms, random_boxes, random_rois, roi_align_by_grid_sample

from nodulenet.ops import ROIAlign3D, batched_nms, generalized_box_iou, generalized_box_iou_loss, layernorm, roi_align

pytestmark = pytest.mark.usefixtures("backend")
EXTENT = (5, 7, 9)


def test_torchvisions_names_and_defaults(device):
    features, rois = torch.randn(2, 3, *EXTENT, device=device), random_rois(4, 2, EXTENT).to(device)
    expected = roi_align(features, rois, 3, 1.0, -1)
    assert torch.equal(roi_align(input=features, boxes=rois, output_size=3), expected)
    assert torch.equal(ROIAlign3D(3)(features, rois), expected)
    torch.testing.assert_close(torch.jit.script(roi_align)(features, boxes=rois, output_size=3), expected)
    with pytest.raises(TypeError, match="either"):
        roi_align(features, rois, 3, boxes=rois)


def test_a_scale_for_each_axis(device):
    features, rois = torch.randn(2, 3, *EXTENT).double(), random_rois(4, 2, EXTENT).double()
    expected = roi_align_by_grid_sample(features, rois, (2, 3, 4), 1.0, 2)
    given = (rois / torch.tensor([1, 0.5, 0.25, 2, 0.5, 0.25, 2])).to(device)
    module = ROIAlign3D((2, 3, 4), (0.5, 0.25, 2), 2)
    for pool in (module, torch.jit.script(module), lambda *both: roi_align(*both, (2, 3, 4), (0.5, 0.25, 2), 2)):
        torch.testing.assert_close(pool(features.to(device), given).cpu(), expected)
    with pytest.raises(ValueError, match="spatial_scale"):
        roi_align(features, rois, 2, (1.0, 0.0, 1.0))


@pytest.mark.parametrize("ratio", [2, -1])
def test_torch_func_transforms(device, ratio):
    many = torch.randn(3, 2, 4, *EXTENT, device=device).double()
    rois = torch.stack([random_rois(4, 2, EXTENT) for _ in many]).to(device).double()

    def pooled(features, own=rois[0]):
        return layernorm(roi_align(features, own, 3, 1.0, ratio), None, None, eps=0.1)

    def loss(features):
        return pooled(features).sin().sum()

    torch.testing.assert_close(torch.func.vmap(pooled)(many), torch.stack(list(map(pooled, many))))
    torch.testing.assert_close(torch.func.vmap(pooled)(many, rois), torch.stack(list(map(pooled, many, rois))))
    gradients = [torch.autograd.grad(loss(one), one)[0] for one in many.clone().requires_grad_()]
    torch.testing.assert_close(torch.func.vmap(torch.func.grad(loss))(many), torch.stack(gradients))
    torch.testing.assert_close(torch.func.jvp(loss, (many[0],), (many[1],))[1], (gradients[0] * many[1]).sum())


@pytest.mark.parametrize("count", [0, 200])
def test_batched_nms_is_nms_within_each_group(device, count):
    boxes, scores, groups = random_boxes(count, (10, 20, 30)) - 15, torch.rand(count), torch.randint(-1, 3, (count,))
    kept = []
    for group in groups.unique():
        own = (groups == group).nonzero()[:, 0]
        kept += own[greedy_nms(boxes[own], scores[own], 0.1)].tolist()
    found = batched_nms(boxes.to(device), scores.to(device), groups.to(device), 0.1)
    assert found.tolist() == sorted(kept, key=lambda index: -scores[index])


def test_generalized_iou_against_counted_voxels(device):
    low = torch.randint(0, 6, (2, 8, 3))
    first, second = torch.cat([low, low + torch.randint(1, 6, low.shape)], 2)
    expected = []
    for pair in zip(first.tolist(), second.tolist()):
        a, b = filled = torch.zeros(2, 12, 12, 12, dtype=torch.bool)
        for voxels, box in zip(filled, pair):
            voxels[tuple(map(slice, box[:3], box[3:]))] = True
        around = ((a | b).nonzero().amax(0) + 1 - (a | b).nonzero().amin(0)).prod()
        expected.append((a & b).sum() / (a | b).sum() - 1 + (a | b).sum() / around)
    first, second, expected = first.float().to(device), second.float().to(device), torch.stack(expected).to(device)
    torch.testing.assert_close(generalized_box_iou(first, second).diagonal(), expected)
    torch.testing.assert_close(generalized_box_iou_loss(first, second, "mean"), 1 - expected.mean())
    assert generalized_box_iou_loss(first[:0], second[:0], "mean") == 0
    apart = (first + torch.rand_like(first) / 2).double().requires_grad_()
    assert torch.autograd.gradcheck(generalized_box_iou_loss, (apart, second.double()))
