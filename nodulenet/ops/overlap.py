"""The overlap of 3D boxes."""

import torch
from torch import Tensor

from nodulenet.ops.amp import float_function, to_float32


def check_boxes(boxes: Tensor) -> None:
    """Raises `ValueError` unless they are `[K, 6]`."""
    if not torch.jit.is_tracing() and (boxes.dim() != 2 or boxes.size(1) != 6):
        raise ValueError(f"boxes must have shape [K, 6] (z1, y1, x1, z2, y2, x2), not {list(boxes.shape)}")


def _volume(low: Tensor, high: Tensor) -> Tensor:
    side = (high - low).clamp(min=0)
    return side[..., 0] * side[..., 1] * side[..., 2]


def shared_and_union(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The volumes of both, for boxes `[..., 6]` that broadcast."""
    shared = _volume(torch.maximum(a[..., :3], b[..., :3]), torch.minimum(a[..., 3:], b[..., 3:]))
    return shared, _volume(a[..., :3], a[..., 3:]) + _volume(b[..., :3], b[..., 3:]) - shared


def _share(part: Tensor, whole: Tensor, eps: float) -> Tensor:
    return part / torch.where(whole > 0, whole + eps, torch.ones_like(whole))


def _generalized_iou(a: Tensor, b: Tensor, eps: float) -> Tensor:
    shared, union = shared_and_union(a, b)
    around = _volume(torch.minimum(a[..., :3], b[..., :3]), torch.maximum(a[..., 3:], b[..., 3:]))
    return _share(shared, union, eps) - _share(around - union, around, eps)


@float_function
def box_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """The intersection over union of each pair of boxes.

    Args:
        boxes1: `[K1, 6]`.
        boxes2: `[K2, 6]`.

    Returns:
        `[K1, K2]`, from 0 to 1. It is 0 for an empty or inverted box.

    Examples:
        >>> box_iou(torch.tensor([[0.0, 0, 0, 2, 2, 2]]), torch.tensor([[0.0, 0, 0, 2, 2, 1]]))
        tensor([[0.5000]])
    """
    check_boxes(boxes1)
    check_boxes(boxes2)
    shared, union = shared_and_union(to_float32(boxes1)[:, None], to_float32(boxes2)[None])
    return _share(shared, union, 0.0)


@float_function
def generalized_box_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """For each pair of boxes, the IoU minus the share of the box around both that neither fills.

    Args:
        boxes1: `[K1, 6]`.
        boxes2: `[K2, 6]`.

    Returns:
        `[K1, K2]`, from -1 to 1.
    """
    check_boxes(boxes1)
    check_boxes(boxes2)
    return _generalized_iou(to_float32(boxes1)[:, None], to_float32(boxes2)[None], 0.0)


@float_function
def generalized_box_iou_loss(boxes1: Tensor, boxes2: Tensor, reduction: str = "none", eps: float = 1e-7) -> Tensor:
    """One minus the generalised IoU.

    Args:
        boxes1: `[K, 6]`.
        boxes2: `[K, 6]`, paired with them by row.
        reduction: `none`, `mean` or `sum`.
        eps: Keeps the divisions finite.

    Returns:
        `[K]`, or their mean or sum.

    Examples:
        >>> generalized_box_iou_loss(torch.tensor([[0.0, 0, 0, 1, 1, 1]]), torch.tensor([[0.0, 0, 3, 1, 1, 4]]))
        tensor([1.5000])
    """
    if reduction not in ["none", "mean", "sum"]:
        raise ValueError(f"reduction must be 'none', 'mean' or 'sum', not '{reduction}'")
    if not torch.jit.is_tracing() and (boxes1.size(-1) != 6 or boxes2.size(-1) != 6):
        raise ValueError(f"boxes must have shape [..., 6], not {list(boxes1.shape)} and {list(boxes2.shape)}")
    losses = 1 - _generalized_iou(to_float32(boxes1), to_float32(boxes2), eps)
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else losses.sum() / torch.ones_like(losses).sum().clamp(min=1)
