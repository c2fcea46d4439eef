"""The operators against what people use today. NMS's rival needs `pip install monai`."""

import argparse
import statistics
from importlib.util import find_spec

import torch
import torch.nn.functional as F
from timing import median_seconds

from nodulenet.allocator import keep_freed_memory
from nodulenet.model.model_file import load_model
from nodulenet.ops import FusedLayerNorm, layernorm, nms, roi_align

HEAD_ROIS = 32


def show(name: str, seconds: dict[str, float]) -> float:
    ours, rival = list(seconds.values())[:2]
    print(
        f"{name}: " + ", ".join(f"{who} {1e3 * value:.3f} ms" for who, value in seconds.items()),
        f"-> {rival / ours:.1f}x",
    )
    return rival / ours


def bench_roi_align(count: int) -> None:
    extent = torch.tensor([40.0, 48, 56])
    features = torch.randn(1, 40, 48, 56, 32).permute(0, 4, 1, 2, 3).requires_grad_()
    sizes = 1 + 10 * torch.rand(count, 3)
    starts = torch.rand(count, 3) * (extent - sizes)
    rois = torch.cat([torch.zeros(count, 1), starts, starts + sizes], 1)
    grad = torch.randn(count, 32, 7, 7, 7)

    def by_grid_sample() -> torch.Tensor:
        points = (starts[..., None] + sizes[..., None] * (torch.arange(14) + 0.5) / 14) * 2 / extent[:, None] - 1
        axes = torch.broadcast_tensors(
            points[:, 2, None, None], points[:, 1, None, :, None], points[:, 0, :, None, None]
        )
        grid = torch.stack(axes, -1).view(1, count * 14, 14, 14, 3)
        samples = F.grid_sample(features, grid, padding_mode="border", align_corners=False)
        return F.avg_pool3d(samples, 2).view(32, count, 7, 7, 7).transpose(0, 1)

    torch.testing.assert_close(roi_align(features, rois, 7, 1.0, 2), by_grid_sample(), atol=1e-3, rtol=0)
    rivals = {
        "ours": lambda: torch.autograd.grad(roi_align(features, rois, 7, 1.0, 2), features, grad),
        "grid_sample": lambda: torch.autograd.grad(by_grid_sample(), features, grad),
    }
    show("ROIAlign forward + backward", median_seconds(rivals))


def shapes_in_heads() -> list[tuple[int, int]]:
    """The rows and the width of each LayerNorm of the bundled model, for a training batch's RoIs."""
    network = load_model().network
    shapes = set()
    for module in network.modules():
        if isinstance(module, FusedLayerNorm):
            module.register_forward_pre_hook(lambda _, inputs: shapes.add(tuple(inputs[0].flatten(0, -2).shape)))
    maps = network.feature_maps(torch.zeros(1, 32, 32, 32), torch.zeros(1, 2))
    rois = torch.tensor([[0.0, 12, 12, 12, 20, 20, 20]]).expand(HEAD_ROIS, -1)
    network.roi_head(maps.early, rois, torch.zeros(HEAD_ROIS, 2))
    network.outline(maps.early, maps.image, rois, torch.zeros(HEAD_ROIS, 2))
    return sorted(shapes)


def bench_layer_norm(rows: int, width: int) -> float:
    """With the ReLU that follows it in every head."""
    x, weight, bias = inputs = [torch.randn(shape, requires_grad=True) for shape in ((rows, width), width, width)]
    grad = torch.randn(rows, width)
    plain = x.detach()
    rivals = {
        "ours": lambda: torch.autograd.grad(layernorm(x, weight, bias, activation="relu"), inputs, grad),
        "F.layer_norm": lambda: torch.autograd.grad(F.layer_norm(x, [width], weight, bias).relu(), inputs, grad),
        "moving the same memory": lambda: (plain.clone(), plain + grad),
    }
    return show(f"LayerNorm + ReLU, forward + backward {rows}x{width}", median_seconds(rivals))


def bench_nms(count: int) -> None:
    centres = torch.rand(count, 3) * 300
    sizes = 4 + 26 * torch.rand(count, 3)
    boxes = torch.cat([centres - sizes / 2, centres + sizes / 2], 1)
    scores = torch.rand(count)
    rivals = {"ours": lambda: nms(boxes, scores, 0.1)}
    if find_spec("monai") is None:
        print(f"NMS of {count} boxes: {1e3 * median_seconds(rivals)['ours']:.3f} ms; MONAI is not installed")
        return
    from monai.data.box_utils import non_max_suppression

    rivals["MONAI"] = lambda: non_max_suppression(boxes, scores, 0.1)
    assert set(rivals["ours"]().tolist()) == set(rivals["MONAI"]().tolist())
    show(f"NMS of {count} boxes, {len(rivals['ours']())} kept", median_seconds(rivals, rounds=3))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--default-malloc", action="store_true", help="let glibc return freed memory to the system")
    parser.add_argument("--tiny", action="store_true", help="only check that it runs")
    args = parser.parse_args()
    if not args.default_malloc:
        keep_freed_memory()
    torch.manual_seed(0)
    shapes = shapes_in_heads()
    torch.set_default_device(args.device) if args.device != "cpu" else None
    bench_roi_align(2 if args.tiny else 128)
    bench_layer_norm(8, 32)  # a call's own cost
    ratios = [bench_layer_norm(*shape) for shape in shapes[:: len(shapes) if args.tiny else 1]]
    print(f"LayerNorm, geometric mean: {statistics.geometric_mean(ratios):.2f}x")
    bench_nms(50 if args.tiny else 5000)
