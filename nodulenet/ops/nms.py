"""Greedy non-maximum suppression of 3D boxes."""

import torch
import torch.nn.functional as F
from torch import Tensor

from nodulenet.ops import library
from nodulenet.ops.amp import to_float32
from nodulenet.ops.overlap import check_boxes, shared_and_union
from nodulenet.ops.torch_private import while_loop


def _keep_next(boxes: Tensor, threshold: float, undecided: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
    """Keeps the best undecided box, and rules out those that it overlaps."""
    best = undecided & (undecided.cumsum(0) == 1)
    box = torch.where(best[:, None], boxes, torch.zeros_like(boxes)).sum(0, keepdim=True)
    shared, union = shared_and_union(box, boxes)
    overlaps_best = shared > threshold * union
    return undecided & ~best & ~overlaps_best, kept | best


@torch.jit.unused
def _keep_in_graph(boxes: Tensor, threshold: float, undecided: Tensor) -> Tensor:
    limit = boxes.new_full((), threshold)  # A loop's body cannot capture a symbolic float.
    _, kept = while_loop(
        lambda undecided, kept, boxes, limit: undecided.sum() > 0,
        lambda undecided, kept, boxes, limit: _keep_next(boxes, limit, undecided, kept),
        (undecided, ~undecided),
        (boxes, limit),
    )
    return kept


@torch.jit.script_if_tracing
def _keep_fallback(boxes: Tensor, threshold: float) -> Tensor:
    undecided = (boxes[:, 3:] > boxes[:, :3]).all(1)  # An empty box needs no turn: it overlaps nothing.
    if not torch.jit.is_scripting():  # noqa: SIM102
        if torch.compiler.is_compiling():
            return _keep_in_graph(boxes, threshold, undecided)
    kept = ~undecided
    while bool(undecided.any()):
        undecided, kept = _keep_next(boxes, threshold, undecided, kept)
    return kept


def _best_first(boxes: Tensor, scores: Tensor, iou_threshold: float) -> tuple[Tensor, Tensor]:
    """The order `[K]` of falling score, and the boxes `[K, 6]` in it."""
    check_boxes(boxes)
    if not torch.jit.is_tracing():
        if scores.dim() != 1 or scores.size(0) != boxes.size(0):
            raise ValueError(f"scores must have shape [{boxes.size(0)}], one for each box, not {list(scores.shape)}")
        if not boxes.is_floating_point():
            raise TypeError(f"boxes must be floating point, not {boxes.dtype}")
        if boxes.device != scores.device:
            raise ValueError(f"boxes and scores must be on the same device, not {boxes.device} and {scores.device}")
    if not (iou_threshold >= 0 and iou_threshold <= 1):
        raise ValueError(f"iou_threshold must be from 0 to 1, not {iou_threshold}")
    _, order = torch.sort(scores.detach(), stable=True, dim=0, descending=True)
    return order, to_float32(boxes.detach()).index_select(0, order)


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """Non-maximum suppression.

    Equal scores keep their order. An empty, inverted or NaN box overlaps nothing, and so is kept.

    Args:
        boxes: `[K, 6]`.
        scores: `[K]`.
        iou_threshold: A box is dropped if a better one that is kept overlaps it by more.

    Returns:
        The indices of the kept boxes, best first.

    Examples:
        >>> nms(torch.tensor([[0.0, 0, 0, 2, 2, 2], [0, 0, 0, 2, 2, 3]]), torch.tensor([0.1, 0.9]), 0.5)
        tensor([1])
    """
    order, ranked = _best_first(boxes, scores, float(iou_threshold))
    if library.CPU and (boxes.is_cpu or (library.CUDA and boxes.is_cuda)):
        return order[torch.ops.nodulenet.nms_3d(ranked, float(iou_threshold))]
    return order[_keep_fallback(ranked, float(iou_threshold))]


def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """`nms` in which only boxes of the same class or image suppress each other.

    Args:
        boxes: `[K, 6]`.
        scores: `[K]`.
        idxs: `[K]`, each box's class or image.
        iou_threshold: A box is dropped if a better one that is kept overlaps it by more.

    Returns:
        The indices of the kept boxes, best first.
    """
    check_boxes(boxes)
    if not torch.jit.is_tracing() and (idxs.dim() != 1 or idxs.size(0) != boxes.size(0)):
        raise ValueError(f"idxs must have shape [{boxes.size(0)}], one for each box, not {list(idxs.shape)}")
    # Each group is moved along z, clear of the others; in float64, so that the move costs no precision.
    z1, y1, x1, z2, y2, x2 = boxes.detach().double().unbind(1)
    reach = F.pad(torch.cat([z1, z2]).nan_to_num(0.0, 0.0, 0.0).abs(), [0, 1]).max()
    shifts = idxs * (2 * reach + 1)
    return nms(torch.stack([z1 + shifts, y1, x1, z2 + shifts, y2, x2], 1), scores, iou_threshold)


class NMS(library.OpModule):
    """`nms` as a module."""

    def __init__(self, iou_threshold: float) -> None:
        super().__init__()
        self.iou_threshold = float(iou_threshold)

    def forward(self, boxes: Tensor, scores: Tensor) -> Tensor:
        """Indices of the kept ones among `boxes[K, 6]` with `scores[K]`, best first."""
        if self.fallback:
            order, ranked = _best_first(boxes, scores, self.iou_threshold)
            return order[_keep_fallback(ranked, self.iou_threshold)]
        return nms(boxes, scores, self.iou_threshold)

    def extra_repr(self) -> str:
        """The settings, as `print(module)` shows them."""
        return f"iou_threshold={self.iou_threshold}"
